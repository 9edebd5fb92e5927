"""Zoo models in which every tensor matters, and transformers' own model of them."""

import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import load, read_json
from tests.support.zoo import EXPERTS, FAMILIES, build_zoo_model, save_zoo_model


def lively(source, folder):
    """Copy a zoo model. transformers starts most norms, biases and tables as constants, which hides mix-ups."""
    generator = torch.Generator().manual_seed(0)
    tensors = load(source)
    for name, tensor in tensors.items():
        if name.endswith("tid2eid"):
            choices = torch.rand(len(tensor), EXPERTS, generator=generator).argsort(1)
            tensors[name] = choices[:, : tensor.shape[1]].contiguous()
        elif tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
            noise = torch.randn(tensor.shape, generator=generator)
            # The zoo's gains of 32 would make attention choose one token, and so magnify every rounding.
            tensors[name] = (tensor.clamp(max=1) + 0.05 * noise).to(tensor.dtype)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def variant(model_type, folder, **settings):
    """Write a zoo model with other settings."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    with patch.dict(FAMILIES, {model_type: FAMILIES[model_type] | settings}):
        save_zoo_model(build_zoo_model(model_type), model_type, folder / "constant")
    return lively(folder / "constant", folder / "variant")


def skip_unless_all_families(request):
    if not request.config.getoption("--all-families"):
        pytest.skip("this takes seconds, and runs with --all-families")


def load_in_transformers(folder):
    from moeconv.models.families.introspection.building import model_class

    kind = model_class(read_json(folder)["model_type"])
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, loading = kind.from_pretrained(folder, **options)
    assert not loading["missing_keys"]
    return model.requires_grad_(False)


def logits_in_transformers(model, ids):
    if hasattr(model, "thinker"):
        model = model.thinker
    if model.config.model_type == "diffusion_gemma":  # its own logits are those of a random canvas
        hidden = model(input_ids=ids, decoder_input_ids=ids).encoder_last_hidden_state
        cap = model.final_logit_softcapping
        return cap * torch.tanh(model.lm_head(hidden) / cap)
    return model(input_ids=ids, use_cache=False).logits
