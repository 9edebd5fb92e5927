"""Predicts which modules an engine quantizes under a config. Each engine reads each dialect's lists in its own way."""

from dataclasses import dataclass

from moeconv.engines.name_lists import Match, NameList
from moeconv.models.dialects.registry import QuantizationConfig

NATIVE_KEYS = ("ignored_layers", "modules_to_not_convert")
MODELOPT_KEYS = ("ignore", "exclude_modules")
COMPRESSED_TENSORS_KEYS = ("ignore",)
QUARK_KEYS = ("exclude",)
# The class names under which a compressed-tensors group can target modules.
_LINEAR_CLASSES = frozenset({"Linear"})
_EXPERT_CLASSES = frozenset({"Linear", "FusedMoE", "RoutedExperts"})


@dataclass(frozen=True)
class SkipListReader:
    """How one engine's code for one quantization method reads the skip list."""

    keys: tuple[str, ...]  # of the config; it takes the first that has entries
    linears: tuple[Match, ...]  # a linear is skipped if any of these matches
    experts: tuple[Match, ...]
    needs_targets: bool = False  # it refuses a module that is neither skipped nor targeted
    quantizes_head: bool = False  # unless `lm_head` is skipped


class SkipListView:
    """One engine's view of one config. Without a reader, it quantizes the routed experts and nothing else."""

    def __init__(self, reader: SkipListReader | None, quantization: QuantizationConfig) -> None:
        config, dialect = quantization.config, quantization.dialect
        self.reader = reader
        self.untargeted: list[str] = []  # the modules asked about so far that are neither skipped nor targeted
        lists = [config[key] for key in reader.keys if config.get(key)] if reader else []
        self._skipped = NameList.of(lists[0] if lists else None)
        self._targets = [NameList.of(targets) for targets in dialect.target_lists(config)]
        listed = dialect.listed_modules(config)
        self._listed = None if listed is None else NameList.of(listed)

    def skips(self, module: str) -> bool:
        return self.reader is not None and any(match(self._skipped, module) for match in self.reader.linears)

    def skips_by_suffix(self, module: str) -> bool:
        return self._skipped.dotted_suffix(module)

    def quantizes_linear(self, module: str, fused_module: str | None = None) -> bool:
        """`fused_module` is the engine's own module, such as `qkv_proj`, if it fuses this linear with others."""
        if self.reader is None:
            return False
        names = [module, fused_module] if fused_module else [module]
        return self._quantizes(module, names, self.reader.linears, _LINEAR_CLASSES)

    def quantizes_experts(self, module: str, first_projection: str) -> bool:
        """`first_projection` is a module of the first expert, under which compressed-tensors looks the layer up."""
        if self.reader is None:
            return True
        name = first_projection if self._targets else module
        return self._quantizes(module, [name], self.reader.experts, _EXPERT_CLASSES)

    def _quantizes(self, module: str, names: list[str], matches: tuple[Match, ...], classes: frozenset[str]) -> bool:
        if any(match(self._skipped, name) for match in matches for name in names):
            return False
        if self._listed is not None:
            return self._listed.any_expert(module) or any(self._listed.exact(name) for name in names)
        if not self._targets or any(_is_targeted(targets, names, classes) for targets in self._targets):
            return True
        self.untargeted.append(module)
        return False


def _is_targeted(targets: NameList, names: list[str], classes: frozenset[str]) -> bool:
    if targets.entries & classes:
        return True
    return any(targets.dotted_suffix(name) or targets.regular_expression(name) for name in names)
