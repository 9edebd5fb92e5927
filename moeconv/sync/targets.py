"""Finds what an update quantizes, from a plan or from a served checkpoint, and refuses what it cannot send."""

import math
from collections import defaultdict
from dataclasses import dataclass

from moeconv.dialects.spelling import spellings_of
from moeconv.dialects.stored import StoredWeight
from moeconv.errors import MoeconvError
from moeconv.families.family import Fused
from moeconv.numerics.formats import Coding, Format
from moeconv.plan.plan import Plan
from moeconv.plan.selection import list_units
from moeconv.plan.work import Experts, Linears
from moeconv.sync.encoding import has_narrow_block_scales, stored_dtypes
from moeconv.weights.mlps import StoredMlps
from moeconv.weights.model import Model
from moeconv.weights.packed import PackedMlps

_REMEDY = "Serve a checkpoint that `moeconv quantize` made from the unquantized model, and give that one."


@dataclass(frozen=True)
class Targets:
    mlps: dict[str, StoredMlps | PackedMlps]  # by module
    linears: list[tuple[StoredWeight, ...]]  # those that an engine fuses stand together

    @property
    def formats(self) -> set[Format]:
        formats = [target.format for target in self.mlps.values()] + [weights[0].format for weights in self.linears]
        return {fmt for fmt in formats if fmt}

    def canonical_weights(self) -> list[StoredWeight]:
        """The weights that are sent as a checkpoint stores them, and not packed."""
        stored = [target for target in self.mlps.values() if isinstance(target, StoredMlps)]
        return [weight for weights in (*map(weights_of, stored), *self.linears) for weight in weights]


def weights_of(stored: StoredMlps) -> list[StoredWeight]:
    return [weight for stack in stored.stacks for weight in stored.of(stack)]


def planned_targets(plan: Plan) -> Targets:
    targets = Targets({}, [])
    for work in plan.works:
        if isinstance(work, Experts) and isinstance(work.target, StoredMlps) and work.target.format:
            targets.mlps[work.source.mlps.module] = work.target
        elif isinstance(work, Linears) and work.targets[0].format:
            targets.linears.append(work.targets)
    return targets


def served_targets(model: Model) -> Targets:
    if model.declaration and model.declaration.is_rotated:
        raise MoeconvError(f"The served weights are rotated by a transform_config, and a trainer's are not. {_REMEDY}")
    model.require_understood()
    targets = Targets({}, [])
    remaining = {name: weight for name, weight in model.weights.items() if weight.spelling}
    for unit in list_units(model):
        by_coding: dict[Coding, list[StoredWeight]] = defaultdict(list)
        for name in unit.weights:
            if (weight := remaining.pop(name, None)) and weight.format:
                by_coding[weight.format.coding].append(weight)
        is_uniform = [len(weights) for weights in by_coding.values()] == [len(unit.weights)]
        if unit.mlps and is_uniform:
            targets.mlps[unit.mlps.module] = model.stored(unit.mlps)
        elif unit.mlps and unit.mlps.role == "routed" and by_coding:
            raise MoeconvError(f"The projections of {unit.mlps.module} are stored in different formats. {_REMEDY}")
        else:
            targets.linears.extend(tuple(weights) for weights in by_coding.values())
    targets.linears.extend((weight,) for weight in remaining.values())
    return targets


def why_powers_of_two(model: Model, targets: Targets) -> str | None:
    """The reason why the served checkpoint can take no other float32 block scales, if it has one."""
    config = model.declaration.config if model.declaration else {}
    for fmt in targets.formats:
        for spelling in spellings_of(fmt):
            for key, value in spelling.power_of_two_config.items():
                if str(config.get(key)).lower() == value:
                    return f"its config has {key}: {value}"
    if has_narrow_block_scales(targets.canonical_weights()):
        return "it stores its block scales in fewer than 32 bits"
    return None


def require_sendable(targets: Targets) -> None:
    for weight in targets.canonical_weights():
        if "F16" in stored_dtypes([weight], "block_scales") | stored_dtypes([weight], "global_scale"):
            raise MoeconvError(f"The scales of {weight.name} are FP16, which new scales may not fit. {_REMEDY}")
    for weights in targets.linears:
        if len(weights[0].shape) != 2:
            raise MoeconvError(f"{weights[0].name} is quantized, and is neither a matrix nor experts. {_REMEDY}")
    for target in targets.mlps.values():
        if isinstance(target, StoredMlps) and target.mlps.fused and (obstacle := _stacking_obstacle(target)):
            raise MoeconvError(f"The stacked experts of {target.mlps.module} {obstacle}. {_REMEDY}")


def _stacking_obstacle(stored: StoredMlps) -> str | None:
    """An update quantizes each expert's gate, up and down as `[out, in]` matrices, and stacks them afterwards."""
    assert stored.format is not None
    mlps, block = stored.mlps, stored.format.coding.block
    if mlps.transposed and len(set(block)) > 1:
        return "are transposed, so their blocks run along the outputs"
    if block and block[0] > 1 and "gate" in mlps.projections:
        interleaved = (stored.family.fused or Fused()).interleaved
        if interleaved or mlps.intermediate % block[0]:
            return "have blocks that hold rows of both gate and up"
    for weight in weights_of(stored):
        if "global_scale" in weight.parts and math.prod(weight.parts["global_scale"].shape) != mlps.count:
            return "share one scale"
    return None
