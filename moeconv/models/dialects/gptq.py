"""The checkpoints of AutoGPTQ and GPTQModel."""

from moeconv.models.dialects.dialect import Config, unknown_keys
from moeconv.models.dialects.patterns import matches_pattern, require_few
from moeconv.models.dialects.qweight import GPTQ, NOTES, Kind, QweightDialect, is_head, with_word_size

_SKIP = "-:"
_OVERRIDE = "+:"
_LISTED = "modules_in_block_to_quantize"


class Gptq(QweightDialect):
    name = "gptq"
    methods = ("gptq",)
    keys = (
        *NOTES,
        *("bits", "checkpoint_format", "data_type", "desc_act", "dynamic", "format", "group_size"),
        *("is_marlin_format", "lm_head", "method", _LISTED, "pack_dtype", "sym"),
    )

    def kind(self, settings: Config) -> Kind:
        packing = str(settings.get("checkpoint_format") or settings.get("format") or GPTQ).lower()
        if settings.get("is_marlin_format"):
            packing = "marlin"
        bits, group_size = settings.get("bits"), settings.get("group_size")
        return Kind("int", bits, group_size, settings.get("sym", True), with_word_size(packing, settings))

    def overrides(self, config: Config) -> list[Config]:
        return [rule for pattern, rule in _rules(config).items() if not pattern.startswith(_SKIP)]

    def unknown_settings(self, config: Config) -> list[str]:
        unknown = super().unknown_settings(config)
        for rule in self.overrides(config):
            unknown += unknown_keys(rule, (*self.keys, "mse"), "dynamic.*.")
        return unknown

    def settings_of(self, config: Config, module: str) -> Config | None:
        """The first of the `dynamic` rules that matches counts."""
        if not (config.get("lm_head") if is_head(module) else _is_listed(config, module)):
            return None
        usual = config | {"dynamic": None}
        for pattern, rule in _rules(config).items():
            if pattern.startswith(_SKIP):
                if matches_pattern(pattern.removeprefix(_SKIP), module):
                    return None
            elif matches_pattern(pattern.removeprefix(_OVERRIDE), module):
                return usual | rule
        return usual

    def lists_modules(self, config: Config) -> bool:
        return bool(_listed(config))


def _rules(config: Config) -> dict[str, Config]:
    rules = config.get("dynamic")
    if not isinstance(rules, dict):
        return {}
    require_few(len(rules))
    return {pattern: rule if isinstance(rule, dict) else {} for pattern, rule in rules.items()}


def _listed(config: Config) -> list[str]:
    """Parts of the names of the quantized modules, which may stand in a list of lists."""
    entries = config.get(_LISTED)
    if not isinstance(entries, list):
        return []
    flat = (name for entry in entries for name in (entry if isinstance(entry, list) else [entry]))
    return [name for name in flat if isinstance(name, str)]


def _is_listed(config: Config, module: str) -> bool:
    """A list that names no expert says nothing of the experts."""
    names = _listed(config)
    if "experts" in module.split("."):
        names = [name.partition("experts")[0] + "experts" for name in names if "experts" in name.split(".")]
    return not names or any(name in module for name in names)
