"""Fits one layer's 4-bit experts to text.

Two streams of the same text reach the layer: one through the original model, and one through the layers
quantized so far. The experts are given the second, and aim at what the original made of the first.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeconv.conversion.calibration import hessians
from moeconv.errors import MoeconvError
from moeconv.models.experts import ExpertWeights
from moeconv.models.rescaling import STEPS_PER_OCTAVE, can_rescale, rescaled
from moeconv.models.runner.experts import activations, assignments, project_down, single
from moeconv.models.runner.runner import Routed
from moeconv.numerics.formats import Format
from moeconv.numerics.gptq import round_with_hessian
from moeconv.numerics.recode import choose_matrices
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize
from moeconv.verification.checks.agreement import disagreeing
from moeconv.verification.checks.weights import require_in_range

# A column of down grows with its input's energy, and shrinks with its own, by these powers.
_INPUT_POWER, _WEIGHT_POWER = 0.15, 0.25
_MOST_MOVE = 0.25  # of any weight in a refit, as a share of its row's root mean square
_REFIT_DAMPING = 4.0  # times the ridge used for rounding


@dataclass(frozen=True)
class Group:
    chosen: range
    source: ExpertWeights[Matrices]
    steps: Tensor | None = None  # of the rescaling
    fitted: ExpertWeights[Matrices] | None = None

    def original(self) -> ExpertWeights[Tensor]:
        """In float32, after the rescaling."""
        values = self.source.map(lambda stack: dequantize(stack).float())
        return values if self.steps is None else rescaled(values, self.steps)


class LayerFit:
    def __init__(self, original: Routed, quantized: Routed, count: int, fmt: Format, feedback: bool) -> None:
        self._original, self._quantized, self._format, self._feedback = original, quantized, fmt, feedback
        self._original_tokens = assignments(original.ids, original.weights, count)
        self._tokens = assignments(quantized.ids, quantized.weights, count)
        self._importance = hessians.token_importance(original.residual)
        self._pool = quantized.tokens[:: max(len(quantized.tokens) // (8 * hessians.POOLED_TOKENS), 1)]
        self._pooled_moments = hessians.gram(self._pool)
        self._hidden: dict[int, Tensor] = {}
        self.original_output = torch.zeros_like(original.tokens)
        self.output = torch.zeros_like(quantized.tokens)
        self.hidden_amax = 0.0

    def fit(self, groups: list[Group], stream_gain: float | None) -> list[Group]:
        """`stream_gain` is what the experts' output is multiplied by as it joins the stream, if it does so directly."""
        for group in groups:
            self._require_in_range(group)
        try:
            groups = [self._fit_first(self._run_original(group)) for group in groups]
            drift = (self._original.residual - self._quantized.residual) / stream_gain if stream_gain else 0
            target = self.original_output + drift
            return [self._fit_down(group, target) for group in groups]
        except torch.linalg.LinAlgError as error:
            raise MoeconvError(
                f"The experts of {self._original.layer.name} cannot be fitted: their activations overflow float32 or "
                "vanish. A weight in or before that layer is probably far too large. Check that the source runs, "
                "or pass --rounding search."
            ) from error

    def _require_in_range(self, group: Group) -> None:
        mlp = self._original.layer.routed
        assert mlp is not None
        for projection, stack in group.source.projections.items():
            for name, matrix in zip(mlp.modules(projection, group.chosen), dequantize(stack), strict=True):
                require_in_range(matrix, name)

    def _run_original(self, group: Group) -> Group:
        steps = []
        for at, index in enumerate(group.chosen):
            expert, (rows, weights) = single(group.source, at), self._original_tokens[index]
            hidden = activations(expert, self._original.tokens[rows])
            self.original_output.index_add_(0, rows, project_down(expert, hidden).mul_(weights))
            energy = (hidden * hessians.capped(weights * self._importance[rows], hidden)).square().sum(0)
            own = expert.down[0].square().sum(0)
            octaves = (
                _INPUT_POWER * (energy + energy.median() / 2 + 1e-20).log2()
                - _WEIGHT_POWER * (own + own.median() / 100 + 1e-30).log2()
            )
            steps.append(((octaves - octaves.median()).clamp(-1.5, 1.5) * STEPS_PER_OCTAVE).round())
        return replace(
            group, steps=torch.stack(steps) if self._feedback and can_rescale(group.source.activation) else None
        )

    def _fit_first(self, group: Group) -> Group:
        original, stack = group.original(), []
        for index in group.chosen:
            rows, weights = self._tokens[index]
            inputs = self._quantized.tokens[rows].mul_(weights.abs().sqrt() * self._importance[rows])
            stack.append(hessians.damp_first(hessians.blend(hessians.gram(inputs), len(rows), self._pooled_moments)))
        names = [name for name in original.projections if name != "down"]
        sources = [original.projections[name] for name in names]
        halves = self._round(torch.cat(sources, 1), torch.stack(stack), sources)
        fitted: ExpertWeights[Matrices] = original.with_projections(dict(zip(names, halves, strict=True)))
        for at, index in enumerate(group.chosen):
            expert, (rows, weights) = single(fitted, at), self._tokens[index]
            hidden = activations(expert, self._quantized.tokens[rows])
            self.output.index_add_(0, rows, project_down(expert, hidden).mul_(weights))
            self._hidden[index] = hidden.bfloat16()
            self.hidden_amax = max(self.hidden_amax, float(hidden.abs().max()) if len(rows) else 0.0)
        return replace(group, fitted=replace(fitted, down=group.source.down))

    def _fit_down(self, group: Group, target: Tensor) -> Group:
        assert group.fitted is not None
        before, wanted, stack = group.original().down, [], []
        for at, index in enumerate(group.chosen):
            (rows, weights), hidden = self._tokens[index], self._hidden[index].float()
            importance = hessians.capped(weights * self._importance[rows], hidden) / weights.where(weights != 0, 1.0)
            inputs = hidden * (weights * importance)
            own, down = hessians.gram(inputs), before[at]
            if len(rows) < 4 * hessians.POOLED_TOKENS:
                pooled = activations(
                    single(group.fitted, at), self._pool[:: max(len(self._pool) // hessians.POOLED_TOKENS, 1)]
                )
                own = hessians.blend(
                    own, len(rows), hessians.gram(pooled * hessians.capped(torch.ones_like(pooled[:, :1]), pooled))
                )
            elif self._feedback:
                miss = (target[rows] - self.output[rows]).mul_(importance)
                miss *= hessians.capped(torch.ones_like(importance), miss)
                ridge = torch.diag(_REFIT_DAMPING * hessians.down_ridge(own))
                move = torch.cholesky_solve(inputs.T @ miss, torch.linalg.cholesky(own + ridge)).T
                reach = _MOST_MOVE * down.square().mean(1, keepdim=True).sqrt()
                down = down + move.clamp_(-reach, reach)
                self.output.index_add_(0, rows, (hidden @ move.T).mul_(weights))
            wanted.append(down)
            stack.append(own + torch.diag(hessians.down_ridge(own)))
        (rounded,) = self._round(torch.stack(wanted), torch.stack(stack), [before])
        for index, after, down in zip(group.chosen, rounded.decode(), wanted, strict=True):
            rows, weights = self._tokens[index]
            self.output.index_add_(0, rows, (self._hidden.pop(index).float() @ (after - down).T).mul_(weights))
        return replace(group, fitted=replace(group.fitted, down=rounded))

    def _round(self, wanted: Tensor, second_moments: Tensor, sources: list[Tensor]) -> list[QuantizedTensor]:
        """One result for each of the stacks that `wanted` joins. An expert that strays too far is rounded plainly."""

        def apart(joined: QuantizedTensor) -> list[QuantizedTensor]:
            rows = sources[0].shape[1]
            return [part for at in range(len(sources)) if (part := joined.rows(slice(at * rows, (at + 1) * rows)))]

        fitted = round_with_hessian(wanted, second_moments, self._format, self._feedback)
        strayed = torch.stack([disagreeing(*pair) for pair in zip(apart(fitted), sources, strict=True)]).any(0)
        if strayed.any():
            plain = round_with_hessian(torch.cat(sources, 1), second_moments, self._format, feedback=False)
            fitted = choose_matrices(~strayed.to(wanted.device), fitted, plain)
        return apart(fitted)
