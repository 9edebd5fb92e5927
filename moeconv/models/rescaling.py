"""Rescales a row of up against the same column of down, which leaves an expert's function as it is.

Calibration does this to make the weights easier to round. The checkpoint records by how much, so that it can still
be compared with its source.
"""

import base64
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeconv.errors import Malformed, MoeconvError, require_version
from moeconv.models.activation import Activation
from moeconv.models.experts import ExpertWeights
from moeconv.models.families.structure import MlpSpec
from moeconv.storage.files import Files
from moeconv.storage.side_files import RESCALING

RESCALING_VERSION = 1
STEPS_PER_OCTAVE = 16


def can_rescale(activation: Activation) -> bool:
    """Return whether a factor passes through the activation. It does not where up is clamped or capped."""
    return activation.scales_with_up


def rescaled(experts: ExpertWeights[Tensor], steps: Tensor) -> ExpertWeights[Tensor]:
    """Multiply column i of expert e's down by `2 ** (steps[e, i] / 16)`, and shrink row i of its up to match."""
    factors = (steps.to(experts.up.device).float() / STEPS_PER_OCTAVE).exp2()
    # The only activation without a gate is the squared ReLU, which squares any factor on up.
    divisors = factors if experts.activation.gated else factors.sqrt()
    return replace(experts, up=experts.up.float() / divisors[..., None], down=experts.down.float() * factors[:, None])


def encode_steps(steps: Tensor) -> str:
    """Return a layer's steps `[E, I]` as the record holds them: int8 in base64."""
    return base64.b64encode(steps.to(torch.int8).cpu().numpy().tobytes()).decode()


def _decode_steps(text: str, mlp: MlpSpec) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.int8).view(mlp.count, mlp.intermediate)


class Rescaling:
    """The record of rescaling that a checkpoint carries. A checkpoint without that file has an empty one."""

    def __init__(self, files: Files) -> None:
        self._layers: Any = {}  # untrusted JSON, which `steps` checks as it reads
        if RESCALING in files.sizes:
            record = files.read_json(RESCALING)
            require_version(record.get("version"), RESCALING_VERSION, files.show(RESCALING))
            self._layers = record.get("layers")

    def steps(self, mlp: MlpSpec) -> Tensor | None:
        """Return a layer's steps as int8 `[E, I]`, or None if it was not rescaled."""
        try:
            text = self._layers.get(mlp.module)
            return None if text is None else _decode_steps(text, mlp)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Malformed(
                "file-damaged", RESCALING, f"{RESCALING} does not fit {mlp.module}. Download it again."
            ) from error

    def followed_by(self, later: dict[str, str], routed: list[MlpSpec]) -> dict[str, Any]:
        """Return the JSON record of this rescaling and then a later one, which still refers to the first source.

        `later` holds the result of `encode_steps` for each module that was rescaled again.
        """
        layers = {}
        for mlp in routed:
            total = self.steps(mlp)
            if mlp.module in later:
                later_steps = _decode_steps(later[mlp.module], mlp)
                total = later_steps if total is None else total.int() + later_steps
            if total is None:
                continue
            if total.int().abs().max() > torch.iinfo(torch.int8).max:
                raise MoeconvError(
                    f"{mlp.module} has been rescaled too often to record. Calibrate the unquantized model instead."
                )
            layers[mlp.module] = encode_steps(total)
        return {"version": RESCALING_VERSION, "layers": layers}
