"""Plans `pack`, `quantize --packed` and `unpack`."""

from collections.abc import Iterable
from dataclasses import replace

from moeconv.conversion.planning.conversion import require_splittable
from moeconv.conversion.planning.plan import Plan, assemble, in_order, with_copies
from moeconv.conversion.planning.work import CopyWork, PackWork, StackWork, UnpackWork, Work, target_mlps
from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.packed_model import PackedModel, config_files, packed_quantization_config, unpack_record
from moeconv.models.dialects.registry import with_quantization_config
from moeconv.models.dialects.scheme import ORIGINAL_SHAPE, SCALARS
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.formats import Format
from moeconv.storage.output import json_bytes
from moeconv.storage.side_files import UNPACK_RECORD

# The parts of a weight that a packed checkpoint holds, or that `unpack` can make anew.
_RESTORABLE_PARTS = {"values", "codes", "block_scales", *SCALARS, ORIGINAL_SHAPE}


def plan_packing(model: Model, choice: KernelChoice, max_shard_size: int | str | None) -> Plan:
    """Plan to pack a checkpoint without changing its codes."""
    model.require_understood()
    files = model.checkpoint.files
    configs = {
        name: files.read(name, 0, files.sizes[name]) for name in config_files(model.checkpoint) if name in files.sizes
    }
    works = with_copies(model.checkpoint, [])
    format_name = _first_format_name(model.stored(mlp).format for _, mlp in model.routed)
    plain_copy = assemble(model, works, configs, max_shard_size, [], format=format_name)
    return packed_plan(plain_copy, choice, max_shard_size)


def packed_plan(plan: Plan, choice: KernelChoice, max_shard_size: int | str | None) -> Plan:
    """Return a plan for the same output, but with every layer's routed experts in the chosen kernel's layout."""
    model = plan.model
    converted = target_mlps(plan.works)
    works: list[Work] = []
    packed_mlps = []
    for layer, mlp in model.routed:
        source = model.stored(mlp)
        is_converted = mlp.module in converted
        canonical = converted.get(mlp.module, source)
        kernel = choice.fitting(canonical.format, canonical.activation, canonical.has_biases)[0]
        if not is_converted:
            _require_packable(source)
        _require_exact_scales(canonical, kernel)
        packed = PackedMlp(canonical, kernel, writes_kept_scalars=is_converted)
        packed_mlps.append(packed)
        works.append(PackWork(layer, source, canonical, packed))
        if not is_converted:
            works += [StackWork(tuple(scalars), stacked) for stacked, scalars in packed.kept_scalars.items()]
    packed_tensors = {tensor.name for work in works for tensor in work.reads()}
    works += [work for work in plan.works if work.name not in packed_tensors]

    assert choice.arch is not None, "`packing_choice` leaves no architecture open"
    quantization_config = packed_quantization_config(packed_mlps, choice.arch)
    config = with_quantization_config(model.checkpoint.config, quantization_config)
    configs = {
        model.checkpoint.layout.config: json_bytes(config),
        UNPACK_RECORD: json_bytes(unpack_record(packed_mlps, model.family, plan.configs)),
    }
    result = assemble(model, in_order(works), configs, max_shard_size, [], format=plan.format, dialect="packed")
    return replace(
        result,
        warnings=plan.warnings,
        power_of_two=plan.power_of_two,
        kv_cache=plan.kv_cache,
        kv_cache_scales=plan.kv_cache_scales,
    )


def plan_unpacking(packed: PackedModel, max_shard_size: int | str | None) -> Plan:
    """Plan to restore the checkpoint that was packed. Its scalars were kept as they were, so they are copied."""
    model = packed.original
    works: list[Work] = []
    restored: set[str] = set()
    for layer, mlp in model.routed:
        source = packed.layers[mlp.module]
        works.append(UnpackWork(layer, source, source.canonical.with_parts(lambda part: part not in SCALARS)))
        works += [CopyWork(scalar) for scalar in source.scalar_places(packed.checkpoint.tensors).values()]
        restored.update(tensor.name for tensor in source.canonical.tensors())
    works = with_copies(model.checkpoint, works, restored)
    dialect = model.quantization.dialect.name if model.quantization else None
    format_name = _first_format_name(mlp.format for mlp in packed.layers.values())
    return assemble(model, works, packed.files, max_shard_size, [], format=format_name, dialect=dialect)


def _first_format_name(formats: Iterable[Format | None]) -> str:
    return next((fmt.name for fmt in formats if fmt), "bf16")


def _require_exact_scales(canonical: StoredMlp, kernel: Kernel) -> None:
    """Refuse block scales that packing would round, since `unpack` could not restore them."""
    fmt = canonical.format
    if fmt is None or fmt.coding.scale is None or not fmt.coding.scale.keeps_source_dtype:
        return
    wanted = fmt.coding.scale.stored_dtype
    for weight in canonical.own_weights():
        scales = weight.parts["block_scales"]
        if scales.dtype != wanted:
            raise MoeconvError(
                f"{scales.name} is {scales.dtype}, and the kernel {kernel.name} takes {wanted} scales, so packing "
                f"would round them. To round the weights anew, run `moeconv dequantize` and quantize its output."
            )


def _require_packable(source: StoredMlp) -> None:
    """Refuse experts that a kernel cannot take as they are stored."""
    for stack in source.stacks:
        weight = source.of(stack)[0]
        if weight.scheme is None:
            dtype = weight.parts["values"].dtype
            if dtype != "BF16":
                raise MoeconvError(f"{weight.name} is {dtype}, which no kernel takes. Use `moeconv quantize --packed`.")
        if lost := sorted(weight.parts.keys() - _RESTORABLE_PARTS):
            raise MoeconvError(
                f"No kernel takes {weight.parts[lost[0]].name}, so `unpack` could not restore it. "
                "Use `moeconv convert --dialect compressed-tensors` first."
            )
        if weight.format != source.format:
            raise MoeconvError(f"{weight.name} has another format than its layer's other experts. Quantize it again.")
    require_splittable(source)
