"""A model's layers, with the names and sizes of their experts and linears."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moeconv.models.activation import Activation
from moeconv.models.families.family import Family, Role, Stacking

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class MlpSpec:
    """The names and sizes of a layer's routed experts, or of one MLP: a shared expert, or a dense layer's."""

    role: Role
    module: str  # such as model.layers.3.mlp.experts
    projections: Mapping[str, str]  # from `gate`, `up` and `down` to the last names of their modules
    count: int  # of experts; 1 for a single MLP
    hidden: int
    intermediate: int
    # If the experts are stacked, the names of the tensors: gate_up and down, or gate, up and down.
    stacked: tuple[str, ...] | None = None
    transposed: bool = False  # whether the stacked tensors are `[experts, in, out]`
    stacking: Stacking = field(default_factory=Stacking)  # how the stacked tensors are laid out
    activation: Activation = field(default_factory=Activation)  # it may differ from layer to layer
    # The weight of the norm that bounds the input, before any latent projection. There are several where it is not
    # known which one does, and none where no norm does.
    norms: tuple[str, ...] = ()
    # A second set of routed experts is stored under the first set's module, and numbered on from it.
    stored_under: str | None = None
    first_number: int = 0

    @property
    def joins_gate_and_up(self) -> bool:
        """Whether one stacked tensor holds both."""
        return self.stacked is not None and len(self.stacked) < len(self.projections)

    @property
    def stored_projections(self) -> list[str]:
        """The projections that are stored apart. Where gate and up are joined, `up` stands for both."""
        return ["up", "down"] if self.joins_gate_and_up else list(self.projections)

    def is_transposed(self, projection: str) -> bool:
        if self.stacked and self.stacking.flat:
            return projection == "down"
        return self.transposed

    def stack_shape(self, projection: str) -> tuple[int, int, int]:
        """The shape of the stack that holds this projection, with the experts first even if it is flat."""
        rows, columns = self.shape(projection)
        if self.joins_gate_and_up and projection != "down":
            rows *= 2
        if self.is_transposed(projection):
            return self.count, columns, rows
        return self.count, rows, columns

    def stored_shape(self, projection: str) -> tuple[int, ...]:
        """The shape of each unquantized weight that holds this projection."""
        if not self.stacked:
            return self.shape(projection)
        count, rows, columns = self.stack_shape(projection)
        return (count * rows, columns) if self.stacking.flat else (count, rows, columns)

    def stacked_as(self, family: Family, layer: str, stacking: Stacking, transposed: bool) -> "MlpSpec":
        """The same experts in stacks of this layout, in the layer of this name."""
        names = tuple(family.in_block(layer, name) for name in stacking.names)
        return replace(self, stacked=names, stacking=stacking, transposed=transposed)

    def modules(self, projection: str, experts: range | None = None) -> list[str]:
        """The module of this projection in each expert, as a per-expert checkpoint names it."""
        last_name = self.projections[projection]
        if self.role != "routed":
            return [f"{self.module}.{last_name}"]
        parent = self.stored_under or self.module
        return [f"{parent}.{self.first_number + expert}.{last_name}" for expert in experts or range(self.count)]

    def first_module(self, projection: str) -> str:
        return self.modules(projection, range(1))[0]

    def weights(self, projection: str, experts: range | None = None) -> list[str]:
        """The names of the weights that hold this projection. A stacked weight holds it for every expert."""
        if self.stacked:
            return [self.stacked[{"gate": 0, "up": -2, "down": -1}[projection]]]
        return [f"{module}.weight" for module in self.modules(projection, experts)]

    def all_weights(self) -> list[str]:
        names = (name for projection in self.projections for name in self.weights(projection))
        return list(dict.fromkeys(names))

    @property
    def expert_bytes(self) -> int:
        """The size of one expert in BF16."""
        return 2 * len(self.projections) * self.hidden * self.intermediate

    def groups(self, most_bytes: int) -> list[range]:
        """Divide the experts into groups of at most this size in BF16.

        The groups are equal if that costs less than half their size, because a kernel compiles anew for each size.
        """
        largest = max(most_bytes // self.expert_bytes, 1)
        size = largest
        for candidate in range(min(largest, self.count), largest // 2, -1):
            if self.count % candidate == 0:
                size = candidate
                break
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def shape(self, projection: str) -> tuple[int, int]:
        """One matrix's rows and columns: `[out, in]`."""
        if projection == "down":
            return self.hidden, self.intermediate
        return self.intermediate, self.hidden


@dataclass(frozen=True)
class Layer:
    name: str  # such as model.layers.3
    index: int
    is_mtp: bool  # a multi-token prediction layer, which only speculative decoding uses
    mlps: tuple[MlpSpec, ...]
    attention: tuple[tuple[str, ...], ...]  # each inner tuple names weights that the engines fuse

    @property
    def routed(self) -> MlpSpec | None:
        """The routed experts that text goes through. `mlps` may hold a second set, for images."""
        return next((mlp for mlp in self.mlps if mlp.role == "routed"), None)
