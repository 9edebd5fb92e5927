"""Builds transformers' model for a checkpoint, without any weights. Importing this needs transformers."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

from moeconv.errors import MoeconvError
from moeconv.models.families.introspection.building import BuiltModel, build_any, has_model_class
from moeconv.models.model import Model

# What a model's head predicts at each position. A diffusion model runs as its causal encoder, which shares the
# denoiser's weights and predicts the next token, but is not how that model writes.
Kind = Literal["causal", "diffusion", "classifier"]

_MODULES_PER_WEIGHT = 4
_SPARE_MODULES = 5000  # for towers that the checkpoint leaves out
_HEADS = ("lm_head", "score")
WITHOUT_RUNNING = (
    "`quantize` without --calibration and `verify --source` need no such model, and `eval --tasks NAMES --server URL "
    "--reference TASK=SCORE` measures it in an engine."
)


@dataclass(frozen=True)
class EmptyModel:
    """transformers' model, and the parts of it that text goes through."""

    built: BuiltModel
    predictor_name: str  # the module that runs its `body` and then its head
    head_name: str
    has_outer_names: bool  # False if a text model is built inside the multimodal one, whose names it lacks

    @property
    def predictor(self) -> Any:
        return self.built.root.get_submodule(self.predictor_name)

    @property
    def body(self) -> Any:
        below = self.built.decoder_name.removeprefix(self.predictor_name).lstrip(".")
        return self.predictor.get_submodule(below.partition(".")[0])

    @property
    def entry(self) -> Any:
        """The module that takes token ids: the language model, or the one that holds it beside the towers."""
        if self.body is self.built.decoder:
            return self.body
        return self.built.root.get_submodule(self.built.decoder_name.rpartition(".")[0])

    @property
    def kind(self) -> Kind:
        if not self.head_name.endswith("lm_head"):
            return "classifier"
        return "causal" if self.entry is self.body else "diffusion"


def build_empty_model(model: Model) -> EmptyModel:
    """Return the model in float32, on the meta device. Raises `MoeconvError` if transformers has none for it."""
    model.require_understood()
    config = dict(model.checkpoint.config)
    config["model_type"] = model.family.transformers_type or str(config.get("model_type"))
    outer = _outer_config(model, config)
    if outer is None and not has_model_class(config["model_type"]):
        raise MoeconvError(_why_no_model(model))
    try:
        with _at_most_modules(_SPARE_MODULES + _MODULES_PER_WEIGHT * len(model.weights)):
            built = build_any(outer or config)
    except Exception as error:  # transformers rejects a config with errors of many types
        raise MoeconvError(
            f"transformers cannot build the model from its config.json ({error}). {WITHOUT_RUNNING}"
        ) from error

    name = built.decoder_name
    while name:
        name = name.rpartition(".")[0]
        for head in _HEADS:
            if hasattr(built.root.get_submodule(name), head):
                return EmptyModel(built, name, f"{name}.{head}".lstrip("."), has_outer_names=outer is None)
    raise MoeconvError(f"moeconv finds no head in transformers' model of {config['model_type']}. {WITHOUT_RUNNING}")


def compute_tables(decoder: Any, device: torch.device) -> None:
    """Fill the buffers that no checkpoint holds, such as rotary frequencies, as transformers does on loading."""
    for module in decoder.modules():
        names = [name for name, _ in module.named_buffers(recurse=False) if name in module._non_persistent_buffers_set]
        for name in names:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        if names:
            decoder._init_weights(module)
        for name in names:
            setattr(module, name, getattr(module, name).to(device))


def _at_most_modules(limit: int) -> RemovableHandle:
    """A config is untrusted, and may ask for a tower of a billion layers."""
    counter = itertools.count()

    def count(*_: Any) -> None:
        if next(counter) > limit:
            raise ValueError("it asks for far more modules than the checkpoint has weights")

    return register_module_module_registration_hook(count)


def _outer_config(model: Model, config: dict[str, Any]) -> dict[str, Any] | None:
    """transformers has a head for some text models, such as Step 3.5, only within the family's multimodal model."""
    if has_model_class(config["model_type"]) or not has_model_class(model.family.name):
        return None
    text_class = transformers.CONFIG_MAPPING[model.family.name].sub_configs.get("text_config")
    if getattr(text_class, "model_type", None) != config["model_type"]:
        return None
    is_tied = bool(config.get("tie_word_embeddings"))
    return {"model_type": model.family.name, "text_config": config, "tie_word_embeddings": is_tied}


def _why_no_model(model: Model) -> str:
    model_type = model.checkpoint.config.get("model_type") or model.family.name
    return (
        f"Calibrating and evaluating run a model in transformers, and transformers {transformers.__version__} has no "
        f"model {model_type!r:.60}. moeconv never runs a model's remote code. {WITHOUT_RUNNING}"
    )
