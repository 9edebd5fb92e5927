"""Varies a family's config, first one key at a time and then many at once."""

import copy
import dataclasses
import inspect
import itertools
import random
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig, configuration_utils

from moeconv.models.skeleton.formulas import Keys
from moeconv.models.skeleton.generation.probe import Probe, Sample, Settings

# Sizes are multiplied by distinct primes, so that two formulas seldom give the same number.
_PRIMES = [number for number in range(3, 200) if all(number % factor for factor in range(2, number))]
_ABSENT = "<absent>"
_IRRELEVANT = re.compile(
    r"token(_id|_ids|_index)?$|dropout|eps|initializer|coef|theta|use_cache|^output_|position_emb|dtype|label|^_"
    r"|architectures|model_type|transformers_version|per_layer_config|tie_word|_act$|activation|implementation"
    r"|(vision|audio|text)_config|^rope_(parameters|scaling)$|rope_type|split_ngram_parts"
)
_OTHER_KEY = re.compile(r"(?:kwargs\.(?:pop|get)\(|(?:get|has)attr\((?:self\.)?(?:config|self), )\s*\"(\w+)\"")
_MIXED_SAMPLES = 64


class Explorer:
    def __init__(self, probe: Probe, count_keys: tuple[str, ...]) -> None:
        """`count_keys` may give the number of layers."""
        self._probe = probe
        self._random = random.Random(0)
        self._primes = itertools.cycle(_PRIMES)
        self._config_class = type(probe.root.config.get_text_config(decoder=True))
        self._source = _source_of(probe.root, self._config_class)
        self._aliases = _aliases(self._config_class)
        self._count_keys = {*count_keys, "num_hidden_layers"}
        self._scalings: dict[tuple[str, ...], list[int]] = {}  # sizes that must grow together, and their factors
        self._switches: dict[str, list[Any]] = {}  # the other values that a key may have
        self._choices: dict[str, tuple[str, ...]] = {}
        self.samples: list[Sample] = []

        seed = self._try(probe.settings)
        assert seed, "transformers cannot build the model of this checkpoint"
        self._small = self._without_derived_keys(seed)
        self._base = self._small
        present = dict(flat_settings(self._small.settings))
        known = {spelling for key in present for spelling in (key, *self._aliases.get(key, ()))}
        others = {*_OTHER_KEY.findall(self._source), *_defaults(self._config_class), *seed.settings} - known
        others = {key for key in others if not _IRRELEVANT.search(key) and not hasattr(PreTrainedConfig, key)}
        self._values = present | {
            key: _ABSENT for key in sorted(others) if not isinstance(seed.settings.get(key), dict)
        }
        for key in self._count_keys:
            self._values.pop(key, None)

    @property
    def keys(self) -> Keys:
        defaults = _defaults(self._config_class)
        optional = [
            key
            for key in self._values
            if "." not in key and all(defaults.get(name) is None for name in (key, *self._aliases.get(key, ())))
        ]
        return Keys(self._aliases, tuple(optional), self._choices)

    def explore(self) -> None:
        for key, value in self._values.items():
            if _is_size(value):
                self._scale(key)
        for key, value in self._values.items():
            for other in self._alternatives(key, value):
                if other != value and self._try(_changed(self._base.settings, {key: other}), key):
                    self._switches.setdefault(key, []).append(other)
        self.mixed_samples(_MIXED_SAMPLES)

    def mixed_samples(self, count: int) -> list[Sample]:
        """Returns new samples, with new sizes and with many keys changed at once."""
        first = len(self.samples)
        for number in range(count):
            settings = self._rescaled()
            switches = {key: self._random.choice(values) for key, values in self._switches.items()}
            chosen = self._random.sample(list(switches), len(switches) // 2)
            while True:
                changed = _changed(settings, {key: self._refreshed(switches[key]) for key in chosen})
                if self._try(self._deepened(changed) if number % 8 == 7 else changed, *chosen) or not chosen:
                    break
                chosen = self._random.sample(chosen, len(chosen) * 2 // 3)
        return self.samples[first:]

    def rejected_lists(self, change: int, mtp_keys: tuple[str, ...]) -> tuple[str, ...]:
        """The lists by layer that transformers rejects with one entry more, or with one fewer."""
        rejected = []
        for key, value in self._values.items():
            if not self._is_by_layer(value):
                value = next(filter(self._is_by_layer, self._switches.get(key, [])), None)
            if value and "." not in key:
                changed = {key: (value * 2)[: len(value) + change]}
                # An MTP layer may account for one more.
                with_mtp = changed | dict.fromkeys(mtp_keys, 1)
                if not any(self._probe.sample(_changed(self._base.settings, each)) for each in (changed, with_mtp)):
                    rejected.append(key)
        return tuple(sorted(rejected))

    def _try(self, settings: Settings, *changed_keys: str) -> Sample | None:
        sample = self._probe.sample(settings)
        if sample is None:
            return None
        # transformers gives a model without shared experts some of no width, which no release stores.
        empty = [
            (tensors, name) for tensors in (sample.outer, *sample.layers) for name in tensors if 0 in tensors[name]
        ]
        if not all("shared" in name for _, name in empty):
            return None
        if empty and not any("share" in key for key in changed_keys):
            return None
        for tensors, name in empty:
            module = name.rsplit(".", 2)[0]
            for other in [other for other in tensors if other.startswith(f"{module}.")]:
                del tensors[other]
        self.samples.append(sample)
        return sample

    def _without_derived_keys(self, seed: Sample) -> Sample:
        """transformers saves some keys that it works out from others, and that a release need not have."""
        fields = _defaults(self._config_class)
        sample = seed
        for key in seed.settings:
            is_field = any(name in fields for name in (key, *self._aliases.get(key, ())))
            if (
                not is_field
                and key not in self._count_keys
                and (key == "per_layer_config" or not _IRRELEVANT.search(key))
            ):
                without = self._try(_changed(sample.settings, {key: _ABSENT}))
                if without and (without.names == sample.names):
                    sample = without
        return sample

    def _scale(self, key: str) -> None:
        """Gives a size a value of its own in the base config, unless that changes which tensors there are."""
        values = dict(flat_settings(self._base.settings))
        # A size may have to grow together with another, most likely with one that equals it.
        others = [other for other in values if other != key and type(values[other]) is int and _is_width(other)]
        others.sort(key=lambda other: self._values.get(other) != self._values[key])
        equal = [other for other in others if self._values.get(other) == self._values[key]]
        companies = [[], *([other] for other in others), equal] if _is_width(key) else [[]]
        for company in companies:
            keys = (key, *company)
            for factors in ([1, 2],) if isinstance(values[key], float) else (_PRIMES, [1, 2, 4]):
                factor = next(self._primes) if factors is _PRIMES else 2
                sample = self._probe.sample(_scaled(self._base.settings, keys, factor))
                if sample and sample.names == self._base.names:
                    self._scalings[keys] = factors
                    self._base = sample
                    self.samples.append(sample)
                if sample:
                    return

    def _alternatives(self, key: str, value: Any) -> list[Any]:
        count = self._probe.layer_count
        if isinstance(value, bool):
            return [not value, None]
        if isinstance(value, float):
            return []
        texts = self._texts(key, value)
        if isinstance(value, str) and value != _ABSENT:
            return list(texts)
        by_layer = [[(texts * count)[layer + shift] for layer in range(count)] for shift in range(len(texts))]
        if self._is_by_layer(value) and isinstance(value[0], str):
            # Some kinds of layer cannot stand everywhere, so each is also tried alone, in the last layer.
            return [None, *by_layer, *([*value[:-1], text] for text in texts)]
        flags = [[layer % 2 for layer in range(count)], [int(layer < 2) for layer in range(count)]]
        if self._is_by_layer(value):
            return [None, *flags]
        indices = [[], [1], [2], [1, 3]]
        if isinstance(value, list):
            return [None, *indices] if "layer" in key else [None]
        size = 64 * next(self._primes)
        if isinstance(value, int):
            is_size = any(key in keys for keys in self._scalings)
            if is_size and value > 8:
                return [None, 0]
            if is_size and not re.search("layer|freq|step|interval", key):
                return [None, 0, 1]
            return [None, 0, 1, 2, 3, size]
        guesses: list[Any] = [size, False, True] if re.search(r"^(use|is|add|enable)_|bias|norm|gat", key) else [size]
        if re.search("layer|freq|pattern|ratios|types|interval|first", key):
            guesses += [1, 2, *by_layer, *flags, *indices[1:], [64 * next(self._primes) for _ in range(count)]]
        return guesses + list(texts)

    def _texts(self, key: str, value: Any) -> tuple[str, ...]:
        """The texts that a key may hold: those that it does, and those that the source compares it with."""
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        name = key.rpartition(".")[2].removesuffix("s")
        for found in re.findall(rf"\b{name}s?(?:\[\w+\])? (?:==|!=|in|not in) ([^\n:]+)", self._source):
            texts += re.findall(r'"(\w+)"', found)
        if re.search(r"layers?_(block_)?types?$", key):
            allowed = getattr(configuration_utils, "ALLOWED_LAYER_TYPES", ())
            is_for_mlps = {"sparse", "dense", "hash_moe"}.__contains__
            is_list_of_mlps = key.startswith("mlp_")
            texts += [text for text in allowed if f'"{text}"' in self._source and is_for_mlps(text) == is_list_of_mlps]
            for line in self._source.splitlines():  # a line that lists several kinds of layer lists no other texts
                if len(set(listed := re.findall(r'"([a-z_]+)"', line)) & set(texts)) > 1 and "layer_type" not in line:
                    texts += listed
        choices = tuple(sorted(set(texts) - {_ABSENT}))
        if choices:
            self._choices[key] = choices
        return choices

    def _is_by_layer(self, value: Any) -> bool:
        return isinstance(value, list) and len(value) == self._probe.layer_count

    def _rescaled(self) -> Settings:
        primes = self._random.sample(_PRIMES, len(_PRIMES)) * 10
        settings = self._small.settings
        for (keys, factors), prime in zip(self._scalings.items(), primes, strict=False):
            factor = prime if factors is _PRIMES else self._random.choice(factors)
            settings = _scaled(settings, keys, factor)
        return settings

    def _refreshed(self, value: Any) -> Any:
        """Gives a guessed size a new value."""
        if isinstance(value, list):
            return [self._refreshed(item) for item in value]
        return 64 * self._random.choice(_PRIMES) if type(value) is int and value > 64 else value

    def _deepened(self, settings: Settings) -> Settings:
        values = dict(flat_settings(settings))
        changes = {key: value * 2 for key, value in values.items() if self._is_by_layer(value)}
        return _changed(settings, changes | {key: values[key] * 2 for key in self._count_keys if key in values})


def _is_size(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(item) is int and item > 3 for item in value)
    return type(value) in (int, float) and 0 < value < 2**31


def _is_width(key: str) -> bool:
    return bool(re.search("head|group|expert|dim|size", key))


def _scaled(settings: Settings, keys: tuple[str, ...], factor: int) -> Settings:
    values = dict(flat_settings(settings))
    changes: dict[str, Any] = {}
    for key in keys:
        value = values[key]
        if isinstance(value, list):  # its entries must differ too
            changes[key] = [item * factor * (1 + position % 2 * 2) for position, item in enumerate(value)]
        else:
            changes[key] = value / factor if isinstance(value, float) and value <= 1 else value * factor
    return _changed(settings, changes)


def flat_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and (key == "rope_parameters" or not _IRRELEVANT.search(key)):
            yield from flat_settings(value, f"{prefix}{key}.")
        elif key.isidentifier() and not _IRRELEVANT.search(key):
            yield prefix + key, value


def _changed(settings: Settings, changes: dict[str, Any]) -> Settings:
    settings = copy.deepcopy(settings)
    for key, value in changes.items():
        *parents, last = key.split(".")
        table = settings
        for parent in parents:
            table = table[parent]
        table[last] = value
        if value == _ABSENT:
            del table[last]
    return settings


def _defaults(config_class: Any) -> dict[str, Any]:
    own = set(dataclasses.fields(config_class)) - set(dataclasses.fields(PreTrainedConfig))
    return {field.name: field.default for field in dataclasses.fields(config_class) if field in own}


def _aliases(config_class: Any) -> dict[str, tuple[str, ...]]:
    spellings: dict[str, set[str]] = {}
    for alias, key in config_class.attribute_map.items():
        spellings.setdefault(key, {key}).add(alias)
    return {name: tuple(sorted(names - {name})) for names in spellings.values() for name in names}


def _source_of(root: Any, config_class: Any) -> str:
    """The code of the language model's config, and of the files that hold its modules."""
    modules = {
        type(module).__module__ for module in root.modules() if type(getattr(module, "config", 0)) is config_class
    }
    sources = [inspect.getsource(sys.modules[name]) for name in sorted(modules)]
    with suppress(OSError):
        sources.append(inspect.getsource(config_class))
    return "\n".join(sources)
