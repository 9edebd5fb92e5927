"""What a checkpoint holds, from its config and headers."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from moeconv.dialects.modelopt import QUANT_FILE, ModelOpt, config_in_file
from moeconv.dialects.registry import Declaration, read_declaration
from moeconv.dialects.stored import StoredWeight, group_weights
from moeconv.errors import MoeconvError, listing
from moeconv.experts import Activation
from moeconv.families.config import ModelConfig
from moeconv.families.family import STANDARD, Family, family_of
from moeconv.families.structure import Layer, Mlps, find_layers
from moeconv.numerics.tensor import dense
from moeconv.storage.checkpoint import Checkpoint, open_checkpoint
from moeconv.storage.header import TensorInfo
from moeconv.storage.hub import locate
from moeconv.storage.tensors import CPU
from moeconv.weights.matrices import load_matrices
from moeconv.weights.mlps import StoredMlps


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    config: ModelConfig
    family: Family
    activation: Activation
    declaration: Declaration | None
    weights: dict[str, StoredWeight]
    layers: list[Layer]

    @property
    def folder(self) -> Path:
        return self.checkpoint.files.folder

    @property
    def formats(self) -> list[str]:
        return sorted({weight.spelling.format_name for weight in self.weights.values() if weight.spelling})

    @property
    def routed(self) -> list[tuple[Layer, Mlps]]:
        return [(layer, layer.routed) for layer in self.layers if layer.routed]

    @property
    def routing_biases(self) -> list[TensorInfo]:
        return [tensor for name, tensor in self.checkpoint.tensors.items() if name.endswith(".e_score_correction_bias")]

    def stored(self, mlps: Mlps) -> StoredMlps:
        return StoredMlps(mlps, self.family, self.activation, self.weights)

    def read(self, name: str, device: torch.device = CPU) -> Tensor | None:
        """A small tensor as float32, or None if the model has none of that name."""
        if (weight := self.weights.get(name)) is None:
            return None
        return dense(load_matrices(self.folder, [weight], device)).float().view(weight.shape)

    def require(self, name: str, remedy: str, device: torch.device = CPU) -> Tensor:
        if (tensor := self.read(name, device)) is None:
            raise MoeconvError(f"{name} is absent. {remedy}")
        return tensor

    def unknown_settings(self) -> list[str]:
        """The quantization settings that may make the model compute something else than its decoded weights do."""
        if self.declaration is None:
            return []
        dialect, files = self.declaration.dialect, self.checkpoint.files
        unknown = dialect.unknown_settings(self.declaration.config)
        if QUANT_FILE in files.sizes:
            unknown += ModelOpt().unknown_settings(config_in_file(files.read_json(QUANT_FILE)))
        return list(dict.fromkeys(unknown))

    def require_understood(self) -> None:
        if unknown := self.unknown_settings():
            raise MoeconvError(
                f"The quantization config of {self.checkpoint.files.label} sets {listing(unknown)}, which moeconv "
                "cannot apply or carry over, and the weights alone may be another model. Start from the unquantized "
                "model. If the setting is only a note, remove it from a copy of the config."
            )

    def notices(self) -> list[str]:
        notices = []
        if self.declaration and self.declaration.is_rotated:
            notices.append(
                "The source's rotations are folded into its weights, so its transform_config is not needed. "
                "The output is rotated too, and cannot be compared with the unrotated model by `verify --source`."
            )
        if self.family is STANDARD:
            model_type = next(iter(self.config.model_types), "not given")
            notices.append(
                f"The model_type {model_type} is unknown. Its experts have the standard names, so they are read as "
                "SwiGLU gate, up and down. If they compute something else, describe them in a file for --family."
            )
        if self.config.draft_layers and not any(layer.draft for layer in self.layers):
            notices.append(
                "config.json declares MTP layers that the source does not hold, so the output lacks them too. "
                "Serve it without MTP speculative decoding."
            )
        return notices


def survey(checkpoint: Checkpoint, family: Family | Path | None = None) -> Model:
    config = ModelConfig(checkpoint.config)
    family = family if isinstance(family, Family) else family_of(config, family)
    declaration = read_declaration(checkpoint)
    weights = group_weights(checkpoint.tensors, declaration)
    layers = find_layers(family, config, {name: weight.shape for name, weight in weights.items()})
    model = Model(checkpoint, config, family, family.activation_in(config), declaration, weights, layers)
    for layer in layers:
        for mlps in layer.mlps:
            model.stored(mlps).require_uniform()
    return model


def open_model(model: str | Path, revision: str | None = None, family: str | Path | None = None) -> Model:
    return survey(open_checkpoint(locate(model, revision)), Path(family) if family else None)
