"""Finds what an update quantizes, from a plan or from a served checkpoint, and refuses what it cannot send."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.sync.encoding import has_narrow_block_scales, stored_dtypes
from moeconv.errors import MoeconvError
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.packing import Packing
from moeconv.models.dialects.registry import WRITTEN_DIALECTS
from moeconv.models.dialects.scheme import GROUP_INDEX, schemes_of
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.formats import Coding, Format

_REMEDY = "Serve a checkpoint that `moeconv quantize` made from the unquantized model, and give that one."


@dataclass(frozen=True)
class MlpTarget:
    """The form in which the engine takes one layer's routed experts, or a single MLP."""

    canonical: StoredMlp
    packing: Packing | None = None  # None if they are sent as a checkpoint stores them

    def weights(self) -> list[StoredWeight]:
        return [weight for stack in self.canonical.stacks for weight in self.canonical.of(stack)]


@dataclass(frozen=True)
class Targets:
    """Everything that an update quantizes or packs. The other tensors pass through."""

    mlps: dict[str, MlpTarget]  # by module
    linears: list[tuple[StoredWeight, ...]]  # each tuple holds the linears that an engine fuses

    @property
    def formats(self) -> set[Format]:
        formats = [target.canonical.format for target in self.mlps.values()]
        formats += [weights[0].format for weights in self.linears]
        return {fmt for fmt in formats if fmt}

    def unpacked_mlps(self) -> list[MlpTarget]:
        return [target for target in self.mlps.values() if target.packing is None]

    def unpacked_weights(self) -> list[StoredWeight]:
        """Return the weights that are sent as a checkpoint stores them."""
        weights = [weight for target in self.unpacked_mlps() for weight in target.weights()]
        for fused in self.linears:
            weights += fused
        return weights


def planned_targets(plan: Plan) -> Targets:
    targets = Targets(mlps={}, linears=[])
    for work in plan.works:
        for stored in work.target_mlps():
            if stored.format:
                targets.mlps[stored.spec.module] = MlpTarget(stored)
        for weights in work.target_linears():
            if weights[0].format:
                targets.linears.append(weights)
    return targets


def served_targets(model: Model, packed_layers: Mapping[str, PackedMlp]) -> Targets:
    if model.quantization and model.quantization.is_rotated:
        raise MoeconvError(
            f"The served weights are rotated, as by a transform_config, and a trainer's are not. {_REMEDY}"
        )
    model.require_understood()
    targets = Targets(mlps={}, linears=[])
    remaining = {name: weight for name, weight in model.weights.items() if weight.scheme}
    for fused in list_fused_modules(model):
        quantized = [remaining.pop(name) for name in fused.weights if name in remaining]
        groups = _group_by_coding(quantized)
        is_uniform = len(groups) == 1 and len(quantized) == len(fused.weights)
        if fused.spec and is_uniform:
            targets.mlps[fused.spec.module] = MlpTarget(model.stored(fused.spec))
        elif fused.spec and fused.spec.role == "routed" and quantized:
            raise MoeconvError(f"The projections of {fused.spec.module} are stored in different formats. {_REMEDY}")
        else:
            targets.linears.extend(groups)
    targets.linears.extend((weight,) for weight in remaining.values())
    for module, packed in packed_layers.items():
        targets.mlps[module] = MlpTarget(packed.canonical, packed.packing)
    return targets


def why_powers_of_two(model: Model, targets: Targets) -> str | None:
    """Return the reason why the served checkpoint's float32 block scales must be powers of two, if they must."""
    config = model.quantization.config if model.quantization else {}
    for fmt in targets.formats:
        for scheme in schemes_of(fmt):
            for key, value in scheme.power_of_two_config.items():
                if str(config.get(key)).lower() == value:
                    return f"its config has {key}: {value}"
    if has_narrow_block_scales(targets.unpacked_weights()):
        return "it stores its block scales in fewer than 32 bits"
    return None


def require_sendable(targets: Targets) -> None:
    """Raise if an update could not give some weight in the form that the engine holds."""
    for weight in targets.unpacked_weights():
        if weight.is_table or weight.chunks > 1 or (weight.scheme and weight.scheme.own_stack):
            raise MoeconvError(f"{weight.name} is quantized in a form of its release's own. {_REMEDY}")
        if "zero_points" in weight.parts:
            raise MoeconvError(f"{weight.name} has zero points, which moeconv does not choose. {_REMEDY}")
        if GROUP_INDEX in weight.parts or (weight.scheme and weight.scheme.has_a_byte_per_nibble):
            raise MoeconvError(f"{weight.name} is packed in a way that moeconv only reads. {_REMEDY}")
        if weight.scheme and weight.scheme.dialect not in WRITTEN_DIALECTS:
            raise MoeconvError(f"moeconv reads the dialect {weight.scheme.dialect}, but does not write it. {_REMEDY}")
        if "F16" in stored_dtypes([weight], "block_scales") | stored_dtypes([weight], "global_scale"):
            raise MoeconvError(f"The scales of {weight.name} are FP16, which new scales may not fit. {_REMEDY}")
    for weights in targets.linears:
        if len(weights[0].shape) != 2:
            raise MoeconvError(f"{weights[0].name} is quantized, and is neither a matrix nor experts. {_REMEDY}")
    for target in targets.unpacked_mlps():
        if obstacle := _stacking_obstacle(target):
            raise MoeconvError(f"The stacked experts of {target.canonical.spec.module} {obstacle}. {_REMEDY}")


def _group_by_coding(weights: list[StoredWeight]) -> list[tuple[StoredWeight, ...]]:
    groups: dict[Coding, list[StoredWeight]] = defaultdict(list)
    for weight in weights:
        if weight.format:
            groups[weight.format.coding].append(weight)
    return [tuple(group) for group in groups.values()]


def _stacking_obstacle(target: MlpTarget) -> str | None:
    """An update quantizes each expert's gate, up and down as `[out, in]` matrices, and stacks them afterwards."""
    stored = target.canonical
    spec = stored.spec
    if not spec.stacked or stored.format is None:
        return None
    block = stored.format.coding.block
    if block:
        height, width = block
        if spec.transposed and height != width:
            return "are transposed, so their blocks run along the outputs"
        if height > 1 and spec.joins_gate_and_up and (spec.stacking.interleaved or spec.intermediate % height != 0):
            return "have blocks that hold rows of both gate and up"
    for weight in target.weights():
        if "global_scale" in weight.parts and math.prod(weight.parts["global_scale"].shape) != spec.count:
            return "share one scale"
    return None
