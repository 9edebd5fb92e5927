"""The form in which a layer's experts are written."""

from dataclasses import replace

from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, Work, planned_weight
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp


def quantized_mlps(model: Model, mlp: MlpSpec, scheme: StorageScheme) -> StoredMlp:
    """One matrix per expert and projection, unless the spelling keeps them stacked."""
    form = replace(mlp, stacked=mlp.stacked if scheme.stacked else None, transposed=False)
    return _planned(model, form, scheme)


def decode_rest(model: Model, works: list[Work]) -> list[Work]:
    """Work that turns every quantized weight which `works` leave alone into BF16."""
    taken = {tensor.name for work in works for tensor in work.reads()}
    left = {
        name: weight
        for name, weight in model.weights.items()
        if weight.scheme and weight.parts["codes"].name not in taken
    }
    decoded: list[Work] = []
    for layer, routed in model.routed:
        if any([left.pop(name, None) for name in routed.all_weights()]):  # noqa: C419 (pops them all)
            decoded.append(ExpertsWork(layer, model.stored(routed), _original_mlps(model, layer, routed)))
    return decoded + [LinearsWork((each,), (planned_weight(each.name, each.shape, None),)) for each in left.values()]


def _original_mlps(model: Model, layer: Layer, mlp: MlpSpec) -> StoredMlp:
    """BF16, laid out as the family's own releases are. Those store MTP layers per expert."""
    fused, block = model.family.stacked, f"{layer.name}.{model.family.block}"
    if fused and (mlp.stacked or not layer.is_mtp):
        square = mlp.hidden in (mlp.intermediate, 2 * mlp.intermediate)
        transposed = fused.transposed and (fused.transposed_if_square or not square)
        mlp = replace(mlp, stacked=(f"{block}.{fused.gate_up}", f"{block}.{fused.down}"), transposed=transposed)
    return _planned(model, mlp, None)


def _planned(model: Model, mlp: MlpSpec, scheme: StorageScheme | None) -> StoredMlp:
    weights: dict[str, StoredWeight] = {}
    for projection in mlp.projections:
        shape: tuple[int, ...] = mlp.shape(projection)
        if mlp.stacked:
            rows = shape[0] if projection == "down" else shape[0] * (len(mlp.projections) - 1)
            shape = (mlp.count, shape[1], rows) if mlp.transposed else (mlp.count, rows, shape[1])
        weights |= {name: planned_weight(name, shape, scheme) for name in mlp.weights(projection)}
    return StoredMlp(mlp, model.family, model.activation, weights)
