"""moeconv's stored report and evaluation. They come with a checkpoint, so they are untrusted."""

import shlex
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeVar

from moeconv import schema
from moeconv.errors import require_version
from moeconv.evaluation_report import EVALUATION_VERSION, Evaluation
from moeconv.report import REPORT_VERSION, Report
from moeconv.storage.files import Files
from moeconv.storage.hub import is_hub_id
from moeconv.storage.output import EVALUATION, REPORT

T = TypeVar("T")


def read_report(files: Files) -> Report | None:
    return _read(Report, files, REPORT, "report_version", REPORT_VERSION)


def read_evaluation(files: Files) -> Evaluation | None:
    return _read(Evaluation, files, EVALUATION, "evaluation_version", EVALUATION_VERSION)


def _read(kind: type[T], files: Files, name: str, key: str, version: int) -> T | None:
    if name not in files.sizes:
        return None
    table = files.read_json(name)
    require_version(table.pop(key, None), version, files.show(name))
    table.pop("passed", None)  # derived
    return schema.build(kind, table, f"{files.show(name)}: ")


def hub_source(report: Report | None, config: dict[str, Any]) -> str | None:
    """The source's Hub id, where that is known. A folder such as `models/x` only looks like one."""
    if report and report.source.revision:
        cached = [part for part in PurePath(report.source.model).parts if part.startswith("models--")]
        name = cached[0].removeprefix("models--").replace("--", "/") if cached else report.source.model
        return name if is_hub_id(name) else None
    named = config.get("_name_or_path")
    return named if isinstance(named, str) and is_hub_id(named) else None


def without_local_paths(report: Report, repo: str, base_model: str | None) -> Report:
    source = base_model or PurePath(report.source.model).name
    words = _words(report.command)
    if "--output" in words:
        at = words.index("--output")
        del words[at : at + 2]
    command = [source if word == report.source.model else PurePath(word).name for word in words]
    serve = {
        engine: shlex.join(repo if word == report.output else PurePath(word).name for word in _words(line))
        for engine, line in report.serve.items()
    }
    return replace(
        report, command=shlex.join(command), output=repo, serve=serve, source=replace(report.source, model=source)
    )


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []
