"""Plans `pack`, `quantize --packed` and `unpack`."""

from dataclasses import replace

from moeconv.dialects.registry import with_declaration
from moeconv.dialects.spelling import SCALARS
from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice
from moeconv.plan.conversion import require_splittable
from moeconv.plan.plan import Plan, assemble, in_order, with_copies
from moeconv.plan.work import Copy, Experts, Stack, Work
from moeconv.storage.checkpoint import CONFIG
from moeconv.storage.output import json_bytes
from moeconv.storage.side_files import UNPACK_RECORD
from moeconv.weights.mlps import StoredMlps
from moeconv.weights.model import Model
from moeconv.weights.packed import PackedMlps
from moeconv.weights.packed_model import CONFIG_FILES, PackedModel, packed_declaration, unpack_record


def plan_packing(model: Model, choice: KernelChoice, max_shard_size: int | str | None) -> Plan:
    """Pack a checkpoint as it is."""
    model.require_understood()
    files = model.checkpoint.files
    configs = {name: files.read(name, 0, files.sizes[name]) for name in CONFIG_FILES if name in files.sizes}
    works = with_copies(model.checkpoint, [])
    fmt = next((fmt.name for _, mlps in model.routed if (fmt := model.stored(mlps).format)), "bf16")
    as_it_is = assemble(model, works, configs, max_shard_size, [], format=fmt)
    return packed_plan(as_it_is, choice, max_shard_size)


def packed_plan(plan: Plan, choice: KernelChoice, max_shard_size: int | str | None) -> Plan:
    """The same output, with every layer's routed experts in the kernel's layout."""
    model, assigned = plan.model, {work.source.mlps.module: work for work in plan.works if isinstance(work, Experts)}
    works: list[Work] = []
    layers = []
    for layer, mlps in model.routed:
        source, work = model.stored(mlps), assigned.get(mlps.module)
        canonical = work.target if work else _as_it_is(source)
        assert isinstance(canonical, StoredMlps)
        kernel = choice.fitting(canonical.format, model.activation, canonical.has_biases)[0]
        layers.append(packed := PackedMlps(canonical, kernel, writes_kept_scalars=work is not None))
        works.append(Experts(layer, source, packed))
        if work is None:
            works += [Stack(tuple(scalars), stacked) for stacked, scalars in packed.kept_scalars.items()]
    taken = {tensor.name for work in works for tensor in work.reads()}
    works = in_order(works + [work for work in plan.works if work.reads()[0].name not in taken])

    assert choice.arch is not None
    configs = {
        CONFIG: json_bytes(with_declaration(model.checkpoint.config, packed_declaration(layers, choice.arch))),
        UNPACK_RECORD: json_bytes(unpack_record(layers, model.family, plan.configs)),
    }
    packed_only = assemble(model, works, configs, max_shard_size, [], format=plan.format, dialect="packed")
    return replace(packed_only, warnings=plan.warnings, power_of_two=plan.power_of_two)


def plan_unpacking(packed: PackedModel, max_shard_size: int | str | None) -> Plan:
    model = packed.original
    works: list[Work] = []
    restored: set[str] = set()
    for layer, mlps in model.routed:
        source = packed.layers[mlps.module]
        works.append(Experts(layer, source, source.canonical.with_parts(lambda part: part not in SCALARS)))
        works += map(Copy, source.scalar_places(packed.checkpoint.tensors).values())
        restored.update(tensor.name for tensor in source.canonical.tensors())
    dialect = model.declaration.dialect.name if model.declaration else None
    fmt = next((each.format.name for each in packed.layers.values() if each.format), "bf16")
    works = with_copies(model.checkpoint, works, restored)
    return assemble(model, works, packed.files, max_shard_size, [], format=fmt, dialect=dialect)


def _as_it_is(source: StoredMlps) -> StoredMlps:
    for weight in (source.of(stack)[0] for stack in source.stacks):
        if not weight.spelling and (dtype := weight.parts["values"].dtype) != "BF16":
            raise MoeconvError(f"{weight.name} is {dtype}, which no kernel takes. Use `moeconv quantize --packed`.")
        if weight.format != source.format:
            raise MoeconvError(f"{weight.name} has another format than its layer's other experts. Quantize it again.")
    require_splittable(source)
    return source
