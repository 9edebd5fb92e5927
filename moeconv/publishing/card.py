"""The model card: what was done and measured, above the source's own card."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moeconv.numerics.formats import all_formats
from moeconv.publishing.card_file import Card, Setting
from moeconv.report import Check, Evaluation, Report, Support, compatibility_rows

# These speak of the source's weights, or of what the source derives from.
_NOT_INHERITED = ("base_model", "base_model_relation", "model-index", "new_version")


@dataclass(frozen=True)
class CardFacts:
    repo: str
    base_model: str | None
    formats: list[str]
    dialect: str | None
    verification: list[Check]
    warnings: list[str]
    compatibility: list[Support]
    serve: dict[str, str]
    report: Report | None = None
    evaluation: Evaluation | None = None


def inherited_card(source: Card, base_model: str | None, formats: list[str]) -> Card:
    """All of the new card but moeconv's section."""
    settings = {key: setting for key, setting in source.settings.items() if key not in _NOT_INHERITED}
    if base_model:
        settings["base_model"] = Setting.of("base_model", base_model)
        settings["base_model_relation"] = Setting.of("base_model_relation", "quantized")
    tags = [tag for tag in source.tags if tag not in all_formats()]
    tags = list(dict.fromkeys([*tags, "moeconv", *formats]))
    return Card(settings, tags, source.comments, above=source.above, below=source.below)


def card_section(facts: CardFacts) -> str:
    return "\n\n".join(block for block in [*_sections(facts), "---"] if block)


def _sections(facts: CardFacts) -> Iterable[str]:
    report = facts.report
    origin = (
        f"[{_text(facts.base_model)}](https://huggingface.co/{facts.base_model})" if facts.base_model else "A model"
    )
    yield f"# {_text(facts.repo.partition('/')[2])}"
    yield f"{origin} in {_text(' and '.join(facts.formats) or 'bf16')}, {_text(facts.dialect or 'no')} dialect."
    if report:
        revision = f", from revision {_text(report.source.revision)}" if report.source.revision else ""
        yield f"Made with moeconv {_text(report.versions.get('moeconv', ''))}{revision} (local paths are shortened):"
        yield _code([report.command])
    if facts.serve:
        yield "## Serve"
        yield _code(facts.serve.values())
    rows, notes = compatibility_rows(facts.compatibility)
    yield "## Compatibility"
    yield _table(rows)
    yield _bullets([*notes, *facts.warnings])

    yield "## Checks"
    stages = [("conversion", report.checks if report else []), ("before upload", facts.verification)]
    checks = [
        (when, each.name, "ran" if each.ran else "not run", each.detail) for when, all_of in stages for each in all_of
    ]
    yield _table([("When", "Check", "Status", "Detail"), *checks])
    if report and (layers := [layer for layer in report.layers if layer.expert_errors]):
        yield "## Weight error"
        yield f"Relative L2 error against the source, with {_text(report.rounding or 'no')} rounding."
        errors = {
            name: [error for layer in layers if layer.format == name for error in layer.expert_errors]
            for name in facts.formats
        }
        figures = [(name, f"{sum(each) / len(each):.4f}", f"{max(each):.4f}") for name, each in errors.items() if each]
        yield _table([("Format", "Mean over experts", "Worst expert"), *figures])
        if report.input_scales:
            yield f"Input scales are {_text(report.input_scales)}."
    yield "## Evaluation"
    if facts.evaluation is None or not facts.evaluation.tables():
        yield "Not run: no evaluation is stored with these weights."
        return
    if not facts.evaluation.passed:
        yield "**This model FAILED its evaluation.**"
    yield from (_table(rows) for rows in facts.evaluation.tables())


def _text(value: object) -> str:
    """Shown as it is, whatever Markdown or HTML it holds."""
    return "".join(f"&#{ord(char)};" if char in "&<>[]`*|\\!#~$" else char for char in _one_line(value))


def _one_line(value: object) -> str:
    return "".join(char if char.isprintable() else " " for char in str(value))


def _code(lines: Iterable[str]) -> str:
    return "\n".join(f"    {_one_line(line).replace('<!--', '')}" for line in lines)


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _table(rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
