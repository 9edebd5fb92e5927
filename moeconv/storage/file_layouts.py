"""The names of a checkpoint's config, index and shards. An output has the same ones as its source."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class FileLayout:
    config: str
    stem: str  # with which the names of the shards begin

    @property
    def single_shard(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.single_shard}.index.json"

    def shard_name(self, number: int, count: int) -> str:
        return f"{self.stem}-{number:05}-of-{count:05}.safetensors" if count > 1 else self.single_shard

    def is_shard(self, name: str) -> bool:
        return name.startswith(self.stem) and name.endswith(".safetensors") and "/" not in name

    def is_among(self, names: Collection[str]) -> bool:
        """Whether these files have this layout's config, and weights to go with it."""
        return self.config in names and (self.index in names or any(map(self.is_shard, names)))


TRANSFORMERS = FileLayout("config.json", "model")
MISTRAL = FileLayout("params.json", "consolidated")
FILE_LAYOUTS = (TRANSFORMERS, MISTRAL)


def file_layout_of(names: Collection[str]) -> FileLayout:
    """A folder that holds a model both ways is read in the first, which more tools know."""
    for layout in FILE_LAYOUTS:
        if layout.is_among(names):
            return layout
    # Something is absent, and the config that is there decides what the error calls it.
    return next((layout for layout in FILE_LAYOUTS if layout.config in names), TRANSFORMERS)
