"""Quantized tensors' names and dtypes against their dialect, and what each engine makes of them."""

from moeconv.audit.findings import Findings
from moeconv.dialects.dialect import tables
from moeconv.dialects.spelling import ENGINES, Spelling
from moeconv.dialects.stored import StoredWeight
from moeconv.families.family import Fused
from moeconv.families.structure import Layer, Mlps
from moeconv.plan.selection import list_units
from moeconv.weights.model import Model

DEFAULT_JUDGES = ("vllm", "sglang")


def supporting_engines(model: Model) -> list[str]:
    """Those that load every format in the checkpoint, in its dialect, for its family."""
    used = {weight.spelling for weight in model.weights.values() if weight.spelling}
    used = used or set(model.declaration.spellings[:1] if model.declaration else ())
    mixed = len({each.format_name for each in used}) > 1 and not any(each.read_only for each in used)
    engines = [name for name in ENGINES if model.family.loads(name, "bf16", "none")]
    for spelling in used:
        fits = spelling.stacked == model.family.stays_stacked
        engines = [name for name in engines if fits and name in spelling.loads_in(model.family, mixed)]
    return engines


def check_spellings(model: Model, findings: Findings) -> None:
    # vLLM runs ModelOpt's NVFP4 as weight-only if every group says so, and then reads no input scale.
    groups = tables(model.declaration.config.get("config_groups")) if model.declaration else []
    weight_only = bool(groups) and not any(group.get("input_activations") for group in groups)
    for weight in model.weights.values():
        if spelling := weight.spelling:
            _check_weight(weight, spelling, findings, ["sglang", "trtllm"] if weight_only else None)
            if not spelling.linears and ".experts." not in weight.name:
                findings.add("tensor-name", weight.name, "Outside the routed experts, codes need their usual name.")
    for unit in list_units(model):
        fused = [
            name
            for name in unit.weights
            if not (unit.mlps and unit.mlps.role != "routed" and name in unit.mlps.weights("down"))
        ]
        if len({model.weights[name].format for name in fused}) > 1:
            findings.add("fused-unlike", unit.modules[0], "It is fused with a matrix of another format.")
    for layer, routed in model.routed:
        _check_fusion(model, layer, routed, findings)


def _check_weight(
    weight: StoredWeight, spelling: Spelling, findings: Findings, need_input_scales: list[str] | None
) -> None:
    if spelling.format.activations == "static" and "input_scale" not in weight.parts:
        name = f"{weight.module}.{spelling.suffixes['input_scale']}"
        findings.add(
            "input-scale-missing",
            name,
            f"{spelling.format_name} quantizes activations with a stored scale.",
            need_input_scales,
        )
    if (scales := weight.parts.get("block_scales")) is None:
        return
    suffix, wanted = scales.name.rpartition(".")[2], spelling.suffixes["block_scales"]
    if len(weight.shape) == 2 and suffix != wanted:
        affected = [name for name in ENGINES if name not in spelling.also_taken.get(suffix, ())]
        findings.add("tensor-name", scales.name, f"The dialect calls it {wanted}.", affected)
    if spelling.format.coding.scale_type == "e8m0" and scales.dtype != spelling.dtypes.get("block_scales", "U8"):
        findings.add("scale-dtype", scales.name, f"It is stored as {scales.dtype}.")


def _check_fusion(model: Model, layer: Layer, routed: Mlps, findings: Findings) -> None:
    family, spelling = model.family, model.stored(routed).of("up", range(1))[0].spelling
    if routed.fused and not (spelling.stacked if spelling else family.fused):
        form = (spelling.format_name, spelling.dialect) if spelling else ("bf16", "native")
        mapped = routed.fused[0].endswith(Fused().gate_up)
        affected = [name for name in ENGINES if not (mapped and family.loads_fused(name, *form))]
        findings.add("expert-names", routed.fused, "The experts are fused into 3-D tensors.", affected)
    if spelling is None:
        return
    if layer.draft and spelling.unquantized_drafts:
        findings.add("mtp-quantized", routed.module, f"This MTP layer is {spelling.format_name}.", ["sglang"])
    backs_off = family.sglang_reads_shared_skip and (
        spelling.shared_skip_stops_fusion or spelling.dialect == "compressed-tensors"
    )
    for shared in (mlps for mlps in layer.mlps if mlps.role == "shared" and family.sglang_fuses_shared(model.config)):
        fmt = model.stored(shared).format
        if fmt != spelling.format and not (fmt is None and backs_off):
            detail = f"It is {fmt.name if fmt else 'unquantized'}, beside {spelling.format_name} routed experts."
            findings.add("shared-expert-fusion", shared.module, detail, ["sglang"])
