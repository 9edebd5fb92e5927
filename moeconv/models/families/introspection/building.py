"""Builds transformers' model for a config, with no memory behind its weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from moeconv.models.families.introspection import NotUnderstood

# The classes that a release is saved from, with the most complete first.
_HEADS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "TOKEN_CLASSIFICATION")
# These keys can name code or kernels to fetch and run, and so can any that names an implementation.
_UNTRUSTED = ("auto_map", "quantization_config", "kernel_config", "backbone")
_LARGEST_REAL_STAND_IN = 2**16  # larger ones are a single number, repeated without memory


@dataclass(frozen=True)
class BuiltModel:
    root: Any  # the whole model, with its towers and its head
    decoder_name: str
    layers_name: str  # such as model.language_model.layers

    @property
    def decoder(self) -> Any:
        """The language model without its head."""
        return self.root.get_submodule(self.decoder_name)

    @property
    def layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = self.root.get_submodule(self.layers_name)
        return layers


def has_model_class(model_type: str) -> bool:
    return any(model_type in _class_names(head) for head in _HEADS)


def model_class(model_type: str) -> Any:
    for head in _HEADS:
        if model_type in _class_names(head):
            return getattr(transformers, _class_names(head)[model_type])
    raise NotUnderstood(f"transformers {transformers.__version__} has no language model of this type")


def _class_names(head: str) -> dict[str, str]:
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES", {})


def is_experts(module: nn.Module) -> bool:
    """transformers gives this attribute to every module that holds a layer's routed experts in stacks."""
    return hasattr(module, "is_concatenated")


def experts_in(layer: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in layer.named_modules() if is_experts(module)}


def build(raw_config: dict[str, Any]) -> BuiltModel:
    """Builds a model whose experts transformers marks, with the attention that needs no kernel."""
    model = build_any(raw_config, attention="eager")
    if not experts_in(model.layers):
        raise NotUnderstood("transformers marks none of its language model's modules as experts")
    return model


def build_any(raw_config: dict[str, Any], attention: str | None = None) -> BuiltModel:
    """Builds a model in float32 on the meta device. By default transformers chooses how it computes attention."""
    model_type = str(raw_config.get("model_type"))
    kind = model_class(model_type)
    config = transformers.CONFIG_MAPPING[model_type].from_dict(trusted_config(raw_config))
    with torch.device("meta"):
        root = kind._from_config(
            config, dtype=torch.float32, attn_implementation=attention, experts_implementation="eager"
        )
    root.eval().requires_grad_(False)

    # A tower may have layers and experts too. The language model is the one that the text config describes.
    text_type = type(root.config.get_text_config())
    for name, decoder in reversed(list(root.named_modules())):
        if isinstance(decoder, transformers.PreTrainedModel) and type(decoder.config) is text_type:
            for child_name, child in decoder.named_children():
                if isinstance(child, nn.ModuleList) and child.state_dict():
                    return BuiltModel(root, name, f"{name}.{child_name}".lstrip("."))
    raise NotUnderstood("its language model has no list of layers")


def give_stand_in_values(model: nn.Module, generator: torch.Generator, device: torch.device | None = None) -> None:
    """Gives every weight and buffer a value that takes next to no memory, so that a few tokens can run."""

    def values(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.ones((), dtype=tensor.dtype, device=device).expand(tensor.shape)
        if tensor.numel() > _LARGEST_REAL_STAND_IN:
            return torch.full((), 0.01, dtype=tensor.dtype, device=device).expand(tensor.shape)
        return (0.25 + torch.rand(tensor.shape, generator=generator) / 2).to(device, tensor.dtype)

    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(values(parameter), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, values(buffer))


def trusted_config(value: Any) -> Any:
    """Returns a copy of a config, or of a part of one, that names nothing to fetch."""
    if isinstance(value, list):
        return [trusted_config(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value == {"__float__": "Infinity"}:  # as transformers saves an infinity
        return math.inf
    return {
        key: trusted_config(item)
        for key, item in value.items()
        if "implementation" not in key and not key.endswith(_UNTRUSTED)
    }
