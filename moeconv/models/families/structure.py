"""Finds a model's layers, experts and linears among the names and shapes of its weights."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD, Family, Stacking
from moeconv.storage.limits import MAX_EXPERTS

Shapes = Mapping[str, tuple[int, ...]]
Role = Literal["routed", "shared", "dense"]


@dataclass(frozen=True)
class MlpSpec:
    """The names and sizes of a layer's routed experts, or of one MLP: a shared expert, or a dense layer's."""

    role: Role
    module: str  # such as model.layers.3.mlp.experts
    projections: Mapping[str, str]  # from `gate`, `up` and `down` to the last names of their modules
    count: int  # of experts; 1 for a single MLP
    hidden: int
    intermediate: int
    stacked: tuple[str, str] | None = None  # the names of the gate_up and down tensors, if the experts are stacked
    transposed: bool = False  # whether the stacked tensors are `[experts, in, out]`

    def modules(self, projection: str, experts: range | None = None) -> list[str]:
        """The module of this projection in each expert, as a per-expert checkpoint names it."""
        last_name = self.projections[projection]
        if self.role != "routed":
            return [f"{self.module}.{last_name}"]
        return [f"{self.module}.{expert}.{last_name}" for expert in experts or range(self.count)]

    def first_module(self, projection: str) -> str:
        return self.modules(projection, range(1))[0]

    def weights(self, projection: str, experts: range | None = None) -> list[str]:
        """The names of the weights that hold this projection. A stacked weight holds it for every expert."""
        if self.stacked:
            gate_up, down = self.stacked
            return [down if projection == "down" else gate_up]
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
        return next((mlp for mlp in self.mlps if mlp.role == "routed"), None)


def layer_pattern(family: Family) -> re.Pattern[str]:
    """Matches the start of a name that lies inside a layer. The groups are the layer's name and its index."""
    return re.compile(rf"((?:.*?\.)?{re.escape(family.layers)}\.(\d{{1,9}}))\.")


