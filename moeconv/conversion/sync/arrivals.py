"""Recognises a trainer's expert tensors, per expert or fused, and turns them into `[E, out, in]` stacks."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.models import stacking
from moeconv.models.families.family import Family, Stacking
from moeconv.models.families.structure import Layer, MlpSpec


@dataclass(frozen=True)
class Slot:
    """What a name holds. `up` stands for gate too when the tensor is fused."""

    module: str
    projection: str
    expert: int | None = None  # None when fused
    bias: bool = False


@dataclass(frozen=True)
class Arrival:
    name: str
    first: int  # expert
    stacks: dict[str, Tensor]


def slots_of(family: Family, layer: Layer, mlp: MlpSpec) -> dict[str, Slot]:
    slots = {
        f"{module}.weight": Slot(mlp.module, projection, expert)
        for projection in mlp.projections
        for expert, module in enumerate(mlp.modules(projection))
    }
    if mlp.role == "routed":
        # In memory, transformers fuses every family's experts, and often calls the block `mlp`.
        names = {"up": ["experts.gate_up_proj", "experts.up_proj"], "down": ["experts.down_proj"]}
        if family.stacked:
            names = {"up": [*names["up"], family.stacked.gate_up], "down": [*names["down"], family.stacked.down]}
        for block in (family.block, "mlp"):
            for projection, tails in names.items():
                for name in (f"{layer.name}.{block}.{tail}" for tail in tails):
                    slots[name] = Slot(mlp.module, projection)
                    slots[f"{name}_bias"] = Slot(mlp.module, projection, bias=True)
    return slots


class Orienter:
    """A square fused tensor may be either way round. Its partner never is, so it waits for that."""

    def __init__(self, family: Family) -> None:
        self._fused = family.stacked or Stacking()
        self._transposed: dict[str, bool] = {}
        self.waiting: dict[str, tuple[str, Slot, Tensor]] = {}

    def arrivals(self, name: str, slot: Slot, tensor: Tensor, mlp: MlpSpec) -> Iterator[Arrival]:
        rows, columns = mlp.shape(slot.projection)
        if slot.expert is not None:
            require_shape(name, tensor, [(rows, columns)])
            yield Arrival(name, slot.expert, {slot.projection: tensor[None]})
            return
        rows *= len(mlp.projections) - 1 if slot.projection == "up" else 1
        if slot.bias:
            require_shape(name, tensor, [(mlp.count, rows)])
            yield self._split(name, slot, tensor, mlp)
            return
        require_shape(name, tensor, [(mlp.count, rows, columns), (mlp.count, columns, rows)])
        if rows != columns:
            self._transposed[slot.module] = tensor.shape[1] != rows
        elif len(mlp.projections) == 2:  # without a gate both are square
            self._transposed[slot.module] = self._fused.transposed
        if slot.module not in self._transposed:
            self.waiting[slot.module] = name, slot, tensor.clone()  # the trainer may reuse its buffer
            return
        for each, its_slot, values in filter(None, ((name, slot, tensor), self.waiting.pop(slot.module, None))):
            yield self._split(each, its_slot, values.mT if self._transposed[slot.module] else values, mlp)

    def _split(self, name: str, slot: Slot, values: Tensor, mlp: MlpSpec) -> Arrival:
        if slot.projection == "down" or "gate" not in mlp.projections:
            return Arrival(name, 0, {slot.projection: values})
        halves = stacking.half_rows(self._fused, mlp.intermediate)
        return Arrival(name, 0, {projection: values[:, rows] for projection, rows in halves.items()})


def require_shape(name: str, tensor: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if tensor.shape not in shapes or not tensor.is_floating_point() or tensor.itemsize == 1:
        raise MoeconvError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, and the model has unquantized {list(shapes[0])}. "
            "Gather the whole tensor before passing it."
        )
