"""Turns samples into a skeleton. A formula or a condition that one sample contradicts is left out."""

from collections.abc import Iterator
from dataclasses import replace

from moeconv.models.skeleton.formulas import FormulaScope, Keys, keys_in
from moeconv.models.skeleton.generation.conditions import FEWEST_SAMPLES, Cases, Evidence, Observation, Term
from moeconv.models.skeleton.generation.probe import Sample
from moeconv.models.skeleton.generation.sampling import flat_settings
from moeconv.models.skeleton.skeleton import ANY_SHAPE, TensorGroup

_MOST_FORMULAS = 5  # for one dimension
_UNKNOWN = "unknown"


def derive(samples: list[Sample], keys: Keys) -> tuple[tuple[TensorGroup, ...], tuple[TensorGroup, ...], Keys]:
    """Returns the parts around the layers, the parts of a layer, and what `keys` says of the keys that they use."""
    keys = replace(keys, choices=_texts_that_built(samples, keys))
    outer, layers = [], []
    for number, sample in enumerate(samples):
        outer.append(Observation(number, FormulaScope(sample.settings, keys), sample.outer, sample.formulas))
        for index, tensors in enumerate(sample.layers):
            layers.append(Observation(number, FormulaScope(sample.settings, keys, index), tensors, sample.formulas))
    outer_parts, layer_parts = _Rules(Evidence(outer)).parts(), _Rules(Evidence(layers)).parts()

    texts = [text for part in outer_parts + layer_parts for text in (part.when, part.beside, *part.tensors.values())]
    used = sorted({key for text in texts if text for key in keys_in(text)})
    aliases = {key: keys.aliases[key] for key in used if key in keys.aliases}
    choices = {key: keys.choices[key] for key in used if key in keys.choices}
    return outer_parts, layer_parts, Keys(aliases, tuple(key for key in used if key in keys.optional), choices)


def _texts_that_built(samples: list[Sample], keys: Keys) -> dict[str, tuple[str, ...]]:
    texts: dict[str, set[str]] = {}
    for sample in samples:
        for key, value in flat_settings(sample.settings):
            for item in value if isinstance(value, list) else [value]:
                if key in keys.choices and isinstance(item, str):
                    texts.setdefault(key, set()).add(item)
    return {key: tuple(sorted(items)) for key, items in texts.items()}


