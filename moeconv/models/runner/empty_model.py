"""Builds transformers' model for a checkpoint, without any weights."""

import json
import math
import re
from typing import Any

import torch

from moeconv.errors import MoeconvError, require_extra
from moeconv.models.dialects.registry import with_quantization_config
from moeconv.models.model import Model


def build_empty_model(model: Model, device: torch.device) -> Any:
    """Return the text model without its head, in float32. All its weights are on the meta device."""
    model.require_understood()
    transformers = require_extra("transformers", "eval")
    settings = _unquantized_settings(model)
    model_type = model.family.transformers_type or str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise MoeconvError(
            f"transformers {transformers.__version__} has no model {model_type!r}, "
            "and moeconv never runs a model's remote code. Upgrade transformers."
        )
    # A config may name code or kernels to fetch and run, and is not trusted to.
    safe_settings = {
        key: value
        for key, value in settings.items()
        if key not in ("model_type", "auto_map") and "implementation" not in key
    }
    try:
        config = transformers.AutoConfig.for_model(model_type, **safe_settings).get_text_config()
        config._attn_implementation = None
        config._experts_implementation = None
        with torch.device("meta"):
            module = transformers.MODEL_MAPPING[type(config)]._from_config(config, dtype=torch.float32)
    except Exception as error:  # transformers rejects a config with errors of many types
        raise MoeconvError(f"transformers cannot build the model from its config.json: {error}") from error
    for name, child in list(module.named_modules()):
        if "Rotary" in type(child).__name__:  # its tables are computed, so no checkpoint holds them
            module.set_submodule(name, type(child)(config).to(device))
    return module.eval().requires_grad_(False)


def common_name(name: str) -> str:
    """Reduce a tensor's name to a form that is the same in the checkpoint and in transformers' model."""
    name = re.sub(r"^(model\.|language_model\.|backbone\.)+", "", name)
    name = re.sub(r"^embed\w*", "embed", name)
    return name.replace(".block_sparse_moe.", ".mlp.").replace(".router.layer.", ".router.")


def _unquantized_settings(model: Model) -> dict[str, Any]:
    def restore_infinity(table: dict[str, Any]) -> Any:
        if table == {"__float__": "Infinity"}:  # as transformers saves it
            return math.inf
        return table

    text = json.dumps(with_quantization_config(model.checkpoint.config, None))
    return json.loads(text, object_hook=restore_infinity)
