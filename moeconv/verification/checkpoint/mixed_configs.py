"""Checks that a config of several formats gives each module the format in which it is stored."""

from collections.abc import Iterator

from moeconv.engines.name_lists import NameList
from moeconv.models.dialects.dialect import Config, tables
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.fusions import joined_linears
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings


def check_mixed_config(model: Model, findings: Findings) -> None:
    """A module that the config gives no format at all is left to the check of the skip lists."""
    quantization = model.quantization
    if quantization is None:
        return
    if quantization.dialect.listed_modules(quantization.config) is not None:
        declarations: _ByName | _ByTarget | _ByRule = _ByName(model, quantization)
    elif len(quantization.dialect.target_lists(quantization.config)) > 1:
        declarations = _ByTarget(quantization)
    elif len(quantization.schemes) > 1:
        declarations = _ByRule(quantization)
    else:
        return
    for weight in _quantized_weights(model):
        declared = declarations.schemes_of(weight.module)
        if declared and weight.scheme and not any(_fits(weight, scheme) for scheme in declared):
            detail = f"It is stored as {weight.scheme.format_name}, and the config gives it {declared[0].format_name}."
            findings.add("format-misdeclared", weight.module, detail)


def _quantized_weights(model: Model) -> Iterator[StoredWeight]:
    """The first expert stands for its layer, as it does in the engines."""
    further_experts = set()
    for _, mlp in model.routed:
        for projection in mlp.projections:
            further_experts.update(mlp.weights(projection)[1:])
    for name, weight in model.weights.items():
        if weight.scheme and not weight.is_table and name not in further_experts:
            yield weight


def _fits(weight: StoredWeight, scheme: StorageScheme) -> bool:
    """An input scale may be spare, so the static and the dynamic form of a coding differ only if it is absent."""
    if weight.format == scheme.format:
        return True
    lacks_input_scale = scheme.format.activations == "static" and "input_scale" not in weight.parts
    return weight.format is not None and weight.format.coding == scheme.format.coding and not lacks_input_scale


class _ByTarget:
    """A config of groups. The first that targets a module's name counts, and otherwise one that targets its class."""

    def __init__(self, quantization: QuantizationConfig) -> None:
        self._groups = []
        for group in tables(quantization.config.get("config_groups")):
            alone = quantization.config | {"config_groups": {"group": group}}
            self._groups.append((NameList.of(group.get("targets")), quantization.dialect.declared(alone)))

    def schemes_of(self, module: str) -> list[StorageScheme]:
        for targets, schemes in self._groups:
            if targets.exact(module) or targets.regular_expression(module):
                return schemes
        by_class = [schemes for targets, schemes in self._groups if targets.exact("Linear")]
        # The engines also look a module up under names of their own, which a further group may target.
        return by_class[-1] if by_class and not self._may_have_other_target(module) else []

    def _may_have_other_target(self, module: str) -> bool:
        parent = module.rpartition(".")[0]
        experts = f"{module.partition('.experts.')[0]}.experts"
        names = [f"{parent}.qkv_proj", f"{parent}.gate_up_proj"]
        if ".experts." in module:
            names += [experts, f"{experts}.0.gate_proj", "FusedMoE", "RoutedExperts"]
        return any(
            targets.dotted_suffix(name) or targets.regular_expression(name)
            for targets, _ in self._groups
            for name in (module, *names)
        )


class _ByRule:
    """A config with rules for single modules. The engines look a layer's experts up as one, too."""

    def __init__(self, quantization: QuantizationConfig) -> None:
        self._quantization = quantization

    def schemes_of(self, module: str) -> list[StorageScheme]:
        names = [module, f"{module.partition('.experts.')[0]}.experts"] if ".experts." in module else [module]
        schemes = self._quantization.schemes
        return [scheme for name in names for scheme in schemes if self._quantization.gives(name, scheme)]


class _ByName:
    """A config that gives an algorithm to each module, to a layer's experts as one, or to an engine's fused module."""

    def __init__(self, model: Model, quantization: QuantizationConfig) -> None:
        self._dialect = quantization.dialect
        self._layers: Config = quantization.config["quantized_layers"]
        self._fused_names = {
            weight.module: f"{weight.module.rpartition('.')[0]}.{joined.fusion.name}"
            for joined in joined_linears(model)
            for weight in joined.weights
        }

    def schemes_of(self, module: str) -> list[StorageScheme]:
        experts = f"{module.partition('.experts.')[0]}.experts"
        for name in (experts, module, self._fused_names.get(module, module)):
            settings = self._layers.get(name)
            if isinstance(settings, dict):
                return self._dialect.declared(settings)
        return []
