"""`evaluate`: measures a quantized model against its source, and gives a verdict."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError
from moeconv.evaluation.on_tasks import TaskEvaluator
from moeconv.evaluation.on_text import default_max_kl, measure_text, sample_texts
from moeconv.evaluation.options import TaskOptions, TextOptions, parse_reference_scores, parse_tasks
from moeconv.evaluation.serving import ServedModel
from moeconv.evaluation.text_identity import merge_text_results, with_distinct_names
from moeconv.kernels.choice import KernelChoice
from moeconv.models.model import Model, open_model
from moeconv.models.runner.runner import DIFFUSION_NOTICE, runnable_kind
from moeconv.models.runner.texts import load_tokenizer
from moeconv.numerics.devices import choose_device, explained
from moeconv.paths import typed_path
from moeconv.progress import Progress
from moeconv.report import Evaluation, TextResult
from moeconv.storage.output import EVALUATION, REPORT, json_bytes, replace_file
from moeconv.storage.records import read_evaluation


@explained()
def evaluate(
    model: str | Path,
    *,
    source: str | Path | None = None,
    text: str | Path | Sequence[str | Path] = (),
    samples: int = 8,
    sequence_length: int = 512,
    max_kl: float | None = None,
    weights_only: bool = False,
    kernel: str | None = None,
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    num_fewshot: int | None = None,
    reference: str | Sequence[str] = (),
    server: str | None = None,
    served_model: str | None = None,
    revision: str | None = None,
    source_revision: str | None = None,
    family: str | Path | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Measure a quantized model on text, on lm-eval's tasks, or on both, as `moeconv eval` does.

    If `model` is a folder that moeconv wrote, the results are also stored there, in `moeconv-eval.json`.
    It needs the `eval` extra.

    Args:
        model: The quantized model's folder, or its Hub id.
        source: The model that it was made from. Texts need it, and so do tasks without a `reference`.
        text: One or more texts to compare predictions on. Each is a UTF-8 file, a file of JSON lines, or a Hub data
            set as `owner/name[:config[:split]]`.
        samples: How many sequences to take, evenly, from each text.
        sequence_length: The tokens in each sequence. The model's context length limits it.
        max_kl: A text fails if its mean KL divergence is above this. The default is the format's own limit.
        weights_only: Leave the activations and the KV cache unquantized, where the model would quantize them.
        kernel: Run the routed experts on a real fused kernel, on a GPU. It is `"auto"`, a provider such as
            `"cutlass"`, or one kernel as `moeconv kernels` lists it.
        tasks: lm-eval's tasks, as a list or separated by commas. Each is a name, a YAML file, or `NAME=FILE` for
            local JSON lines.
        limit: How many samples of each task to run. The default is all.
        num_fewshot: The examples in each prompt. The default is the task's own.
        reference: Known scores out of 100, each as `TASK=SCORE`. The source does not run on those tasks.
        server: The URL of an OpenAI-compatible server, which answers the tasks in place of `model`.
        served_model: The model's name on that server. The default is `model`.
        revision: The branch, tag or commit of a `model` on the Hub.
        source_revision: The same for `source`.
        family: A TOML file that describes a model family which moeconv does not know.
        trust_remote_code: Allow a tokenizer that is the model's own code.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. The default is a GPU, if there is one.
        progress: Receives progress and notices.

    Returns:
        A result for each text and each task. A model that is too inaccurate raises nothing: check `passed`.

    Raises:
        MoeconvError: The model cannot be judged. An option may be wrong, a model or a text may be unreadable, or
            there may be too few samples for any model to fail.
    """
    text_options = TextOptions(
        texts=[text] if isinstance(text, str | Path) else list(text),
        samples=samples,
        sequence_length=sequence_length,
        max_kl=max_kl,
    )
    task_specs = parse_tasks(tasks)
    task_options = TaskOptions(
        specs=task_specs,
        reference_scores=parse_reference_scores(reference, task_specs),
        limit=limit,
        num_fewshot=num_fewshot,
        server=server,
        served_model=served_model or str(model),
    )
    _require_a_comparison(text_options, task_options, has_source=bool(source))
    torch_device = choose_device(device)
    kernel_choice = _parse_kernel(kernel)
    progress = progress or Progress()

    quantized = ServedModel(
        open_model(model, revision, family), torch_device, round_activations=not weights_only, kernel=kernel_choice
    )
    original = None
    if source:
        original = ServedModel(open_model(source, source_revision, family), torch_device)
        if _outline(original.model) != _outline(quantized.model):
            raise MoeconvError(
                f"{source} has other layers or sizes than {model}. Give the model that it was made from."
            )
    _require_runnable(text_options, task_options, quantized, original, progress)
    runs_here = text_options.texts or not task_options.server
    if runs_here and quantized.cache:
        progress.notice(quantized.cache.notice)
    tokenizer = load_tokenizer((original or quantized).model, trust_remote_code)

    # This comes first, so that an unknown task is refused before the texts run.
    task_evaluator = TaskEvaluator(task_options, tokenizer, progress) if task_options.specs else None
    evaluation = Evaluation()
    if original and text_options.texts:
        evaluation.texts.extend(_evaluate_texts(text_options, quantized, original, tokenizer, progress))
    if task_evaluator:
        evaluation.tasks.extend(task_evaluator.evaluate(quantized, original))
    if typed_path(model).is_dir():
        _store(quantized.model, evaluation)
    return evaluation


