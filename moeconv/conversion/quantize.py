"""The `quantize` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moeconv.conversion.command import command_line
from moeconv.conversion.execution.ranks import join_ranks, launched_as_ranks, local_rank
from moeconv.conversion.options import (
    CalibrationOptions,
    KernelOptions,
    OutputOptions,
    PushOptions,
    Resources,
    Validation,
    job_device,
)
from moeconv.conversion.quantize_request import QuantizeRequest
from moeconv.conversion.recipe import load_recipe
from moeconv.engines.registry import EngineName
from moeconv.models.dialects.registry import DialectName
from moeconv.models.model import open_model
from moeconv.numerics.backends import BackendName
from moeconv.numerics.devices import explained
from moeconv.numerics.quantizer import choose_quantizer
from moeconv.numerics.rounding import RoundingName
from moeconv.progress import Progress
from moeconv.report import Report


@explained()
def quantize(
    model: str | Path,
    output: str | Path | None = None,
    *,
    format: str | None = None,
    group_size: int | None = None,
    attention: str | None = None,
    shared_experts: str | None = None,
    dense: str | None = None,
    recipe: str | Path | None = None,
    dialect: DialectName | None = None,
    engine: EngineName | None = None,
    rounding: RoundingName | None = None,
    power_of_two_scales: bool | None = None,
    kv_cache: str | None = None,
    calibration: str | Path | None = None,
    samples: int | None = None,
    sequence_length: int | None = None,
    generated_samples: int | None = None,
    target_bits: float | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    backend: BackendName | None = None,
    validate: Validation | None = None,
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
    """Quantize a model's experts, check them, and write a checkpoint that engines serve.

    The source is never changed. If a call is interrupted, the same call resumes it.

    Args:
        model: A folder that holds a checkpoint, or the id of a model on the Hub.
        output: The folder to write. By default it is a new one here, named after the model.
        format: The format of the routed experts, such as "nvfp4". It may come from the recipe instead.
        group_size: For "int4", the weights under one scale: 32, 64 or 128. The default is 32, the most accurate.
        attention: The format of attention's projections, "same" as the routed experts', or "bf16".
        shared_experts: Likewise for the shared experts.
        dense: Likewise for the MLPs of layers that have no experts.
        recipe: The name of a preset, or the path of a TOML file. The other arguments override it.
        dialect: The tensor names and config to write. By default, those that the most engines load.
        engine: The engine that must load the output. It decides the dialect if that is left open.
        rounding: How scales and codes are chosen. The default is the best that the format has: "gptq" with
            calibration, and otherwise "search" or "absmax".
        power_of_two_scales: Whether float32 block scales are rounded up to powers of two. By default they are.
        kv_cache: "fp8" declares an FP8 KV cache, whose scales calibration measures, and "bf16" drops the source's.
            By default the source's is carried over.
        calibration: A file of plain text or JSONL, or a data set on the Hub, as `owner/name[:config[:split]]`.
        samples: How many sequences of the text to use. The default is 32.
        sequence_length: The tokens in each sequence. The default is 512.
        generated_samples: How many more sequences the model writes itself, to vary the text. 0 turns that off.
        target_bits: The mean bits per routed weight, within which the most sensitive layers are kept wider.
        trust_remote_code: Whether the model's own tokenizer code may run.
        revision: A branch, tag or commit of a model on the Hub.
        family: The path of a TOML file that describes a model family which moeconv does not know.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU, if there is one.
        backend: The code that does the rounding. The default is the fastest on the device.
        validate: "kernel" refuses to go on without a fused kernel to check the experts, and "weights" runs none.
            "auto", the default, runs one if it can.
        kernel: The provider, name or id of a fused kernel, as `moeconv kernels` lists them.
        arch: The GPU architecture of that kernel, such as "sm90". The default is this machine's.
        packed: Whether to write the experts in that kernel's layout, which no engine loads.
        push: The id of a repository on the Hub, to which the output is uploaded once it is verified.
        private: Whether a new repository is private.
        base_model: The Hub id of the source, for the model card, when the source is a folder.
        force: Whether to push over the base model, and over edits to the card on the Hub that cannot be kept.
        include: Globs of more of the source's files to copy.
        max_shard_size: The largest size of a shard, in bytes or as text such as "200MB".
        max_memory: The memory to work within, in bytes or as text. The default is 1.5GB on a CPU and 8GB on a GPU.
        keep_source: Whether the shards that are fetched from the Hub stay in its cache.
        distributed: Whether the processes of a torchrun launch share the work. All of them must make this call.
        overwrite: Whether to replace moeconv's own earlier or unfinished output in the folder.
        dry_run: Whether to report what would be written, and write nothing.
        progress: Is told how far the work has come, and gets its notices.

    Returns:
        The report of what was done. Except in a dry run, the output holds it too, as `moeconv-report.json`.

    Raises:
        GateError: The weight check or the kernel check failed, so nothing was published.
        MoeconvError: An option or the source is not valid, or the output folder cannot be used.
    """
    output_options = OutputOptions(
        folder=output, overwrite=overwrite, max_shard_size=max_shard_size, include=include, dry_run=dry_run
    )
    calibration_options = CalibrationOptions(
        text=calibration,
        samples=samples,
        sequence_length=sequence_length,
        generated_samples=generated_samples,
        target_bits=target_bits,
        trust_remote_code=trust_remote_code,
    )
    settings = load_recipe(
        recipe,
        format=format,
        group_size=group_size,
        attention=attention,
        shared_experts=shared_experts,
        dense=dense,
        dialect=dialect,
        engine=engine,
        rounding=rounding,
        power_of_two_scales=power_of_two_scales,
        kv_cache=kv_cache,
    )
    is_shared = distributed and launched_as_ranks()
    resources = Resources(job_device(device, backend, local_rank() if is_shared else None), max_memory, keep_source)
    # The recorded command makes the same bytes. It leaves out what only concerns this run, and the push.
    command = command_line(
        "quantize",
        model,
        format=format,
        group_size=group_size,
        attention=attention,
        shared_experts=shared_experts,
        dense=dense,
        recipe=recipe,
        dialect=dialect,
        engine=engine,
        rounding=rounding,
        power_of_two_scales=power_of_two_scales,
        kv_cache=kv_cache,
        calibration=calibration,
        samples=samples,
        sequence_length=sequence_length,
        generated_samples=generated_samples,
        target_bits=target_bits,
        trust_remote_code=trust_remote_code,
        revision=revision,
        family=family,
        device=device,
        backend=backend,
        validate=validate,
        kernel=kernel,
        arch=arch,
        packed=packed,
        **output_options.recorded_flags(),
    )
    request = QuantizeRequest(
        command=command,
        recipe=replace(settings, calibrated=calibration_options.has_text),
        quantizer=choose_quantizer(resources.device_type, backend, settings.rounding),
        output=output_options,
        resources=resources,
        calibration=calibration_options,
        kernel=KernelOptions(validate=validate, kernel=kernel, arch=arch, packed=packed),
        push=PushOptions(repo_id=push, private=private, base_model=base_model, force=force),
        progress=progress or Progress(),
        is_shared=is_shared,
        declined_power_of_two=power_of_two_scales is False,
    )

    with join_ranks(is_shared) as ranks:
        source = open_model(model, revision, family)
        if ranks.is_leader:
            request.push.check_before_converting(source)
        report = request.make_job(source, ranks).run()
    if dry_run or not ranks.is_leader:
        return report
    commit = request.push.upload(
        output_options.folder_for(source, request.folder_suffix),
        family=family,
        device=str(resources.device),
        include=include,
        progress=request.progress,
    )
    return replace(report, pushed=commit)
