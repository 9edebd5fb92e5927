"""Finds quantized weights for which an engine has no quantized module: embeddings, heads, convolutions and the like.

The check of the skip lists covers routers, since some engines do quantize those. The engines have code of their own
for the n-gram tables that some families publish in FP8.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from moeconv import schema
from moeconv.engines.engine import Engine
from moeconv.engines.name_lists import NameList
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.globs import matches
from moeconv.models.model import Model
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.roles import heads, last_name, token_embeddings

_CODE = "cannot-be-quantized"


@dataclass(frozen=True)
class Rule:
    what: str  # for messages
    modules: tuple[str, ...]  # globs
    engines: tuple[str, ...] | None = None  # None stands for every engine
    decodes: tuple[str, ...] = ()  # globs of the formats that the engines decode as they load


def check_never_quantized(model: Model, engines: list[Engine], findings: Findings) -> None:
    """`engines` are those that take the checkpoint's format and dialect."""
    quantization = model.quantization
    if quantization is None:
        return
    in_mlps = {name for layer in model.layers for mlp in layer.mlps for name in mlp.all_weights()}
    for name, weight in model.weights.items():
        if weight.format and name not in in_mlps and not weight.is_table:
            _check_by_rule(weight.module, weight.format.name, findings)
    for weight in token_embeddings(model):
        if weight.format and not _looks_up_quantized(quantization, weight):
            findings.add(_CODE, weight.module, f"These embeddings are {weight.format.name}.")
    for weight in heads(model):
        if weight.format and not model.config.get("tie_word_embeddings"):
            affected = [engine.name for engine in engines if not _can_quantize_head(engine, quantization, weight)]
            detail = f"The head is {weight.format.name}, and this config cannot give it a format."
            findings.add(_CODE, weight.module, detail, affected)


@cache
def _rules() -> list[Rule]:
    path = Path(__file__).with_suffix(".toml")
    return [schema.build(Rule, table, f"{path}: rules.") for table in schema.read_toml(path)["rules"]]


def _check_by_rule(module: str, format_name: str, findings: Findings) -> None:
    for rule in _rules():
        if matches(module, rule.modules):
            if not matches(format_name, rule.decodes):
                findings.add(_CODE, module, f"It is {rule.what}, stored as {format_name}.", rule.engines)
            return


def _looks_up_quantized(quantization: QuantizationConfig, embeddings: StoredWeight) -> bool:
    """The engines have a lookup for 4-bit blocks under a global scale, in a config that names each module."""
    listed = quantization.dialect.listed_modules(quantization.config) or ()
    is_listed = last_name(embeddings.module) in map(last_name, listed)
    return is_listed and {"block_scales", "global_scale"} <= embeddings.parts.keys()


def _can_quantize_head(engine: Engine, quantization: QuantizationConfig, head: StoredWeight) -> bool:
    """The head is no `Linear` in the engines, so a config of groups has to target it by its name."""
    if quantization.dialect.has_module_rules:
        return quantization.dialect.settings_of(quantization.config, head.module) is not None
    target_lists = [NameList.of(targets) for targets in quantization.dialect.target_lists(quantization.config)]
    if target_lists:
        names = (head.module, "lm_head", "ParallelLMHead")
        return any(
            targets.exact(name) or targets.regular_expression(name) for targets in target_lists for name in names
        )
    reader = engine.skip_list_view(quantization).reader
    return reader is not None and reader.quantizes_head
