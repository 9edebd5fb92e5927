"""Recognises a trainer's expert tensors, per expert or fused, and turns them into `[E, out, in]` stacks."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.families import fusing
from moeconv.families.family import Family, Fused
from moeconv.families.structure import Layer, Mlps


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


def slots_of(family: Family, layer: Layer, mlps: Mlps) -> dict[str, Slot]:
    slots = {
        f"{module}.weight": Slot(mlps.module, projection, expert)
        for projection in mlps.projections
        for expert, module in enumerate(mlps.modules(projection))
    }
    if mlps.role == "routed":
        # In memory, transformers fuses every family's experts, and often calls the block `mlp`.
        names = {"up": ["experts.gate_up_proj", "experts.up_proj"], "down": ["experts.down_proj"]}
        if family.fused:
            names = {"up": [*names["up"], family.fused.gate_up], "down": [*names["down"], family.fused.down]}
        for block in (family.block, "mlp"):
            for projection, tails in names.items():
                for name in (f"{layer.name}.{block}.{tail}" for tail in tails):
                    slots[name] = Slot(mlps.module, projection)
                    slots[f"{name}_bias"] = Slot(mlps.module, projection, bias=True)
    return slots


class Orienter:
    """A square fused tensor may be either way round. Its partner never is, so it waits for that."""

    def __init__(self, family: Family) -> None:
        self._fused = family.fused or Fused()
        self._transposed: dict[str, bool] = {}
        self.waiting: dict[str, tuple[str, Slot, Tensor]] = {}

    def arrivals(self, name: str, slot: Slot, tensor: Tensor, mlps: Mlps) -> Iterator[Arrival]:
        rows, columns = mlps.shape(slot.projection)
        if slot.expert is not None:
            require_shape(name, tensor, [(rows, columns)])
            yield Arrival(name, slot.expert, {slot.projection: tensor[None]})
            return
        rows *= len(mlps.projections) - 1 if slot.projection == "up" else 1
        if slot.bias:
            require_shape(name, tensor, [(mlps.count, rows)])
            yield self._split(name, slot, tensor, mlps)
            return
        require_shape(name, tensor, [(mlps.count, rows, columns), (mlps.count, columns, rows)])
        if rows != columns:
            self._transposed[slot.module] = tensor.shape[1] != rows
        elif len(mlps.projections) == 2:  # without a gate both are square
            self._transposed[slot.module] = self._fused.transposed
        if slot.module not in self._transposed:
            self.waiting[slot.module] = name, slot, tensor.clone()  # the trainer may reuse its buffer
            return
        for each, its_slot, values in filter(None, ((name, slot, tensor), self.waiting.pop(slot.module, None))):
            yield self._split(each, its_slot, values.mT if self._transposed[slot.module] else values, mlps)

    def _split(self, name: str, slot: Slot, values: Tensor, mlps: Mlps) -> Arrival:
        if slot.projection == "down" or "gate" not in mlps.projections:
            return Arrival(name, 0, {slot.projection: values})
        halves = fusing.half_rows(self._fused, mlps.intermediate)
        return Arrival(name, 0, {projection: values[:, rows] for projection, rows in halves.items()})


def require_shape(name: str, tensor: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if tensor.shape not in shapes or not tensor.is_floating_point() or tensor.itemsize == 1:
        raise MoeconvError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, and the model has unquantized {list(shapes[0])}. "
            "Gather the whole tensor before passing it."
        )
