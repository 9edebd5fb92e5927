"""Repeats on a trainer's experts the rescaling that calibration gave the served ones.

The served input scale of down was measured after the rescaling, and an update may replace only one of up and down.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moeconv.conversion.sync.arrivals import Arrival
from moeconv.models.model import Model
from moeconv.models.rescaling import STEPS_PER_OCTAVE, Rescaling


class LayerRescaling:
    """Multiplies each column of down by a factor, and divides up's matching row to make up for it."""

    def __init__(self, steps: Tensor, gated: bool) -> None:
        self._gated = gated
        self._factors = (steps.float() / STEPS_PER_OCTAVE).exp2()  # [experts, intermediate]
        self._factors_by_device: dict[torch.device, Tensor] = {}  # since each copy to a GPU waits for it
        self.input_growth = 1 / float(self._factors.min())  # the most by which an input of down grows

    def apply(self, arrival: Arrival) -> Arrival:
        stacks = dict(arrival.stacks)
        if "up" in stacks:
            factors = self._factors_for(stacks["up"], arrival.first_expert)
            divisors = factors if self._gated else factors.sqrt()  # without a gate, up's output is squared
            stacks["up"] = stacks["up"] / divisors[:, :, None]
        if "down" in stacks:
            factors = self._factors_for(stacks["down"], arrival.first_expert)
            stacks["down"] = stacks["down"] * factors[:, None, :]
        return replace(arrival, stacks=stacks)

    def _factors_for(self, stack: Tensor, first_expert: int) -> Tensor:
        if stack.device not in self._factors_by_device:
            self._factors_by_device[stack.device] = self._factors.to(stack.device)
        return self._factors_by_device[stack.device][first_expert : first_expert + len(stack)]


def read_rescalings(served: Model) -> dict[str, LayerRescaling]:
    """Return the rescalings that the checkpoint records, by experts' module."""
    record = Rescaling(served.checkpoint.files)
    rescalings = {}
    for _, spec in served.routed:
        steps = record.steps(spec)
        if steps is not None:
            rescalings[spec.module] = LayerRescaling(steps, spec.activation.gated)
    return rescalings
