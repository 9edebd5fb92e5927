"""Compares the modules that each engine will quantize with those that are stored quantized."""

import re
from collections import defaultdict

from moeconv.engines.engine import Engine
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.globs import matches
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.module_rules import ModuleRulesView

# The linears that the engines build with the quantization config. Routers and small gates mostly are not among them.
_PROJECTION = re.compile(r"layers\.\d+\..*(proj\w*|\.w[123]|\.wk|\.wq_b)$")
_NEVER_QUANTIZED = re.compile(r"(eh_proj|weights_proj|shared_head\.head|\.fc)$")
# The engines' own modules, into which they fuse a checkpoint's linears.
_FUSED_INTO = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj",
    "kv_a_proj_with_mqa": "fused_qkv_a_proj",
}


def check_skip_lists(model: Model, engines: list[Engine], findings: Findings) -> None:
    if model.quantization is None:
        return
    linears = _linears(model)
    mtp_prefixes = tuple(f"{layer.name}." for layer in model.layers if layer.is_mtp)
    affected: dict[tuple[str, str], list[str]] = defaultdict(list)  # by finding code and module
    for engine in engines:
        prediction = _Prediction(model, model.quantization, engine)
        has_rule = all(engine.scheme_rule(scheme).loads is not None for scheme in model.quantization.schemes)
        if not (has_rule or prediction.view.reader or model.quantization.dialect.has_module_rules):
            continue  # It is not known how this engine reads the config.
        mismatches = prediction.mismatches(linears)
        if prediction.view.reader and prediction.view.reader.needs_targets:
            detail = "It is neither ignored nor any group's target."
            findings.add("not-targeted", prediction.view.untargeted, detail, [engine.name])
        ignores_config_for_mtp = any(
            engine.scheme_rule(scheme).builds_mtp_unquantized for scheme in model.quantization.schemes
        )
        for module, code in mismatches.items():
            if code == "wrongly-skipped" or not module.startswith(mtp_prefixes):
                affected[code, module].append(engine.name)
            elif not ignores_config_for_mtp:
                affected["mtp-undeclared", module].append(engine.name)

    for (code, module), names in affected.items():
        if code == "wrongly-skipped":
            findings.add(code, module, "It is quantized, and the config excludes it.", names)
        else:
            findings.add(code, module, "It is unquantized, and the config does not exclude it.", names)


def _linears(model: Model) -> list[StoredWeight]:
    """Every matrix outside the routed experts."""
    routed = {name for _, mlp in model.routed for name in mlp.all_weights()}
    return [
        weight
        for name, weight in model.weights.items()
        if name not in routed and len(weight.shape) == 2 and name.endswith(".weight")
    ]


class _Prediction:
    """What one engine will quantize. Where that is not known, what is stored is taken to be right."""

    def __init__(self, model: Model, quantization: QuantizationConfig, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._scheme = quantization.schemes[0]
        self._rule = engine.family_rule(model.family)
        self._skips_by_suffix = any(matches(item.label, self._rule.skips_by_suffix) for item in quantization.schemes)
        self.view = engine.skip_list_view(quantization)
        if quantization.dialect.has_module_rules:
            modules = [weight.module for weight in _linears(model) if weight.scheme is None]
            modules += [mlp.first_module("up") for _, mlp in model.routed if model.stored(mlp).scheme is None]
            self.view = ModuleRulesView(engine, quantization, set(map(self._own_name, modules)))

    def mismatches(self, linears: list[StoredWeight]) -> dict[str, str]:
        """The finding's code for each module that the engine would build otherwise than it is stored."""
        codes = {}
        for _, routed in self._model.routed:
            is_quantized = self._model.stored(routed).scheme is not None
            names = self._own_name(routed.module), self._own_name(routed.first_module("up"))
            if self.view.quantizes_experts(*names) != is_quantized:
                codes[routed.module] = "wrongly-skipped" if is_quantized else "experts-not-quantized"
        for weight in linears:
            is_quantized = weight.scheme is not None
            if self._quantizes(weight.module) not in (None, is_quantized):
                codes[weight.module] = "wrongly-skipped" if is_quantized else "not-skipped"
        return codes

    def _quantizes(self, module: str) -> bool | None:
        """None means that it is not known."""
        family, reader = self._model.family, self.view.reader
        last_name = module.rpartition(".")[2]
        if matches(module, self._rule.may_not_quantize):
            return None
        if self._skips_by_suffix and self.view.skips_by_suffix(module):
            return False
        if family.is_in_tower(module):
            is_known = self._rule.quantizes_towers and "embed" not in module
            return self.view.quantizes_linear(self._own_name(module)) if is_known else None
        if last_name == "lm_head":
            is_known = (
                reader is not None and reader.quantizes_head and not self._model.config.get("tie_word_embeddings")
            )
            return self.view.quantizes_linear(self._own_name(module)) if is_known else None
        if module.endswith(family.in_block("", family.router)):
            return self._rule.quantizes_router and self.view.quantizes_linear(self._own_name(module))
        if last_name == family.shared_gate:
            return False
        if not _PROJECTION.search(module) or _NEVER_QUANTIZED.search(module):
            return None

        own_name = self._own_name(module)
        last_name = own_name.rpartition(".")[2]
        fused_name = None
        if last_name in _FUSED_INTO:
            fused_name = own_name.removesuffix(last_name) + _FUSED_INTO[last_name]
        return self.view.quantizes_linear(own_name, fused_name)

    def _own_name(self, module: str) -> str:
        return self._engine.own_module_name(module, self._rule, self._scheme)
