"""Where a model came from, told without the paths of the machine that made it."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise
from os.path import realpath
from pathlib import Path, PurePath
from typing import Any, TypeVar

from moeconv.report import Evaluation, Report
from moeconv.storage.hub import is_hub_id
from moeconv.storage.side_files import names_private_files

T = TypeVar("T")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(rf"(?:^|/)models--([^/]+)--([^/]+)/snapshots/{_COMMIT.pattern}/?$")
_FILE_SUFFIX = re.compile(r"\.[a-z]{1,7}$", re.IGNORECASE)
# A path that starts at the root, a home or a dot. The slashes of `a/b`, of a URL and of base64 start none.
_ANCHORED_PATH = re.compile(r"(?:file://|(?<![\w./+*?<)\]-])(?:~[\w-]*|\.\.?)?)/[^\s/'\"`][^\s'\"`:,]*")
_OPTIONS_WITHOUT_PATHS = ("--include", "--revision")


def hub_source(model: str, revision: str | None) -> str | None:
    """The Hub id of a source that was read from the Hub, or from a snapshot in its cache."""
    if _was_hub_id(model, revision):
        return model
    snapshot = _SNAPSHOT.search(model)
    if snapshot is None and _exists(model):
        snapshot = _SNAPSHOT.search(realpath(model))
    name = "/".join(snapshot.groups()) if snapshot else ""
    return name if is_hub_id(name) else None


def source_branch(report: Report) -> str | None:
    """The `--revision` that the conversion was given."""
    return dict(pairwise(_words(report.command))).get("--revision")


def local_paths(report: Report) -> dict[str, str]:
    """The local paths that the conversion was given, each with what is published in its place."""
    source = report.source
    paths = [report.output]
    public = set()
    if _was_hub_id(source.model, source.revision):
        public.add(source.model)
    else:
        paths.append(source.model)
    for option, value in pairwise(_words(report.command)):
        is_data_set = option == "--calibration" and _is_calibration_data_set(value, report)
        if option not in _OPTIONS_WITHOUT_PATHS and not is_data_set:
            paths.append(value)
    return {path: _last_part(path) for path in paths if "/" in path and path not in public}


def public_report(report: Report, repo: str) -> Report:
    """The report as it is uploaded. Its command is the one that was run, with each local path cut to its last part."""
    paths = local_paths(report)
    command = shlex.join(without_local_paths(_words(report.command), paths))
    serve = {}
    for engine, line in report.serve.items():
        words = [repo if word == report.output else without_local_paths(word, paths) for word in _words(line)]
        serve[engine] = shlex.join(words)
    report = replace(report, warnings=[line for line in report.warnings if not names_private_files(line)])
    source = report.source
    if hub_source(source.model, source.revision) is None:
        report = replace(report, source=replace(source, revision=None))  # it is only a folder's name
    return replace(without_local_paths(report, paths), command=command, output=repo, serve=serve)


def public_evaluation(evaluation: Evaluation, paths: Mapping[str, str]) -> Evaluation:
    """Texts that differ only in their folders are numbered, so that they stay apart."""
    names = {}
    counts = Counter[str]()
    for text in dict.fromkeys(result.text for result in evaluation.texts):
        name = text if _looks_like_data_set(text) else _last_part(text)
        counts[name] += 1
        names[text] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    texts = [replace(result, text=names[result.text]) for result in evaluation.texts]
    return without_local_paths(replace(evaluation, texts=texts), paths)


def without_local_paths(value: T, paths: Mapping[str, str]) -> T:
    """Shorten `paths`, and any other path that is recognisable as one, in every string of a record."""
    patterns = []
    for path in sorted(paths, key=len, reverse=True):
        stem = path.rstrip("/")
        if stem:
            patterns.append((re.compile(rf"(?<![\w./+-]){re.escape(stem)}(?![\w-])"), paths[path]))

    def shorten(item: Any) -> Any:
        if isinstance(item, str) and "/" in item:
            for pattern, name in patterns:
                item = name.join(pattern.split(item))
            return _ANCHORED_PATH.sub(lambda match: _last_part(match[0]), item)
        if isinstance(item, list):
            return [shorten(element) for element in item]
        if isinstance(item, dict):
            return {key: shorten(element) for key, element in item.items()}
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{field.name: shorten(getattr(item, field.name)) for field in fields(item)})
        return item

    return shorten(value)


def _was_hub_id(model: str, revision: str | None) -> bool:
    """The folders `models/x` and `snapshots/COMMIT` only look like Hub ids."""
    pinned = _COMMIT.fullmatch(revision or "") is not None
    return pinned and is_hub_id(model) and PurePath(model).name != revision and not _exists(model)


def _is_calibration_data_set(text: str, report: Report) -> bool:
    if report.calibration is None:
        return _looks_like_data_set(text)
    # The report names a file without its folder, and a data set in full.
    return report.calibration.text == text and is_hub_id(text.partition(":")[0])


def _looks_like_data_set(text: str) -> bool:
    name = text.partition(":")[0]
    return is_hub_id(name) and not _FILE_SUFFIX.search(name) and not _exists(text)


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    except OSError:  # a stored name may be too long for a path
        return False


def _last_part(path: str) -> str:
    return PurePath(path).name or "."


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()
