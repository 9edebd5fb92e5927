"""Tells texts apart by their content, since a stored result may not name a local path."""

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from moeconv.report import Coverage, TextResult


@dataclass(frozen=True)
class TextIdentity:
    name: str  # a file's base name, or a data set as it was given
    digest: str | None  # the SHA-256 of the file; None for a data set

    @classmethod
    def of(cls, text: str | Path) -> "TextIdentity":
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises at an unknown user)
        if not path.is_file():
            return cls(str(text), None)
        with path.open("rb") as file:
            return cls(path.name, hashlib.file_digest(file, "sha256").hexdigest())

    def was_calibrated_on(self, calibration: Coverage | None) -> bool:
        if calibration is None:
            return False
        if calibration.text_digest:
            return self.digest == calibration.text_digest
        # A data set has no digest. Nor has an older report, which also leaves out a data set's owner.
        return calibration.text in (self.name, PurePath(self.name).name)


def with_distinct_names(results: list[TextResult]) -> list[TextResult]:
    """Where different files have one name, each name ends in the start of its file's digest."""
    digests = defaultdict(set)
    for result in results:
        digests[_base_name(result)].add(result.text_digest)
    return [
        replace(result, text=_base_name(result) + _ending(result)) if len(digests[_base_name(result)]) > 1 else result
        for result in results
    ]


def merged(old: list[TextResult], new: list[TextResult]) -> list[TextResult]:
    """A new result replaces the one for the same text and activations. One without a digest goes by its name."""
    results = {(_base_name(result), result.text_digest, result.activations): result for result in old}
    for result in new:
        results.pop((_base_name(result), None, result.activations), None)
        results[_base_name(result), result.text_digest, result.activations] = result
    return with_distinct_names(list(results.values()))


def _ending(result: TextResult) -> str:
    return f" ({result.text_digest[:8]})" if result.text_digest else ""


def _base_name(result: TextResult) -> str:
    return result.text.removesuffix(_ending(result))
