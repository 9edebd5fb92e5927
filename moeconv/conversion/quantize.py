"""The main job."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moeconv import schema
from moeconv.conversion.calibration.calibrator import Calibration
from moeconv.conversion.calibration.sensitivity import within_bits
from moeconv.conversion.execution.job import Job, command_line, output_folder
from moeconv.conversion.execution.ranks import joined, launched_as_ranks
from moeconv.conversion.planning.packing import packed_plan
from moeconv.conversion.planning.plan import Plan
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.planning.work import ExpertsWork, LinearsWork
from moeconv.conversion.recipe import Recipe, load_recipe
from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice, packing_choice
from moeconv.models.model import Model, open_model
from moeconv.models.runner.texts import load_tokenizer, require_known_tokens, token_rows
from moeconv.numerics.devices import choose_device, explained
from moeconv.numerics.formats import all_formats, target_formats
from moeconv.numerics.quantizer import choose_quantizer
from moeconv.numerics.rounding import CALIBRATED_ROUNDINGS
from moeconv.paths import typed_path
from moeconv.progress import Progress
from moeconv.publishing import api as pushing
from moeconv.publishing.upload import Destination
from moeconv.report import Report
from moeconv.storage.output import Output
from moeconv.storage.side_files import CHOSEN_RECIPE
from moeconv.verification.checks.kernel_check import VALIDATIONS, KernelCheck

SAMPLES, SEQUENCE_LENGTH = 32, 512
_MOST_BYTES_TO_GENERATE = 100e9  # generating reads the whole model 64 times
_NOT_IN_THE_COMMAND = (
    "model",
    "overwrite",
    "dry_run",
    "progress",
    "distributed",
    "max_memory",
    "keep_source",
    "push",
    "private",
    "base_model",
    "force",
)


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
    calibration: str | Path | None = None,
    samples: int | None = None,
    sequence_length: int | None = None,
    generated_samples: int | None = None,
    target_bits: float | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    backend: str | None = None,
    validate: str | None = None,
    kernel: str | None = None,
    arch: str | None = None,
    packed: bool = False,
    push: str | None = None,
    private: bool = False,
    base_model: str | None = None,
    force: bool = False,
    include: str | Sequence[str] = (),
    max_shard_size: int | str | None = None,
    max_memory: int | str | None = None,
    keep_source: bool = True,
    distributed: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Quantize a folder or a Hub model. The arguments are the flags of `moeconv quantize`.

    With `distributed`, every process of a torchrun launch must make this call, and they share the work.
    """
    given = {name: value for name, value in locals().items() if name not in _NOT_IN_THE_COMMAND}
    command = command_line("quantize", model, **dict(sorted(given.items(), key=lambda item: item[0] == "output")))
    flags = {name: given[name] for name in ("format", "dialect", "engine", "rounding", "power_of_two_scales")}
    settings = replace(load_recipe(recipe, **flags), calibrated=calibration is not None)
    shared = distributed and launched_as_ranks()
    _require_consistent(given | {"push": push}, settings, shared)
    where, progress = (
        choose_device(device, backend, int(os.environ.get("LOCAL_RANK", 0)) if shared else None),
        progress or Progress(),
    )
    quantizer = choose_quantizer(where, backend, settings.rounding, False)
    if backend == "modelopt" and settings.power_of_two_scales is None:
        settings = replace(settings, power_of_two_scales=False)
    choice = packing_choice(kernel, arch, where) if packed else KernelChoice.parse(kernel, arch)
    gate = KernelCheck(schema.choose(validate or "auto", VALIDATIONS, "The validation"), where, choice, progress)

    with joined(distributed) as ranks:
        source = open_model(model, revision, family)
        if push and ranks.leads:
            pushing.check_before_converting(push, source, private=private, base_model=base_model, force=force)
        plan = plan_quantization(source, settings, max_shard_size)
        _require_applicable(settings, plan)
        if plan.power_of_two:
            settings, quantizer = replace(settings, power_of_two_scales=True), replace(quantizer, power_of_two=True)
        main = all_formats()[plan.format]
        if kernel:  # one that was asked for by name is not silently replaced by none
            choice.fitting(main, source.activation, source.stored(source.routed[0][1]).has_biases)
        details: dict[str, Any] = {"rounding": quantizer.rounding(main).name, "backend": quantizer.backend_name}
        folder = output_folder(output, plan, f"{settings.format}-packed" if packed else str(settings.format))
        Output(folder, source.checkpoint.files).check(replacing=True)  # before the slow measurements below
        unused = _without_effect(
            given
            | {
                "push": push,
                "private": private,
                "base_model": base_model,
                "force": force,
                "keep_source": keep_source,
                "dry_run": dry_run,
            },
            plan,
        )
        text = None
        if calibration is not None:
            details["rounding"] = settings.rounding or (
                "gptq" if main.search and quantizer.backend.CAN_SEARCH else details["rounding"]
            )
            text = _calibration(source, calibration, given, details["rounding"], progress)
        if text and target_bits is not None and not dry_run:
            source.checkpoint.files.fetch(source.checkpoint.shards)
            settings, details["sensitivity"] = within_bits(
                source, settings, target_bits, text.rows, quantizer, where, progress
            )
            plan = plan_quantization(source, settings, max_shard_size)
        if text and not _uses_text(plan, text.rounding):
            text = None
            if target_bits is None:
                unused.append(
                    f"--calibration has no effect: {plan.format} with {details['rounding']} rounding takes nothing "
                    "from text. The text is not run through the model."
                )
        if packed:
            plan = packed_plan(plan, choice, max_shard_size)
        if "sensitivity" in details:
            plan = replace(plan, configs=plan.configs | {CHOSEN_RECIPE: settings.as_toml().encode()})
        plan = replace(plan, warnings=[*plan.warnings, *unused])

        job = Job(
            plan,
            command,
            folder,
            overwrite,
            progress,
            where,
            max_memory,
            quantizer,
            gate,
            text,
            keep_source,
            ranks,
            include=include,
            engine=settings.engine,
            # Only making the repository shows that the token may.
            before_writing=Destination(push, private).prepare if push else None,
        )
        report = job.run(dry_run, recipe=settings.settings(), **details)
    if push and ranks.leads and not dry_run:
        options: dict[str, Any] = {"private": private, "base_model": base_model, "family": family, "device": str(where)}
        options |= {"include": include, "force": force}
        report = replace(report, pushed=pushing.push(folder, push, **options, progress=progress).commit)
    return report


