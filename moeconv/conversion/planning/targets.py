"""The names and shapes under which a layer's experts are written."""

from dataclasses import replace

from moeconv.conversion.planning.work import ExpertsWork, LinearsWork, TableWork, Work, planned_weight
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp, stacks_any_scheme


def quantized_mlp(model: Model, mlp: MlpSpec, scheme: StorageScheme) -> StoredMlp:
    """One matrix for each expert and projection, unless the scheme or the family keeps the experts stacked."""
    stacking = model.family.stacked
    if mlp.role == "routed" and stacking and (scheme.own_stack or stacks_any_scheme(stacking)):
        layer = next(layer for layer in model.layers if any(other is mlp for other in layer.mlps))
        return _planned_mlp(
            model, mlp.stacked_as(model.family, layer.name, stacking, transposed=False), scheme, model.stored(mlp)
        )
    form = replace(mlp, stacked=mlp.stacked if scheme.stacked else None, transposed=False)
    return _planned_mlp(model, form, scheme, model.stored(mlp))


def chunked_weights(model: Model) -> list[str]:
    return [name for name, weight in model.weights.items() if weight.scheme and weight.scheme.chunked]


def decode_tables(model: Model) -> list[Work]:
    tables = (weight for weight in model.weights.values() if weight.is_table)
    return [TableWork((table,), (planned_weight(table.name, table.shape, None),)) for table in tables]


def decode_rest(model: Model, works: list[Work]) -> list[Work]:
    """The works that decode to BF16 every quantized weight that `works` leave alone, except for lookup tables."""
    taken = {tensor.name for work in works for tensor in work.reads()}
    remaining = {
        name: weight
        for name, weight in model.weights.items()
        if weight.scheme and not weight.is_table and weight.parts["codes"].name not in taken
    }
    decoding: list[Work] = []
    for layer, routed in model.routed:
        quantized = [name for name in routed.all_weights() if name in remaining]
        if quantized:
            decoding.append(ExpertsWork(layer, model.stored(routed), _released_form(model, layer, routed)))
        for name in quantized:
            del remaining[name]
    for weight in remaining.values():
        decoding.append(LinearsWork((weight,), (planned_weight(weight.name, weight.shape, None),)))
    return decoding


def _released_form(model: Model, layer: Layer, mlp: MlpSpec) -> StoredMlp:
    """BF16, laid out as the family's own releases are. Even stacked ones store their MTP layers per expert."""
    stacking = model.family.stacked
    if stacking and (mlp.stacked or not layer.is_mtp):
        has_square_tensor = mlp.hidden in (mlp.intermediate, 2 * mlp.intermediate)
        transposed = stacking.transposed and (stacking.transposed_if_square or not has_square_tensor)
        mlp = mlp.stacked_as(model.family, layer.name, stacking, transposed)
    return _planned_mlp(model, mlp, None)


def _planned_mlp(
    model: Model, mlp: MlpSpec, scheme: StorageScheme | None, source: StoredMlp | None = None
) -> StoredMlp:
    weights = {}
    for projection in mlp.projections:
        shape = mlp.stored_shape(projection)
        source_weight = source.of(projection, range(1))[0] if source else None
        for name in mlp.weights(projection):
            weights[name] = planned_weight(name, shape, scheme, source=source_weight)
    return StoredMlp(mlp, model.family, weights)
