"""Recognises a trainer's expert tensors, per expert or stacked, and turns them into `[E, out, in]` stacks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.models import stacking
from moeconv.models.families.family import Family, Stacking
from moeconv.models.families.structure import Layer, MlpSpec


@dataclass(frozen=True)
class Slot:
    """What a trainer's tensor holds, as far as its name tells."""

    module: str
    projection: str  # a stacked `up` holds gate too, unless `stacking` has a tensor for gate
    expert: int | None = None  # None if all experts are stacked
    is_bias: bool = False
    stacking: Stacking = field(default_factory=Stacking)  # of a stacked tensor


@dataclass(frozen=True)
class Arrival:
    """One of a trainer's tensors, as stacks of consecutive experts."""

    name: str  # the trainer's
    first_expert: int
    stacks: dict[str, Tensor]  # by projection; for a linear, by its own name


@dataclass(frozen=True)
class _StackedTensor:
    name: str
    slot: Slot
    values: Tensor


def slots_of(family: Family, layer: Layer, spec: MlpSpec) -> dict[str, Slot]:
    """Return a slot for every name under which a trainer may hold this MLP's weights and biases."""
    slots = {}
    for projection in spec.projections:
        for expert, module in enumerate(spec.modules(projection)):
            slots[f"{module}.weight"] = Slot(spec.module, projection, expert)
    if spec.role != "routed":
        return slots

    # In memory, transformers stacks every family's experts in halves, and often calls the block `mlp`.
    # Where a family's own names are the same, its own layout holds.
    for form in (Stacking(gate_up="experts.up_proj"), Stacking(), family.stacked or Stacking()):
        for projection, suffix in zip(("down", "up", "gate"), reversed(form.names), strict=False):
            for name in (family.in_block(layer.name, suffix), f"{layer.name}.mlp.{suffix}"):
                slots[name] = Slot(spec.module, projection, stacking=form)
                slots[f"{name}_bias"] = Slot(spec.module, projection, is_bias=True, stacking=form)
    return slots


class Orienter:
    """Turns tensors into arrivals, transposing the stacked ones that a trainer holds as `[E, in, out]`.

    A square tensor's shape does not show which way round it is. It waits for its layer's other tensor, whose does.
    """

    def __init__(self, family: Family) -> None:
        self._stacking = family.stacked or Stacking()
        self._is_transposed: dict[str, bool] = {}  # by module
        self._waiting: dict[str, _StackedTensor] = {}  # by module

    def arrivals(self, name: str, slot: Slot, tensor: Tensor, spec: MlpSpec) -> Iterator[Arrival]:
        """Yield nothing if the tensor must wait. Otherwise yield it, and then any tensor that waited for it."""
        rows, columns = spec.shape(slot.projection)
        if slot.expert is not None:
            require_shape(name, tensor, [(rows, columns)])
            yield Arrival(name, slot.expert, {slot.projection: tensor[None]})
            return

        if slot.stacking.flat:
            require_shape(name, tensor, [(spec.count * spec.intermediate, spec.hidden)])
            stack = tensor.unflatten(0, (spec.count, -1))
            yield Arrival(name, 0, {slot.projection: stack.mT if slot.projection == "down" else stack})
            return

        has_halves = _has_halves(slot, spec)
        if has_halves and slot.projection == "up":
            rows *= 2
        stacked = _StackedTensor(name, slot, tensor)
        if slot.is_bias:
            require_shape(name, tensor, [(spec.count, rows)])
            yield self._split(stacked, spec, is_transposed=False)
            return

        require_shape(name, tensor, [(spec.count, rows, columns), (spec.count, columns, rows)])
        if rows != columns:
            self._is_transposed[slot.module] = tensor.shape[1] != rows
        elif not has_halves:  # every tensor is square then, so only the family can tell
            self._is_transposed[slot.module] = self._stacking.transposed
        if slot.module not in self._is_transposed:
            # This is a copy, because the trainer may reuse its buffer.
            self._waiting[slot.module] = replace(stacked, values=tensor.clone())
            return

        is_transposed = self._is_transposed[slot.module]
        yield self._split(stacked, spec, is_transposed=is_transposed)
        if slot.module in self._waiting:
            yield self._split(self._waiting.pop(slot.module), spec, is_transposed=is_transposed)

    def waiting_names(self) -> list[str]:
        return [stacked.name for stacked in self._waiting.values()]

    def _split(self, stacked: _StackedTensor, spec: MlpSpec, *, is_transposed: bool) -> Arrival:
        values = stacked.values.mT if is_transposed else stacked.values
        if stacked.slot.projection == "up" and _has_halves(stacked.slot, spec):
            halves = stacking.half_rows(stacked.slot.stacking, spec.intermediate)
            stacks = {projection: values[:, rows] for projection, rows in halves.items()}
        else:
            stacks = {stacked.slot.projection: values}
        return Arrival(stacked.name, first_expert=0, stacks=stacks)


def _has_halves(slot: Slot, spec: MlpSpec) -> bool:
    """Whether the stacks of which this is one hold gate and up in one tensor."""
    return "gate" in spec.projections and slot.stacking.gate is None


def require_shape(name: str, tensor: Tensor, shapes: list[tuple[int, ...]]) -> None:
    """Raise unless the tensor is unquantized, and has one of these shapes."""
    if tensor.shape not in shapes or not tensor.is_floating_point() or tensor.itemsize == 1:
        raise MoeconvError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, and the model has unquantized {list(shapes[0])}. "
            "Gather the whole tensor before passing it."
        )
