"""What each engine will quantize, against what is stored quantized."""

import re
from collections import defaultdict

from moeconv.engines.skip_lists import Reading
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import VISION
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings

# Linears that the engines build with the quantization config. Routers and small gates mostly are not.
_PROJECTION = re.compile(r"layers\.\d+\..*(proj\w*|\.w[123]|\.wk|\.wq_b)$")
_PLAIN = re.compile(r"(eh_proj|weights_proj|shared_head\.head|\.fc)$")
_FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}


def check_skip_lists(model: Model, engines: list[str], findings: Findings) -> None:
    if model.quantization is None:
        return
    affected: dict[tuple[str, str], list[str]] = defaultdict(list)
    routed_weights = {name for _, routed in model.routed for name in routed.all_weights()}
    linears = [
        each
        for name, each in model.weights.items()
        if len(each.shape) == 2 and name.endswith(".weight") and name not in routed_weights
    ]
    drafts = tuple(f"{layer.name}." for layer in model.layers if layer.is_mtp)
    for engine in engines:
        reading = Reading(engine, model.quantization)
        # SGLang's draft models ignore this config.
        plain_drafts = engine == "sglang" and any(each.unquantized_mtp for each in model.quantization.schemes)
        wrong = {}
        for _, routed in model.routed:
            stored = model.stored(routed).format is not None
            if reading.quantizes(routed.module, first_expert=routed.modules("up", range(1))[0]) != stored:
                wrong[routed.module] = "wrongly-skipped" if stored else "experts-not-quantized"
        for weight in linears:
            if _quantizes(model, engine, reading, weight) != bool(weight.scheme):
                wrong[weight.module] = "wrongly-skipped" if weight.scheme else "not-skipped"
        if reading.reader and reading.reader.needs_targets:
            findings.add("not-targeted", reading.untargeted, "It is neither ignored nor any group's target.", [engine])
        for module, code in wrong.items():
            if not module.startswith(drafts) or code == "wrongly-skipped":
                affected[code, module].append(engine)
            elif not plain_drafts:
                affected["mtp-undeclared", module].append(engine)

    for (code, module), names in affected.items():
        stored_as = (
            "quantized, and the config excludes it"
            if code == "wrongly-skipped"
            else "unquantized, and the config does not exclude it"
        )
        findings.add(code, module, f"It is {stored_as}.", names)


def _quantizes(model: Model, engine: str, reading: Reading, weight: StoredWeight) -> bool:
    """What the engine will do. Where that is not known, what is stored is taken to be right."""
    family, module = model.family, weight.module
    parent, _, last = module.rpartition(".")
    if VISION.search(module):
        known = engine in family.vision_quantized_in and "embed" not in module
        return reading.quantizes(module) if known else bool(weight.scheme)
    if last == "lm_head":
        can = reading.reader and reading.reader.head and not model.config.get("tie_word_embeddings")
        return reading.quantizes(module) if can else bool(weight.scheme)
    if module.endswith(f".{family.block}.{family.router}"):
        return engine in family.router_quantized_in and reading.quantizes(module)
    if last == family.shared_gate:
        return False
    if not _PROJECTION.search(module) or _PLAIN.search(module):
        return bool(weight.scheme)
    assert model.quantization is not None
    if engine == "sglang" and model.quantization.dialect.name in family.also_skip and ".self_attn." in module:
        module, parent = (name.replace("language_model.", "") for name in (module, parent))  # its own prefix
    return reading.quantizes(module, f"{parent}.{_FUSED_NAMES[last]}" if last in _FUSED_NAMES else None)
