"""What a checkpoint holds, from its config and headers."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from moeconv.errors import MoeconvError, listing
from moeconv.models.activation import Activation
from moeconv.models.dialects.modelopt import QUANT_FILE, ModelOpt, config_in_file
from moeconv.models.dialects.registry import QuantizationConfig, read_quantization_config
from moeconv.models.dialects.stored import StoredWeight, group_weights
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD, Family, family_of
from moeconv.models.families.structure import Layer, MlpSpec, find_layers
from moeconv.models.matrices import load_matrices
from moeconv.models.stored_mlp import StoredMlp
from moeconv.numerics.tensor import dequantize
from moeconv.storage.checkpoint import Checkpoint, open_checkpoint
from moeconv.storage.header import TensorInfo
from moeconv.storage.hub import locate
from moeconv.storage.tensors import CPU


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    config: ModelConfig
    family: Family
    activation: Activation
    quantization: QuantizationConfig | None
    weights: dict[str, StoredWeight]
    layers: list[Layer]

    @property
    def folder(self) -> Path:
        return self.checkpoint.files.folder

    @property
    def formats(self) -> list[str]:
        return sorted({weight.scheme.format_name for weight in self.weights.values() if weight.scheme})

    @property
    def routed(self) -> list[tuple[Layer, MlpSpec]]:
        return [(layer, layer.routed) for layer in self.layers if layer.routed]

    @property
    def routing_biases(self) -> list[TensorInfo]:
        return [tensor for name, tensor in self.checkpoint.tensors.items() if name.endswith(".e_score_correction_bias")]

    def stored(self, mlp: MlpSpec) -> StoredMlp:
        return StoredMlp(mlp, self.family, self.activation, self.weights)

    def read(self, name: str, device: torch.device = CPU) -> Tensor | None:
        """A small tensor as float32, or None if the model has none of that name."""
        if (weight := self.weights.get(name)) is None:
            return None
        return dequantize(load_matrices(self.folder, [weight], device)).float().view(weight.shape)

    def require(self, name: str, remedy: str, device: torch.device = CPU) -> Tensor:
        if (tensor := self.read(name, device)) is None:
            raise MoeconvError(f"{name} is absent. {remedy}")
        return tensor

    def unknown_settings(self) -> list[str]:
        """The quantization settings that may make the model compute something else than its decoded weights do."""
        if self.quantization is None:
            return []
        dialect, files = self.quantization.dialect, self.checkpoint.files
        unknown = dialect.unknown_settings(self.quantization.config)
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
        if self.quantization and self.quantization.is_rotated:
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
        if self.config.mtp_layers and not any(layer.is_mtp for layer in self.layers):
            notices.append(
                "config.json declares MTP layers that the source does not hold, so the output lacks them too. "
                "Serve it without MTP speculative decoding."
            )
        return notices


def read_model(checkpoint: Checkpoint, family: Family | Path | None = None) -> Model:
    config = ModelConfig(checkpoint.config)
    family = family if isinstance(family, Family) else family_of(config, family)
    quantization = read_quantization_config(checkpoint)
    weights = group_weights(checkpoint.tensors, quantization)
    layers = find_layers(family, config, {name: weight.shape for name, weight in weights.items()})
    model = Model(checkpoint, config, family, family.activation_in(config), quantization, weights, layers)
    for layer in layers:
        for mlp in layer.mlps:
            model.stored(mlp).require_uniform()
    return model


def open_model(model: str | Path, revision: str | None = None, family: str | Path | None = None) -> Model:
    return read_model(open_checkpoint(locate(model, revision)), Path(family) if family else None)
