"""Finds what an update quantizes, from a plan or from a served checkpoint, and refuses what it cannot send."""

import math
from collections import defaultdict
from dataclasses import dataclass

from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork
from moeconv.conversion.sync.encoding import has_narrow_block_scales, stored_dtypes
from moeconv.errors import MoeconvError
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.models.dialects.scheme import schemes_of
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Stacking
from moeconv.models.fused_modules import list_fused_modules
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.formats import Coding, Format

_REMEDY = "Serve a checkpoint that `moeconv quantize` made from the unquantized model, and give that one."


@dataclass(frozen=True)
class Targets:
    mlps: dict[str, StoredMlp | PackedMlp]  # by module
    linears: list[tuple[StoredWeight, ...]]  # those that an engine fuses stand together

    @property
    def formats(self) -> set[Format]:
        formats = [target.format for target in self.mlps.values()] + [weights[0].format for weights in self.linears]
        return {fmt for fmt in formats if fmt}

    def canonical_weights(self) -> list[StoredWeight]:
        """The weights that are sent as a checkpoint stores them, and not packed."""
        stored = [target for target in self.mlps.values() if isinstance(target, StoredMlp)]
        return [weight for weights in (*map(weights_of, stored), *self.linears) for weight in weights]


def weights_of(stored: StoredMlp) -> list[StoredWeight]:
    return [weight for stack in stored.stacks for weight in stored.of(stack)]


def planned_targets(plan: Plan) -> Targets:
    targets = Targets({}, [])
    for work in plan.works:
        if isinstance(work, ExpertsWork) and isinstance(work.target, StoredMlp) and work.target.format:
            targets.mlps[work.source.spec.module] = work.target
        elif isinstance(work, LinearsWork) and work.targets[0].format:
            targets.linears.append(work.targets)
    return targets


def served_targets(model: Model) -> Targets:
    if model.quantization and model.quantization.is_rotated:
        raise MoeconvError(f"The served weights are rotated by a transform_config, and a trainer's are not. {_REMEDY}")
    model.require_understood()
    targets = Targets({}, [])
    remaining = {name: weight for name, weight in model.weights.items() if weight.scheme}
    for unit in list_fused_modules(model):
        by_coding: dict[Coding, list[StoredWeight]] = defaultdict(list)
        for name in unit.weights:
            if (weight := remaining.pop(name, None)) and weight.format:
                by_coding[weight.format.coding].append(weight)
        is_uniform = [len(weights) for weights in by_coding.values()] == [len(unit.weights)]
        if unit.spec and is_uniform:
            targets.mlps[unit.spec.module] = model.stored(unit.spec)
        elif unit.spec and unit.spec.role == "routed" and by_coding:
            raise MoeconvError(f"The projections of {unit.spec.module} are stored in different formats. {_REMEDY}")
        else:
            targets.linears.extend(tuple(weights) for weights in by_coding.values())
    targets.linears.extend((weight,) for weight in remaining.values())
    return targets


def why_powers_of_two(model: Model, targets: Targets) -> str | None:
    """The reason why the served checkpoint can take no other float32 block scales, if it has one."""
    config = model.quantization.config if model.quantization else {}
    for fmt in targets.formats:
        for scheme in schemes_of(fmt):
            for key, value in scheme.power_of_two_config.items():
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
        if isinstance(target, StoredMlp) and target.spec.stacked and (obstacle := _stacking_obstacle(target)):
            raise MoeconvError(f"The stacked experts of {target.spec.module} {obstacle}. {_REMEDY}")


def _stacking_obstacle(stored: StoredMlp) -> str | None:
    """An update quantizes each expert's gate, up and down as `[out, in]` matrices, and stacks them afterwards."""
    assert stored.format is not None
    mlp, block = stored.spec, stored.format.coding.block
    if mlp.transposed and len(set(block)) > 1:
        return "are transposed, so their blocks run along the outputs"
    if block and block[0] > 1 and "gate" in mlp.projections:
        interleaved = (stored.family.stacked or Stacking()).interleaved
        if interleaved or mlp.intermediate % block[0]:
            return "have blocks that hold rows of both gate and up"
    for weight in weights_of(stored):
        if "global_scale" in weight.parts and math.prod(weight.parts["global_scale"].shape) != mlp.count:
            return "share one scale"
    return None
