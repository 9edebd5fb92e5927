"""A checkpoint seen as a model. Opening one reads only its config and headers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from moeconv.errors import MoeconvError, listing
from moeconv.models.dialects.grouping import group_weights
from moeconv.models.dialects.modelopt import QUANT_FILE, ModelOpt, config_in_file
from moeconv.models.dialects.registry import QuantizationConfig, read_quantization_config
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.discovery import find_layers
from moeconv.models.families.family import STANDARD, Family
from moeconv.models.families.newer import family_from_transformers
from moeconv.models.families.registry import family_of
from moeconv.models.families.structure import Layer, MlpSpec, Shapes
from moeconv.models.stored_mlp import StoredMlp
from moeconv.storage.checkpoint import Checkpoint, open_checkpoint
from moeconv.storage.header import TensorInfo
from moeconv.storage.hub import locate

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    config: ModelConfig
    family: Family
    quantization: QuantizationConfig | None  # None if the checkpoint is not quantized
    weights: dict[str, StoredWeight]  # by the names that they would have unquantized
    layers: list[Layer]

    @property
    def folder(self) -> Path:
        return self.checkpoint.files.folder

    @cached_property
    def formats(self) -> list[str]:
        """The names of the formats in which weights are stored."""
        return sorted({weight.scheme.format_name for weight in self.weights.values() if weight.scheme})

    @property
    def routed(self) -> list[tuple[Layer, MlpSpec]]:
        """Each layer that has routed experts, with those experts."""
        return [(layer, layer.routed) for layer in self.layers if layer.routed]

    @property
    def routing_biases(self) -> list[TensorInfo]:
        return [tensor for name, tensor in self.checkpoint.tensors.items() if name.endswith(".e_score_correction_bias")]

    def stored(self, mlp: MlpSpec) -> StoredMlp:
        return StoredMlp(mlp, self.family, self.weights)

    def read(self, name: str, device: torch.device | None = None) -> Tensor | None:
        """Read a whole weight as float32, by default to the CPU. Returns None if the model has none of that name."""
        from moeconv.models.matrices import load_weight  # this imports torch

        weight = self.weights.get(name)
        return None if weight is None else load_weight(self.folder, weight, device)

    def require(self, name: str, remedy: str, device: torch.device | None = None) -> Tensor:
        """As `read`, but an absent weight raises `MoeconvError` with this remedy."""
        tensor = self.read(name, device)
        if tensor is None:
            raise MoeconvError(f"{name} is absent. {remedy}")
        return tensor

    def bounding_weights(self, layer: Layer, mlp: MlpSpec) -> list[str]:
        """The weights of this model from which the input of an MLP is bounded."""
        modules = [name.removesuffix(".weight") for name in mlp.norms]
        if mlp.role == "routed":
            latent = (*self.family.latent[:1], self.family.latent_norm)
            modules += [self.family.in_block(layer.name, name) for name in latent if name]
        names = (f"{module}.{part}" for module in modules for part in ("weight", "bias"))
        return [name for name in names if name in self.weights]

    def require_bounded_input(self, mlp: MlpSpec) -> None:
        """Raises `MoeconvError` if no norm feeds this MLP, so that its input scale can only be measured."""
        if not mlp.norms:
            raise MoeconvError(
                f"moeconv knows of no norm that bounds the input of {mlp.module}, so it cannot estimate an input "
                "scale. Pass --calibration, or choose a format that needs none, such as mxfp4 or fp8-block."
            )

    def unknown_settings(self) -> list[str]:
        """The quantization settings that may make the model compute something else than its decoded weights do."""
        if self.quantization is None:
            return []
        files = self.checkpoint.files
        unknown = self.quantization.dialect.unknown_settings(self.quantization.config)
        if QUANT_FILE in files.sizes:
            unknown += ModelOpt().unknown_settings(config_in_file(files.read_json(QUANT_FILE)))
        return list(dict.fromkeys(unknown))

    def require_understood(self) -> None:
        """Raises `MoeconvError` if there is an unknown setting."""
        if unknown := self.unknown_settings():
            raise MoeconvError(
                f"The quantization config of {self.checkpoint.files.label} sets {listing(unknown)}, which moeconv "
                "cannot apply or carry over, and the weights alone may be another model. Start from the unquantized "
                "model. If the setting is only a note, remove it from a copy of the config."
            )

    def family_doubt(self) -> str | None:
        """What could not be checked because the family has no table. None if it has one."""
        if self.family is STANDARD:
            return (
                f"The model_type {self.config.model_type} is unknown. Its experts have the standard names, so they "
                "are read as SwiGLU gate, up and down. Not checked: whether they compute that, which norm feeds them, "
                "its shared experts and towers, which tensors it needs, and whether any engine loads it. If the "
                "experts compute something else, describe them in a file for --family."
            )
        if self.family.is_introspected:
            return (
                f"The model_type {self.config.model_type} is unknown to this version of moeconv, so its experts, their "
                "function and their norm were read from transformers. Not checked: its MTP layers, which tensors a "
                "layer needs, and whether any engine loads it."
            )
        return None

    def notices(self) -> list[str]:
        """What the user should know before converting this model."""
        notices = []
        if self.quantization and self.quantization.is_rotated:
            notices.append(
                "The source's rotations are folded into its weights, so the output declares none. "
                "The output is rotated too, and cannot be compared with the unrotated model by `verify --source`."
            )
        if doubt := self.family_doubt():
            notices.append(doubt)
        if self.config.mtp_layers and not any(layer.is_mtp for layer in self.layers):
            notices.append(
                "config.json declares MTP layers that the source does not hold, so the output lacks them too. "
                "Serve it without MTP speculative decoding."
            )
        return notices


def read_model(checkpoint: Checkpoint, family: Family | Path | None = None) -> Model:
    """Find the weights and the layers. `family` may be a `--family` file, and by default the config decides.

    Raises `Malformed` for a broken checkpoint, and `MoeconvError` for one that moeconv cannot read.
    """
    quantization = read_quantization_config(checkpoint)
    weights = group_weights(checkpoint.tensors, quantization)
    shapes = {name: weight.shape for name, weight in weights.items()}
    if not isinstance(family, Family):
        family = _family(checkpoint, shapes, family)
    config = ModelConfig(checkpoint.config, family.config_keys)
    layers = find_layers(family, config, shapes)
    model = Model(checkpoint, config, family, quantization, weights, layers)
    for layer in layers:
        for mlp in layer.mlps:
            model.stored(mlp).require_uniform()
    return model


def _family(checkpoint: Checkpoint, shapes: Shapes, family_file: Path | None) -> Family:
    family = family_of(ModelConfig(checkpoint.config), family_file)
    if family is STANDARD:
        return family_from_transformers(checkpoint.config, shapes) or STANDARD
    return family


def open_model(model: str | Path, revision: str | None = None, family: str | Path | None = None) -> Model:
    """Open a folder or a Hub id. For a Hub id, no weights are downloaded yet."""
    return read_model(open_checkpoint(locate(model, revision)), Path(family) if family else None)