def _uses_text(plan: Plan, rounding: str) -> bool:
    """Text gives input scales, and guides the rounding of routed experts in formats that have a scale search."""
    for work in plan.works:
        if isinstance(work, LinearsWork) and "input_scale" in work.targets[0].parts:
            return True
        if isinstance(work, ExpertsWork) and (fmt := work.target.format):
            fitted = rounding in CALIBRATED_ROUNDINGS and fmt.search and work.source.spec.role == "routed"
            if fitted or work.target.has_input_scales:
                return True
    return False


def _without_effect(given: dict[str, Any], plan: Plan) -> list[str]:
    """A notice for each option that is allowed, and changes nothing in this run."""
    notices = []
    if given["target_bits"] is not None and given["dry_run"]:
        notices.append(
            "--target-bits has no effect in a dry run, which measures no layer. The sizes are those without it."
        )
    if not given["push"]:
        for name in ("private", "base_model", "force"):
            if given[name]:
                notices.append(f"--{name.replace('_', '-')} has no effect without --push.")
    if given["trust_remote_code"] and given["calibration"] is None:
        notices.append("--trust-remote-code has no effect without --calibration, which alone loads the tokenizer.")
    if not given["keep_source"] and typed_path(plan.model.checkpoint.files.label).is_dir():
        notices.append("--no-keep-source has no effect on a folder, because moeconv never changes a source.")
    if str(given["validate"]).strip().lower() == "weights" and not given["packed"]:
        for name in ("kernel", "arch"):
            if given[name]:
                notices.append(f"--{name} has no effect with --validate weights, unless the output is --packed.")
    if given["power_of_two_scales"] is False and all_formats()[plan.format].coding.scale_type != "f32":
        notices.append(f"--no-power-of-two-scales has no effect on {plan.format}, which has no float32 block scales.")
    return notices


def _calibration(
    model: Model, text: str | Path, given: dict[str, Any], rounding: str, progress: Progress
) -> Calibration:
    tokenizer = load_tokenizer(model, given["trust_remote_code"])
    samples, length = (
        default if given[name] is None else given[name]
        for name, default in (("samples", SAMPLES), ("sequence_length", SEQUENCE_LENGTH))
    )
    rows = token_rows(text, tokenizer, samples, min(length, model.config.count("max_position_embeddings") or length))
    require_known_tokens(rows, model)
    if len(rows) < samples:
        progress.notice(f"{text} gives only {len(rows)} samples of {rows.shape[1]} tokens, not {samples}.")
    generated = given["generated_samples"]
    if generated is None:
        worth_it = rounding in CALIBRATED_ROUNDINGS and model.checkpoint.nbytes <= _MOST_BYTES_TO_GENERATE
        generated = min(len(rows), SAMPLES * SEQUENCE_LENGTH // rows.shape[1] or 1) * worth_it
    if not (path := typed_path(text)).is_file():
        return Calibration(str(text), tokenizer, rows, rounding, generated)
    with path.open("rb") as file:
        text_digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Calibration(path.name, tokenizer, rows, rounding, generated, text_digest)


def _require_consistent(given: dict[str, Any], recipe: Recipe, shared: bool) -> None:
    needs_text = [
        f"--{name.replace('_', '-')}"
        for name in ("samples", "sequence_length", "generated_samples", "target_bits")
        if given[name] is not None
    ]
    needs_text += [f"The rounding {recipe.rounding}"] * (recipe.rounding in CALIBRATED_ROUNDINGS)
    problems = {
        f"{next(iter(needs_text), '')} needs text. Pass --calibration FILE.": needs_text and not recipe.calibrated,
        "--generated-samples is negative. Give 0 or more.": (given["generated_samples"] or 0) < 0,
        "Calibration takes the layers in turn, so ranks cannot share it. Run it in one process.": shared
        and recipe.calibrated,
        "No engine loads packed output, so it is not pushed. Leave out --push or --packed.": given["push"]
        and given["packed"],
    }
    for message in filter(problems.get, problems):
        raise MoeconvError(message)


def _require_applicable(recipe: Recipe, plan: Plan) -> None:
    formats = [fmt for work in plan.works if isinstance(work, ExpertsWork) and (fmt := work.target.format)]
    formats.append(all_formats()[plan.format])
    if recipe.power_of_two_scales and all(fmt.coding.scale_type != "f32" for fmt in formats):
        able = ", ".join(name for name, fmt in target_formats().items() if fmt.coding.scale_type == "f32")
        raise MoeconvError(f"Power-of-two scales are an option of {able}, not of {plan.format}. Leave it out.")
    if recipe.rounding not in (None, "absmax") and not any(fmt.search for fmt in formats):
        raise MoeconvError(
            f"{plan.format} is rounded by absmax only, not by {recipe.rounding}. Leave out the rounding."
        )
