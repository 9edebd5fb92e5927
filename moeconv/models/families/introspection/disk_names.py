"""Matches a checkpoint's tensors with the model's parameters, by transformers' own renamings.

They are only ever applied forwards. Run backwards, some of them rename more than they should.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from moeconv.models.families.introspection.building import BuiltModel


@dataclass(frozen=True)
class DiskTensor:
    """A tensor on disk that becomes a parameter, or a part of one."""

    name: str
    position: int = 0  # among the parts. Gate comes before up
    operations: tuple[str, ...] = ()  # the class names of what transformers does to it


class DiskNames:
    def __init__(self, model: BuiltModel, names: Iterable[str]) -> None:
        transforms = get_model_conversion_mapping(model.root)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        state = model.root.state_dict()

        self._root = model.root
        # Both are by the parameter's name. Where a converter makes several parameters, only the first is here.
        self.sources: dict[str, list[DiskTensor]] = defaultdict(list)
        self._converters: dict[str, WeightConverter] = {}
        for name in sorted(names, key=dot_natural_key):  # some renamings depend on this order, as does joining
            parameter, pattern = rename_source_key(name, renamings, converters, model.root.base_model_prefix, state)
            if parameter not in state and name in state:  # transformers also loads a name as it is in memory
                parameter, pattern = name, None
            if parameter not in state:
                continue
            if pattern is None:
                self.sources[parameter].append(DiskTensor(name))
                continue
            converter = self._converters[parameter] = by_pattern[pattern]
            operations = tuple(type(operation).__name__ for operation in converter.operations)
            self.sources[parameter].append(DiskTensor(name, converter.source_patterns.index(pattern), operations))

    def parts(self, parameter: str) -> list[DiskTensor]:
        return sorted(self.sources.get(parameter, []), key=lambda source: source.position)

    def name(self, parameter: str) -> str | None:
        """Returns the one tensor that a parameter is loaded from, if there is exactly one."""
        parts = self.parts(parameter)
        return parts[0].name if len(parts) == 1 else None

    def load(self, parameter: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Makes a parameter from the tensors that `read` gives by name. One that is split brings its siblings along."""
        parts = self.parts(parameter)
        if parameter not in self._converters:
            return {parameter: read(parts[0].name)}
        converter = deepcopy(self._converters[parameter])  # it collects the tensors
        for part in parts:
            pattern = converter.source_patterns[part.position]
            converter.add_tensor(parameter, part.name, pattern, partial(read, part.name))  # type: ignore[arg-type]
        converted = converter.convert(parameter, model=self._root, config=self._root.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
