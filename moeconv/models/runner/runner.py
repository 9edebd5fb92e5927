"""transformers' own model, built empty. A layer's weights are read as it runs, and its experts are ours to compute."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moeconv.errors import MoeconvError, require_extra
from moeconv.models.dialects.registry import with_quantization_config
from moeconv.models.families.structure import Layer
from moeconv.models.model import Model

_ATTENTION_TOKENS = 4096  # at a time, since some kinds take memory by the square


@dataclass(frozen=True)
class Routed:
    """What a layer's routed experts are asked, for the whole batch."""

    layer: Layer
    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, k]
    weights: Tensor
    residual: Tensor  # [T, any width]: the stream as it entered the layer's last norm

    def part(self, rows: slice) -> "Routed":
        return Routed(self.layer, self.tokens[rows], self.ids[rows], self.weights[rows], self.residual[rows])


ExpertsFunction = Callable[[Routed], Tensor]
# Stands between the model and a layer: it gets the layer's number, its input, and a function that runs it.
LayerWrapper = Callable[[int, Tensor, Callable[[], Tensor]], Tensor]
LinearInput = Callable[[str, Tensor], Tensor]  # from a weight's name and its input


class Runner:
    """Computes in float32. With `resident`, weights other than the experts' stay once they are read."""

    def __init__(
        self,
        model: Model,
        device: torch.device,
        experts: ExpertsFunction,
        linear_input: LinearInput | None = None,
        resident: bool = False,
    ) -> None:
        self.model, self.device, self.experts = model, device, experts
        self.wrap_layer: LayerWrapper = lambda _index, _input, run: run()
        self._linear_input, self._resident = linear_input, resident
        self._names = {_key(name): name for name in model.weights}
        self._residual = torch.empty(0)
        self._head: Tensor | None = None
        self.module = _build(model, device)
        layers = {layer.index: layer for layer in model.layers if not layer.is_mtp}
        for name, child in self.module.named_children():
            if name == "layers":
                for index, module in enumerate(child):
                    self._adopt_layer(module, layers[index])
            else:
                self._load_on_use(child, name)

    @torch.no_grad()
    def hidden_states(self, ids: Tensor, **arguments: Any) -> Any:
        """transformers' output for token ids `[B, L]`."""
        embedded = self.module.get_input_embeddings()(ids.to(self.device))
        return self.module(inputs_embeds=embedded, **{"use_cache": False} | arguments)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            name = self._names.get("lm_head.weight") or self._names.get("embed.weight", "lm_head.weight")
            self._head = self.model.require(name, "Download the model again.", self.device)
        return hidden @ self._head.T / self.model.config.number("logits_scaling", 1.0)

    def _adopt_layer(self, module: Any, layer: Layer) -> None:
        for child in list(module.children()):
            if hasattr(child, "experts"):
                if layer.routed is None:
                    raise MoeconvError(
                        f"transformers builds experts in {layer.name}, which has none. Check config.json."
                    )
                child.experts = _Experts(self, layer)
            elif any(isinstance(each, nn.Linear) for each in child.children()):
                child.forward = partial(_in_batches, child.forward)
        if layer.routed:
            if not any(isinstance(each, _Experts) for each in module.modules()) or not hasattr(
                module, self.model.family.norm
            ):
                raise MoeconvError(
                    f"transformers builds {layer.name} in a way that moeconv does not know, so it cannot run it."
                )
            norm = getattr(module, self.model.family.norm)
            norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "_residual", inputs[0]))
        self._load_on_use(module, f"layers.{layer.index}")
        module.forward = partial(self._run_layer, layer.index, module.forward)

    def _run_layer(
        self, index: int, forward: Callable[..., Any], hidden: Tensor, *arguments: Any, **options: Any
    ) -> Any:
        return self.wrap_layer(index, hidden, lambda: forward(hidden, *arguments, **options))

    def _load_on_use(self, module: Any, prefix: str) -> None:
        empty, forward = module.state_dict(), module.forward
        names = {key: self._names.get(_key(f"{prefix}.{key}")) for key in empty}
        for key, name in names.items():
            if name is None or self.model.weights[name].shape != empty[key].shape:
                raise MoeconvError(
                    f"transformers needs {prefix}.{key} as {list(empty[key].shape)}, and the model has no such tensor."
                )
            linear = module.get_submodule(key.rpartition(".")[0])
            if self._linear_input and isinstance(linear, nn.Linear) and key.endswith("weight"):
                linear.register_forward_pre_hook(partial(self._before_linear, name))

        def loaded(*arguments: Any, **options: Any) -> Any:
            if any(tensor.is_meta for tensor in module.state_dict().values()):
                values = {key: self.model.read(str(name), self.device) for key, name in names.items()}
                module.load_state_dict(values, assign=True)
            try:
                return forward(*arguments, **options)
            finally:
                if not self._resident:
                    module.load_state_dict(empty, assign=True)

        module.forward = loaded

    def _before_linear(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        assert self._linear_input is not None
        return self._linear_input(name, inputs[0])


class _Experts(nn.Module):
    def __init__(self, runner: Runner, layer: Layer) -> None:
        super().__init__()
        self._runner, self._layer = runner, layer

    def forward(self, tokens: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        runner = self._runner
        residual = runner._residual.flatten(0, -2)
        if ids is not None and weights is not None:
            return runner.experts(Routed(self._layer, tokens, ids, weights.float(), residual))
        # Where routing weighs the input, each expert is given every token: zeros, unless it was chosen.
        by_expert, top_k = tokens.view(-1, len(residual), tokens.shape[1]), runner.model.config.top_k
        ids = by_expert.abs().amax(2).topk(top_k, 0).indices.T.reshape(-1, 1)
        rows = ids[:, 0] * len(residual) + torch.arange(len(ids), device=ids.device) // top_k
        routed = Routed(
            self._layer, tokens[rows], ids, torch.ones_like(ids).float(), residual.repeat_interleave(top_k, 0)
        )
        return torch.zeros_like(tokens).index_copy_(0, rows, runner.experts(routed))


def _build(model: Model, device: torch.device) -> Any:
    model.require_understood()
    transformers = require_extra("transformers", "eval")
    # transformers saves an infinity as {"__float__": "Infinity"}.
    text = json.dumps(with_quantization_config(model.checkpoint.config, None))
    raw = json.loads(text, object_hook=lambda table: math.inf if table == {"__float__": "Infinity"} else table)
    kind = model.family.transformers_type or str(raw.pop("model_type", None))
    if kind not in transformers.CONFIG_MAPPING:
        raise MoeconvError(
            f"transformers {transformers.__version__} has no model {kind!r}, and no remote one is run. Upgrade it."
        )
    # A config may name kernels to fetch and run, and is not trusted to.
    safe = {
        key: value
        for key, value in raw.items()
        if key not in ("model_type", "auto_map") and "implementation" not in key
    }
    try:
        config = transformers.AutoConfig.for_model(kind, **safe).get_text_config()
        config._attn_implementation = config._experts_implementation = None
        with torch.device("meta"):
            module = transformers.MODEL_MAPPING[type(config)]._from_config(config, dtype=torch.float32)
    except Exception as error:  # it validates a config in many ways
        raise MoeconvError(f"transformers cannot build the model from its config.json: {error}") from error
    for name, child in list(module.named_modules()):
        if "Rotary" in type(child).__name__:  # its tables are computed, not stored
            module.set_submodule(name, type(child)(config).to(device))
    return module.eval().requires_grad_(False)


def _key(name: str) -> str:
    """The same for a tensor's name on disk and in transformers."""
    name = re.sub(r"^(model\.|language_model\.|backbone\.)+", "", name)
    name = re.sub(r"^embed\w*", "embed", name)
    return name.replace(".block_sparse_moe.", ".mlp.").replace(".router.layer.", ".router.")


def _in_batches(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    hidden = arguments[0] if arguments else options["hidden_states"]
    count, step = len(hidden), max(_ATTENTION_TOKENS // hidden.shape[1], 1)
    if (
        hidden.ndim != 3
        or count <= step
        or any(hasattr(value, "get_seq_length") for value in (*arguments, *options.values()))
    ):
        return forward(*arguments, **options)

    def part(value: Any, start: int) -> Any:
        if isinstance(value, tuple):
            return tuple(part(item, start) for item in value)
        return (
            value[start : start + step]
            if isinstance(value, Tensor) and value.ndim > 1 and len(value) == count
            else value
        )

    outputs: list[Any] = []
    for start in range(0, count, step):
        output = forward(*part(arguments, start), **{key: part(value, start) for key, value in options.items()})
        outputs.append(
            (output[0], None, *output[2:]) if isinstance(output, tuple) else output
        )  # less the attention map
    if not isinstance(outputs[0], tuple):
        return torch.cat(outputs)
    return tuple(None if column[0] is None else torch.cat(column) for column in zip(*outputs, strict=True))
