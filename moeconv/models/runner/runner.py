"""Runs transformers' model a layer at a time, reading weights as they are needed. moeconv computes the experts."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from moeconv.errors import MoeconvError, require_extra
from moeconv.models.families.structure import Layer
from moeconv.models.kv_cache import cached_attention
from moeconv.models.model import Model
from moeconv.models.runner.batching import run_in_batches
from moeconv.models.runner.routed import ExpertsFunction, Routed

if TYPE_CHECKING:
    from moeconv.models.runner.empty_model import Kind
    from moeconv.models.runner.expert_calls import ExpertCalls
    from moeconv.models.runner.kv_cache import CacheInput
    from moeconv.models.runner.stored_weights import LinearInput

# The hidden states, or a tuple of them and of what else a layer hands to the next one.
LayerOutput = Tensor | tuple[Any, ...]
# Takes a layer's index, its input, and a function that runs it. It returns the layer's output.
LayerWrapper = Callable[[int, Tensor, Callable[[], LayerOutput]], LayerOutput]


DIFFUSION_NOTICE = (
    "This model writes by diffusion. Text goes through its causal encoder, which has the denoiser's weights. "
    "The denoising itself is not run."
)


def hidden_states_of(output: LayerOutput) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


class Runner:
    """Runs a checkpoint of any format in float32, with one layer's weights in memory at a time.

    `experts` computes the routed experts, and `linear_input` may watch or change the input of every other linear.
    `cache_input` may do the same to what goes into the KV cache. With `resident`, the weights outside the experts stay
    in memory once they are read. A caller may replace the attributes `experts` and `wrap_layer` between runs.

    Making one reads only headers, and raises `MoeconvError` if transformers cannot run this checkpoint.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        experts: ExpertsFunction,
        linear_input: LinearInput | None = None,
        resident: bool = False,
        cache_input: CacheInput | None = None,
    ) -> None:
        require_extra("transformers", "eval")
        from moeconv.models.runner.empty_model import build_empty_model
        from moeconv.models.runner.stored_weights import StoredWeights

        self.model = model
        self.device = device
        self.experts = experts
        self.wrap_layer: LayerWrapper = lambda _index, _input, run: run()
        self._empty = build_empty_model(model)
        self._weights = StoredWeights(model, self._empty, device, resident)
        self._weights.require_all_used()
        self.module = self._empty.built.decoder
        self.kind: Kind = self._empty.kind
        # transformers is renaming this argument.
        self.cache_name = "cache" if "cache" in signature(self.module.forward).parameters else "past_key_values"
        self._uses_cache = False

        modules = self._empty.built.layers
        self.layers = [layer for layer in model.layers if not layer.is_mtp]
        if [layer.index for layer in self.layers] != list(range(len(modules))):
            raise MoeconvError(
                f"transformers builds {len(modules)} layers, and the model has {len(self.layers)}. Check config.json."
            )
        if cache_input:  # before attention is made to run in batches, which it cannot do with a cache
            self._watch_caches(cache_input)
        calls = [self._take_over_experts(module, layer) for module, layer in zip(modules, self.layers, strict=True)]
        self._provide_weights(linear_input)
        for index, module in enumerate(modules):
            module.forward = partial(self._run_layer, index, calls[index], module.forward)

    @torch.no_grad()
    def hidden_states(self, ids: Tensor, **arguments: Any) -> Any:
        """Return transformers' output for token ids `[B, L]`. Its `last_hidden_state` is `[B, L, H]`."""
        self._uses_cache = arguments.setdefault("use_cache", False)
        return self._empty.entry(input_ids=ids.to(self.device), **arguments)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Turn last hidden states `[..., H]` into logits `[..., V]`.

        Families scale, cap or cut their logits, so the model's own code does it, behind a body that runs no layer.
        """
        positions = hidden.reshape(1, -1, hidden.shape[-1])
        body = self._empty.body
        forward = body.forward
        body.forward = lambda *_, **__: _OnlyHiddenStates(positions)
        try:
            ids = torch.zeros(positions.shape[:2], dtype=torch.long, device=self.device)
            logits = self._empty.predictor(input_ids=ids, return_dict=True).logits
        finally:
            body.forward = forward
        return logits.reshape(*hidden.shape[:-1], logits.shape[-1])

    @cached_property
    def vocabulary_size(self) -> int:
        """How many logits a position has. A classifier has one for each label."""
        head = self._empty.built.root.get_submodule(self._empty.head_name)
        return self.logits(torch.zeros(1, head.in_features, device=self.device)).shape[-1]

    def _watch_caches(self, cache_input: CacheInput) -> None:
        """transformers may call an attention module otherwise than the checkpoint does, so its weights tell it."""
        from moeconv.models.runner.kv_cache import watch_cache

        by_key_weight = {attention.key_weight.name: attention for attention in cached_attention(self.model)}
        built = self._empty.built
        for name, module in built.layers.named_modules(prefix=built.layers_name):
            children = (f"{name}.{child}.weight" for child, _ in module.named_children())
            stored = {weight for child in children for weight in self._weights.stored_names(child)}
            for weight in stored & by_key_weight.keys():
                watch_cache(module, by_key_weight[weight], cache_input)

    def _take_over_experts(self, module: nn.Module, layer: Layer) -> ExpertCalls | None:
        from moeconv.models.runner.expert_calls import ExpertCalls, find_experts

        experts = find_experts(module, layer, self.model)
        norm_weights = set(layer.routed.norms if layer.routed else ())
        norms = [
            child
            for name, child in module.named_modules(prefix=f"{self._empty.built.layers_name}.{layer.index}")
            if norm_weights.intersection(self._weights.stored_names(f"{name}.weight"))
        ]
        run_in_batches(module, experts, norms)
        if experts is None:
            return None
        calls = ExpertCalls(experts, layer, self.model.config.top_k, self._run_experts)
        calls.watch_norms(norms)
        return calls

    def _provide_weights(self, linear_input: LinearInput | None) -> None:
        """Have the layers, the embeddings and the head read their weights on use, and the rest when a pass begins."""
        from moeconv.models.runner.empty_model import compute_tables

        built, weights = self._empty.built, self._weights
        compute_tables(self.module, self.device)
        weights.shard_large_tables(self.module, built.decoder_name)
        if linear_input:
            weights.watch_linears(self.module, built.decoder_name, linear_input)

        parts = {f"{built.layers_name}.{index}": layer for index, layer in enumerate(built.layers)}
        for name, child in self.module.named_children():
            if isinstance(child, nn.Embedding):
                parts[f"{built.decoder_name}.{name}"] = child
        others = dict.fromkeys(self.module.state_dict(prefix=f"{built.decoder_name}."))
        for name, part in parts.items():
            own = part.state_dict(prefix=f"{name}.")
            weights.load_on_use(part, own)
            for parameter in own:
                del others[parameter]
        weights.load_on_use(self.module, others)
        head = built.root.get_submodule(self._empty.head_name)
        weights.load_on_use(head, head.state_dict(prefix=f"{self._empty.head_name}."), keep=True)

    def _run_experts(self, routed: Routed) -> Tensor:
        return self.experts(routed)

    def _run_layer(
        self,
        index: int,
        calls: ExpertCalls | None,
        forward: Callable[..., Any],
        hidden: Tensor,
        *arguments: Any,
        **options: Any,
    ) -> LayerOutput:
        if self.kind == "diffusion" and not self._uses_cache:
            options[self.cache_name] = None  # its encoder would keep every layer's keys and values, even unasked

        def run() -> LayerOutput:
            output = forward(hidden, *arguments, **options)
            if calls:
                calls.forget()
            return output

        return self.wrap_layer(index, hidden, run)


def runnable_kind(model: Model) -> Kind:
    """Return what the model predicts. From its headers alone, this raises `MoeconvError` if it cannot be run."""
    return Runner(model, torch.device("cpu"), lambda routed: routed.tokens).kind


class _OnlyHiddenStates:
    """Stands for the output of any of transformers' models. Whatever else is asked of it is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, _name: str) -> None:
        return None
