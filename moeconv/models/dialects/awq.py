"""The checkpoints of AutoAWQ."""

from moeconv.models.dialects.dialect import Config
from moeconv.models.dialects.qweight import AWQ, NOTES, Kind, QweightDialect, is_head, with_word_size


class Awq(QweightDialect):
    name = "awq"
    methods = ("awq",)
    keys = (
        *NOTES,
        *("bits", "checkpoint_format", "data_type", "format", "group_size", "lm_head", "method"),
        *("modules_to_not_convert", "pack_dtype", "q_group_size", "sym", "version", "w_bit", "zero_point"),
    )

    def kind(self, settings: Config) -> Kind:
        packing = str(settings.get("version") or settings.get("format") or AWQ).lower()
        if settings.get("backend") == "llm-awq":
            packing = "llm-awq"
        bits = settings.get("w_bit", settings.get("bits"))
        group_size = settings.get("q_group_size", settings.get("group_size"))
        return Kind("int", bits, group_size, settings.get("zero_point") is False, with_word_size(packing, settings))

    def settings_of(self, config: Config, module: str) -> Config | None:
        if is_head(module) and not config.get("lm_head"):
            return None
        return None if any(entry in module for entry in _skipped(config)) else config

    def lists_modules(self, config: Config) -> bool:
        return bool(_skipped(config))


def _skipped(config: Config) -> list[str]:
    entries = config.get("modules_to_not_convert")
    return [entry for entry in entries if isinstance(entry, str)] if isinstance(entries, list) else []
