"""Runs transformers' model a layer at a time, reading weights as they are needed. moeconv computes the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from moeconv.errors import MoeconvError
from moeconv.models.families.structure import Layer, MlpSpec
from moeconv.models.model import Model
from moeconv.models.runner.batching import forward_in_batches
from moeconv.models.runner.empty_model import build_empty_model, common_name


@dataclass(frozen=True)
class Routed:
    """The input of one layer's routed experts, for all T tokens of a batch."""

    layer: Layer
    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, k]: the experts that each token is routed to
    weights: Tensor  # [T, k]: the routing weights
    residual: Tensor  # [T, any width]: the hidden states as they entered the layer's last norm

    @property
    def spec(self) -> MlpSpec:
        """The layer's routed experts."""
        if self.layer.routed is None:
            raise ValueError(f"{self.layer.name} has no routed experts.")
        return self.layer.routed

    def part(self, rows: slice) -> "Routed":
        """Return the input for some of the tokens."""
        return Routed(self.layer, self.tokens[rows], self.ids[rows], self.weights[rows], self.residual[rows])


# Returns the sum of each token's experts under their routing weights, `[T, H]`.
ExpertsFunction = Callable[[Routed], Tensor]
# Takes a layer's index, its input, and a function that runs it. It returns the layer's output.
LayerWrapper = Callable[[int, Tensor, Callable[[], Tensor]], Tensor]
# Takes a linear weight's name and its input. It returns what the linear should see in its place.
LinearInput = Callable[[str, Tensor], Tensor]


