"""Tells texts apart by their content, since a stored result may not name a local path."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from moeconv.paths import typed_path
from moeconv.report import Coverage, TextResult


@dataclass(frozen=True)
class TextIdentity:
    name: str  # a file's base name, or a data set as the user named it
    digest: str | None  # the SHA-256 of the file; None for a data set

    @classmethod
    def of(cls, text: str | Path) -> "TextIdentity":
        path = typed_path(text)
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
    """Where different files have one name, append the start of each file's digest to it."""
    digests_by_name = defaultdict(set)
    for result in results:
        digests_by_name[_base_name(result)].add(result.text_digest)

    renamed = []
    for result in results:
        name = _base_name(result)
        if len(digests_by_name[name]) > 1:
            result = replace(result, text=name + _digest_suffix(result))
        renamed.append(result)
    return renamed


def merge_text_results(old: list[TextResult], new: list[TextResult]) -> list[TextResult]:
    """Let each new result replace the old one for the same text and treatment, and keep the other old ones.

    An old result without a digest is matched by its name alone.
    """
    results = {(_base_name(result), result.text_digest, _treatment(result)): result for result in old}
    for result in new:
        results.pop((_base_name(result), None, _treatment(result)), None)
        results[_base_name(result), result.text_digest, _treatment(result)] = result
    return with_distinct_names(list(results.values()))


def _treatment(result: TextResult) -> tuple[str, str | None]:
    return result.activations, result.kv_cache


def _digest_suffix(result: TextResult) -> str:
    return f" ({result.text_digest[:8]})" if result.text_digest else ""


def _base_name(result: TextResult) -> str:
    return result.text.removesuffix(_digest_suffix(result))
