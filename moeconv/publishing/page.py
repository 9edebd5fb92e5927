"""Shows a report and an evaluation as one HTML page, which has no script and fetches nothing."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from moeconv.report import Evaluation, Report, describe_kv_cache
from moeconv.units import show_size

# The colours of a heat map's lowest and highest values.
_LOW_COLOUR = (238, 244, 251)
_HIGH_COLOUR = (12, 58, 128)
_ALARMING_CELLS = ("FAILED", "NOT RUN")


def report_page(title: str, report: Report, evaluation: Evaluation | None) -> str:
    """Return the page's HTML. Every name in the records is escaped, since they come with an untrusted checkpoint."""
    style = Path(__file__).with_name("page.css").read_text() + f":root {{ --low: {_colour(0)}; --high: {_colour(1)} }}"
    blocks = [
        *_overview(report),
        *_evaluation(evaluation),
        *_checks(report),
        *_weight_errors(report),
        *_calibration(report),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>\n"
        + "\n".join(blocks)
        + "</html>\n"
    )


def _overview(report: Report) -> Iterator[str]:
    facts = {
        "Source": " at ".join(filter(None, (report.source.model, report.source.revision))),
        "Format": ", ".join(filter(None, (report.format, report.dialect, report.rounding))),
        "Size": f"{show_size(report.source.bytes)} to {show_size(report.output_bytes)}",
        "Input scales": report.input_scales,
        "KV cache": report.kv_cache and describe_kv_cache(report.kv_cache, report.kv_cache_scales),
        "Command": report.command,
        "Versions": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
    }
    yield _table_of_cells([_heading_cell(name), _cell(value)] for name, value in facts.items() if value)
    for warning in report.warnings:
        yield f"<p>{escape(warning)}</p>"


def _evaluation(evaluation: Evaluation | None) -> Iterator[str]:
    yield "<h2>Evaluation</h2>"
    if evaluation is None:
        yield "<p>None is stored. Run <code>moeconv eval</code>.</p>"
        return
    for heading, *rows in evaluation.tables():
        yield _table(heading, rows)


def _checks(report: Report) -> Iterator[str]:
    yield "<h2>Checks</h2>"
    rows = [(check.name, "passed" if check.ran else "NOT RUN", check.detail) for check in report.checks]
    yield _table(("Check", "Status", "Detail"), rows)
    kernel_errors = {layer.module: [layer.kernel_error] for layer in report.layers if layer.kernel_error is not None}
    if kernel_errors:
        yield "<h2>Kernel check</h2><p>The fused kernel's relative error on each layer's worst expert.</p>"
        yield _heat_map(kernel_errors, ".4f", "worst", max)


def _weight_errors(report: Report) -> Iterator[str]:
    yield "<h2>Weight error</h2>"
    errors = {
        layer.module: layer.expert_errors
        for layer in report.layers
        if layer.module.endswith(".experts") and layer.expert_errors
    }
    if errors:
        yield "<p>Relative L2 error of each expert's worst projection. A row is a layer, and a column an expert.</p>"
        yield _heat_map(errors, ".4f", "worst", max)
    else:
        yield "<p>This job rounded no experts.</p>"


def _calibration(report: Report) -> Iterator[str]:
    yield "<h2>Calibration coverage</h2>"
    coverage = report.calibration
    if coverage:
        yield (
            f"<p>Tokens that each expert saw, of {coverage.tokens:,} from {escape(coverage.text)} "
            f"and {coverage.generated_tokens:,} that the model wrote.</p>"
        )
        yield _heat_map(coverage.expert_tokens, ",", "least", min)
    else:
        yield "<p>It was not calibrated.</p>"
    if report.sensitivity:
        yield "<h2>Sensitivity</h2><p>The KL from the source when one layer alone is quantized.</p>"
        yield _heat_map({module: [kl] for module, kl in report.sensitivity.items()}, ".5f", "KL", max)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return _table_of_cells([map(_heading_cell, heading), *(map(_cell, row) for row in rows)])


def _table_of_cells(rows: Iterable[Iterable[str]]) -> str:
    lines = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<div class="wide"><table>{lines}</table></div>'


def _heading_cell(text: str) -> str:
    return f"<th>{escape(text)}</th>"


def _cell(text: str) -> str:
    if text in _ALARMING_CELLS:
        return f'<td class="failed">{text}</td>'
    return f"<td>{escape(text)}</td>"


def _heat_map(
    rows: Mapping[str, Sequence[float]], spec: str, summary_name: str, summarize: Callable[[Sequence[float]], float]
) -> str:
    """Draw a row of coloured cells for each module, followed by a summary such as its worst value.

    `spec` is the format of the numbers.
    """
    rows = {module: values for module, values in rows.items() if values}
    low = min((min(values) for values in rows.values()), default=0)
    high = max((max(values) for values in rows.values()), default=0)
    spread = (high - low) or 1
    lines = []
    for module, values in rows.items():
        label = escape(re.sub(r"^.*?(mtp\.)?layers\.(\d+).*", r"\1layer \2", module))
        cells = "".join(
            f'<i style="background:{_colour((value - low) / spread)}" title="{label}, {index}: {value:{spec}}"></i>'
            for index, value in enumerate(values)
        )
        lines.append(f"<span>{label}</span><div>{cells}</div><span>{summary_name} {summarize(values):{spec}}</span>")
    return f'<p>{low:{spec}}<span class="key"></span>{high:{spec}}</p><div class="map">{"".join(lines)}</div>'


def _colour(share: float) -> str:
    if not 0 <= share <= 1:  # A stored value may be NaN.
        share = 1.0
    channels = (round(low + (high - low) * share) for low, high in zip(_LOW_COLOUR, _HIGH_COLOUR, strict=True))
    return "#" + "".join(f"{channel:02x}" for channel in channels)
