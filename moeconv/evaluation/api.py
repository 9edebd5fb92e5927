"""Evaluates a quantized model against its source. It can fail."""

import gc
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moeconv.errors import MoeconvError
from moeconv.evaluation import significance
from moeconv.evaluation.on_tasks import TaskRunner, TaskSpec, server_model
from moeconv.evaluation.on_text import Pass, measure_text
from moeconv.evaluation.serving import fits_in_memory, serving_runner
from moeconv.evaluation.text_identity import TextIdentity, merged, with_distinct_names
from moeconv.kernels.choice import KernelChoice
from moeconv.models.model import Model, open_model
from moeconv.models.runner.runner import Runner
from moeconv.models.runner.texts import load_tokenizer, require_known_tokens, token_rows
from moeconv.numerics.devices import choose_device, explained
from moeconv.numerics.formats import all_formats
from moeconv.progress import Progress
from moeconv.report import MIN_TOKENS, Evaluation, TaskResult, TextResult
from moeconv.storage.output import EVALUATION, REPORT, json_bytes, replace_file
from moeconv.storage.records import read_evaluation, read_report

Paths = str | Path | Sequence[str | Path]


@explained()
def evaluate(
    model: str | Path,
    *,
    source: str | Path | None = None,
    text: Paths = (),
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
    """The arguments are the flags of `moeconv eval`. In moeconv's own output, the result is also stored."""
    texts = [text] if isinstance(text, str | Path) else list(text)
    specs = list(dict.fromkeys(TaskSpec.parse(item) for item in _items(tasks)))
    names = [spec.name for spec in specs]
    references = _references(_items(reference), names)
    problems = {
        "Say what to measure on, with --text FILE or --tasks NAMES.": not texts and not specs,
        "--text compares with the source. Pass --source.": texts and not source,
        "A task needs something to compare with. Pass --source, or --reference TASK=SCORE.": not source
        and len(references) < len(specs),
        "Two of --tasks have one name. Give each a YAML file with a name of its own.": len(set(names)) < len(names),
        "--server answers tasks only. Pass --tasks.": server and not specs,
        "--max-kl must be a number, 0 or more.": max_kl is not None and not 0 <= max_kl < math.inf,
        "--limit must be 1 or more.": limit is not None and limit < 1,
    }
    for message in filter(problems.get, problems):
        raise MoeconvError(message)
    where, progress = choose_device(device), progress or Progress()
    choice = None if kernel is None else KernelChoice.parse(None if kernel.lower() == "auto" else kernel, None)
    subject, original = (
        open_model(model, revision, family),
        open_model(source, source_revision, family) if source else None,
    )
    if original and _outline(original) != _outline(subject):
        raise MoeconvError(f"{source} has other layers or sizes than {model}. Give the model that it was made from.")
    tokenizer = load_tokenizer(original or subject, trust_remote_code)

    def runner(which: Model, resident: bool = False) -> tuple[Runner, str]:
        which.checkpoint.files.fetch(which.checkpoint.shards)
        own = which is subject
        return serving_runner(
            which, where, own and not weights_only, choice if own else None, resident and fits_in_memory(which, where)
        )

    def answerer(which: Model) -> Any:
        from moeconv.evaluation.harness_model import HarnessModel

        if server and which is subject:
            return server_model(server, served_model or str(model), tokenizer)
        progress.notice(f"Putting the task to {which.checkpoint.files.label}.")
        gc.collect()  # the last runner holds a model's weights, and its hooks refer back to it
        return HarnessModel(runner(which, resident=True)[0], tokenizer, progress)

    harness = TaskRunner(specs) if specs else None
    results = Evaluation()
    if original and texts:
        length = min(sequence_length, subject.config.count("max_position_embeddings") or sequence_length)
        rows = {TextIdentity.of(path): _enough_rows(path, tokenizer, samples, length) for path in texts}
        results.texts.extend(
            _on_texts(
                rows, runner(original)[0], *runner(subject), _limit(subject) if max_kl is None else max_kl, progress
            )
        )
    for name in harness.names if harness else ():
        assert harness is not None
        results.tasks.append(
            _on_task(harness, name, answerer, subject, references.get(name, original), limit, num_fewshot)
        )
    _store(subject, results, model)
    return results


def _enough_rows(text: str | Path, tokenizer: Any, samples: int, length: int) -> torch.Tensor:
    rows = token_rows(text, tokenizer, samples, length)
    if (predicted := rows[:, 1:].numel()) < MIN_TOKENS:
        raise MoeconvError(
            f"{text} gives {predicted} tokens to predict, and a verdict needs {MIN_TOKENS}. "
            "Give a longer text, or raise --samples or --sequence-length."
        )
    return rows


def _on_texts(
    texts: dict[TextIdentity, torch.Tensor],
    source: Runner,
    quantized: Runner,
    activations: str,
    max_kl: float,
    progress: Progress,
) -> list[TextResult]:
    report = read_report(quantized.model.checkpoint.files)
    results = []
    for text, rows in texts.items():
        was_seen = text.was_calibrated_on(report.calibration if report else None)
        if was_seen:
            progress.notice(f"The model was calibrated on {text.name}, so this result flatters it. Use other text too.")
        require_known_tokens(rows, quantized.model)
        ours = Pass.over(quantized, rows, progress)
        result = measure_text(text.name, rows, Pass.over(source, rows, progress), ours, activations, max_kl)
        results.append(replace(result, text_digest=text.digest, calibration_text=was_seen))
    return with_distinct_names(results)


def _on_task(
    harness: TaskRunner,
    name: str,
    answerer: Callable[[Model], Any],
    subject: Model,
    reference: Model | float | None,
    limit: int | None,
    shots: int | None,
) -> TaskResult:
    assert reference is not None
    if not isinstance(reference, Model):
        significance.require_power(name, reference, 0, 0.0)  # a group's size is not known before it runs
        scores = harness.run(name, answerer(subject), limit, shots)
        return significance.unpaired(name, scores.metric, list(scores.by_sample.values()), reference)
    theirs = harness.run(name, answerer(reference), limit, shots).by_sample
    significance.paired(name, "", [*theirs.values()], [*theirs.values()])  # a refusal comes before the second run
    ours = harness.run(name, answerer(subject), limit, shots)
    return significance.paired(name, ours.metric, [ours.by_sample[key] for key in theirs], [*theirs.values()])


def _limit(model: Model) -> float:
    return max(
        (all_formats()[name].max_kl for name in model.formats),
        default=max(fmt.max_kl for fmt in all_formats().values()),
    )


def _outline(model: Model) -> tuple[object, ...]:
    shapes = [(layer.index, mlp.count, mlp.hidden) for layer, mlp in model.routed if not layer.is_mtp]
    return shapes, model.config.top_k, model.config.count("vocab_size")


def _items(value: str | Sequence[str]) -> list[str]:
    return [
        item.strip()
        for each in ([value] if isinstance(value, str) else value)
        for item in each.split(",")
        if item.strip()
    ]


def _references(items: list[str], names: list[str]) -> dict[str, float]:
    scores = {}
    for item in items:
        name, _, score = item.rpartition("=")
        name = name.strip().lower() or (names[0].lower() if len(names) == 1 else "")
        try:
            scores[names[[each.lower() for each in names].index(name)]] = float(score)
        except ValueError:
            raise MoeconvError(f"--reference {item} must be TASK=SCORE, for one of --tasks and out of 100.") from None
    return scores


def _store(model: Model, new: Evaluation, given: str | Path) -> None:
    """Beside results on other texts and tasks. Another tool's folder, or the Hub's cache, stays as it is."""
    files = model.checkpoint.files
    folder = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises at an unknown user)
    if REPORT not in files.sizes or files.revision or not folder.is_dir():
        return
    old = read_evaluation(files) or Evaluation()
    texts = merged(old.texts, new.texts)
    tasks = {each.task: each for each in (*old.tasks, *new.tasks)}
    with suppress(PermissionError):
        replace_file(files.folder / EVALUATION, json_bytes(Evaluation(texts, [*tasks.values()]).to_dict()))
