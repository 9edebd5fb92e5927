"""Quantized tensors' names and dtypes against their dialect, and what each engine makes of them."""

from moeconv.models.dialects.dialect import tables
from moeconv.models.dialects.scheme import ENGINES, StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Stacking
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings

DEFAULT_JUDGES = ("vllm", "sglang")


def supporting_engines(model: Model) -> list[str]:
    """Those that load every format in the checkpoint, in its dialect, for its family."""
    used = {weight.scheme for weight in model.weights.values() if weight.scheme}
    used = used or set(model.quantization.schemes[:1] if model.quantization else ())
    mixed = len({each.format_name for each in used}) > 1 and not any(each.read_only for each in used)
    engines = [name for name in ENGINES if model.family.loads(name, "bf16", "none")]
    for scheme in used:
        fits = scheme.stacked == model.family.stays_stacked
        engines = [name for name in engines if fits and name in scheme.loads_in(model.family, mixed)]
    return engines


def check_schemes(model: Model, findings: Findings) -> None:
    # vLLM runs ModelOpt's NVFP4 as weight-only if every group says so, and then reads no input scale.
    groups = tables(model.quantization.config.get("config_groups")) if model.quantization else []
    weight_only = bool(groups) and not any(group.get("input_activations") for group in groups)
    for weight in model.weights.values():
        if scheme := weight.scheme:
            _check_weight(weight, scheme, findings, ["sglang", "trtllm"] if weight_only else None)
            if not scheme.linears and ".experts." not in weight.name:
                findings.add("tensor-name", weight.name, "Outside the routed experts, codes need their usual name.")
    for unit in list_fused_modules(model):
        fused = [
            name
            for name in unit.weights
            if not (unit.spec and unit.spec.role != "routed" and name in unit.spec.weights("down"))
        ]
        if len({model.weights[name].format for name in fused}) > 1:
            findings.add("fused-unlike", unit.modules[0], "It is fused with a matrix of another format.")
    for layer, routed in model.routed:
        _check_fusion(model, layer, routed, findings)


def _check_weight(
    weight: StoredWeight, scheme: StorageScheme, findings: Findings, need_input_scales: list[str] | None
) -> None:
    if scheme.format.activations == "static" and "input_scale" not in weight.parts:
        name = f"{weight.module}.{scheme.suffixes['input_scale']}"
        findings.add(
            "input-scale-missing",
            name,
            f"{scheme.format_name} quantizes activations with a stored scale.",
            need_input_scales,
        )
    if (scales := weight.parts.get("block_scales")) is None:
        return
    suffix, wanted = scales.name.rpartition(".")[2], scheme.suffixes["block_scales"]
    if len(weight.shape) == 2 and suffix != wanted:
        affected = [name for name in ENGINES if name not in scheme.also_taken.get(suffix, ())]
        findings.add("tensor-name", scales.name, f"The dialect calls it {wanted}.", affected)
    if scheme.format.coding.scale_type == "e8m0" and scales.dtype != scheme.dtypes.get("block_scales", "U8"):
        findings.add("scale-dtype", scales.name, f"It is stored as {scales.dtype}.")


def _check_fusion(model: Model, layer: Layer, routed: MlpSpec, findings: Findings) -> None:
    family, scheme = model.family, model.stored(routed).of("up", range(1))[0].scheme
    if routed.stacked and not (scheme.stacked if scheme else family.stacked):
        form = (scheme.format_name, scheme.dialect) if scheme else ("bf16", "native")
        mapped = routed.stacked[0].endswith(Stacking().gate_up)
        affected = [name for name in ENGINES if not (mapped and family.loads_fused(name, *form))]
        findings.add("expert-names", routed.stacked, "The experts are fused into 3-D tensors.", affected)
    if scheme is None:
        return
    if layer.is_mtp and scheme.unquantized_mtp:
        findings.add("mtp-quantized", routed.module, f"This MTP layer is {scheme.format_name}.", ["sglang"])
    backs_off = family.sglang_reads_shared_skip and (
        scheme.shared_skip_stops_fusion or scheme.dialect == "compressed-tensors"
    )
    for shared in (mlp for mlp in layer.mlps if mlp.role == "shared" and family.sglang_fuses_shared(model.config)):
        fmt = model.stored(shared).format
        if fmt != scheme.format and not (fmt is None and backs_off):
            detail = f"It is {fmt.name if fmt else 'unquantized'}, beside {scheme.format_name} routed experts."
            findings.add("shared-expert-fusion", shared.module, detail, ["sglang"])