class Runner:
    """Runs a checkpoint of any format in float32, with one layer's weights in memory at a time.

    `experts` computes the routed experts, and `linear_input` may watch or change the input of every other linear.
    With `resident`, the weights outside the experts stay in memory once they are read. A caller may replace the
    attributes `experts` and `wrap_layer` between runs.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        experts: ExpertsFunction,
        linear_input: LinearInput | None = None,
        resident: bool = False,
    ) -> None:
        self.model = model
        self.device = device
        self.experts = experts
        self.wrap_layer: LayerWrapper = lambda _index, _input, run: run()
        self._linear_input = linear_input
        self._resident = resident
        self._stored_names = {common_name(name): name for name in model.weights}
        self._residual = torch.empty(0)
        self.module = build_empty_model(model, device)
        layers = {layer.index: layer for layer in model.layers if not layer.is_mtp}
        for name, child in self.module.named_children():
            if name == "layers":
                for index, module in enumerate(child):
                    self._adopt_layer(module, layers[index])
            else:
                self._load_on_use(child, name)

    @torch.no_grad()
    def hidden_states(self, ids: Tensor, **arguments: Any) -> Any:
        """Return transformers' output for token ids `[B, L]`. Its `last_hidden_state` is `[B, L, H]`."""
        arguments.setdefault("use_cache", False)
        embedded = self.module.get_input_embeddings()(ids.to(self.device))
        return self.module(inputs_embeds=embedded, **arguments)

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn last hidden states `[..., H]` into logits `[..., V]`."""
        return hidden @ self._head.T / self.model.config.number("logits_scaling", 1.0)

    @property
    def vocabulary_size(self) -> int:
        return self.module.config.vocab_size

    @cached_property
    def _head(self) -> Tensor:
        name = self._stored_names.get("lm_head.weight")
        if name is None:  # the head is tied to the embeddings
            name = self._stored_names.get("embed.weight", "lm_head.weight")
        return self.model.require(name, "Download the model again.", self.device)

    def _adopt_layer(self, module: Any, layer: Layer) -> None:
        """Make one of transformers' layers load its weights on use, and call `self.experts`."""
        has_experts = False
        for child in list(module.children()):
            if hasattr(child, "experts"):
                if layer.routed is None:
                    raise MoeconvError(
                        f"transformers builds experts in {layer.name}, which has none. Check config.json."
                    )
                child.experts = _ExpertsModule(partial(self._run_experts, layer))
                has_experts = True
            elif any(isinstance(grandchild, nn.Linear) for grandchild in child.children()):
                child.forward = partial(forward_in_batches, child.forward)
        if layer.routed:
            norm = getattr(module, self.model.family.norm, None)
            if norm is None or not has_experts:
                raise MoeconvError(
                    f"transformers builds {layer.name} in a way that moeconv does not know, so it cannot run it."
                )
            norm.register_forward_pre_hook(self._keep_residual)
        self._load_on_use(module, f"layers.{layer.index}")
        module.forward = partial(self._run_layer, layer.index, module.forward)

    def _keep_residual(self, _norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._residual = inputs[0]

    def _run_layer(
        self, index: int, forward: Callable[..., Any], hidden: Tensor, *arguments: Any, **options: Any
    ) -> Any:
        return self.wrap_layer(index, hidden, lambda: forward(hidden, *arguments, **options))

    def _run_experts(self, layer: Layer, tokens: Tensor, ids: Tensor | None, weights: Tensor | None) -> Tensor:
        residual = self._residual.flatten(0, -2)
        if ids is None or weights is None:
            return self._run_experts_on_weighted_inputs(layer, tokens, residual)
        return self.experts(Routed(layer, tokens, ids, weights.float(), residual))

    def _run_experts_on_weighted_inputs(self, layer: Layer, tokens: Tensor, residual: Tensor) -> Tensor:
        """Serve a family whose routing weights scale the experts' input, such as Llama 4.

        transformers then passes `[E * T, H]`: every token for every expert, and zeros where it is not routed there.
        Each of the other rows becomes a token of its own, with one expert and a routing weight of 1.
        """
        token_count = len(residual)
        top_k = self.model.config.top_k
        magnitudes = tokens.view(-1, token_count, tokens.shape[1]).abs().amax(2)  # [E, T]
        ids = magnitudes.topk(top_k, 0).indices.T.reshape(-1, 1)  # [T * k, 1]
        rows = ids[:, 0] * token_count + torch.arange(len(ids), device=ids.device) // top_k
        routed = Routed(
            layer=layer,
            tokens=tokens[rows],
            ids=ids,
            weights=torch.ones_like(ids).float(),
            residual=residual.repeat_interleave(top_k, 0),
        )
        return torch.zeros_like(tokens).index_copy_(0, rows, self.experts(routed))

    def _load_on_use(self, module: Any, prefix: str) -> None:
        """Make a module read its weights before it runs, and drop them afterwards unless they are resident."""
        empty_weights = module.state_dict()
        names = {key: self._stored_name(f"{prefix}.{key}", empty.shape) for key, empty in empty_weights.items()}
        if self._linear_input:
            for key, name in names.items():
                owner = module.get_submodule(key.rpartition(".")[0])
                if isinstance(owner, nn.Linear) and key.endswith("weight"):
                    owner.register_forward_pre_hook(partial(_replace_input, self._linear_input, name))
        forward = module.forward

        def forward_with_weights(*arguments: Any, **options: Any) -> Any:
            if any(tensor.is_meta for tensor in module.state_dict().values()):
                weights = {key: self.model.read(name, self.device) for key, name in names.items()}
                module.load_state_dict(weights, assign=True)
            try:
                return forward(*arguments, **options)
            finally:
                if not self._resident:
                    module.load_state_dict(empty_weights, assign=True)

        module.forward = forward_with_weights

    def _stored_name(self, transformers_name: str, shape: torch.Size) -> str:
        name = self._stored_names.get(common_name(transformers_name))
        if name is None or self.model.weights[name].shape != shape:
            raise MoeconvError(
                f"transformers needs {transformers_name} as {list(shape)}, and the model has no such tensor."
            )
        return name


class _ExpertsModule(nn.Module):
    """Takes the place of transformers' experts. It has no weights."""

    def __init__(self, run: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, tokens: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        return self._run(tokens, ids, weights)


def _replace_input(linear_input: LinearInput, name: str, _linear: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return linear_input(name, inputs[0])
