"""Finds which activation an MLP computes, by calling it on inputs that reach every clamp."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moeconv.models.activation import Activation
from moeconv.models.families.introspection import NotUnderstood
from moeconv.models.families.introspection.building import experts_in
from moeconv.models.reference.activation import activate

Function = Callable[[Tensor, Tensor], Tensor]  # from gate's and up's outputs to down's input

_HUGE = 1e4
_SMALL = 2.0**-6
_MAGNITUDES = torch.logspace(-1, 3, 25)
_POINTS = torch.cat([-_MAGNITUDES, _MAGNITUDES])
_GATE, _UP = (axis.reshape(1, -1) for axis in torch.meshgrid(_POINTS, _POINTS, indexing="ij"))


@dataclass(frozen=True)
class Children:
    """The names of a single MLP's linears in memory. Where `up` holds gate's rows too, `gate` is the same name."""

    gate: str | None
    up: str
    down: str


_SPELLINGS = (
    Children("gate_proj", "up_proj", "down_proj"),
    Children("w1", "w3", "w2"),
    Children("gate_up_proj", "gate_up_proj", "down_proj"),
    Children(None, "up_proj", "down_proj"),
)


def single_mlps(layer: nn.Module) -> dict[str, Children]:
    """Returns a layer's shared experts and dense MLPs, by their names within it."""
    found = {}
    for name, module in layer.named_modules():
        linears = {child_name for child_name, child in module.named_children() if isinstance(child, nn.Linear)}
        for children in _SPELLINGS:
            if linears == {children.gate, children.up, children.down} - {None}:
                found[name] = children
    return found


def layer_activations(layer: nn.Module) -> dict[str, Activation]:
    """Returns the activation of a layer's experts and of each single MLP, by the module's name."""
    activations = {name: _identify(_experts_function(experts)) for name, experts in experts_in(layer).items()}
    for name, children in single_mlps(layer).items():
        activations[name] = _identify(_mlp_function(layer.get_submodule(name), children))
    return activations


def is_same_function(first: Activation, second: Activation) -> bool:
    return _is_close(_outputs(first), _outputs(second))


def _experts_function(experts: Any) -> Function:
    def function(gate: Tensor, up: Tensor) -> Any:
        if not experts.has_gate:
            return experts.act_fn(up)
        if experts.is_concatenated:
            return experts._apply_gate(torch.cat([gate, up], dim=-1))
        return experts._apply_gate(torch.stack([gate, up], dim=-1).flatten(-2))

    return function


def _mlp_function(mlp: nn.Module, children: Children) -> Function:
    """Makes the first linears return the probe, and takes what reaches the last one."""

    class Reached(Exception):
        pass

    def stop(hidden: Tensor) -> Tensor:
        raise Reached(hidden)

    def function(gate: Tensor, up: Tensor) -> Any:
        forwards: dict[str, Callable[[Tensor], Tensor]] = {children.up: lambda _: up, children.down: stop}
        if children.gate == children.up:
            forwards[children.up] = lambda _: torch.cat([gate, up], dim=-1)
        elif children.gate:
            forwards[children.gate] = lambda _: gate
        for name, forward in forwards.items():
            mlp.get_submodule(name).forward = forward
        try:
            mlp(torch.zeros_like(up))
        except Reached as reached:
            return reached.args[0]
        finally:
            for name in forwards:
                del mlp.get_submodule(name).forward
        raise NotUnderstood("an MLP does not call its last linear")

    return function


def _identify(function: Function) -> Activation:
    outputs = function(_GATE.clone(), _UP.clone())
    for candidate in _candidates(function):
        if _is_close(outputs, _outputs(candidate)):
            return candidate
    raise NotUnderstood("its experts compute a function that moeconv does not have")


def _candidates(function: Function) -> list[Activation]:
    """Every gated kind is f(g) * (h(u) + beta), where h has a slope of 1 at 0. A few calls measure the constants."""

    def spread(gate: float, up: float) -> tuple[float, float]:
        """Returns f(g) * h(u) and f(g) * beta."""
        high, low = function(torch.full((1, 2), gate), torch.tensor([[up, -up]]))[0].tolist()
        return (high - low) / 2, (high + low) / 2

    candidates = [Activation("swiglu"), Activation("geglu"), Activation("relu2")]
    rise, offset = spread(1.0, _SMALL)
    gate_at_one = rise / _SMALL
    if not 0 < gate_at_one < 1:
        return candidates
    up_limit = _rounded(spread(1.0, _HUGE)[0] / gate_at_one)
    gate_limit = _rounded(spread(_HUGE, _SMALL)[0] / _SMALL)
    alpha = _rounded(math.log(gate_at_one / (1 - gate_at_one)))
    return [
        *candidates,
        Activation("clamped-swiglu", alpha=alpha, beta=_rounded(offset / gate_at_one), limit=up_limit),
        Activation("late-clamp-swiglu", limit=up_limit),
        Activation("situ", limit=gate_limit, up_limit=None if up_limit >= _HUGE else up_limit),
    ]


def _rounded(constant: float) -> float:
    return float(f"{constant:.4g}")


def _outputs(activation: Activation) -> Tensor:
    return activate(activation, _GATE if activation.gated else None, _UP)


def _is_close(first: Tensor, second: Tensor) -> bool:
    """The two clamps differ by 5e-5 at a limit of 10, and by less beyond it, so the tolerance is that of float32."""
    return bool(((first - second).abs() <= 1e-5 * second.abs() + 1e-6 * (1 + _UP.abs())).all())
