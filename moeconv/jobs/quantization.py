"""The main job."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.gate.kernel_gate import VALIDATIONS, KernelGate
from moeconv.jobs import pushing
from moeconv.jobs.job import DEFAULT_SHARD_SIZE, Job, command_line, explained, output_folder
from moeconv.jobs.packing import packing_choice
from moeconv.kernels.choice import KernelChoice
from moeconv.numerics.formats import target_formats
from moeconv.pipeline.quantizer import choose_device, choose_quantizer
from moeconv.plan.packing import packed_plan
from moeconv.plan.plan import Plan
from moeconv.plan.quantization import plan_quantization
from moeconv.plan.work import Experts
from moeconv.progress import Progress
from moeconv.recipe import Recipe, load_recipe
from moeconv.report import Report
from moeconv.storage.upload import Destination
from moeconv.units import parse_size
from moeconv.weights.model import open_model


@explained()
def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    format: str | None = None,
    recipe: str | Path | None = None,
    dialect: str | None = None,
    engine: str | None = None,
    rounding: str | None = None,
    power_of_two_scales: bool | None = None,
    revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    backend: str | None = None,
    validate: str = "auto",
    kernel: str | None = None,
    arch: str | None = None,
    packed: bool = False,
    push: str | None = None,
    private: bool = False,
    base_model: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Quantize a folder or a Hub model. The arguments are the flags of `moeconv quantize`."""
    flags = {"format": format, "dialect": dialect, "engine": engine, "rounding": rounding}
    settings = load_recipe(recipe, **flags, power_of_two_scales=power_of_two_scales)
    where, progress = choose_device(device, backend), progress or Progress()
    quantizer = choose_quantizer(where, backend, settings.rounding, settings.power_of_two_scales)
    choice = packing_choice(kernel, arch, where) if packed else KernelChoice.parse(kernel, arch)
    gate = KernelGate(schema.choose(validate, VALIDATIONS, "The validation"), where, choice, progress)
    shard_bytes = parse_size(max_shard_size)

    if push and packed:
        raise MoeconvError("No engine loads packed output, so it is not pushed. Leave out --push or --packed.")
    if push:
        Destination(push, private).prepare(create=False)

    source = open_model(model, revision, family)
    plan = plan_quantization(source, settings, shard_bytes)
    _require_applicable(settings, plan)
    if packed:
        plan = packed_plan(plan, choice, shard_bytes)
    elif kernel:  # a kernel that was asked for by name is not silently replaced by none
        for _, mlps in source.routed[:1]:
            choice.fitting(target_formats()[plan.format], source.activation, source.stored(mlps).has_biases)
    command = command_line(
        "quantize", model, **flags, recipe=recipe, power_of_two_scales=power_of_two_scales, revision=revision,
        family=family, device=device, backend=backend, validate=validate != "auto" and validate, kernel=kernel,
        arch=arch, packed=packed, max_shard_size=max_shard_size != DEFAULT_SHARD_SIZE and max_shard_size, output=output,
    )  # fmt: skip
    folder = output_folder(output, plan, f"{plan.format}-packed" if packed else plan.format)
    if push and not dry_run:
        Destination(push, private).prepare()  # only making the repository shows that the token may
    report = Job(plan, command, folder, overwrite, progress, where, quantizer, gate).run(
        dry_run,
        recipe=settings.settings(),
        rounding=quantizer.rounding(target_formats()[plan.format]).name,
        backend=quantizer.backend_name,
        input_scales=_input_scale_origin(plan),
    )
    if push and not dry_run:
        options: dict[str, Any] = {"private": private, "base_model": base_model, "family": family, "device": str(where)}
        report = replace(report, pushed=pushing.push(folder, push, **options, progress=progress).commit)
    return report


def _require_applicable(recipe: Recipe, plan: Plan) -> None:
    formats = [fmt for work in plan.works if isinstance(work, Experts) and (fmt := work.target.format)]
    formats.append(target_formats()[plan.format])
    if recipe.power_of_two_scales and all(fmt.coding.scale_type != "f32" for fmt in formats):
        able = ", ".join(name for name, fmt in target_formats().items() if fmt.coding.scale_type == "f32")
        raise MoeconvError(f"Power-of-two scales are an option of {able}, not of {plan.format}. Leave it out.")
    if recipe.rounding not in (None, "absmax") and not any(fmt.search for fmt in formats):
        raise MoeconvError(
            f"{plan.format} is rounded by absmax only, not by {recipe.rounding}. Leave out the rounding."
        )


def _input_scale_origin(plan: Plan) -> str | None:
    scaled = [work for work in plan.works if isinstance(work, Experts) and work.target.has_input_scales]
    if not scaled:
        return None
    return "from the source" if all(work.source.has_input_scales for work in scaled) else "estimated"
