"""Repeats on a trainer's experts the rescaling that calibration gave the served ones.

The served input scale of down was measured after the rescaling, and an update may replace only one of up and down.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moeconv.conversion.sync.arrivals import Arrival
from moeconv.models.rescaling import STEPS_PER_OCTAVE


class LayerRescaling:
    def __init__(self, steps: Tensor, gated: bool) -> None:
        factors = (steps.float() / STEPS_PER_OCTAVE).exp2()  # [experts, intermediate]
        self._gated = gated
        self._factors = {factors.device: factors}  # by device, since each copy to a GPU waits for it
        self.input_growth = 1 / float(factors.min())  # the most by which an input of down grows

    def apply(self, arrival: Arrival) -> Arrival:
        stacks = dict(arrival.stacks)
        if "up" in stacks:
            factors = self._factors_for(stacks["up"], arrival.first)
            stacks["up"] = stacks["up"] / (factors if self._gated else factors.sqrt())[:, :, None]
        if "down" in stacks:
            stacks["down"] = stacks["down"] * self._factors_for(stacks["down"], arrival.first)[:, None, :]
        return replace(arrival, stacks=stacks)

    def _factors_for(self, stack: Tensor, first: int) -> Tensor:
        if stack.device not in self._factors:
            self._factors[stack.device] = self._factors[torch.device("cpu")].to(stack.device)
        return self._factors[stack.device][first : first + len(stack)]
