"""A change that leaves an expert's function as it is: a row of up against the same column of down."""

import base64
import binascii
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
    return activation.kind != "clamped-swiglu"  # its up is clamped and shifted


def rescaled(experts: ExpertWeights[Tensor], steps: Tensor) -> ExpertWeights[Tensor]:
    """Column i of down grows by 2^(steps[e, i] / 16), and up's row shrinks to match: by the root, under relu²."""
    factors = (steps.to(experts.up.device).float() / STEPS_PER_OCTAVE).exp2()
    divisors = factors if experts.activation.gated else factors.sqrt()
    return replace(experts, up=experts.up.float() / divisors[..., None], down=experts.down.float() * factors[:, None])


def encode_steps(steps: Tensor) -> str:
    return base64.b64encode(steps.to(torch.int8).cpu().numpy().tobytes()).decode()


def _decode_steps(text: str, mlp: MlpSpec) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.int8).view(mlp.count, mlp.intermediate)


def rescaling_record(layers: dict[str, str]) -> dict[str, Any]:
    return {"version": RESCALING_VERSION, "layers": layers}


class Rescaling:
    """The record that a calibrated checkpoint carries, so that it can be compared with its source."""

    def __init__(self, files: Files) -> None:
        record = files.read_json(RESCALING) if RESCALING in files.sizes else rescaling_record({})
        require_version(record.get("version"), RESCALING_VERSION, files.show(RESCALING))
        self._layers = record.get("layers")

    def followed_by(self, later: dict[str, str], routed: list[MlpSpec]) -> dict[str, Any]:
        """The record of this rescaling and then a later one, so that it still refers to the first source."""
        layers = {}
        for mlp in routed:
            parts = [self.steps(mlp)]
            if mlp.module in later:
                parts.append(_decode_steps(later[mlp.module], mlp))
            if present := [part.int() for part in parts if part is not None]:
                total = torch.stack(present).sum(0)
                if total.abs().max() > torch.iinfo(torch.int8).max:
                    raise MoeconvError(
                        f"{mlp.module} has been rescaled too often to record. Calibrate the unquantized model instead."
                    )
                layers[mlp.module] = encode_steps(total)
        return rescaling_record(layers)

    def steps(self, mlp: MlpSpec) -> Tensor | None:
        try:
            if (text := self._layers.get(mlp.module)) is None:  # type: ignore[union-attr]
                return None
            return _decode_steps(text, mlp)
        except (AttributeError, TypeError, ValueError, RuntimeError, binascii.Error) as error:
            raise Malformed(
                "file-damaged", RESCALING, f"{RESCALING} does not fit {mlp.module}. Download it again."
            ) from error
