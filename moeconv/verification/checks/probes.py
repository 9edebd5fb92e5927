"""Tokens that put every expert to work, and the distance between two outputs on them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.moe import down_inputs, down_outputs

TOKENS_PER_EXPERT = 16
# At this size SwiGLU is far from symmetric in gate and up, and GPT-OSS's clamp starts to act.
_PREACTIVATION_RMS = 2.0
# The experts' tokens may have to share one input scale, so their sizes stay this close to the median.
_MAX_OCTAVES_FROM_MEDIAN = 3
# Every input type holds these values exactly, so the only rounding left is the kernel's own.
_EXACT_VALUES = (1, -1, 0.5, -0.5, 0.25, -0.25)


@dataclass(frozen=True)
class Probes:
    """Each expert's own tokens, and what the float32 reference computes from them."""

    tokens: Tensor  # [E, T, H]: expert e alone takes tokens[e]
    expected: Tensor  # [E, T, H]
    reference_norm: Tensor  # [E]: what an error is relative to
    hidden_amax: Tensor  # [E]: the largest magnitude in down's input

    def select(self, experts: slice) -> "Probes":
        return Probes(
            self.tokens[experts], self.expected[experts], self.reference_norm[experts], self.hidden_amax[experts]
        )

    def errors(self, output: Tensor) -> Tensor:
        """Return each expert's relative L2 error, as `[E]`. `output` is `[E * T, H]` or `[E, T, H]`."""
        return self.relative_size(output.reshape(self.expected.shape) - self.expected)

    def relative_size(self, difference: Tensor) -> Tensor:
        """Return the L2 norm of each expert's share of a difference between outputs, over its reference norm."""
        return _ratio(_norms(difference.reshape(self.expected.shape)), self.reference_norm)


def relative_errors(output: Tensor, expected: Tensor) -> Tensor:
    """Return each expert's L2 error relative to `expected`. Both tensors are `[E, T, H]`."""
    return _ratio(_norms(output - expected), _norms(expected))


def make_probes(experts: ExpertWeights[Tensor]) -> Probes:
    """Make tokens that suit the size of each expert's dequantized weights, and run the reference on them."""
    tokens = _sized_tokens(experts)
    hidden = down_inputs(experts, tokens)
    expected = down_outputs(experts, hidden)
    reference_norm = _norms(expected)
    if experts.down_bias is not None:
        # A large bias must not hide the weights' share, though BF16 can only resolve so much beside it.
        reference_norm = torch.maximum(_norms(expected - experts.down_bias[:, None]), reference_norm / 4)
    return Probes(
        tokens=tokens,
        expected=expected,
        reference_norm=reference_norm.clamp(min=1e-30),
        hidden_amax=hidden.abs().amax((1, 2)),
    )


def _sized_tokens(experts: ExpertWeights[Tensor]) -> Tensor:
    """Scale one pattern by a power of two for each expert, which keeps its values exact."""
    pattern = _pattern(experts.hidden, experts.up.device)
    activated = experts.up if experts.gate is None else experts.gate
    rms = (pattern @ activated.float().mT).square().mean((1, 2)).sqrt()
    octaves = (_PREACTIVATION_RMS / rms).log2().round()  # infinite for a dead expert
    median = octaves.where(octaves.isfinite(), torch.nan).nanmedian().nan_to_num(0.0).clamp(-40, 40)
    octaves = octaves.nan_to_num(0.0).clamp(median - _MAX_OCTAVES_FROM_MEDIAN, median + _MAX_OCTAVES_FROM_MEDIAN)
    return (pattern * octaves.exp2()[:, None, None]).bfloat16().float()


@cache
def _pattern(hidden: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(_EXACT_VALUES), (TOKENS_PER_EXPERT, hidden), generator=generator, device="cpu")
    return torch.tensor(_EXACT_VALUES, dtype=torch.float32, device=device)[picks.to(device)]


def _norms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=(1, 2), dtype=torch.float64)


def _ratio(error: Tensor, norm: Tensor) -> Tensor:
    """A NaN counts as infinite, so that it exceeds every limit."""
    return (error / norm).nan_to_num(nan=torch.inf, posinf=torch.inf)
