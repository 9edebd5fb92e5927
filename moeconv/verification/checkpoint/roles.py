"""Tells from a weight's name what it does in the model, for the checks that reach beyond the experts."""

import re

from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.family import Outline
from moeconv.models.model import Model

_EMBEDDINGS = re.compile(r"embed_tokens|(word_|tok_)?embeddings|embed|wte")


def last_name(module: str) -> str:
    return module.rpartition(".")[2]


def token_embeddings(model: Model) -> list[StoredWeight]:
    """The language model's own table. An MTP layer's copy of it does not count."""
    return [weight for weight in _matrices_outside_layers(model) if _EMBEDDINGS.fullmatch(last_name(weight.module))]


def heads(model: Model) -> list[StoredWeight]:
    outline = model.family.outline or Outline()
    names = {"lm_head", *map(last_name, outline.head)}
    return [weight for weight in _matrices_outside_layers(model) if last_name(weight.module) in names]


def _matrices_outside_layers(model: Model) -> list[StoredWeight]:
    family = model.family
    return [
        weight
        for name, weight in model.weights.items()
        if len(weight.shape) == 2
        and f"{family.layers}." not in name
        and name.endswith(".weight")
        and not (family.is_in_tower(name) or family.is_in_mtp_module(name))
    ]
