"""What evaluation on text needs of a model: its predictions. A new way to run a model is one more `Predictor`."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moeconv.models.runner.divergence import LogProbabilities, log_probabilities_from
from moeconv.models.runner.routed import Routed
from moeconv.models.runner.runner import Runner
from moeconv.progress import Progress


@dataclass(frozen=True)
class Predictions:
    """A model's next-token predictions for some rows of text."""

    log_probabilities: LogProbabilities  # called for one chunk of positions after another
    vocabulary_size: int
    # Each token's experts in ascending order, `[layers, rows, length, k]` on the CPU. None if they are not known.
    routing: Tensor | None = None
    predicts_tokens: bool = True  # False for a token classifier, whose vocabulary is its labels
    kv_cache: str | None = None  # how a quantized KV cache was treated, in the words that the result shows


class Predictor(Protocol):
    @property
    def activations(self) -> str:
        """How the activations are treated, in the words that the result shows, such as "simulated"."""

    def predict(self, rows: Tensor) -> Predictions:
        """Run the model on token ids `[rows, length]`."""


@dataclass(frozen=True)
class RunnerPredictor:
    """Predicts with moeconv's own runner. It keeps the last hidden states, and applies the head chunk by chunk."""

    runner: Runner
    activations: str
    progress: Progress
    kv_cache: str | None = None

    def predict(self, rows: Tensor) -> Predictions:
        model = self.runner.model
        bytes_per_layer = model.checkpoint.nbytes // len(model.routed)
        running_layers = [layer for layer, _ in model.routed if not layer.is_mtp]
        self.progress.start(bytes_per_layer * len(running_layers))

        routing = []
        compute_experts = self.runner.experts

        def record_and_compute(routed: Routed) -> Tensor:
            routing.append(routed.chosen.reshape(*rows.shape, -1).sort().values.int().cpu())
            if len(routing) <= len(running_layers):  # a model may run a layer several times
                self.progress.advance(bytes_per_layer)
            return compute_experts(routed)

        self.runner.experts = record_and_compute
        try:
            hidden = self.runner.hidden_states(rows).last_hidden_state
        finally:
            self.runner.experts = compute_experts
        return Predictions(
            log_probabilities=log_probabilities_from(self.runner, hidden),
            vocabulary_size=self.runner.vocabulary_size,
            routing=torch.stack(routing),
            predicts_tokens=self.runner.kind != "classifier",
            kv_cache=self.kv_cache,
        )
