"""Tokens that put every expert to work, and the distance between two outputs on them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from moeconv.models.experts import ExpertWeights
from moeconv.models.reference.moe import down_outputs, hidden_states

TOKENS_PER_EXPERT = 16
# Where SwiGLU is far from symmetric in gate and up, and GPT-OSS's clamp starts to act.
_PREACTIVATION_RMS = 2.0
_MOST_OCTAVES = 3  # between experts' tokens, which may have to share one input scale


@dataclass(frozen=True)
class Probes:
    tokens: Tensor  # [E, T, H]: expert e alone takes tokens[e]
    expected: Tensor
    reference_norm: Tensor  # [E]: what an error is relative to
    hidden_amax: Tensor  # [E], of down's input

    def errors(self, output: Tensor, expected: Tensor | None = None) -> Tensor:
        """Each expert's relative L2 error. NaN counts as infinite."""
        miss = _norms(output.reshape(self.expected.shape) - (self.expected if expected is None else expected))
        return (miss / (self.reference_norm if expected is None else _norms(expected))).nan_to_num(torch.inf, torch.inf)


def make_probes(experts: ExpertWeights[Tensor]) -> Probes:
    pattern = _pattern(experts.hidden, experts.up.device)
    first = experts.up if experts.gate is None else experts.gate
    rms = (pattern @ first.float().mT).square().mean((1, 2)).sqrt()
    octaves = (_PREACTIVATION_RMS / rms).log2().round()
    usual = octaves.where(octaves.isfinite(), torch.nan).nanmedian().nan_to_num(0.0).clamp(-40, 40)
    octaves = octaves.nan_to_num(0.0).clamp(usual - _MOST_OCTAVES, usual + _MOST_OCTAVES)
    tokens = (pattern * octaves.exp2()[:, None, None]).bfloat16().float()

    hidden = hidden_states(experts, tokens)
    expected = down_outputs(experts, hidden)
    reference_norm = _norms(expected)
    if experts.down_bias is not None:
        # A large bias must not hide the weights' share, though BF16 can only resolve so much beside it.
        reference_norm = torch.maximum(_norms(expected - experts.down_bias[:, None]), reference_norm / 4)
    return Probes(tokens, expected, reference_norm.clamp(min=1e-30), hidden.abs().amax((1, 2)))


@cache
def _pattern(hidden: int, device: torch.device) -> Tensor:
    """Values that every input format holds exactly, so that only the kernel's own rounding is left."""
    picks = torch.randint(6, (TOKENS_PER_EXPERT, hidden), generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.tensor([1, -1, 0.5, -0.5, 0.25, -0.25], dtype=torch.float32, device=device)[picks.to(device)]


def _norms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=(1, 2), dtype=torch.float64)
