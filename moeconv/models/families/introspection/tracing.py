"""Runs a few tokens through a model that has no weights, to see which module's output each MLP takes.

Names mislead here: several families have a `post_attention_layernorm` that does not feed the experts.
Every linear is replaced by fresh random numbers, so two tensors are equal only if one is the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moeconv.models.families.introspection.building import BuiltModel, give_stand_in_values, is_experts

_TOKENS = 3


@dataclass(frozen=True)
class Call:
    name: str  # within the layer
    module: nn.Module
    arguments: tuple[Any, ...]
    output: Any

    @property
    def input(self) -> Any:
        return self.arguments[0] if self.arguments else None


@dataclass(frozen=True)
class LayerTrace:
    calls: list[Call]  # in the order in which they returned, so a module comes after its children

    def call_of(self, name: str) -> Call | None:
        return next((call for call in self.calls if call.name == name), None)

    def producer(self, tensor: Any) -> Call | None:
        """Returns the innermost module whose output is `tensor`."""
        return next((call for call in self.calls if _is_same(call.output, tensor)), None)


class _Finished(Exception):
    """Ends the run after the last layer."""


def trace(model: BuiltModel) -> list[LayerTrace]:
    """Returns the calls within each layer. It changes the model, which is good for nothing else afterwards."""
    generator = torch.Generator().manual_seed(0)
    give_stand_in_values(model.decoder, generator)
    for module in model.decoder.modules():
        if stand_in := _stand_in(module, generator):
            module.forward = stand_in

    traces = [LayerTrace([]) for _ in model.layers]
    for layer, layer_trace in zip(model.layers, traces, strict=True):
        for name, module in layer.named_modules():
            module.register_forward_hook(partial(_record, layer_trace, name), with_kwargs=True)
    model.layers[-1].register_forward_hook(_finish)
    try:
        with torch.no_grad():
            model.decoder(torch.arange(3, 3 + _TOKENS)[None], use_cache=False)
    except _Finished:
        pass
    return traces


def _stand_in(module: Any, generator: torch.Generator) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return lambda tokens: torch.randn(*tokens.shape[:-1], module.out_features, generator=generator)
    if isinstance(module, nn.Embedding):
        return lambda ids: torch.randn(*ids.shape, module.embedding_dim, generator=generator)
    if is_experts(module):
        return lambda tokens, *_, **__: torch.randn(tokens.shape, generator=generator)
    return None


def _record(
    layer: LayerTrace, name: str, module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any
) -> None:
    layer.calls.append(Call(name, module, (*arguments, *named.values()), output))


def _finish(*_: Any) -> None:
    raise _Finished


def _is_same(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return first.dtype == second.dtype and torch.equal(first.flatten(), second.flatten())
