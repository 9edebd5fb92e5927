"""What a checkpoint asks an engine to compute: each kind of weight, with its scheme, its widths and its function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from moeconv.models.activation import ActivationKind
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.families.family import Family, Role
from moeconv.models.model import Model

Part = Literal["experts", "shared_experts", "dense", "attention"]
PART_TITLES: dict[Part, str] = {
    "experts": "routed experts",
    "shared_experts": "shared experts",
    "dense": "dense MLPs",
    "attention": "attention",
}
UNQUANTIZED_LABEL = "bf16 none"
_PART_OF_ROLE: dict[Role, Part] = {"routed": "experts", "shared": "shared_experts", "dense": "dense"}


@dataclass(frozen=True)
class Use:
    part: Part
    scheme: StorageScheme | None
    activation: ActivationKind | None = None
    # A size of 0 is not known, and so fits every kernel.
    hidden: int = 0
    width: int = 0  # an MLP's intermediate size, or the other side of an attention matrix
    is_split: bool = True  # whether each rank multiplies a share of `width` columns
    module: str = field(default="", compare=False)  # an example

    @property
    def label(self) -> str:
        return self.scheme.label if self.scheme else UNQUANTIZED_LABEL


def routed_use(family: Family, scheme: StorageScheme) -> Use:
    """What is known of a family's routed experts without a checkpoint."""
    return Use("experts", scheme, family.activation.kind)


def uses_in(model: Model, scheme_of: Callable[[str], StorageScheme | None]) -> list[Use]:
    """The routed experts, the other MLPs and the quantized attention, without repeats.

    `scheme_of` takes the name of a weight. It may describe the model itself, or an output that is planned from it.
    """
    uses = []
    for layer in model.layers:
        for mlp in layer.mlps:
            scheme = scheme_of(mlp.weights("up", range(1))[0])
            if scheme or not layer.is_mtp:  # MTP layers are built only on request
                part = _PART_OF_ROLE[mlp.role]
                uses.append(Use(part, scheme, mlp.activation.kind, mlp.hidden, mlp.intermediate, module=mlp.module))
        for names in layer.attention:
            scheme = scheme_of(names[0])
            if scheme and all(len(model.weights[name].shape) == 2 for name in names):
                uses.append(_attention_use(model, names, scheme))
    return list(dict.fromkeys(uses))


def _attention_use(model: Model, names: Sequence[str], scheme: StorageScheme) -> Use:
    first = model.weights[names[0]]
    rows, columns = sum(model.weights[name].shape[0] for name in names), first.shape[1]
    output_projection = model.family.attention[-1][0].rpartition(".")[2]
    if first.module.endswith(f".{output_projection}"):
        return Use("attention", scheme, hidden=rows, width=columns, module=first.module)
    return Use("attention", scheme, hidden=columns, width=rows, is_split=False, module=first.module)
