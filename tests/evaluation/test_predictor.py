"""Evaluation on text takes any class that returns log-probabilities. The ones here use nothing of moeconv's runner."""

import math

import pytest
import torch

from moeconv import Progress
from moeconv.evaluation.on_text import SampledText, measure_text
from moeconv.evaluation.predictor import Predictions
from moeconv.evaluation.serving import ServedModel
from moeconv.evaluation.text_identity import TextIdentity
from moeconv.models.model import open_model

ROWS = torch.randint(3, 64, (3, 40), generator=torch.Generator().manual_seed(0))
TEXT = SampledText(TextIdentity("text", None), ROWS)


class Engine:
    """Stands for a live engine: it returns log-probabilities, and knows nothing of routing."""

    activations = "an engine's"

    def __init__(self, compute_logits):
        self.compute_logits = compute_logits
        self.chunk_sizes = []

    @torch.no_grad()
    def predict(self, rows):
        table = self.compute_logits(rows)[:, :-1].flatten(0, 1).log_softmax(-1)

        def log_probabilities(positions):
            self.chunk_sizes.append(positions.stop - positions.start)
            return table[positions]

        return Predictions(log_probabilities, vocabulary_size=table.shape[1])


def constant_engine(*probabilities):
    return Engine(lambda rows: torch.tensor(probabilities).log().expand(*rows.shape, -1))


def test_another_predictor_is_compared_with_the_runner(family):
    folder, model = family("qwen3_moe")
    source = ServedModel(open_model(folder), torch.device("cpu")).predictor(Progress())

    result = measure_text(TEXT, source, Engine(lambda rows: model(rows).logits), max_kl=1e-5)
    assert result.passed
    assert result.top1_agreement.value == 1
    assert result.activations == "an engine's"
    assert result.routing_changed is None

    assert not measure_text(TEXT, source, Engine(lambda rows: model(rows).logits.roll(1, 1)), max_kl=1e-3).passed


def test_known_answers_in_chunks(monkeypatch):
    monkeypatch.setattr("moeconv.models.runner.divergence._LOGITS_AT_ONCE", 2 * 50)
    zeros = SampledText(TEXT.identity, torch.zeros_like(ROWS))
    engine = constant_engine(0.5, 0.5)
    result = measure_text(zeros, constant_engine(0.25, 0.75), engine, max_kl=0.1)
    assert engine.chunk_sizes == [50, 50, 17]
    assert result.kl.value == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5), rel=1e-5)
    assert result.source_perplexity.value == pytest.approx(4)
    assert result.perplexity.value == pytest.approx(2)
    assert not result.passed


def test_a_model_that_predicts_nan_fails():
    zeros = SampledText(TEXT.identity, torch.zeros_like(ROWS))
    result = measure_text(zeros, constant_engine(0.5, 0.5), constant_engine(0.5, math.nan), max_kl=100)
    assert not result.passed
    assert math.isfinite(result.kl.value)
    assert math.isfinite(result.perplexity.value)
