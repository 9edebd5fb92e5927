"""Builds transformers' model for a config, with no memory behind its weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from moeconv.models.families.introspection import NotUnderstood

# The classes that a release is saved from, with the most complete first.
_HEADS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "TOKEN_CLASSIFICATION")
# These keys can name code or kernels to fetch and run.
_UNTRUSTED = ("auto_map", "implementation", "quantization_config", "kernel_config", "backbone")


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


def model_class(model_type: str) -> Any:
    for head in _HEADS:
        names = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES", {})
        if model_type in names:
            return getattr(transformers, names[model_type])
    raise NotUnderstood(f"transformers {transformers.__version__} has no language model of this type")


def is_experts(module: nn.Module) -> bool:
    """transformers gives this attribute to every module that holds a layer's routed experts in stacks."""
    return hasattr(module, "is_concatenated")


def experts_in(layer: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in layer.named_modules() if is_experts(module)}


def build(raw_config: dict[str, Any]) -> BuiltModel:
    model_type = str(raw_config.get("model_type"))
    kind = model_class(model_type)
    config = transformers.CONFIG_MAPPING[model_type].from_dict(_trusted(raw_config))
    with torch.device("meta"):
        root = kind._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    root.eval().requires_grad_(False)

    # A tower may have experts too. The language model is the one that the text config describes.
    text_type = type(root.config.get_text_config())
    for name, decoder in reversed(list(root.named_modules())):
        if isinstance(decoder, transformers.PreTrainedModel) and type(decoder.config) is text_type:
            for child_name, child in decoder.named_children():
                if isinstance(child, nn.ModuleList) and experts_in(child):
                    return BuiltModel(root, name, f"{name}.{child_name}".lstrip("."))
    raise NotUnderstood("transformers marks none of its language model's modules as experts")


def _trusted(value: Any) -> Any:
    """Returns a copy of a config, or of a part of one, that names nothing to fetch."""
    if isinstance(value, list):
        return [_trusted(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value == {"__float__": "Infinity"}:  # as transformers saves an infinity
        return math.inf
    return {key: _trusted(item) for key, item in value.items() if not key.endswith(_UNTRUSTED)}
