"""moeconv's stored report and evaluation. They come with a checkpoint, so they are untrusted."""

from typing import TypeVar

from moeconv import schema
from moeconv.errors import MoeconvError, require_version
from moeconv.report import EVALUATION_VERSION, REPORT_VERSION, Evaluation, Report
from moeconv.storage.files import Files
from moeconv.storage.output import EVALUATION, REPORT

T = TypeVar("T")


def read_report(files: Files) -> Report | None:
    """Return the checkpoint's `moeconv-report.json`, or None if it has none."""
    return _read(Report, files, REPORT, "report_version", REPORT_VERSION)


def kv_scales_origin(files: Files) -> str | None:
    """Return where the checkpoint's KV-cache scales came from, if it has a readable report that says so."""
    try:
        report = read_report(files)
    except MoeconvError:
        return None
    return report.kv_cache_scales if report else None


def read_evaluation(files: Files) -> Evaluation | None:
    """Return the checkpoint's `moeconv-eval.json`, or None if it has none."""
    return _read(Evaluation, files, EVALUATION, "evaluation_version", EVALUATION_VERSION)


def _read(kind: type[T], files: Files, name: str, version_key: str, version: int) -> T | None:
    if name not in files.sizes:
        return None
    table = files.read_json(name)
    require_version(table.pop(version_key, None), version, files.show(name))
    table.pop("passed", None)  # It is derived from the results.
    return schema.build(kind, table, f"{files.show(name)}: ")
