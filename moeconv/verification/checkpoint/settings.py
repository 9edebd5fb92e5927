"""Compares a checkpoint's config with its source's.

Saving a model renames settings, adds those that were left to their defaults, and drops others. So where the two files
differ, both are read as transformers reads them, which is also how the engines do. Without a class in transformers,
the best-known renamings are undone here, and the default of a lost setting is not known.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moeconv.models.families.config import config_levels
from moeconv.storage.checkpoint import CONFIG
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.transformers_config import as_transformers_reads

Config = dict[str, Any]

# Quantizing or saving a model may change these settings without changing its answers. Stop tokens have their own check.
_INCIDENTAL_KEY = re.compile(
    r".*quant.*|compression_config|auto_map|architectures|_.*|name_or_path|.*version|.*dtype|use_cache|return_dict"
    r"|(bos|eos|pad|sep|unk|decoder_start)_token_id|.*nextn.*|.*mtp.*|.*implementation.*|max_position_embeddings"
    r"|output_(attentions|hidden_states|router_logits)|initializer_.*|.*dropout.*|.*_loss.*|seq_aux|.*jitter.*"
    r"|pretraining_tp|ep_size|id2label|label2id"
)
_NEWER_KEYS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "moe_num_experts": "num_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "experts_per_token": "num_experts_per_tok",
    "layers_block_type": "layer_types",
}
_ROPE_TABLES = ("rope_scaling", "rope_parameters")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
# The engines read these, and compute something else without them, unless they have one of the values on the right.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "norm_topk_prob": (False,),
    "routed_scaling_factor": (1,),
    "n_group": (1,),
    "topk_group": (1,),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
    "swiglu_limit": (0,),
    "rope_type": ("default",),
    "factor": (1,),
    "partial_rotary_factor": (1,),
    "rope_theta": (10_000,),
    "mrope_section": (),
    "llama_4_scaling": (),
}
# transformers may read a function's name as another, whereas the engines compute what it says.
_READ_AS_WRITTEN = ("hidden_act", "hidden_activation")


@dataclass(frozen=True)
class _Difference:
    path: tuple[str, ...]
    value: Any  # None if it is null or absent, as for the next
    source_value: Any
    both_have_key: bool

    @property
    def key(self) -> str:
        return self.path[-1]

    @property
    def is_contradiction(self) -> bool:
        return self.value is not None and self.source_value is not None


def compare_settings(config: Config, source_config: Config, findings: Findings) -> None:
    levels, source_levels = config_levels(config), config_levels(source_config)
    if len(levels) != len(source_levels):  # One is the language model alone, so only that can be compared.
        config, source_config = levels[0], source_levels[0]
    written = list(_differences(_modernized(config), _modernized(source_config)))
    if not written:
        return

    read, source_read = as_transformers_reads(config), as_transformers_reads(source_config)
    if read is None or source_read is None:
        for difference in written:
            _report(difference, difference.is_contradiction, config, findings)
        return
    for difference in written:
        if difference.key in _READ_AS_WRITTEN and difference.is_contradiction:
            _report(difference, True, config, findings)
    for difference in _differences(_modernized(read), _modernized(source_read)):
        # A setting that the class declares is in both, with its default in place of a lost value.
        _report(difference, difference.both_have_key, read, findings)


def _report(difference: _Difference, is_certain: bool, config: Config, findings: Findings) -> None:
    key, value, source_value = difference.key, difference.value, difference.source_value
    if key == "tie_word_embeddings" and source_value:
        return  # The head must then be there, and is compared with the source's embeddings.
    name = f"{CONFIG}: {'.'.join(difference.path)}"
    shown = ["not set" if item is None else f"{item!r:.60}" for item in (value, source_value)]
    detail = f"It is {shown[0]}, and the source's is {shown[1]}."
    if is_certain:
        findings.add("config-changed", name, detail)
    elif value is not None:
        if key == "rope_type":  # Any other key may have been added with its default.
            findings.add("config-changed", name, detail)
    elif not _has_moved(difference, config):
        matters = key in _NEUTRAL_VALUES and source_value not in _NEUTRAL_VALUES[key]
        findings.add("config-changed" if matters else "setting-dropped", name, detail)


def _has_moved(difference: _Difference, config: Config) -> bool:
    """Whether the setting stands in another of the tables around the language model's."""
    is_rope = "rope_parameters" in difference.path
    for level in config_levels(_modernized(config)):
        table = level["rope_parameters"] if is_rope else level
        if _same_json(table.get(difference.key), difference.source_value):
            return True
    return False


def _modernized(config: Config) -> Config:
    """A copy with each setting under one key, and with a table of rotary settings even if that is empty."""
    result: Config = {}
    rope: Config = {}
    for key, value in config.items():
        if key in _ROPE_TABLES and isinstance(value, dict | None):
            rope |= value or {}
        elif key in _ROPE_KEYS and isinstance(value, int | float):
            rope.setdefault(key, value)
        elif isinstance(value, dict) and key.endswith("_config"):
            result[key] = _modernized(value)
        elif _NEWER_KEYS.get(key, key) in config:
            result[key] = value
        else:
            result[_NEWER_KEYS[key]] = value
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    if rope.get("rope_type") in ("default", "mrope"):
        del rope["rope_type"]
    return result | {"rope_parameters": rope}


def _differences(config: Config, source_config: Config, path: tuple[str, ...] = ()) -> Iterator[_Difference]:
    for key in sorted(config.keys() | source_config.keys(), key=str):
        value, source_value = config.get(key), source_config.get(key)
        if _INCIDENTAL_KEY.fullmatch(str(key)):
            continue
        if isinstance(value, dict) and isinstance(source_value, dict):
            yield from _differences(value, source_value, (*path, str(key)))
        elif not _same_json(value, source_value):
            yield _Difference((*path, str(key)), value, source_value, key in config and key in source_config)


def _same_json(first: Any, second: Any) -> bool:
    """Equality of JSON values, except that NaN equals NaN."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same_json, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same_json(first[key], second[key]) for key in first)
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return bool(first == second)
