"""Shows a caller what attention puts in its KV cache, and lets it change that. This needs transformers.

A module hands its keys to the cache after their norm and the rotary embedding, which is where the engines round them.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from moeconv.models.kv_cache import CachedAttention

# Takes the attention, and its keys and values as `[batch, heads, length, width]`. Latent attention has its latent and
# its rotary key in their place. It returns what the cache should hold.
CacheInput = Callable[[CachedAttention, Tensor, Tensor], tuple[Tensor, Tensor]]

_ARGUMENTS = ("cache", "past_key_values")  # transformers is renaming it


def watch_cache(module: nn.Module, attention: CachedAttention, cache_input: CacheInput) -> None:
    """Nothing is ever shown of a module that takes no cache."""
    parameters = signature(module.forward).parameters
    if any(name in parameters for name in _ARGUMENTS):
        module.forward = partial(_forward, module, module.forward, attention, cache_input)


def _forward(
    module: Any,
    forward: Callable[..., Any],
    attention: CachedAttention,
    cache_input: CacheInput,
    /,
    *arguments: Any,
    **options: Any,
) -> Any:
    call = signature(forward).bind(*arguments, **options)
    name = next(name for name in (*options, *call.signature.parameters) if name in _ARGUMENTS)
    cache = options.get(name, call.arguments.get(name))
    if cache is None:  # this one lasts for one call, so no layer's keys outlive it
        cache = DynamicCache(config=module.config)
    watched = _WatchedCache(cache, attention, cache_input)
    if name in options or name not in call.arguments:
        return forward(*arguments, **options | {name: watched})
    call.arguments[name] = watched
    return forward(*call.args, **call.kwargs)


class _WatchedCache:
    """Stands for a cache of transformers, which still does everything."""

    def __init__(self, cache: Any, attention: CachedAttention, cache_input: CacheInput) -> None:
        self._cache = cache
        self._attention = attention
        self._cache_input = cache_input

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> Any:
        # Older versions of some models expand the latent first, and what they cache is then not what the engines do.
        if not self._attention.is_latent or keys.shape[1] == 1:
            keys, values = self._cache_input(self._attention, keys, values)
        return self._cache.update(keys, values, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