def _require_a_comparison(text_options: TextOptions, task_options: TaskOptions, *, has_source: bool) -> None:
    if not text_options.texts and not task_options.specs:
        raise MoeconvError("Say what to measure on, with --text FILE or --tasks NAMES.")
    if text_options.texts and not has_source:
        raise MoeconvError("--text compares with the source. Pass --source.")
    if task_options.needs_source and not has_source:
        raise MoeconvError("A task needs something to compare with. Pass --source, or --reference TASK=SCORE.")


def _require_runnable(
    texts: TextOptions, tasks: TaskOptions, quantized: ServedModel, source: ServedModel | None, progress: Progress
) -> None:
    """Refuse, before any weight is fetched, a model that would have to run here and cannot."""
    answers_tasks = [(quantized, bool(tasks.specs) and not tasks.server), (source, tasks.needs_source)]
    kinds = set()
    for served, answers in answers_tasks:
        if served is None or not (answers or texts.texts):
            continue
        kind = runnable_kind(served.model)
        kinds.add(kind)
        if answers and kind == "classifier":
            raise MoeconvError("This model labels tokens, so it cannot answer a task. Use --text.")
        if answers and kind == "diffusion":
            raise MoeconvError(
                "This model writes by diffusion, which moeconv does not run. Use --text, or put the tasks to an "
                "engine with --server URL --reference TASK=SCORE."
            )
    if "diffusion" in kinds:
        progress.notice(DIFFUSION_NOTICE)


def _parse_kernel(kernel: str | None) -> KernelChoice | None:
    if kernel is None:
        return None
    if kernel.lower() == "auto":
        return KernelChoice()
    return KernelChoice.parse(kernel, None)


def _outline(model: Model) -> tuple[object, ...]:
    """Return the sizes that a model shares with its source."""
    layers = [(layer.index, spec.count, spec.hidden) for layer, spec in model.routed if not layer.is_mtp]
    return layers, model.config.top_k, model.config.count("vocab_size")


def _evaluate_texts(
    options: TextOptions, quantized: ServedModel, source: ServedModel, tokenizer: Any, progress: Progress
) -> list[TextResult]:
    texts = sample_texts(options, quantized.model, tokenizer)
    max_kl = default_max_kl(quantized.model) if options.max_kl is None else options.max_kl
    source_predictor = source.predictor(progress)
    quantized_predictor = quantized.predictor(progress)
    results = []
    for text in texts:
        if text.is_calibration_text:
            progress.notice(
                f"The model was calibrated on {text.identity.name}, so this result flatters it. Use other text too."
            )
        results.append(measure_text(text, source_predictor, quantized_predictor, max_kl))
    return with_distinct_names(results)


def _store(model: Model, new: Evaluation) -> None:
    """Add the results to those in the model's folder. Another tool's folder, or the Hub's cache, stays as it is."""
    files = model.checkpoint.files
    if REPORT not in files.sizes or files.revision:
        return
    old = read_evaluation(files) or Evaluation()
    tasks_by_name = {result.task: result for result in (*old.tasks, *new.tasks)}
    merged = Evaluation(texts=merge_text_results(old.texts, new.texts), tasks=list(tasks_by_name.values()))
    with suppress(PermissionError):
        replace_file(files.folder / EVALUATION, json_bytes(merged.to_dict()))
