"""Learns how a model is wired, by running a few tokens through it with stand-ins for its weights.

No name tells whether the experts' output is added straight to the hidden states, whether a layer runs twice, or
whether a layer hands more to later ones than what it returns. A run shows all three, and reads no weight.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from moeconv.errors import MoeconvError
from moeconv.models.kv_cache import CachedAttention, cached_attention
from moeconv.models.model import Model
from moeconv.models.runner.routed import Routed
from moeconv.models.runner.runner import LayerOutput, Runner, hidden_states_of

if TYPE_CHECKING:
    from moeconv.models.runner.kv_cache import CacheInput
    from moeconv.models.runner.stored_weights import LinearInput

_MOST_VISITS = 64
_IDS = torch.tensor([[3, 4, 5]])
# A nudge this large leaves no trace of what it is added to, so that a factor on it can be read off exactly.
_NUDGE = 2.0**36


class Rehearsal(Runner):
    """The run happens on construction, and the public attributes hold what it showed."""

    def __init__(self, model: Model, device: torch.device, cache_input: CacheInput | None = None) -> None:
        super().__init__(model, device, _stand_in_experts, cache_input=cache_input)
        self.visits: list[int] = []  # the layers' indices, in the order in which they run
        # By a layer's index, what its experts' output is multiplied by as it is added to `Routed.residual`. A layer
        # that does anything else with either is not here, as under sandwich norms, hyper-connections or a latent width.
        self.residual_gains: dict[int, float] = {}
        self._outputs: dict[int, LayerOutput] = {}
        self.wrap_layer = self._probe_layer
        try:
            self._result = self.hidden_states(_IDS).last_hidden_state
        except Exception as error:  # a config that transformers accepts can still fail in any way when it runs
            raise MoeconvError(f"transformers cannot run the model ({error}). Check config.json.") from error

    def can_resume_after(self, last: int) -> bool:
        """Return whether this layer's output is all that the rest of the model needs of the layers up to it."""
        saved = self._outputs[last]
        if isinstance(saved, tuple) and not all(item is None or isinstance(item, Tensor) for item in saved):
            return False
        self.wrap_layer = lambda index, _input, run: saved if index <= last else run()
        try:
            return torch.equal(self.hidden_states(_IDS).last_hidden_state, self._result)
        except (KeyError, ValueError):  # a later layer asks for the keys and values of one that was skipped
            return False

    def _provide_weights(self, linear_input: LinearInput | None) -> None:
        from moeconv.models.families.introspection.building import give_stand_in_values

        give_stand_in_values(self.module, torch.Generator().manual_seed(0), self.device)
        for module in self.module.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_stand_in_linear, module.out_features)  # type: ignore[method-assign]
            elif isinstance(module, nn.Embedding):
                module.forward = partial(_stand_in_embedding, module.embedding_dim)  # type: ignore[method-assign]

    def _probe_layer(self, index: int, hidden: Tensor, run: Callable[[], LayerOutput]) -> LayerOutput:
        if self.visits.count(index) == _MOST_VISITS:
            raise ValueError(f"it runs a layer more than {_MOST_VISITS} times")
        if self.layers[index].routed:
            gain = self._gain(hidden, run, _nudged_output)
            if gain and self._gain(hidden, run, _nudged_residual) == 1:
                self.residual_gains[index] = gain
        self.visits.append(index)
        self._outputs[index] = run()
        return self._outputs[index]

    def _gain(
        self, hidden: Tensor, run: Callable[[], LayerOutput], experts: Callable[[Routed], Tensor]
    ) -> float | None:
        """Return the factor with which a nudge arrives in the layer's output, or None if it arrives changed."""
        before = hidden.clone()
        self.experts = experts
        output = hidden_states_of(run()).flatten(0, -2)
        self.experts = _stand_in_experts
        hidden.copy_(before)  # the residual may be the layer's input itself
        factors = output / _nudge_for(output)
        gain = float(factors[0, 0])
        is_whole_stream = len(output) == _IDS.numel()
        return gain if is_whole_stream and bool((factors == gain).all()) else None


def shows_kv_cache(model: Model) -> bool:
    """Return whether a `Runner` can show what goes into every one of the model's KV caches."""
    unseen = {attention.module for attention in cached_attention(model)}
    if not unseen:
        return False

    def see(attention: CachedAttention, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        unseen.discard(attention.module)
        return keys, values

    try:
        Rehearsal(model, torch.device("cpu"), see)
    except MoeconvError:  # if the model does not run without the cache either, its next run says so
        return False
    return not unseen


def _nudge_for(values: Tensor) -> Tensor:
    """Return powers of two that differ by row and column, which no norm or projection leaves in proportion."""
    rows, columns = values.shape
    exponents = torch.arange(rows)[:, None] % 3 + torch.arange(columns) % 5
    return (_NUDGE * exponents.float().exp2()).to(values.device)


def _nudged_output(routed: Routed) -> Tensor:
    return _nudge_for(routed.tokens)


def _nudged_residual(routed: Routed) -> Tensor:
    routed.residual.add_(_nudge_for(routed.residual))  # in place, so that the layer goes on with it
    return torch.zeros_like(routed.tokens)


def _stand_in_experts(routed: Routed) -> Tensor:
    return _stand_in_linear(routed.tokens.shape[1], routed.tokens)


def _stand_in_linear(width: int, values: Tensor) -> Tensor:
    """Each output is one of the inputs times a factor. That takes no matrix, and is still no identity."""
    outputs = torch.arange(1, width + 1, device=values.device)
    return values[..., outputs % values.shape[-1]] * outputs.sin()


def _stand_in_embedding(width: int, ids: Tensor) -> Tensor:
    return (ids[..., None] + torch.arange(width, device=ids.device)).sin()
