"""Works out a skeleton's shapes and conditions from a config.

They are written as Python expressions over the config's keys, and are interpreted here. A config may lack a key or give
it a strange value, so any result can be unknown.
"""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

Sizes = frozenset[int] | None  # those that one dimension may have, or None if that is unknown

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class _Unknown(Exception):
    """The config does not decide a value."""


_UNDECIDED = (_Unknown, ArithmeticError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Keys:
    """What is known of the keys of a family's config."""

    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)  # other spellings of a key
    optional: tuple[str, ...] = ()  # to leave one of these out is to set it to null. Any other is then unknown
    choices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the texts whose effect is known


@dataclass(frozen=True)
class FormulaScope:
    """What the names in a formula stand for."""

    settings: Mapping[str, Any]  # the language model's table of the config
    keys: Keys
    layer: int | None = None
    tensors: Collection[str] = ()  # those for which `has` is true

    def holds(self, condition: str) -> bool | None:
        return self._truth(_parse(condition))

    def shape(self, formula: str) -> tuple[Sizes, ...]:
        """`formula` has a term for each dimension, with commas between them."""
        return tuple(self._sizes(term) for term in _parse(f"[{formula}]").elts)

    def setting(self, key: str) -> Any:
        """Returns a key's value in this layer, or None if it is unknown."""
        try:
            return self._setting(key)
        except _Unknown:
            return None

    def with_settings(self, changes: Mapping[str, Any]) -> "FormulaScope":
        spellings = {name: changes[key] for key in changes for name in (key, *self.keys.aliases.get(key, ()))}
        return replace(self, settings={**self.settings, **spellings})

    def _sizes(self, node: Any) -> Sizes:
        if isinstance(node, ast.IfExp):
            taken = self._truth(node.test)
            if taken is None:
                return self._any_of([node.body, node.orelse])
            if self._own_settings() and _depends_on_layer(node.test):  # they replace the rule for this kind of layer
                return self._any_of(self._possible([node.body, node.orelse]))
            return self._sizes(node.body if taken else node.orelse)
        if isinstance(node, ast.Call) and _key(node.func) == "either":
            return self._any_of(self._possible(node.args))
        try:
            size = self._value(node)
        except _UNDECIDED:
            return None
        return frozenset([size]) if type(size) is int else None

    def _possible(self, nodes: list[Any]) -> list[Any]:
        """Leaves out arithmetic on an optional key that is not set."""
        unset = {key for key in self.keys.optional if self.setting(key) is None}
        plain = [node for node in nodes if not isinstance(node, ast.IfExp | ast.Call)]
        return [node for node in nodes if node not in plain or unset.isdisjoint(_keys(node))]

    def _any_of(self, nodes: list[Any]) -> Sizes:
        union: frozenset[int] = frozenset()
        for node in nodes:
            sizes = self._sizes(node)
            if sizes is None:
                return None
            union |= sizes
        return union or None

    def _truth(self, node: Any) -> bool | None:
        if isinstance(node, ast.BoolOp):
            decisive = isinstance(node.op, ast.Or)
            truths = [self._truth(term) for term in node.values]
            if decisive in truths:
                return decisive
            return None if None in truths else not decisive
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            truth = self._truth(node.operand)
            return None if truth is None else not truth
        try:
            return bool(self._value(node))
        except _UNDECIDED:
            return None

    def _value(self, node: Any) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.Name("layer") if self.layer is not None:
                return self.layer
            case ast.Name() | ast.Attribute():
                return self._known(_key(node), self._setting(_key(node)))
            case ast.Subscript(items, index):
                values = self._setting(_key(items))
                if isinstance(values, str):  # a pattern, with a letter for each layer
                    return values[self._value(index)]
                if isinstance(values, list):
                    return self._known(_key(items), values[self._value(index)])
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.BinOp(left, operation, right):
                return _ARITHMETIC[type(operation)](self._number(left), self._number(right))
            case ast.Compare(left, [comparison], [right]):
                return _COMPARISONS[type(comparison)](self._value(left), self._value(right))
            case ast.Call(ast.Name("int"), [argument]):
                return int(self._number(argument))
            case ast.Call(ast.Name("has"), [ast.Constant(name)]):
                return name in self.tensors
        raise _Unknown

    def _number(self, node: Any) -> float:
        value = self._value(node)
        if type(value) not in (int, float) or not abs(value) < 2**63:
            raise _Unknown
        return value

    def _known(self, key: str, value: Any) -> Any:
        if isinstance(value, str) and value not in self.keys.choices.get(key, ()):
            raise _Unknown
        return value

    def _setting(self, key: str) -> Any:
        for table in (self._own_settings(), self.settings):
            values = []
            for spelling in (key, *self.keys.aliases.get(key, ())):
                *parents, last = spelling.split(".")
                inner: Any = table
                for parent in parents:
                    inner = inner.get(parent) if isinstance(inner, Mapping) else None
                if isinstance(inner, Mapping) and last in inner:
                    values.append(inner[last])
            if any(value != values[0] for value in values):
                raise _Unknown
            if values:
                return values[0]
        if key in self.keys.optional:
            return None
        raise _Unknown

    def _own_settings(self) -> Mapping[str, Any]:
        """Those that transformers keeps for this layer alone, under an index that may have leading zeros."""
        by_layer = self.settings.get("per_layer_config")
        if isinstance(by_layer, dict) and self.layer is not None:
            for digits in range(1, 5):
                own = by_layer.get(f"{self.layer:0{digits}}")
                if isinstance(own, dict):
                    return own
        return {}


@cache
def keys_in(formula: str) -> tuple[str, ...]:
    """The config's keys that a shape or a condition mentions, in their order."""
    return tuple(key for key in dict.fromkeys(_keys(_parse(f"[{formula}]"))) if key not in ("layer", "unknown"))


@cache
def tidy(formula: str) -> str:
    """Drops needless brackets."""
    return ast.unparse(ast.parse(formula, mode="eval"))


@cache
def _parse(text: str) -> Any:
    return ast.parse(text, mode="eval").body


def _key(node: Any) -> str:
    return node.id if isinstance(node, ast.Name) else f"{_key(node.value)}.{node.attr}"


def _keys(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name | ast.Attribute):
        return [_key(node)]
    children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [key for child in children for key in _keys(child)]


def _depends_on_layer(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Name) and inner.id == "layer" for inner in ast.walk(node))
