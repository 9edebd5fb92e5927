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
    """Write the page, and return its path. By default it goes into the model's folder, or here for a Hub model."""
    files = locate(model, revision)
    report = read_report(files)
    if report is None:
        raise MoeconvError(f"{model} has no {REPORT}. Give a folder that moeconv wrote.")
    default_folder = Path() if files.revision else files.folder
    path = typed_path(output or default_folder)
    if path.is_dir():
        path /= REPORT_PAGE
    if path.suffix.lower() not in (".html", ".htm"):
        raise MoeconvError(f"{path} is not the name of an HTML file. Give -o a name that ends in .html.")
    replace_file(path, report_page(files.name, report, read_evaluation(files)).encode(errors="replace"))
    return path
