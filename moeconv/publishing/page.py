"""One HTML page with no script, and nothing to fetch."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from moeconv.report import Evaluation, Report
from moeconv.units import show_size

_LOW, _HIGH = (238, 244, 251), (12, 58, 128)


def report_page(title: str, report: Report, evaluation: Evaluation | None) -> str:
    style = Path(__file__).with_name("page.css").read_text() + f":root {{ --low: {_colour(0)}; --high: {_colour(1)} }}"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{style}</style><h1>{escape(title)}</h1>\n"
        + "\n".join(_sections(report, evaluation))
        + "</html>\n"
    )


def _sections(report: Report, evaluation: Evaluation | None) -> Iterator[str]:
    facts = {
        "Source": " at ".join(filter(None, (report.source.model, report.source.revision))),
        "Format": ", ".join(filter(None, (report.format, report.dialect, report.rounding))),
        "Size": f"{show_size(report.source.bytes)} to {show_size(report.output_bytes)}",
        "Input scales": report.input_scales,
        "Command": report.command,
        "Versions": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
    }
    yield _table([(name, value) for name, value in facts.items() if value], heading=False)
    yield from (f"<p>{escape(warning)}</p>" for warning in report.warnings)

    yield "<h2>Evaluation</h2>"
    yield from (
        map(_table, evaluation.tables()) if evaluation else ["<p>None is stored. Run <code>moeconv eval</code>.</p>"]
    )

    yield "<h2>Checks</h2>"
    yield _table(
        [
            ("Check", "Status", "Detail"),
            *((each.name, "passed" if each.ran else "NOT RUN", each.detail) for each in report.checks),
        ]
    )
    if gated := {layer.module: [layer.kernel_error] for layer in report.layers if layer.kernel_error is not None}:
        yield "<h2>Kernel gate</h2><p>The fused kernel's relative error on each layer's worst expert.</p>"
        yield _heat_map(gated, ".4f", "worst", max)

    yield "<h2>Weight error</h2>"
    errors = {
        layer.module: layer.expert_errors
        for layer in report.layers
        if layer.module.endswith(".experts") and layer.expert_errors
    }
    if errors:
        yield "<p>Relative L2 error of each expert's worst projection. A row is a layer, and a column an expert.</p>"
    yield _heat_map(errors, ".4f", "worst", max) if errors else "<p>This job rounded no experts.</p>"

    yield "<h2>Calibration coverage</h2>"
    if seen := report.calibration:
        given = f"{seen.tokens:,} from {escape(seen.text)} and {seen.generated_tokens:,} that the model wrote"
        yield f"<p>Tokens that each expert saw, of {given}.</p>"
        yield _heat_map(seen.expert_tokens, ",", "least", min)
    else:
        yield "<p>It was not calibrated.</p>"
    if report.sensitivity:
        yield "<h2>Sensitivity</h2><p>The KL from the source when one layer alone is quantized.</p>"
        yield _heat_map({module: [kl] for module, kl in report.sensitivity.items()}, ".5f", "KL", max)


def _table(rows: Sequence[Sequence[object]], heading: bool = True) -> str:
    def cell(value: object, is_header: bool) -> str:
        tag = "th" if is_header else 'td class="failed"' if value in ("FAILED", "NOT RUN") else "td"
        return f"<{tag}>{escape(str(value))}</{tag[:2]}>"

    lines = (
        "".join(cell(value, (at if heading else column) == 0) for column, value in enumerate(row))
        for at, row in enumerate(rows)
    )
    return '<div class="wide"><table>' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _heat_map(
    rows: Mapping[str, Sequence[float]], spec: str, word: str, extreme: Callable[[Sequence[float]], float]
) -> str:
    rows = {module: values for module, values in rows.items() if values}
    low, high = (pick((pick(values) for values in rows.values()), default=0) for pick in (min, max))
    lines = []
    for module, values in rows.items():
        label = escape(re.sub(r"^.*?(mtp\.)?layers\.(\d+).*", r"\1layer \2", module))
        cells = "".join(
            f'<i style="background:{_colour((value - low) / (high - low or 1))}" '
            f'title="{label}, {at}: {value:{spec}}"></i>'
            for at, value in enumerate(values)
        )
        lines.append(f"<span>{label}</span><div>{cells}</div><span>{word} {extreme(values):{spec}}</span>")
    return f'<p>{low:{spec}}<span class="key"></span>{high:{spec}}</p><div class="map">{"".join(lines)}</div>'


def _colour(share: float) -> str:
    share = share if 0 <= share <= 1 else 1.0
    return "#" + "".join(f"{round(low + (high - low) * share):02x}" for low, high in zip(_LOW, _HIGH, strict=True))
