"""How far a model's predictions on text lie from its source's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.models.runner.divergence import compare_predictions
from moeconv.models.runner.runner import Routed, Runner
from moeconv.progress import Progress
from moeconv.report import Estimate, TextResult, binomial_error

_SPAN = 64  # tokens; neighbours' errors are related, so standard errors come from the means of spans


@dataclass(frozen=True)
class Pass:
    runner: Runner
    hidden: Tensor  # [rows, length, H]
    routes: Tensor  # [layers, rows, length, k], sorted

    @classmethod
    def over(cls, runner: Runner, rows: Tensor, progress: Progress) -> "Pass":
        routes, experts, step = [], runner.experts, runner.model.checkpoint.nbytes // len(runner.model.routed)

        def recording(routed: Routed) -> Tensor:
            routes.append(routed.ids.view(*rows.shape, -1).sort().values.int().cpu())
            progress.advance(step)
            return experts(routed)

        progress.start(step * sum(not layer.is_mtp for layer, _ in runner.model.routed))
        runner.experts = recording
        try:
            return cls(runner, runner.hidden_states(rows).last_hidden_state, torch.stack(routes))
        finally:
            runner.experts = experts

    def part(self, rows: slice) -> "Pass":
        return Pass(self.runner, self.hidden[rows], self.routes[:, rows])


def measure_text(name: str, rows: Tensor, source: Pass, quantized: Pass, activations: str, max_kl: float) -> TextResult:
    compared = compare_predictions(source.runner, source.hidden, quantized.runner, quantized.hidden, rows)
    kl = _mean(compared.kl.nan_to_num(1e9, 1e9))
    return TextResult(
        name, compared.kl.numel(), activations, kl,
        top1_agreement=_share(compared.same_top),
        routing_changed=_share((source.routes != quantized.routes).any(3).double().mean(0)),
        perplexity=_exponential(_mean(compared.loss)),
        source_perplexity=_exponential(_mean(compared.source_loss)),
        max_kl=max_kl, passed=kl.value <= max_kl,
    )  # fmt: skip


def _mean(values: Tensor) -> Estimate:
    flat = values.flatten()
    spans = torch.stack([span.mean() for span in flat.tensor_split(max(len(flat) // _SPAN, 2))])
    # A few spans may agree by chance, so the error is at least what independent tokens would give.
    error = max(spans.std() / len(spans) ** 0.5, flat.std() / len(flat) ** 0.5)
    return Estimate(float(flat.mean()), float(error))


def _share(values: Tensor) -> Estimate:
    mean = _mean(values)
    return Estimate(mean.value, max(mean.standard_error, binomial_error(mean.value, values.numel())))


def _exponential(loss: Estimate) -> Estimate:
    value, error = torch.tensor([loss.value, loss.standard_error], dtype=torch.float64).nan_to_num(100.0).clamp(max=100)
    return Estimate(float(value.exp()), float(value.exp() * error))
