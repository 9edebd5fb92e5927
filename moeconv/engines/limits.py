"""What an engine's kernels cannot compute, although its loader takes the checkpoint. `limits.toml` lists the cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from moeconv import schema
from moeconv.engines.uses import Part, Use
from moeconv.models.activation import ActivationKind
from moeconv.models.families.family import Family
from moeconv.models.globs import matches

Outcome = Literal["raises", "wrong", "unknown"]


@dataclass(frozen=True)
class Limit:
    """One table of `limits.toml`. Weights meet it if every condition that it gives holds."""

    schemes: tuple[str, ...]  # globs of "<format> <dialect>"
    reason: str  # the rest of a sentence that begins with the engine's title
    outcome: Outcome = "raises"  # under the engine's default flags; "wrong" means that it loads and answers wrongly
    flags: tuple[str, ...] = ()  # with which the engine serves such weights after all

    parts: tuple[Part, ...] = ("experts",)
    least_arch: int | None = None
    most_arch: int | None = None
    families: tuple[str, ...] = ()
    except_families: tuple[str, ...] = ()
    activations: tuple[ActivationKind, ...] = ()
    weighs_input: bool = False  # the router's weight multiplies an expert's input
    # Globs. The checkpoint has another scheme than these. Unquantized routed experts count, as "bf16 none".
    beside_other_than: tuple[str, ...] = ()
    in_a_mix: bool = False  # the checkpoint has several formats, so its config names modules
    # The hidden size is no multiple of the first, or a rank's share of the width is none of the second.
    hidden_multiple: int = 1
    share_multiple: int = 1

    @property
    def holds_on_every_gpu(self) -> bool:
        return self.least_arch is None and self.most_arch is None

    def holds_on(self, arch: int) -> bool:
        return (self.least_arch or arch) <= arch <= (self.most_arch or arch)

    def is_met_by(self, use: Use, family: Family, all_uses: Sequence[Use], ranks: int) -> bool:
        """Whatever the GPU is."""
        if use.part not in self.parts or not matches(use.label, self.schemes):
            return False
        if family.name in self.except_families or (self.families and family.name not in self.families):
            return False
        if self.activations and use.activation not in self.activations:
            return False
        if self.weighs_input and not family.routing.weighs_input:
            return False
        if self.in_a_mix and len({other.label for other in all_uses if other.scheme}) == 1:
            return False
        if self.beside_other_than:
            labels = [other.label for other in all_uses if other.scheme or other.part == "experts"]
            if all(matches(label, self.beside_other_than) for label in labels):
                return False
        if self.hidden_multiple == self.share_multiple == 1:
            return True
        shares = ranks if use.is_split else 1
        return bool(use.hidden % self.hidden_multiple or use.width // shares % self.share_multiple)


@cache
def limits_of(engine: str) -> tuple[Limit, ...]:
    path = Path(__file__).with_name("limits.toml")
    return tuple(schema.build(Limit, table, f"{path}: {engine}.") for table in schema.read_toml(path).get(engine, ()))
