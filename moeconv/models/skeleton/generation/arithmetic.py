"""Numbers that remember how they were worked out from a config's keys."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from moeconv.models.skeleton.formulas import tidy

_LONGEST_FORMULA = 300  # a loop that counts up would never stop growing one
_LARGEST_LITERAL = 16


class Ledger:
    """The formulas that were worked out while one model was built, by their values."""

    def __init__(self) -> None:
        self.formulas: dict[float, list[str]] = defaultdict(list)

    def number(self, value: float, formula: str) -> Any:
        if len(formula) > _LONGEST_FORMULA or not abs(value) < 2**63:
            return value
        formula = tidy(formula)
        is_whole = isinstance(value, int)
        # `int()` returns a plain number whatever it is given, so its result is entered in advance.
        entry = formula if is_whole else f"int({formula})"
        if entry not in self.formulas[int(value)]:
            self.formulas[int(value)].append(entry)
        traced: Any = _Whole(value) if is_whole else _Fraction(value)
        traced.ledger, traced.formula = self, formula
        return traced

    def formula_of(self, value: Any) -> str:
        if isinstance(value, _Traced):
            return value.formula
        if value > _LARGEST_LITERAL and self.formulas.get(value):  # it has passed through `int()`
            return self.formulas[value][-1]
        return repr(value)


def _operation(symbol: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        ledger = self.ledger
        formula = f"({ledger.formula_of(left)}) {symbol} ({ledger.formula_of(right)})"
        return ledger.number(function(left.real, right.real), formula)

    return method


class _Traced:
    ledger: Ledger
    formula: str

    __add__, __radd__ = _operation("+", operator.add), _operation("+", operator.add, True)
    __sub__, __rsub__ = _operation("-", operator.sub), _operation("-", operator.sub, True)
    __mul__, __rmul__ = _operation("*", operator.mul), _operation("*", operator.mul, True)
    __truediv__, __rtruediv__ = _operation("/", operator.truediv), _operation("/", operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operation("//", operator.floordiv), _operation("//", operator.floordiv, True)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Whole(_Traced, int):
    pass


class _Fraction(_Traced, float):
    pass
