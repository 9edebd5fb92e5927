"""Collects findings. A fault in 10,000 experts is one."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from moeconv import schema
from moeconv.engines.registry import ENGINE_NAMES
from moeconv.errors import Malformed
from moeconv.models.dialects.scheme import ENGINES

_EXAMPLES = 10


@dataclass(frozen=True)
class FindingKind:
    effect: str
    remedy: str
    warning: bool = False


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str  # "fault" or "warning"
    tensor: str  # the first of them; or a module or a file
    count: int
    tensors: list[str]  # the first few
    detail: str  # about the first
    engines: list[str]
    effect: str
    remedy: str


@cache
def kinds() -> dict[str, FindingKind]:
    path = Path(__file__).with_name("findings.toml")
    return {
        code: schema.build(FindingKind, table, f"{path}: {code}.") for code, table in schema.read_toml(path).items()
    }


class Findings:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, tuple[str, ...] | None], dict[str, str]] = {}
        self._lock = threading.Lock()

    def add(self, code: str, names: str | Iterable[str], detail: str, engines: Iterable[str] | None = None) -> None:
        """`engines` are those affected; None is all. With no names, or no engines, there is no finding."""
        found = dict.fromkeys([names] if isinstance(names, str) else names, detail)
        affected = None if engines is None else tuple(engines)
        if found and affected != ():
            with self._lock:
                group = self._groups.setdefault((code, affected), {})
                group |= {name: detail for name in found if name not in group}

    def add_error(self, error: Malformed) -> None:
        self.add(error.code, error.names, str(error))

    def discard(self, code: str) -> None:
        self._groups = {key: group for key, group in self._groups.items() if key[0] != code}

    def has(self, *codes: str) -> bool:
        return any(code in codes for code, _ in self._groups)

    def stopping(self, engine: str) -> list[str]:
        """The codes of the faults that this engine would meet."""
        return [code for code, engines in self._groups if engine in (engines or [engine]) and not kinds()[code].warning]

    def judged_by(self, judges: list[str]) -> list[Finding]:
        """Faults first."""
        findings = []
        for (code, engines), group in self._groups.items():
            kind, names = kinds()[code], sorted(group, key=lambda name: (len(name), name))
            fault = not kind.warning and (engines is None or bool(set(engines) & set(judges)))
            who = " and ".join(ENGINE_NAMES[name] for name in engines) if engines else "every engine"
            findings.append(
                Finding(
                    code, "fault" if fault else "warning", names[0], len(names), names[:_EXAMPLES], group[names[0]],
                    list(engines or ENGINES), kind.effect.format(engines=who), kind.remedy,
                )
            )  # fmt: skip
        return sorted(findings, key=lambda finding: (finding.severity, finding.code))
