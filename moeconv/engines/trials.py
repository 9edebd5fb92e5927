"""What the engines' own loaders did with a tiny model of each family. `trials.toml` is generated from those runs."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from moeconv import schema
from moeconv.engines.rules import Verdict
from moeconv.engines.uses import Part

TRIALS = Path(__file__).with_name("trials.toml")


@dataclass(frozen=True)
class Trial:
    """The parts of one family that one engine's loader took in one format, and those that it did not."""

    loads: tuple[Part, ...] = ()
    refuses: tuple[Part, ...] = ()

    def verdict(self, part: Part) -> Verdict:
        if part in self.refuses:
            return Verdict.REFUSES
        return Verdict.LOADS if part in self.loads else Verdict.UNKNOWN


@cache
def trial_of(engine: str, family: str, format_name: str) -> Trial:
    """It is empty if there was none."""
    table = _tables().get(engine, {}).get(family, {}).get(format_name, {})
    return schema.build(Trial, table, f"{TRIALS}: {engine}.{family}.{format_name}.")


@cache
def _tables() -> dict[str, Any]:
    return schema.read_toml(TRIALS)
