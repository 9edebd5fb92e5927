"""Takes the weights out of a layer's routed experts, and has moeconv answer in their place. This needs transformers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moeconv.errors import MoeconvError
from moeconv.models.families.introspection.building import experts_in
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model
from moeconv.models.runner.empty_model import WITHOUT_RUNNING
from moeconv.models.runner.routed import ExpertsFunction, Routed


def find_experts(module: nn.Module, layer: Layer, model: Model) -> Any:
    """Return the module of a layer that holds its routed experts, or None if it is a dense layer.

    A second set of experts, which only images reach, is removed.
    """
    marked = experts_in(module)
    for name in [name for name in marked if model.family.vision_experts and "vision" in name]:
        module.set_submodule(name, nn.Module())
        del marked[name]
    found = list(marked.values())
    if not found:  # transformers marks none in Llama 4, DBRX and JetMoE
        block = getattr(module, model.family.block, None)
        experts = block if hasattr(block, "input_linear") else getattr(block, "experts", None)
        found = [] if experts is None else [experts]

    if layer.routed is None and found:
        raise MoeconvError(f"transformers builds experts in {layer.name}, which has none. Check config.json.")
    if layer.routed and len(found) != 1:
        raise MoeconvError(
            f"{layer.name} has experts, and transformers builds {len(found)} sets of them there. Check config.json. "
            + WITHOUT_RUNNING
        )
    return found[0] if found else None


class ExpertCalls:
    """Turns each way in which transformers calls a layer's experts into a `Routed`, and hands that to `compute`."""

    def __init__(self, experts: Any, layer: Layer, top_k: int, compute: ExpertsFunction) -> None:
        self._experts = experts
        self._layer = layer
        self._top_k = top_k
        self._compute = compute
        self._norm_input: Tensor | None = None

        if hasattr(experts, "input_linear"):
            del experts.input_linear, experts.output_linear
            experts.forward = self._route_and_run
            return
        weights = [name for name, _ in experts.named_parameters() if not name.startswith("post_expert_norm.")]
        for name in {name.partition(".")[0] for name in weights}:
            delattr(experts, name)
        experts.forward = self._run

    def watch_norms(self, norms: Iterable[nn.Module]) -> None:
        """Take the residual from whichever of these norms runs last before the experts."""
        for norm in norms:
            norm.register_forward_pre_hook(self._keep_norm_input)

    def forget(self) -> None:
        """Drop the layer's activations, once it has run."""
        self._norm_input = None

    def _keep_norm_input(self, _norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._norm_input = inputs[0]

    def _residual(self, tokens: Tensor) -> Tensor:
        """Without a norm, the experts take the hidden states themselves."""
        return tokens if self._norm_input is None else self._norm_input.reshape(len(tokens), -1)

    def _run(self, tokens: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if ids is None or weights is None:
            return self._run_on_weighted_inputs(tokens)
        flat = tokens.flatten(0, -2)
        if getattr(self._experts, "has_post_expert_norm", False):
            return self._run_and_norm_each(flat, ids, weights).view_as(tokens)
        return self._compute(Routed(self._layer, flat, ids, weights.float(), self._residual(flat))).view_as(tokens)

    def _run_and_norm_each(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Serve a family that norms each expert's output before it is weighted, such as Muse Spark."""
        rows = tokens.repeat_interleave(ids.shape[1], 0)
        outputs = self._compute_each_choice(rows, ids, self._residual(tokens))
        normed = self._experts._apply_post_expert_norm(outputs, ids.flatten())
        return (normed.view(*ids.shape, -1) * weights[..., None]).sum(1)

    def _run_on_weighted_inputs(self, tokens: Tensor) -> Tensor:
        """Serve a family whose routing weights scale the experts' input, such as Llama 4.

        transformers then passes `[E * T, H]`: every token for every expert, and zeros where it is not routed there.
        """
        assert self._layer.routed is not None
        by_expert = tokens.view(self._layer.routed.count, -1, tokens.shape[1])
        token_count = by_expert.shape[1]
        ids = by_expert.abs().amax(2).topk(self._top_k, 0).indices.T  # [T, k]
        rows = (ids * token_count + torch.arange(token_count, device=ids.device)[:, None]).flatten()
        outputs = self._compute_each_choice(tokens[rows], ids, self._residual(by_expert[0]))
        return torch.zeros_like(tokens).index_copy_(0, rows, outputs)

    def _compute_each_choice(self, rows: Tensor, ids: Tensor, residual: Tensor) -> Tensor:
        """Return the unweighted output for each of the choices `ids`, `[T, k]`, whose inputs are `[T * k, H]`."""
        if ids.shape[1] > 1:  # no row's output is then the token's, and only the residual's size is of use
            residual = residual.norm(dim=1, keepdim=True).repeat_interleave(ids.shape[1], 0)
        ids = ids.reshape(-1, 1)
        return self._compute(Routed(self._layer, rows, ids, torch.ones_like(ids).float(), residual))

    def _route_and_run(self, hidden: Tensor) -> Tensor:
        """Serve JetMoE, whose block is its experts. Its router gives the choices sorted by expert."""
        tokens = hidden.flatten(0, -2)
        order, _, sorted_weights, token_counts, _ = self._experts.router(tokens)
        sorted_ids = torch.repeat_interleave(torch.tensor(token_counts, device=tokens.device))
        by_token = order.argsort().view(len(tokens), -1)
        return self._run(hidden, sorted_ids[by_token], sorted_weights[by_token]) + self._experts.bias
