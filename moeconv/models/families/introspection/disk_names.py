"""Matches a checkpoint's tensors with the model's parameters, by transformers' own renamings.

They are only ever applied forwards. Run backwards, some of them rename more than they should.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moeconv.models.families.introspection.building import BuiltModel


@dataclass(frozen=True)
class Source:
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

        self.sources: dict[str, list[Source]] = defaultdict(list)  # by the parameter's name
        for name in names:
            parameter, pattern = rename_source_key(name, renamings, converters, model.root.base_model_prefix, state)
            if parameter not in state and name in state:  # transformers also loads a name as it is in memory
                parameter, pattern = name, None
            if parameter not in state:
                continue
            if pattern is None:
                self.sources[parameter].append(Source(name))
                continue
            converter = by_pattern[pattern]
            operations = tuple(type(operation).__name__ for operation in converter.operations)
            self.sources[parameter].append(Source(name, converter.source_patterns.index(pattern), operations))

    def parts(self, parameter: str) -> list[Source]:
        return sorted(self.sources.get(parameter, []), key=lambda source: (source.position, source.name))

    def name(self, parameter: str) -> str | None:
        """Returns the one tensor that a parameter is loaded from, if there is exactly one."""
        parts = self.parts(parameter)
        return parts[0].name if len(parts) == 1 else None
