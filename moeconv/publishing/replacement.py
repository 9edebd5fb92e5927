"""Which of a repository's files a new model replaces."""

import re
from collections.abc import Collection

from moeconv.errors import Malformed
from moeconv.publishing.upload import RepoContents
from moeconv.storage.file_layouts import TRANSFORMERS, FileLayout
from moeconv.storage.files import parse_json
from moeconv.storage.limits import MAX_JSON_BYTES
from moeconv.storage.output import EVALUATION, REPORT, REPORT_PAGE
from moeconv.storage.side_files import CHOSEN_RECIPE, RESCALING, UNPACK_RECORD

# These are true of the old weights only, and would contradict the new ones.
_DESCRIPTIONS = {
    "hf_quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    REPORT,
    REPORT_PAGE,
    EVALUATION,
    CHOSEN_RECIPE,
    RESCALING,
    UNPACK_RECORD,
}
_LOADABLE = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin|params\.json")


def replaced_files(contents: RepoContents, uploaded: Collection[str], layout: FileLayout) -> list[str]:
    """The old model's shards and their descriptions, less those that are uploaded anew.

    A model in transformers' layout goes whatever the new one's is, since most tools would prefer it.
    """
    old = set(_DESCRIPTIONS)
    for replaced in {layout, TRANSFORMERS}:
        shard = re.compile(rf"{replaced.stem}(-\d+-of-\d+)?\.safetensors")
        old |= {replaced.config, replaced.index, *filter(shard.fullmatch, contents.sizes)}
        old |= _indexed_shards(contents, replaced.index)
    return sorted(name for name in contents.sizes if name in old and name not in uploaded)


def rival_files(contents: RepoContents, changed: Collection[str]) -> list[str]:
    """Files that stay, and that an engine might load in place of the new model."""
    return sorted(name for name in contents.sizes if _LOADABLE.fullmatch(name) and name not in changed)


def _indexed_shards(contents: RepoContents, index: str) -> set[str]:
    if index not in contents.sizes or contents.sizes[index] > MAX_JSON_BYTES:
        return set()
    try:
        weight_map = parse_json(contents.read(index), index).get("weight_map")
    except Malformed:
        return set()  # a damaged index names no shard, and the push replaces it
    names = weight_map.values() if isinstance(weight_map, dict) else []
    return {name for name in names if isinstance(name, str) and name.endswith(".safetensors")}
