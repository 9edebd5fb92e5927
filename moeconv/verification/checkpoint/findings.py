"""Findings, and the list of their codes in `findings.toml`."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from moeconv import schema
from moeconv.engines.registry import ENGINES, SERVING_ENGINES
from moeconv.errors import Malformed

Severity = Literal["fault", "warning"]
_MOST_EXAMPLES = 10


@dataclass(frozen=True)
class FindingKind:
    """One table of `findings.toml`."""

    effect: str
    remedy: str
    warning: bool = False


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a checkpoint, in any number of tensors.

    Attributes:
        code: The stable name of this kind of finding, such as "scales-swizzled".
        severity: "fault" if it stops the load or changes the answers in a target engine, and otherwise "warning".
        tensor: The first tensor that has it. This may also be a module or a file.
        count: How many tensors have it.
        tensors: The first ten of them.
        detail: What is wrong with the first one.
        engines: The engines that it affects.
        effect: What will happen in those engines.
        remedy: What to do about it.
    """

    code: str
    severity: Severity
    tensor: str
    count: int
    tensors: list[str]
    detail: str
    engines: list[str]
    effect: str
    remedy: str


@cache
def finding_kinds() -> dict[str, FindingKind]:
    """Every kind of finding, by its code."""
    path = Path(__file__).with_name("findings.toml")
    tables = schema.read_toml(path)
    return {code: schema.build(FindingKind, table, f"{path}: {code}.") for code, table in tables.items()}


@dataclass(frozen=True)
class _Group:
    """What the findings that merge into one have in common."""

    code: str
    engines: tuple[str, ...] | None  # None stands for every engine.

    def is_fault_in(self, engines: Iterable[str]) -> bool:
        if finding_kinds()[self.code].warning:
            return False
        return self.engines is None or any(engine in self.engines for engine in engines)


class Findings:
    """Collects findings and merges those with the same code and engines, so 10,000 bad experts give one finding.

    Several threads may add to it at once.
    """

    def __init__(self) -> None:
        self._details: dict[_Group, dict[str, str]] = {}  # The inner key is a tensor's name.
        self._lock = threading.Lock()

    def add(self, code: str, names: str | Iterable[str], detail: str, engines: Iterable[str] | None = None) -> None:
        """Records a finding for each of the named tensors, modules or files.

        `engines` are those that it affects, and None means all of them. Nothing is recorded if `names` or `engines` is
        empty, so callers need not test for that. A name keeps the first detail that it was given.
        """
        names = [names] if isinstance(names, str) else list(names)
        group = _Group(code, None if engines is None else tuple(engines))
        if not names or group.engines == ():
            return
        with self._lock:
            details = self._details.setdefault(group, {})
            for name in names:
                details.setdefault(name, detail)

    def add_error(self, error: Malformed) -> None:
        """Records an error as a finding that affects every engine."""
        self.add(error.code, error.names, str(error))

    def discard(self, code: str) -> None:
        """Forgets the findings with this code, when a later check has shown them to be harmless."""
        with self._lock:
            self._details = {group: details for group, details in self._details.items() if group.code != code}

    def has(self, *codes: str) -> bool:
        """Whether there is a finding with any of these codes."""
        with self._lock:
            return any(group.code in codes for group in self._details)

    def would_lead(self, code: str, name: str) -> bool:
        """Whether a finding for this name would, so far, be the one whose detail is shown."""
        with self._lock:
            names = [other for group, details in self._details.items() if group.code == code for other in details]
        return all(_reading_order(name) < _reading_order(other) for other in names)

    def stopping(self, engine: str) -> list[str]:
        """The codes of the faults that this engine would meet."""
        return [group.code for group in self._details if group.is_fault_in([engine])]

    def judged_by(self, target_engines: list[str]) -> list[Finding]:
        """The merged findings, with the faults first. One that affects none of the target engines is a warning."""
        findings = [_merge(group, details, target_engines) for group, details in self._details.items()]
        return sorted(findings, key=lambda finding: (finding.severity, finding.code))


def _reading_order(name: str) -> tuple[int, str]:
    return len(name), name  # Expert 2 comes before expert 10.


def _merge(group: _Group, details: dict[str, str], target_engines: list[str]) -> Finding:
    kind = finding_kinds()[group.code]
    names = sorted(details, key=_reading_order)
    if group.engines is None:
        engines = list(SERVING_ENGINES)
        titles = "every engine"
    else:
        engines = list(group.engines)
        titles = " and ".join(ENGINES[name].title for name in engines)
    return Finding(
        code=group.code,
        severity="fault" if group.is_fault_in(target_engines) else "warning",
        tensor=names[0],
        count=len(names),
        tensors=names[:_MOST_EXAMPLES],
        detail=details[names[0]],
        engines=engines,
        effect=kind.effect.format(engines=titles),
        remedy=kind.remedy,
    )
