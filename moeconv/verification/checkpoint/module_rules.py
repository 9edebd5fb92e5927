"""Checks a config that has rules for single modules, as those of GPTQ, AWQ and AutoRound have."""

from moeconv.engines.engine import Engine
from moeconv.engines.skip_lists import SkipListView
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG
from moeconv.verification.checkpoint.findings import Findings


class ModuleRulesView(SkipListView):
    """One engine's view of such a config. Where the engine asks the shards, whatever they hold is right."""

    def __init__(self, engine: Engine, quantization: QuantizationConfig, unquantized: set[str]) -> None:
        super().__init__(None, quantization)
        self._quantization = quantization
        self._unquantized = unquantized
        has_list = quantization.dialect.lists_modules(quantization.config)
        self._finds = () if has_list else engine.scheme_rule(quantization.schemes[0]).finds_unquantized

    def quantizes_linear(self, module: str, fused_module: str | None = None) -> bool:
        return self._gets_a_format(module, fused_module or module, "linears" in self._finds)

    def quantizes_experts(self, module: str, first_projection: str) -> bool:
        return self._gets_a_format(first_projection, module, "experts" in self._finds)

    def _gets_a_format(self, module: str, engines_module: str, asks_shards: bool) -> bool:
        """The engines differ in which of the two names they look up, so a module passes if either one suits it."""
        dialect, config = self._quantization.dialect, self._quantization.config
        answers = [dialect.settings_of(config, name) is not None for name in (module, engines_module)]
        if module in self._unquantized:
            return all(answers) and not asks_shards
        return any(answers)


def check_module_rules(model: Model, engines: list[Engine], findings: Findings) -> None:
    """`engines` are those that take the checkpoint's format and dialect."""
    _check_reordered_groups(model, engines, findings)
    if model.quantization and model.quantization.dialect.has_module_rules:
        # An engine that asks the shards only about linears may quantize all experts, whatever the rules say.
        scheme = model.quantization.schemes[0]
        asking = [engine.name for engine in engines if engine.scheme_rule(scheme).finds_unquantized == ("linears",)]
        plain = [mlp.module for layer, mlp in model.routed if not layer.is_mtp and model.stored(mlp).scheme is None]
        findings.add("engine-unknown", plain, "These experts are unquantized, which this method may not allow.", asking)


def _check_reordered_groups(model: Model, engines: list[Engine], findings: Findings) -> None:
    schemes = {weight.scheme for weight in model.weights.values() if weight.scheme}
    ordered = [scheme for scheme in schemes if scheme.reordered or scheme.config.get("desc_act")]
    for engine in engines:
        takes = {engine.scheme_rule(scheme).takes_reordered for scheme in ordered}
        if False in takes:
            findings.add("desc-act", CONFIG, "It orders the groups by activation (desc_act).", [engine.name])
        elif None in takes:
            detail = f"{engine.title} is not known to take groups that are ordered by activation (desc_act)."
            findings.add("engine-unknown", CONFIG, detail, [engine.name])
