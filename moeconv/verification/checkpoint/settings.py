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

from moeconv.models.dialects.registry import QUANTIZATION_KEYS
from moeconv.models.families.config import config_levels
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


def compare_settings(config: Config, source_config: Config, file_name: str, findings: Findings) -> None:
    for code, difference in _judged_differences(config, source_config):
        values = (difference.value, difference.source_value)
        ours, theirs = ("not set" if value is None else f"{value!r:.60}" for value in values)
        findings.add(code, f"{file_name}: {'.'.join(difference.path)}", f"It is {ours}, and the source's is {theirs}.")


def _judged_differences(config: Config, source_config: Config) -> Iterator[tuple[str, _Difference]]:
    """The differences that may change the model, each with its finding's code."""
    levels, source_levels = config_levels(config), config_levels(source_config)
    if len(levels) != len(source_levels):  # One is the language model alone, so only that can be compared.
        config, source_config = levels[0], source_levels[0]
    written = list(_differences(_modernized(config), _modernized(source_config)))
    if not written:
        return

    read, source_read = as_transformers_reads(config), as_transformers_reads(source_config)
    if read is None or source_read is None:
        judged = [(_code(item, item.is_contradiction, config), item) for item in written]
    else:
        as_written = [item for item in written if item.key in _READ_AS_WRITTEN and item.is_contradiction]
        judged = [("config-changed", item) for item in as_written]
        # A setting that the class declares is in both, with its default in place of a lost value.
        as_read = _differences(_modernized(read), _modernized(source_read))
        judged += [(_code(item, item.both_have_key, read), item) for item in as_read]
    yield from ((code, item) for code, item in judged if code)


def _code(difference: _Difference, is_certain: bool, config: Config) -> str | None:
    """`is_certain` says that both values are those which the engines take, and that no unknown default is in play."""
    key, source_value = difference.key, difference.source_value
    if key == "tie_word_embeddings" and source_value:
        return None  # The head must then be there, and is compared with the source's embeddings.
    if is_certain:
        return "config-changed"
    if difference.value is not None:
        return "config-changed" if key == "rope_type" else None  # Any other may have been added with its default.
    if _has_moved(difference, config):
        return None
    matters = key in _NEUTRAL_VALUES and source_value not in _NEUTRAL_VALUES[key]
    return "config-changed" if matters else "setting-dropped"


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
        if key in QUANTIZATION_KEYS or _INCIDENTAL_KEY.fullmatch(str(key)):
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
