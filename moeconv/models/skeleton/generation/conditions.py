"""Finds the condition that tells the layers that have something from those that do not."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from moeconv.models.skeleton.formulas import FormulaScope
from moeconv.models.skeleton.generation.probe import Tensors
from moeconv.models.skeleton.generation.sampling import flat_settings

Cases = int  # a set of observations, with a bit for each

_MOST_TERMS = 4
FEWEST_SAMPLES = 4  # what was seen in fewer may be chance


@dataclass(frozen=True)
class Observation:
    """One layer of one sample, or what lies around its layers."""

    sample: int
    scope: FormulaScope
    tensors: Tensors
    formulas: dict[float, list[str]]


@dataclass(frozen=True)
class Term:
    text: str
    true: Cases
    false: Cases  # it is unknown in the cases that are in neither


class Evidence:
    def __init__(self, observations: list[Observation]) -> None:
        self.observations = observations
        self.everywhere: Cases = 2 ** len(observations) - 1

    def where(self, truths: Iterator[Any]) -> Cases:
        return sum(1 << position for position, truth in enumerate(truths) if truth)

    def among(self, cases: Cases) -> list[Observation]:
        return [observation for position, observation in enumerate(self.observations) if cases >> position & 1]

    def sample_count(self, cases: Cases) -> int:
        return len({observation.sample for observation in self.among(cases)})

    def condition(self, present: Cases, absent: Cases, terms: list[Term]) -> str | None:
        """Returns a condition that is never false where `present`, and never true where `absent`."""
        if not absent:
            return "True"
        if min(self.sample_count(present), self.sample_count(absent)) < FEWEST_SAMPLES:
            return None
        direct, opposite = self._conjunction(present, absent, terms), self._conjunction(absent, present, terms)
        if not direct and not opposite:
            direct = self._conjunction(present, absent, terms + _alternatives(present, absent, terms))
        if direct and (not opposite or len(direct) <= len(opposite)):
            return " and ".join(direct)
        return f"not ({' and '.join(opposite)})" if opposite else None

    def _conjunction(self, present: Cases, absent: Cases, terms: list[Term]) -> list[str] | None:
        necessary = [term for term in terms if not term.false & present and term.true & present]
        chosen: list[str] = []
        true = self.everywhere
        while true & absent:
            # Of equally good terms, the one that is decided most often wins, and then the first.
            best = max(necessary, key=lambda term: (_count(term.false & absent), _count(term.true)), default=None)
            if best is None or len(chosen) == _MOST_TERMS or self.sample_count(best.false & absent & true) < 3:
                return None
            chosen.append(best.text)
            true &= best.true
            absent &= ~best.false
        return chosen if 4 * _count(true) >= _count(present) else None

    @cached_property
    def config_terms(self) -> list[Term]:
        values: dict[str, list[Any]] = {}
        for settings in {observation.sample: observation.scope.settings for observation in self.observations}.values():
            for key, value in flat_settings(dict(settings)):
                values.setdefault(key, []).append(value)
        keys = self.observations[0].scope.keys
        texts = ["layer == 0", "layer == num_hidden_layers - 1"]
        for key, seen in values.items():
            texts += _questions(key, seen, keys.choices.get(key, ()))

        terms = []
        for text in texts:
            truths = [observation.scope.holds(text) for observation in self.observations]
            true, false = self.where(truth is True for truth in truths), self.where(truth is False for truth in truths)
            if true and false:
                terms += [Term(text, true, false), Term(_negation(text), false, true)]
        return terms


def _alternatives(present: Cases, absent: Cases, terms: list[Term]) -> list[Term]:
    """Terms of the form `a or b`, where each alone accounts for many cases. Among so many pairs, some fit by chance."""
    partial = [term for term in terms if term.false & present and term.false & absent]
    return [
        Term(f"({first.text} or {second.text})", first.true | second.true, first.false & second.false)
        for first, second in combinations(partial, 2)
        if not first.false & second.false & present
        and _count(first.false & second.false & absent) >= 3 * FEWEST_SAMPLES
        and min(_count(first.true & second.false), _count(first.false & second.true)) >= 3 * FEWEST_SAMPLES
    ]


def _questions(key: str, seen: list[Any], choices: tuple[str, ...]) -> list[str]:
    """What the model's code might ask of a key that has had these values."""
    lists = [value for value in seen if isinstance(value, list)]
    if choices:
        subject = f"{key}[layer]" if lists else key
        pairs = combinations(choices, 2) if len(choices) > 3 else ()
        return [f"{subject} == {text!r}" for text in choices] + [f"{subject} in {pair!r}" for pair in pairs]
    questions = [f"{key}[layer]", f"layer in {key}", f"layer + 1 in {key}"] if lists else []
    numbers = [value for value in seen if type(value) is int]
    is_list_of_sizes = any(type(item) is int and item > 64 for value in lists for item in value)
    if numbers or is_list_of_sizes or any(isinstance(value, bool) for value in seen):
        questions.append(key)
    if any(value is False for value in seen):
        questions.append(f"{key} is False")
    if 1 in numbers:
        questions.append(f"{key} == 1")
    if {1, 2} <= set(numbers):
        questions += [f"layer < {key}", f"layer % {key} == 0", f"(layer + 1) % {key} == 0"]
        questions.append(f"layer < num_hidden_layers - {key}")
    return questions


def _negation(text: str) -> str:
    for symbol, opposite in ((" == ", " != "), (" in ", " not in "), (" < ", " >= "), (" is ", " is not ")):
        if symbol in text:
            return text.replace(symbol, opposite)
    return f"not {text}"


def _count(cases: Cases) -> int:
    return cases.bit_count()
