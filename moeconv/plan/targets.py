"""The form in which a layer's experts are written."""

from dataclasses import replace

from moeconv.dialects.spelling import Spelling
from moeconv.dialects.stored import StoredWeight
from moeconv.families.structure import Layer, Mlps
from moeconv.plan.work import Experts, Linears, Work, planned_weight
from moeconv.weights.mlps import StoredMlps
from moeconv.weights.model import Model


def quantized_mlps(model: Model, mlps: Mlps, spelling: Spelling) -> StoredMlps:
    """One matrix per expert and projection, unless the spelling keeps them stacked."""
    form = replace(mlps, fused=mlps.fused if spelling.stacked else None, transposed=False)
    return _planned(model, form, spelling)


def decode_rest(model: Model, works: list[Work]) -> list[Work]:
    """Work that turns every quantized weight which `works` leave alone into BF16."""
    taken = {tensor.name for work in works for tensor in work.reads()}
    left = {
        name: weight
        for name, weight in model.weights.items()
        if weight.spelling and weight.parts["codes"].name not in taken
    }
    decoded: list[Work] = []
    for layer, routed in model.routed:
        if any([left.pop(name, None) for name in routed.all_weights()]):  # noqa: C419 (pops them all)
            decoded.append(Experts(layer, model.stored(routed), _original_mlps(model, layer, routed)))
    return decoded + [Linears((each,), (planned_weight(each.name, each.shape, None),)) for each in left.values()]


def _original_mlps(model: Model, layer: Layer, mlps: Mlps) -> StoredMlps:
    """BF16, laid out as the family's own releases are. Those store MTP layers per expert."""
    fused, block = model.family.fused, f"{layer.name}.{model.family.block}"
    if fused and (mlps.fused or not layer.draft):
        square = mlps.hidden in (mlps.intermediate, 2 * mlps.intermediate)
        transposed = fused.transposed and (fused.transposed_if_square or not square)
        mlps = replace(mlps, fused=(f"{block}.{fused.gate_up}", f"{block}.{fused.down}"), transposed=transposed)
    return _planned(model, mlps, None)


def _planned(model: Model, mlps: Mlps, spelling: Spelling | None) -> StoredMlps:
    weights: dict[str, StoredWeight] = {}
    for projection in mlps.projections:
        shape: tuple[int, ...] = mlps.shape(projection)
        if mlps.fused:
            rows = shape[0] if projection == "down" else shape[0] * (len(mlps.projections) - 1)
            shape = (mlps.count, shape[1], rows) if mlps.transposed else (mlps.count, rows, shape[1])
        weights |= {name: planned_weight(name, shape, spelling) for name in mlps.weights(projection)}
    return StoredMlps(mlps, model.family, model.activation, weights)
