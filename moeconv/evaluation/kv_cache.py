"""Rounds keys and values as an engine's FP8 cache does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeconv.errors import MoeconvError
from moeconv.models.dialects.kv_cache import FP8, FP8_PER_HEAD
from moeconv.models.kv_cache import CachedAttention, CacheTensor, stored_cache
from moeconv.models.model import Model
from moeconv.models.runner.rehearsal import shows_kv_cache

_LARGEST_CODE = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class CacheTreatment:
    """What an evaluation does about the cache that a model declares."""

    kind: str
    why_not_simulated: str | None = None

    @classmethod
    def of(cls, model: Model, is_wanted: bool) -> "CacheTreatment | None":
        kind = stored_cache(model).kind
        if kind is None:
            return None
        if not is_wanted:
            return cls(kind, "--weights-only was given")
        if kind not in (FP8, FP8_PER_HEAD):
            return cls(kind, "moeconv simulates only an FP8 one")
        return cls(kind, None if shows_kv_cache(model) else "moeconv cannot reach this family's keys and values")

    @property
    def is_simulated(self) -> bool:
        return self.why_not_simulated is None

    @property
    def label(self) -> str:
        """For the result."""
        return f"{self.kind}, {'simulated' if self.is_simulated else 'not simulated'}"

    @property
    def notice(self) -> str:
        if self.is_simulated:
            return f"The model declares a KV cache in {self.kind}, which is simulated."
        return f"The model declares a KV cache in {self.kind}. It is not simulated, since {self.why_not_simulated}."


class CacheRounder:
    """A `CacheInput` for the runner. A scale that the model does not store is 1, or for values that of the keys."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._scales = {
            module: {part: _read_scale(model, scale, device) for part, scale in scales.items()}
            for module, scales in stored_cache(model).scales_by_module().items()
        }
        self._one = torch.ones(1, 1, 1, device=device)

    def __call__(self, attention: CachedAttention, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        scales = self._scales.get(attention.module, {})
        key_scale = scales.get("k", self._one)
        value_scale = key_scale if attention.is_latent else scales.get("v", key_scale)
        if {len(key_scale), len(value_scale)} - {1, keys.shape[1]}:
            raise MoeconvError(
                f"The KV-cache scales of {attention.module} do not fit its {keys.shape[1]} heads. "
                "Run `moeconv verify`, or pass --weights-only."
            )
        return _rounded(keys, key_scale), _rounded(values, value_scale)


def _read_scale(model: Model, scale: CacheTensor, device: torch.device) -> Tensor:
    """Return it as `[heads or 1, 1, 1]`."""
    values = model.require(scale.tensor.name, "", device)
    if not ((values > 0) & values.isfinite()).all():
        raise MoeconvError(
            f"{scale.tensor.name} is zero, negative or not finite. Run `moeconv verify`, or pass --weights-only."
        )
    return values.view(-1, 1, 1)


def _rounded(values: Tensor, scale: Tensor) -> Tensor:
    codes = (values / scale).clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.float8_e4m3fn)
    return codes.float() * scale