class _Rules:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._sizes: dict[str, list[int | None]] = {}  # what each formula gives in each observation
        self._dimensions: dict[tuple[int | None, ...], str] = {}

    def parts(self) -> tuple[TensorGroup, ...]:
        evidence = self._evidence
        groups: dict[Cases, list[str]] = {}
        for name in sorted({name for observation in evidence.observations for name in observation.tensors}):
            present = evidence.where(name in observation.tensors for observation in evidence.observations)
            groups.setdefault(present, []).append(name)

        parts = []
        for present, names in groups.items():
            absent = evidence.everywhere & ~present
            when = evidence.condition(present, absent, evidence.config_terms)
            others = []
            for cases, (first, *_) in groups.items():
                if cases != present:
                    rest = evidence.everywhere & ~cases
                    others += [Term(f"has({first!r})", cases, rest), Term(f"not has({first!r})", rest, cases)]
            beside = evidence.condition(present, absent, others)
            beside = beside or evidence.condition(present, absent, others + evidence.config_terms)
            tensors = {name: self._shape(name) for name in names}
            parts.append(TensorGroup(tensors, when, beside if beside and "has(" in beside else None))
        return tuple(sorted(parts, key=lambda part: part.when != "True"))

    def _shape(self, name: str) -> str:
        shapes = [observation.tensors.get(name) for observation in self._evidence.observations]
        ranks = {len(shape) for shape in shapes if shape is not None}
        if len(ranks) > 1:
            return ANY_SHAPE
        terms = []
        for axis in range(ranks.pop()):
            sizes = tuple(None if shape is None else shape[axis] for shape in shapes)
            if sizes not in self._dimensions:
                self._dimensions[sizes] = self._dimension(sizes)
            terms.append(self._dimensions[sizes])
        return ", ".join(terms)

    def _dimension(self, sizes: tuple[int | None, ...]) -> str:
        """Takes the formula that explains most, and then adds one for the rest under its condition, and so on."""
        evidence = self._evidence
        present = evidence.where(size is not None for size in sizes)
        text, explained = "", 0
        for _ in range(_MOST_FORMULAS):
            if explained == present:
                return text
            formula, fits = self._best_formula(sizes, present & ~explained)
            text = self._joined(formula, fits & ~explained, text, explained & ~fits) if text else formula
            explained |= fits
        return text if explained == present else _UNKNOWN

    def _joined(self, formula: str, own: Cases, earlier: str, others: Cases) -> str:
        condition = self._evidence.condition(own, others, self._evidence.config_terms)
        if condition:
            return f"{formula} if {condition} else {earlier}"
        if formula == _UNKNOWN:
            return _UNKNOWN
        return f"either({earlier}, {formula})"

    def _best_formula(self, sizes: tuple[int | None, ...], wanted: Cases) -> tuple[str, Cases]:
        evidence = self._evidence
        cases = [
            (observation, size)
            for position, (observation, size) in enumerate(zip(evidence.observations, sizes, strict=True))
            if size is not None and wanted >> position & 1
        ]
        logged = {formula for observation, size in cases for formula in observation.formulas.get(size, ())}
        # A constant that equals a value of the config in every sample may be that value, which could not be varied.
        logged |= {str(size) for observation, size in cases if size == 1 or size not in observation.formulas}
        best = self._best_of(logged, sizes, wanted)
        if best is None or wanted & ~best[1]:
            joined = {formula for case in cases[:: len(cases) // 6 + 1] for formula in _splits_and_joins(*case)}
            best = self._best_of(logged | joined, sizes, wanted)
        return best or (_UNKNOWN, wanted)

    def _best_of(self, formulas: set[str], sizes: tuple[int | None, ...], wanted: Cases) -> tuple[str, Cases] | None:
        evidence = self._evidence
        ranked = []
        for formula in formulas:
            is_constant = formula.isdecimal()
            given = [int(formula)] * len(sizes) if is_constant else self._sizes_by(formula)
            fits = evidence.where(size is not None and size == found for size, found in zip(sizes, given, strict=True))
            values = {size for position, size in enumerate(sizes) if (fits & wanted) >> position & 1}
            if is_constant:
                is_confirmed = evidence.sample_count(fits & wanted) >= FEWEST_SAMPLES and not wanted & ~fits
            else:
                is_confirmed = len(values) >= 3 or (len(values) == 2 and not wanted & ~fits)
            if is_confirmed:
                ranked.append((-(fits & wanted).bit_count(), len(keys_in(formula)), len(formula), formula, fits))
        return min(ranked)[-2:] if ranked else None

    def _sizes_by(self, formula: str) -> list[int | None]:
        if formula not in self._sizes:
            by_sample: dict[int, int | None] = {}
            sizes = []
            for observation in self._evidence.observations:
                scope = observation.scope
                if (
                    observation.sample not in by_sample
                    or "[layer]" in formula
                    or scope.settings.get("per_layer_config")
                ):
                    (possible,) = scope.shape(formula)
                    by_sample[observation.sample] = min(possible) if possible else None
                sizes.append(by_sample[observation.sample])
            self._sizes[formula] = sizes
        return self._sizes[formula]


def _splits_and_joins(observation: Observation, size: int) -> Iterator[str]:
    """A tensor on disk may be a part of one in memory, or hold several, and then no code works out its size."""
    formulas = observation.formulas
    for factor in (2, 3):
        yield from (f"({whole}) // {factor}" for whole in formulas.get(size * factor, ()))
        yield from (f"{factor} * ({part})" for part in formulas.get(size / factor, ()))
    for value, firsts in formulas.items():
        if 0 < value < size:
            for first in firsts:
                yield from (f"{first} + ({second})" for second in formulas.get(size - value, ()))
                yield from (f"{first} + 2 * ({second})" for second in formulas.get((size - value) / 2, ()))
