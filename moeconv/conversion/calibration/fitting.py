"""Fits one layer's experts to text.

The same text reaches the layer twice: through the unquantized model, and through the layers quantized so far. The
experts are given the second, and are fitted to what the unquantized experts make of the first.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moeconv.conversion.calibration import hessians
from moeconv.conversion.calibration.roundings import CalibratedRounding, InputStatistics, WeightedRounding
from moeconv.conversion.execution.groups import FittedGroup, SourceGroup
from moeconv.errors import MoeconvError
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.models.rescaling import STEPS_PER_OCTAVE, can_rescale
from moeconv.models.runner.experts import activations, assignments, project_down, single
from moeconv.models.runner.routed import Routed
from moeconv.numerics.formats import Format
from moeconv.numerics.recode import choose_matrices
from moeconv.numerics.tensor import Matrices, QuantizedTensor, dequantize
from moeconv.verification.checks.weights import require_in_range

# In the rescaling, a column of down grows with its input's energy, and shrinks with its own, by these powers.
_INPUT_POWER = 0.15
_WEIGHT_POWER = 0.25
_MOST_OCTAVES = 1.5
_REFIT_DAMPING = 4.0  # times the ridge that is used for rounding
_POOL_SIZE = 8 * hessians.POOLED_TOKENS  # the tokens that stand for the whole layer
# With fewer tokens than this, an expert's down is not refitted, and its Hessian leans on the layer's tokens.
_ENOUGH_TOKENS = 4 * hessians.POOLED_TOKENS


class LayerFit:
    """The fit of one layer. After `fit`, the public attributes hold what the layer's experts computed.

    `original` and `quantized` are what the experts are asked in the unquantized model and in the quantized one.
    `may_rescale` is false where down's inputs were already measured, which rescaling would change.
    """

    def __init__(
        self,
        *,
        original: Routed,
        quantized: Routed,
        mlp: MlpSpec,
        fmt: Format,
        method: CalibratedRounding,
        may_rescale: bool,
    ) -> None:
        self._original = original
        self._quantized = quantized
        self._mlp = mlp
        self._format = fmt
        self._method = method
        self._may_rescale = may_rescale
        self._original_assignments = assignments(original.ids, original.weights, mlp.count)
        self._assignments = assignments(quantized.ids, quantized.weights, mlp.count)
        self._importance = hessians.token_importance(original.residual)
        self._pooled_tokens = _evenly_spaced(quantized.tokens, _POOL_SIZE)
        self._pooled_hessian = hessians.gram(self._pooled_tokens)
        self._down_inputs: dict[int, Tensor] = {}  # by expert, until its down is rounded
        self.original_output = torch.zeros_like(original.tokens)
        self.quantized_output = torch.zeros_like(quantized.tokens)
        self.down_input_amax = 0.0

    def fit(self, groups: list[SourceGroup], residual_gain: float | None) -> list[FittedGroup]:
        """Quantize gate and up of all experts, and then down, which can make up for the errors before it.

        `residual_gain` is what the experts' output is multiplied by as it is added to the hidden states, if it is
        added directly. With it, down also makes up for the errors of earlier layers.
        """
        for group in groups:
            self._require_in_range(group)
        try:
            half_fitted = [self._fit_gate_and_up(self._run_original(group)) for group in groups]
            target = self.original_output
            if residual_gain:
                target = target + (self._original.residual - self._quantized.residual) / residual_gain
            return [self._fit_down(group, target) for group in half_fitted]
        except torch.linalg.LinAlgError as error:
            raise MoeconvError(
                f"The experts of {self._original.layer.name} cannot be fitted: their activations overflow float32 or "
                "vanish. A weight in or before that layer is probably far too large. Check that the source runs, "
                "or pass --rounding search."
            ) from error

    def _require_in_range(self, group: SourceGroup) -> None:
        for projection, stack in group.weights.projections.items():
            modules = self._mlp.modules(projection, group.expert_range)
            for module, matrix in zip(modules, dequantize(stack), strict=True):
                require_in_range(matrix, module)

    def _run_original(self, group: SourceGroup) -> SourceGroup:
        """Add the unquantized experts' output to `original_output`, and return the group with its rescaling."""
        keeps_function = can_rescale(group.weights.activation) and group.weights.up_bias is None
        rescales = self._method.needs_rescaling and self._may_rescale and keeps_function
        steps = []
        for position, expert_id in enumerate(group.expert_range):
            expert = single(group.weights, position)
            rows, routing_weights = self._original_assignments[expert_id]
            down_input = activations(expert, self._original.tokens[rows])
            self.original_output.index_add_(0, rows, project_down(expert, down_input).mul_(routing_weights))
            if rescales:
                token_weights = hessians.capped(routing_weights * self._importance[rows], down_input)
                steps.append(_rescaling_steps(down_input * token_weights, expert.down[0]))
        return replace(group, rescaling_steps=torch.stack(steps)) if rescales else group

    def _fit_gate_and_up(self, group: SourceGroup) -> FittedGroup:
        """Return the group with gate and up quantized, and with the source's down for now."""
        original = group.original()
        names = [name for name in original.projections if name != "down"]
        sources = [original.projections[name] for name in names]
        statistics = InputStatistics(torch.stack([self._gate_and_up_hessian(index) for index in group.expert_range]))
        rounded = self._round(torch.cat(sources, 1), statistics, sources)
        experts: ExpertWeights[Matrices] = original.with_projections(dict(zip(names, rounded, strict=True)))

        for position, expert_id in enumerate(group.expert_range):
            expert = single(experts, position)
            rows, routing_weights = self._assignments[expert_id]
            down_input = activations(expert, self._quantized.tokens[rows])
            self.quantized_output.index_add_(0, rows, project_down(expert, down_input).mul_(routing_weights))
            self._down_inputs[expert_id] = down_input.bfloat16()
            if len(rows):
                self.down_input_amax = max(self.down_input_amax, float(down_input.abs().max()))
        return FittedGroup(group, replace(experts, down=group.weights.down))

    def _gate_and_up_hessian(self, expert_id: int) -> Tensor:
        rows, routing_weights = self._assignments[expert_id]
        inputs = self._quantized.tokens[rows].mul_(routing_weights.abs().sqrt() * self._importance[rows])
        return hessians.damp_gate_and_up(hessians.blend(hessians.gram(inputs), len(rows), self._pooled_hessian))

    def _fit_down(self, group: FittedGroup, target: Tensor) -> FittedGroup:
        """Quantize down, so that the layer's output comes close to `target`, `[tokens, hidden]`."""
        source = group.source.original().down
        refitted = []
        damped_hessians = []
        for position, expert_id in enumerate(group.source.expert_range):
            rows, routing_weights = self._assignments[expert_id]
            down_input = self._down_inputs[expert_id].float()
            token_weights = hessians.capped(routing_weights * self._importance[rows], down_input)
            importance = token_weights / routing_weights.where(routing_weights != 0, 1.0)
            inputs = down_input * (routing_weights * importance)
            hessian = hessians.gram(inputs)
            down = source[position]
            if len(rows) < _ENOUGH_TOKENS:
                pooled_hessian = self._pooled_down_hessian(single(group.quantized, position))
                hessian = hessians.blend(hessian, len(rows), pooled_hessian)
            elif self._method.refit_limit:
                error = (target[rows] - self.quantized_output[rows]).mul_(importance)
                move = self._refit_move(down, inputs, hessian, error)
                down = down + move
                self.quantized_output.index_add_(0, rows, (down_input @ move.T).mul_(routing_weights))
            refitted.append(down)
            damped_hessians.append(hessian + torch.diag(hessians.down_ridge(hessian)))

        (rounded,) = self._round(torch.stack(refitted), InputStatistics(torch.stack(damped_hessians)), [source])
        for expert_id, after, before in zip(group.source.expert_range, rounded.decode(), refitted, strict=True):
            rows, routing_weights = self._assignments[expert_id]
            down_input = self._down_inputs.pop(expert_id).float()
            self.quantized_output.index_add_(0, rows, (down_input @ (after - before).T).mul_(routing_weights))
        return replace(group, quantized=replace(group.quantized, down=rounded))

    def _pooled_down_hessian(self, expert: ExpertWeights[Tensor]) -> Tensor:
        """Return the Hessian that this expert's down would have if the router sent it tokens of every kind."""
        inputs = activations(expert, _evenly_spaced(self._pooled_tokens, hessians.POOLED_TOKENS))
        return hessians.gram(inputs * hessians.capped(torch.ones_like(inputs[:, :1]), inputs))

    def _refit_move(self, down: Tensor, inputs: Tensor, hessian: Tensor, error: Tensor) -> Tensor:
        """Return the change to `down` that best removes `error`, by ridge regression and within the refit's limit."""
        error *= hessians.capped(torch.ones_like(error[:, :1]), error)
        ridge = torch.diag(_REFIT_DAMPING * hessians.down_ridge(hessian))
        move = torch.cholesky_solve(inputs.T @ error, torch.linalg.cholesky(hessian + ridge)).T
        limit = self._method.refit_limit * down.square().mean(1, keepdim=True).sqrt()
        return move.clamp_(-limit, limit)

    def _round(self, weights: Tensor, statistics: InputStatistics, sources: list[Tensor]) -> list[QuantizedTensor]:
        """Round `weights`, which joins the rows of one stack for each of `sources`, and return those stacks apart.

        An expert that moves too far from its source is rounded to its nearest codes instead.
        """
        height = sources[0].shape[1]

        def split(joined: QuantizedTensor) -> list[QuantizedTensor]:
            stacks = []
            for index in range(len(sources)):
                stack = joined.rows(slice(index * height, (index + 1) * height))
                assert stack is not None, "planning refuses widths that would cut through blocks"
                stacks.append(stack)
            return stacks

        rounded = self._method.round(weights, statistics, self._format)
        pairs = zip(split(rounded), sources, strict=True)
        too_far = torch.stack([self._method.moved_too_far(stack, source) for stack, source in pairs]).any(0)
        if too_far.any():
            nearest = WeightedRounding().round(torch.cat(sources, 1), statistics, self._format)
            rounded = choose_matrices(~too_far.to(weights.device), rounded, nearest)
        return split(rounded)


def _rescaling_steps(down_input: Tensor, down: Tensor) -> Tensor:
    """Return the step of each channel, `[I]`, from down's weighted inputs `[tokens, I]` and its weights `[H, I]`."""
    input_energy = down_input.square().sum(0)
    weight_energy = down.square().sum(0)
    octaves = (
        _INPUT_POWER * (input_energy + input_energy.median() / 2 + 1e-20).log2()
        - _WEIGHT_POWER * (weight_energy + weight_energy.median() / 100 + 1e-30).log2()
    )
    return ((octaves - octaves.median()).clamp(-_MOST_OCTAVES, _MOST_OCTAVES) * STEPS_PER_OCTAVE).round()


def _evenly_spaced(tokens: Tensor, count: int) -> Tensor:
    """Return about `count` of the rows, or all if there are fewer."""
    return tokens[:: max(len(tokens) // count, 1)]