def find_layers(family: Family, config: ModelConfig, shapes: Shapes) -> list[Layer]:
    """The language model's layers in order, and then the MTP layers.

    Raises `Malformed` if a layer or an expert is incomplete, and `MoeconvError` if there are no experts.
    """
    pattern = layer_pattern(family)
    by_layer: dict[tuple[str, int], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        if match := pattern.match(name):
            by_layer[match[1], int(match[2])][name] = shape
    layers = [
        _read_layer(family, config, name, index, inside)
        for (name, index), inside in by_layer.items()
        if not family.is_in_tower(name)
    ]
    layers.sort(key=lambda layer: (layer.is_mtp, layer.index, layer.name))
    _require_experts(family, config, layers, shapes)
    _require_every_layer(family, config, layers)
    return layers


def _require_experts(family: Family, config: ModelConfig, layers: list[Layer], shapes: Shapes) -> None:
    recognized: set[str] = set()
    for layer in layers:
        if layer.routed:
            recognized.update(layer.routed.all_weights(), _bias_names(family, layer.routed))
    stray = [name for name in shapes if ".experts." in name and name not in recognized]
    if stray:
        raise Malformed(
            "expert-names",
            stray,
            f"{listing(stray)}: the family {family.name} has no such expert tensor, and moeconv does not guess. "
            "Check config.json's model_type and expert count, or describe the model in a file for --family.",
        )
    if not recognized:
        raise MoeconvError(
            f"The model has no experts that moeconv can find (its model_type is {config.model_type}). If it is a "
            "Mixture-of-Experts model, describe it in a file and pass that with --family."
        )


def _require_every_layer(family: Family, config: ModelConfig, layers: list[Layer]) -> None:
    present = {layer.index for layer in layers if not layer.is_mtp}
    absent = [index for index in range(config.layers or 0) if index not in present]
    if absent:
        raise Malformed(
            "tensor-missing",
            [f"{family.layers}.{index}" for index in absent],
            f"config.json gives {config.layers} layers, but layer {listing(absent)} has no tensors. "
            f"Download the model again, or correct {config.keys.layers[0]}.",
        )


def _bias_names(family: Family, routed: MlpSpec) -> list[str]:
    if routed.stacked and family.stacked and family.stacked.biases:
        return [f"{name}_bias" for name in routed.stacked]
    return []


def _read_layer(family: Family, config: ModelConfig, name: str, index: int, shapes: Shapes) -> Layer:
    block = f"{name}.{family.block}"
    mlps = []
    if routed := _find_routed_experts(family, config, block, shapes):
        mlps.append(routed)
    single_mlps: dict[Role, str] = {
        "shared": f"{block}.{family.shared}",
        "dense": f"{name}.{family.dense or family.block}",
    }
    for role, module in single_mlps.items():
        if f"{module}.{family.up}.weight" in shapes:
            mlps.append(_read_separate(family, role, module, 1, shapes))

    attention = []
    for linears in family.attention:
        weights = [f"{name}.{linear}.weight" for linear in linears]
        matrices = tuple(weight for weight in weights if len(shapes.get(weight, ())) == 2)
        if matrices:
            attention.append(matrices)

    # Some families store their MTP layers as further layers, past the number that the config gives.
    is_past_the_end = config.layers is not None and index >= config.layers
    is_mtp = family.is_in_mtp_module(name) or is_past_the_end
    return Layer(name, index, is_mtp, tuple(mlps), tuple(attention))


def _find_routed_experts(family: Family, config: ModelConfig, block: str, shapes: Shapes) -> MlpSpec | None:
    module = f"{block}.experts"
    router_shape = shapes.get(f"{block}.{family.router}.weight")
    stacked_names = _present_stacked_names(family, block, shapes)
    indices = _expert_indices(family, module, shapes)
    if not stacked_names and not indices:
        # A router with no expert tensor at all means that the experts were lost, which is reported below.
        has_other_tensors = any(name.startswith(f"{module}.") for name in shapes)
        if router_shape is None or has_other_tensors or family is STANDARD:
            return None
        if family.stacked:
            stacked_names = _stacked_names(family.stacked, block)

    count = config.experts or (router_shape[0] if router_shape else max(indices, default=0) + 1)
    if count > MAX_EXPERTS:
        raise Malformed("over-limit", module, f"{module} has {count:,} experts, and the limit is {MAX_EXPERTS:,}.")
    if stacked_names and not indices:
        return _read_stacked(family, module, stacked_names, config.experts, shapes)
    if family.stays_stacked:
        return None
    return _read_separate(family, "routed", module, count, shapes)


def _stacked_names(stacking: Stacking, block: str) -> tuple[str, str]:
    return f"{block}.{stacking.gate_up}", f"{block}.{stacking.down}"


def _present_stacked_names(family: Family, block: str, shapes: Shapes) -> tuple[str, str] | None:
    forms = [family.stacked] if family.stacked else []
    if family is not STANDARD:
        # transformers can save any family that it knows as it holds it in memory: stacked, under its own names.
        forms.append(Stacking())
    for form in forms:
        names = _stacked_names(form, block)
        if any(name in shapes for name in names):
            return names
    return None


def _expert_indices(family: Family, module: str, shapes: Shapes) -> list[int]:
    projections = "|".join(map(re.escape, family.projections.values()))
    pattern = re.compile(rf"{re.escape(module)}\.(\d{{1,9}})\.({projections})\.")
    return [int(match[1]) for match in map(pattern.match, shapes) if match]


def _read_separate(family: Family, role: Role, module: str, count: int, shapes: Shapes) -> MlpSpec:
    """Read an MLP, or experts, with one matrix for each expert and projection."""
    mlp = MlpSpec(role, module, family.projections, count, hidden=0, intermediate=0)
    _require_present(mlp.all_weights(), shapes)
    first = mlp.weights("up", range(1))[0]
    if len(shapes[first]) != 2 or 0 in shapes[first]:
        message = f"{first} has the shape {list(shapes[first])}, which is not that of a matrix. Save the model again."
        raise Malformed("tensor-shape", first, message)
    intermediate, hidden = shapes[first]
    mlp = replace(mlp, hidden=hidden, intermediate=intermediate)
    for projection in mlp.projections:
        expected = mlp.shape(projection)
        for name in mlp.weights(projection):
            if shapes[name] != expected:
                raise Malformed(
                    "tensor-shape",
                    name,
                    f"{name} has the shape {list(shapes[name])}, but {first} calls for {list(expected)}. "
                    "Download or save the model again.",
                )
    return mlp


def _read_stacked(family: Family, module: str, names: tuple[str, str], count: int | None, shapes: Shapes) -> MlpSpec:
    _require_present(list(names), shapes)
    gate_up, down = shapes[names[0]], shapes[names[1]]
    halves = len(family.projections) - 1
    are_stacks = len(gate_up) == len(down) == 3 and 0 not in down
    if are_stacks and gate_up[0] == down[0] == (count or down[0]):
        # With two halves, the tensors are never both square, so at most one orientation fits.
        usual = family.stacked is not None and family.stacked.transposed
        for transposed in (usual, not usual):
            hidden, intermediate = _matrix_shape(down, transposed)
            if _matrix_shape(gate_up, transposed) == (halves * intermediate, hidden):
                mlp = MlpSpec("routed", module, family.projections, down[0], hidden, intermediate, names, transposed)
                _require_biases(family, mlp, shapes)
                return mlp
    raise Malformed(
        "tensor-shape",
        list(names),
        f"{names[0]} {list(gate_up)} and {names[1]} {list(down)} are not the stacked weights of "
        f"{count or 'the same'} experts. Check config.json, or download the model again.",
    )


def _matrix_shape(stack_shape: tuple[int, ...], transposed: bool) -> tuple[int, int]:
    """The `[out, in]` shape of each matrix in a stack."""
    _, rows, columns = stack_shape
    return (columns, rows) if transposed else (rows, columns)


def _require_biases(family: Family, mlp: MlpSpec, shapes: Shapes) -> None:
    widths = (len(family.projections) - 1) * mlp.intermediate, mlp.hidden
    for name, width in zip(_bias_names(family, mlp), widths, strict=False):
        if shapes.get(name) != (mlp.count, width):
            message = f"{name} is absent, or is not {[mlp.count, width]}. Download the model again."
            raise Malformed("tensor-missing", name, message)


def _require_present(names: list[str], shapes: Shapes) -> None:
    absent = [name for name in names if name not in shapes]
    if absent:
        message = f"The expert tensor {listing(absent)} is absent. Download or save the model again."
        raise Malformed("expert-missing", absent, message)
