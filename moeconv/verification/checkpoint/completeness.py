"""Holds a model's names and shapes to the skeleton that its config implies."""

from moeconv.models.families.config import config_levels
from moeconv.models.families.family import Outline
from moeconv.models.model import Model
from moeconv.models.skeleton.comparison import compare, has_towers, is_outermost, language_layers
from moeconv.models.skeleton.skeleton import Skeleton, skeleton_of
from moeconv.storage.checkpoint import CONFIG
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.usual_tensors import check_usual_tensors

_TEXT_LAYERS = "model.layers"
# Releases and tools have nested a language model in each of these ways, and the engines map them onto each other.
_NESTED_LAYERS = (
    "model.language_model.layers",
    "language_model.model.layers",
    "language_model.layers",
    "model.language_model.model.layers",
)


def check_completeness(model: Model, findings: Findings) -> None:
    skeleton = skeleton_of(model.family)
    if skeleton is None:
        check_usual_tensors(model, findings)
        return
    _check_prefixes(model, skeleton, findings)
    _check_lists(model, skeleton, findings)
    comparison = compare(model, skeleton)
    for name, detail in comparison.missing.items():
        findings.add("tensor-missing", name, detail)
    for name, detail in comparison.misshapen.items():
        findings.add("tensor-shape", name, detail)
    for name, detail in comparison.stray.items():
        findings.add("tensor-unexpected", name, detail, skeleton.strays_stop)


def coverage(model: Model) -> str:
    """Says which tensors were held to the config, and which were not."""
    skeleton = skeleton_of(model.family)
    if skeleton is None:
        return "only the experts' shapes were held to the config, since moeconv has no skeleton for this family"
    comparison = compare(model, skeleton)
    text = f"the routed experts and {comparison.checked:,} other weights were held to the config"
    gaps = [f"{len(names):,} {reason}, such as {min(names)}" for reason, names in comparison.unchecked.items()]
    if not is_outermost(model):
        gaps.append(f"the prefix of the names, since the model_type {model.config.model_type} is unknown")
    return f"{text}. Not checked: {'; '.join(gaps)}" if gaps else text


def _check_prefixes(model: Model, skeleton: Skeleton, findings: Findings) -> None:
    if not is_outermost(model):
        return
    config = model.checkpoint.config
    usual = (*(model.family.outline or Outline()).layers, skeleton.layers_in_memory)
    # The engines choose a class by `architectures`, so a nested config may still be served as a text model.
    is_text_model = not has_towers(model) or "ForCausalLM" in str(config.get("architectures"))

    layers_by_prefix: dict[str, list[str]] = {}
    for layer in language_layers(model):
        layers_by_prefix.setdefault(layer.name.rpartition(".")[0], []).append(layer.name)
    for prefix, layers in layers_by_prefix.items():
        if prefix == _TEXT_LAYERS:
            if not is_text_model and prefix not in usual:
                detail = f"These are a text model's names, and config.json has towers. It calls for {usual[0]}."
                findings.add("wrong-prefix", layers, detail, skeleton.text_names_stop)
        elif prefix in _NESTED_LAYERS and not has_towers(model):
            detail = f"These names need towers, and config.json has none. It calls for {_TEXT_LAYERS}."
            may_have_towers = any("language_model" in name for name in usual)
            findings.add("wrong-prefix", layers, detail, skeleton.vision_names_stop if may_have_towers else None)
        elif prefix not in (*usual, *_NESTED_LAYERS):
            findings.add("wrong-prefix", layers, f"The layers of this family are called {usual[0]}.")


def _check_lists(model: Model, skeleton: Skeleton, findings: Findings) -> None:
    config, layers = model.config, model.config.layers
    if not layers:
        return
    # A release with code of its own may go on with its MTP layers, and only its base class's lists are validated.
    has_own_code = bool(config.get("auto_map"))
    most = layers + config.mtp_layers if has_own_code else layers
    for key in dict.fromkeys(skeleton.never_longer + skeleton.never_shorter):
        entries = config_levels(model.checkpoint.config)[0].get(key)
        if not isinstance(entries, list) or not entries or (has_own_code and key != "layer_types"):
            continue
        is_too_long = len(entries) > most and key in skeleton.never_longer
        if is_too_long or (len(entries) < layers and key in skeleton.never_shorter):
            findings.add("config-invalid", CONFIG, f"Its {key} has {len(entries)} entries, for {layers} layers.")
