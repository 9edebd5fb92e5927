"""Finds a model's layers, experts and linears among its weights' names and shapes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD, Family, Stacking
from moeconv.storage.limits import MAX_EXPERTS

Shapes = Mapping[str, tuple[int, ...]]
Role = Literal["routed", "shared", "dense"]
_LAYER = re.compile(r"((?:.*?\.)?layers\.(\d{1,9}))\.")
VISION = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+)\.")
_DRAFT = re.compile(r"(^|\.)mtp[._]")


@dataclass(frozen=True)
class MlpSpec:
    """A layer's routed experts, or a single MLP: its shared expert, or a dense layer's."""

    role: Role
    module: str  # such as model.layers.3.mlp.experts
    projections: Mapping[str, str]  # gate, up and down to their modules' last names
    count: int
    hidden: int
    intermediate: int
    stacked: tuple[str, str] | None = None  # the source's gate_up and down, if it stacks its experts
    transposed: bool = False

    def modules(self, projection: str, experts: range | None = None) -> list[str]:
        """The per-expert modules, which an output has whatever the source has."""
        if self.role != "routed":
            return [f"{self.module}.{self.projections[projection]}"]
        return [f"{self.module}.{at}.{self.projections[projection]}" for at in experts or range(self.count)]

    def weights(self, projection: str, experts: range | None = None) -> list[str]:
        """The source's weights that hold this projection."""
        if self.stacked:
            return [self.stacked[projection == "down"]]
        return [f"{module}.weight" for module in self.modules(projection, experts)]

    def all_weights(self) -> list[str]:
        return list(dict.fromkeys(name for projection in self.projections for name in self.weights(projection)))

    @property
    def expert_bytes(self) -> int:
        """In BF16."""
        return 2 * len(self.projections) * self.hidden * self.intermediate

    def groups(self, most_bytes: int) -> list[range]:
        """Of at most this size in BF16. Equal where they can be, since a kernel compiles anew for each size."""
        most = max(most_bytes // self.expert_bytes, 1)
        size = next((size for size in range(min(most, self.count), most // 2, -1) if self.count % size == 0), most)
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def shape(self, projection: str) -> tuple[int, int]:
        return (self.hidden, self.intermediate) if projection == "down" else (self.intermediate, self.hidden)


@dataclass(frozen=True)
class Layer:
    name: str  # such as model.layers.3
    index: int
    is_mtp: bool  # an MTP layer
    mlps: tuple[MlpSpec, ...]
    attention: tuple[tuple[str, ...], ...]  # weights that the engines fuse stand together

    @property
    def routed(self) -> MlpSpec | None:
        return next((mlp for mlp in self.mlps if mlp.role == "routed"), None)


def find_layers(family: Family, config: ModelConfig, shapes: Shapes) -> list[Layer]:
    by_layer: dict[tuple[str, int], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        if (match := _LAYER.match(name)) and not VISION.search(match[1]):
            by_layer[match[1], int(match[2])][name] = shape
    layers = [_layer(family, config, name, index, inside) for (name, index), inside in by_layer.items()]
    layers.sort(key=lambda layer: (layer.is_mtp, layer.index, layer.name))

    known = {name for layer in layers if layer.routed for name in _expert_tensors(family, layer.routed)}
    if stray := [name for name in shapes if ".experts." in name and name not in known]:
        raise Malformed(
            "expert-names",
            stray,
            f"{listing(stray)}: the family {family.name} has no such expert tensor, and moeconv does not guess. "
            "Check config.json's model_type and expert count, or describe the model in a file for --family.",
        )
    if not known:
        model_type = next(iter(config.model_types), "not given")
        raise MoeconvError(
            f"The model has no experts that moeconv can find (its model_type is {model_type}). If it is a "
            "Mixture-of-Experts model, describe it in a file and pass that with --family."
        )
    if absent := sorted(set(range(config.layers or 0)) - {layer.index for layer in layers if not layer.is_mtp}):
        raise Malformed(
            "tensor-missing",
            [f"layers.{index}" for index in absent],
            f"config.json gives {config.layers} layers, but layer {listing(absent)} has no tensors. "
            "Download the model again, or correct num_hidden_layers.",
        )
    return layers


def _expert_tensors(family: Family, routed: MlpSpec) -> list[str]:
    biases = [f"{name}_bias" for name in routed.stacked or () if family.stacked and family.stacked.biases]
    return routed.all_weights() + biases


def _layer(family: Family, config: ModelConfig, name: str, index: int, shapes: Shapes) -> Layer:
    block = f"{name}.{family.block}"
    singles: dict[Role, str] = {"shared": f"{block}.{family.shared}", "dense": f"{name}.{family.dense or family.block}"}
    mlps = [routed] if (routed := _routed(family, config, block, shapes)) else []
    for role, module in singles.items():
        if f"{module}.{family.up}.weight" in shapes:
            mlps.append(_separate(family, role, module, 1, shapes))
    together = ([f"{name}.{linear}.weight" for linear in group] for group in family.attention)
    attention = (tuple(weight for weight in group if len(shapes.get(weight, ())) == 2) for group in together)
    is_mtp = bool(_DRAFT.search(name)) or (config.layers is not None and index >= config.layers)
    return Layer(name, index, is_mtp, tuple(mlps), tuple(filter(None, attention)))


def _routed(family: Family, config: ModelConfig, block: str, shapes: Shapes) -> MlpSpec | None:
    module, router = f"{block}.experts", shapes.get(f"{block}.{family.router}.weight")
    # transformers can save any family that it knows as it holds it in memory: fused, under its own names.
    forms = [form for form in (family.stacked, family is not STANDARD and Stacking()) if form]
    pairs = [(f"{block}.{form.gate_up}", f"{block}.{form.down}") for form in forms]
    fused = next(
        (pair for pair in pairs if pair[0] in shapes or pair[1] in shapes), pairs[0] if family.stacked else None
    )
    numbered = re.compile(
        rf"{re.escape(module)}\.(\d{{1,9}})\.({'|'.join(map(re.escape, family.projections.values()))})\."
    )
    indices = [int(match[1]) for name in shapes if (match := numbered.match(name))]
    is_fused = bool(fused and any(name in shapes for name in fused))
    if not is_fused and not indices:
        others = any(name.startswith(f"{module}.") for name in shapes)
        if router is None or others or family is STANDARD:
            return None
    count = config.experts or (router[0] if router else max(indices, default=0) + 1)
    if count > MAX_EXPERTS:
        raise Malformed("over-limit", module, f"{module} has {count:,} experts, and the limit is {MAX_EXPERTS:,}.")
    if fused and not indices:
        return _fused(family, module, fused, config.experts, shapes)
    if family.stays_stacked:
        return None
    return _separate(family, "routed", module, count, shapes)


def _separate(family: Family, role: Role, module: str, count: int, shapes: Shapes) -> MlpSpec:
    names = MlpSpec(role, module, family.projections, count, 0, 0)
    _require(names.all_weights(), shapes)
    first = names.weights("up")[0]
    if len(shapes[first]) != 2 or 0 in shapes[first]:
        raise Malformed(
            "tensor-shape",
            first,
            f"{first} has the shape {list(shapes[first])}, which is no matrix. Save the model again.",
        )
    mlp = MlpSpec(role, module, family.projections, count, shapes[first][1], shapes[first][0])
    for projection in mlp.projections:
        for name in mlp.weights(projection):
            if shapes[name] != mlp.shape(projection):
                raise Malformed(
                    "tensor-shape",
                    name,
                    f"{name} has the shape {list(shapes[name])}, but {first} calls for "
                    f"{list(mlp.shape(projection))}. Download or save the model again.",
                )
    return mlp


def _fused(family: Family, module: str, names: tuple[str, str], count: int | None, shapes: Shapes) -> MlpSpec:
    _require(list(names), shapes)
    gate_up, down = (shapes[name] for name in names)
    halves = len(family.projections) - 1
    if len(gate_up) == len(down) == 3 and gate_up[0] == down[0] == (count or down[0]) and 0 not in down:
        # With two halves the two tensors are never both square, so at most one orientation fits.
        preferred = bool(family.stacked and family.stacked.transposed)
        for transposed in (preferred, not preferred):
            order = -1 if transposed else 1
            hidden, intermediate = down[1:][::order]
            if gate_up[1:][::order] == (halves * intermediate, hidden):
                mlp = MlpSpec("routed", module, family.projections, down[0], hidden, intermediate, names, transposed)
                _require_biases(family, mlp, shapes)
                return mlp
    raise Malformed(
        "tensor-shape",
        list(names),
        f"{names[0]} {list(gate_up)} and {names[1]} {list(down)} are not the fused weights of "
        f"{count or 'the same'} experts. Check config.json, or download the model again.",
    )


def _require_biases(family: Family, mlp: MlpSpec, shapes: Shapes) -> None:
    if family.stacked and family.stacked.biases and mlp.stacked:
        widths = (len(family.projections) - 1) * mlp.intermediate, mlp.hidden
        for name, width in zip(mlp.stacked, widths, strict=True):
            if shapes.get(f"{name}_bias") != (mlp.count, width):
                raise Malformed(
                    "tensor-missing",
                    f"{name}_bias",
                    f"{name}_bias is absent, or is not {[mlp.count, width]}. Download the model again.",
                )


def _require(names: list[str], shapes: Shapes) -> None:
    if absent := [name for name in names if name not in shapes]:
        raise Malformed(
            "expert-missing",
            absent,
            f"The expert tensor {listing(absent)} is absent. Download or save the model again.",
        )
