"""Writes a conversion's report, and its evaluation, as a page."""

from pathlib import Path

from moeconv.errors import MoeconvError
from moeconv.numerics.devices import explained
from moeconv.paths import typed_path
from moeconv.publishing.page import report_page
from moeconv.storage.hub import locate
from moeconv.storage.output import REPORT, REPORT_PAGE, replace_file
from moeconv.storage.records import read_evaluation, read_report


@explained()
def write_report_page(model: str | Path, output: str | Path | None = None, *, revision: str | None = None) -> Path:
    """By default the page goes into the model's folder, or here for a Hub id."""
    files = locate(model, revision)
    if (report := read_report(files)) is None:
        raise MoeconvError(f"{model} has no {REPORT}. Give a folder that moeconv wrote.")
    path = typed_path(output or (REPORT_PAGE if files.revision else files.folder / REPORT_PAGE))
    path = path / REPORT_PAGE if path.is_dir() else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise MoeconvError(f"{path} is not named as a page is. Give -o a name that ends in .html.")
    replace_file(path, report_page(files.name, report, read_evaluation(files)).encode(errors="replace"))
    return path
