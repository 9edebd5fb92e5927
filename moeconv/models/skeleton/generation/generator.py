"""Puts a family's skeleton together."""

from moeconv.models.model import Model
from moeconv.models.skeleton.generation.probe import Probe
from moeconv.models.skeleton.generation.rules import derive
from moeconv.models.skeleton.generation.sampling import Explorer
from moeconv.models.skeleton.skeleton import Skeleton


class Generator:
    """`seed` is a tiny unquantized checkpoint of the family, as transformers saves it."""

    def __init__(self, seed: Model) -> None:
        self._probe = Probe(seed)
        self.explorer = Explorer(self._probe, seed.config.keys.layers)
        self.explorer.explore()
        self._never_longer = self.explorer.rejected_lists(1, seed.config.keys.mtp_layers)
        self._never_shorter = self.explorer.rejected_lists(-1, ())

    def skeleton(self) -> Skeleton:
        outer, layer, keys = derive(self.explorer.samples, self.explorer.keys)
        names = {name for part in outer + layer for name in part.tensors}
        spellings = {other: name for name, other in sorted(self._probe.spellings.items()) if other not in names}
        return Skeleton(
            outer, layer, self._probe.layers_in_memory, keys, spellings, self._never_longer, self._never_shorter
        )
