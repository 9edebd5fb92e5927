"""Measures how far a model's predictions on text lie from its source's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.evaluation.estimates import estimate_mean, estimate_perplexity, estimate_share
from moeconv.evaluation.options import TextOptions
from moeconv.evaluation.predictor import Predictions, Predictor
from moeconv.evaluation.text_identity import TextIdentity
from moeconv.models.model import Model
from moeconv.models.runner.divergence import compare_log_probabilities
from moeconv.models.runner.texts import require_known_tokens, token_rows
from moeconv.numerics.formats import all_formats
from moeconv.report import MIN_TOKENS, Estimate, TextResult
from moeconv.storage.records import read_report

_KL_OF_A_NAN = 1e9  # a model that predicts NaN must fail, with a figure that JSON can hold


@dataclass(frozen=True)
class SampledText:
    identity: TextIdentity
    rows: Tensor  # token ids, `[rows, length]`
    is_calibration_text: bool = False


def sample_texts(options: TextOptions, model: Model, tokenizer: Any) -> list[SampledText]:
    """Take the rows that `model` will be measured on. A text that is given twice counts once."""
    length = options.sequence_length
    if context_length := model.config.count("max_position_embeddings"):
        length = min(length, context_length)
    report = read_report(model.checkpoint.files)
    calibration = report.calibration if report else None

    texts = {}
    for source in options.texts:
        identity = TextIdentity.of(source)
        rows = token_rows(source, tokenizer, options.samples, length)
        _require_enough_tokens(source, rows)
        require_known_tokens(rows, model)
        texts[identity] = SampledText(identity, rows, identity.was_calibrated_on(calibration))
    return list(texts.values())


def measure_text(text: SampledText, source: Predictor, quantized: Predictor, max_kl: float) -> TextResult:
    """Compare two models' predictions on a text. The result passes if the mean KL divergence is within `max_kl`."""
    actual = quantized.predict(text.rows)
    expected = source.predict(text.rows)
    comparison = compare_log_probabilities(
        expected.log_probabilities,
        actual.log_probabilities,
        text.rows,
        expected.vocabulary_size,
        expected.predicts_tokens,
    )
    kl = estimate_mean(comparison.kl.nan_to_num(nan=_KL_OF_A_NAN, posinf=_KL_OF_A_NAN))
    return TextResult(
        text=text.identity.name,
        tokens=comparison.kl.numel(),
        activations=quantized.activations,
        kl=kl,
        top1_agreement=estimate_share(comparison.same_top),
        routing_changed=_routing_changed(expected, actual),
        perplexity=None if comparison.loss is None else estimate_perplexity(comparison.loss),
        source_perplexity=None if comparison.source_loss is None else estimate_perplexity(comparison.source_loss),
        max_kl=max_kl,
        passed=kl.value <= max_kl,
        text_digest=text.identity.digest,
        calibration_text=text.is_calibration_text,
        kv_cache=actual.kv_cache,
    )


def default_max_kl(model: Model) -> float:
    """Return the highest limit among the model's formats, or among all formats if it is not quantized."""
    formats = all_formats()
    names = model.formats or list(formats)
    return max(formats[name].max_kl for name in names)


def _routing_changed(source: Predictions, quantized: Predictions) -> Estimate | None:
    """Return the share of tokens whose set of experts differs, averaged over the layers, if both routings are known."""
    if source.routing is None or quantized.routing is None:
        return None
    changed = (source.routing != quantized.routing).any(3)  # [layers, rows, length]
    return estimate_share(changed.double().mean(0))


def _require_enough_tokens(source: str | Path, rows: Tensor) -> None:
    predicted_tokens = rows[:, 1:].numel()
    if predicted_tokens < MIN_TOKENS:
        raise MoeconvError(
            f"{source} gives {predicted_tokens} tokens to predict, and a verdict needs {MIN_TOKENS}. "
            "Give a longer text, or raise --samples or --sequence-length."
        )
