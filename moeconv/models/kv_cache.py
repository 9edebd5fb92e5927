"""Finds a model's KV caches: the attention modules that have one, and what the checkpoint declares and stores."""

import re
from dataclasses import dataclass

from moeconv.models.dialects.kv_cache import declared_cache
from moeconv.models.dialects.modelopt import QUANT_FILE, config_in_file
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.model import Model
from moeconv.storage.files import Files
from moeconv.storage.header import TensorInfo
from moeconv.storage.records import kv_scales_origin

_LATENT_PROJECTIONS = ("kv_a_proj_with_mqa", "wkv_a_with_mqa")
_KEY_WEIGHT = re.compile(
    r"(?P<module>(?P<layer>.+)\.(self_attn|attention|mixer)(\.\d+)?)"
    rf"\.(?P<projection>k_proj|qkv_proj|query_key_value|{'|'.join(_LATENT_PROJECTIONS)})\.weight"
)
# Linear attention makes keys too. It keeps a state in place of a cache, and these tensors say how that decays.
_SIGNS_OF_LINEAR_ATTENTION = ("A_log", "k_conv1d.weight", "slope_rate", "output_gate.weight")
# Every tool's names for a cache's tensors. The groups that begin with `part` say what each one is for.
_CACHE_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?P<suffix>"
    r"(\w+_proj\w*\.|(?<=self_attn\.)attn\.)?(?P<part>[qkv]|kv)_scale"
    r"|(?P<part1>[qkv])_proj\.output_scale"
    r"|(?P<part2>[kv])(_cache[._]|_bmm_|ey_|alue_)scale"
    r"|(?P<part3>[qkv])_fake_quantizer\.qscale_act"
    r"|prob_output_scale|[qkv]_zero_point|[kv]_proj\.[kv]_bias)"
)
_ENDINGS = ("scale", "qscale_act", "zero_point", "_bias")


@dataclass(frozen=True)
class CachedAttention:
    """An attention module of the language model whose keys and values the engines cache."""

    module: str
    key_weight: StoredWeight  # the matrix that makes the keys
    is_latent: bool  # The engines cache one latent and the rotary key, both under the keys' scale.


@dataclass(frozen=True)
class CacheTensor:
    tensor: TensorInfo
    module: str
    suffix: str  # the rest of its name
    # Which of "k" and "v" it scales. It is empty for a tensor that serves the queries, or that is no scale.
    parts: tuple[str, ...]

    @property
    def spelling(self) -> str:
        """The suffix, with `{0}` where the keys' scale and the values' differ."""
        return re.sub(rf"\b{self.parts[0]}_", "{0}_", self.suffix) if self.parts else self.suffix


@dataclass(frozen=True)
class StoredCache:
    kind: str | None  # as it is declared
    tensors: list[CacheTensor]

    @property
    def scales(self) -> list[CacheTensor]:
        """The scales of keys and values. In every dialect they multiply the cached value."""
        return [tensor for tensor in self.tensors if tensor.parts]

    def origin(self, files: Files) -> str | None:
        """Where the scales came from, in a report's words. Of another tool's, it is only known that they are stored."""
        return (kv_scales_origin(files) or "stored") if self.scales else None

    def scales_by_module(self) -> dict[str, dict[str, CacheTensor]]:
        """By module, and then by "k" and "v"."""
        modules: dict[str, dict[str, CacheTensor]] = {}
        for scale in self.scales:
            modules.setdefault(scale.module, {}).update(dict.fromkeys(scale.parts, scale))
        return modules


def cached_attention(model: Model) -> list[CachedAttention]:
    """Leaves out MTP layers. It is empty for a family whose attention has a form of its own, such as DeepSeek-V4."""
    layers = {layer.name for layer in model.layers if not layer.is_mtp}
    found = []
    for name, weight in model.weights.items():
        match = None if ".experts." in name else _KEY_WEIGHT.fullmatch(name)
        if match is None or match["layer"] not in layers:
            continue
        if not any(f"{match['module']}.{sign}" in model.weights for sign in _SIGNS_OF_LINEAR_ATTENTION):
            found.append(CachedAttention(match["module"], weight, match["projection"] in _LATENT_PROJECTIONS))
    return sorted(found, key=lambda attention: (len(attention.module), attention.module))


def stored_cache(model: Model) -> StoredCache:
    tensors = []
    for name, weight in model.weights.items():
        match = _CACHE_TENSOR.fullmatch(name) if name.endswith(_ENDINGS) and ".experts." not in name else None
        if match and weight.scheme is None:
            part = next((part for group, part in match.groupdict().items() if group.startswith("part") and part), "")
            parts = tuple(letter for letter in part if letter in "kv")
            tensors.append(CacheTensor(weight.parts["values"], match["module"], match["suffix"], parts))
    return StoredCache(_declared_kind(model), tensors)


def _declared_kind(model: Model) -> str | None:
    """Some of ModelOpt's exports declare the cache only in that tool's own file."""
    if model.quantization is None:
        return None
    files = model.checkpoint.files
    kind = declared_cache(model.quantization.config)
    if kind is None and QUANT_FILE in files.sizes:
        return declared_cache(config_in_file(files.read_json(QUANT_FILE)))
    return kind
