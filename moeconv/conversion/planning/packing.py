"""Plans `pack`, `quantize --packed` and `unpack`."""

from dataclasses import replace

from moeconv.conversion.planning.conversion import require_splittable
from moeconv.conversion.planning.plan import Plan, assemble, in_order, with_copies
from moeconv.conversion.planning.work import CopyWork, ExpertsWork, StackWork, Work
from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice
from moeconv.kernels.packed_mlp import PackedMlp
from moeconv.kernels.packed_model import CONFIG_FILES, PackedModel, packed_quantization_config, unpack_record
from moeconv.models.dialects.registry import with_quantization_config
from moeconv.models.dialects.scheme import SCALARS
from moeconv.models.model import Model
from moeconv.models.stored_mlp import StoredMlp
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.output import json_bytes
from moeconv.storage.side_files import UNPACK_RECORD


def plan_packing(model: Model, choice: KernelChoice, max_shard_size: int | str | None) -> Plan:
    """Pack a checkpoint as it is."""
    model.require_understood()
    files = model.checkpoint.files
    configs = {name: files.read(name, 0, files.sizes[name]) for name in CONFIG_FILES if name in files.sizes}
    works = with_copies(model.checkpoint, [])
    fmt = next((fmt.name for _, mlp in model.routed if (fmt := model.stored(mlp).format)), "bf16")
    as_it_is = assemble(model, works, configs, max_shard_size, [], format=fmt)
    return packed_plan(as_it_is, choice, max_shard_size)


def packed_plan(plan: Plan, choice: KernelChoice, max_shard_size: int | str | None) -> Plan:
    """The same output, with every layer's routed experts in the kernel's layout."""
    model, assigned = (
        plan.model,
        {work.source.spec.module: work for work in plan.works if isinstance(work, ExpertsWork)},
    )
    works: list[Work] = []
    layers = []
    for layer, mlp in model.routed:
        source, work = model.stored(mlp), assigned.get(mlp.module)
        canonical = work.target if work else _as_it_is(source)
        assert isinstance(canonical, StoredMlp)
        kernel = choice.fitting(canonical.format, model.activation, canonical.has_biases)[0]
        layers.append(packed := PackedMlp(canonical, kernel, writes_kept_scalars=work is not None))
        works.append(ExpertsWork(layer, source, packed))
        if work is None:
            works += [StackWork(tuple(scalars), stacked) for stacked, scalars in packed.kept_scalars.items()]
    taken = {tensor.name for work in works for tensor in work.reads()}
    works = in_order(works + [work for work in plan.works if work.reads()[0].name not in taken])

    assert choice.arch is not None
    configs = {
        CONFIG: json_bytes(
            with_quantization_config(model.checkpoint.config, packed_quantization_config(layers, choice.arch))
        ),
        UNPACK_RECORD: json_bytes(unpack_record(layers, model.family, plan.configs)),
    }
    packed_only = assemble(model, works, configs, max_shard_size, [], format=plan.format, dialect="packed")
    return replace(packed_only, warnings=plan.warnings, power_of_two=plan.power_of_two)


def plan_unpacking(packed: PackedModel, max_shard_size: int | str | None) -> Plan:
    model = packed.original
    works: list[Work] = []
    restored: set[str] = set()
    for layer, mlp in model.routed:
        source = packed.layers[mlp.module]
        works.append(ExpertsWork(layer, source, source.canonical.with_parts(lambda part: part not in SCALARS)))
        works += map(CopyWork, source.scalar_places(packed.checkpoint.tensors).values())
        restored.update(tensor.name for tensor in source.canonical.tensors())
    dialect = model.quantization.dialect.name if model.quantization else None
    fmt = next((each.format.name for each in packed.layers.values() if each.format), "bf16")
    works = with_copies(model.checkpoint, works, restored)
    return assemble(model, works, packed.files, max_shard_size, [], format=fmt, dialect=dialect)


def _as_it_is(source: StoredMlp) -> StoredMlp:
    for weight in (source.of(stack)[0] for stack in source.stacks):
        if not weight.scheme and (dtype := weight.parts["values"].dtype) != "BF16":
            raise MoeconvError(f"{weight.name} is {dtype}, which no kernel takes. Use `moeconv quantize --packed`.")
        if weight.format != source.format:
            raise MoeconvError(f"{weight.name} has another format than its layer's other experts. Quantize it again.")
    require_splittable(source)
    return source
