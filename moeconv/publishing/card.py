"""The model card: what was done and measured, above the source's own card."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moeconv.numerics.formats import all_formats
from moeconv.publishing.card_file import Card, Setting
from moeconv.report import MIN_TOKENS, Check, Evaluation, Report, Support, compatibility_rows, is_inconclusive

# These speak of the source's weights, or of what the source derives from.
_NOT_INHERITED = ("base_model", "base_model_relation", "model-index", "new_version")


@dataclass(frozen=True)
class CardFacts:
    """What the card says about a model. Local paths have already been shortened."""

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
    kv_cache: str | None = None  # in words, if the model declares a quantized one


def inherited_card(source: Card, base_model: str | None, formats: list[str]) -> Card:
    """Return the new card without moeconv's section: the source's text, with its metadata brought up to date."""
    settings = {key: setting for key, setting in source.settings.items() if key not in _NOT_INHERITED}
    if base_model:
        settings["base_model"] = Setting.of("base_model", base_model)
        settings["base_model_relation"] = Setting.of("base_model_relation", "quantized")
    tags = [tag for tag in source.tags if tag not in all_formats()]
    tags = list(dict.fromkeys([*tags, "moeconv", *formats]))
    return Card(settings, tags, source.comments, above=source.above, below=source.below)


def card_section(facts: CardFacts) -> str:
    """Return moeconv's section of the card, as Markdown."""
    blocks = [
        *_introduction(facts),
        *_serving(facts),
        *_checks(facts),
        *_weight_errors(facts),
        *_evaluation(facts.evaluation),
        "---",
    ]
    return "\n\n".join(block for block in blocks if block)


def _introduction(facts: CardFacts) -> Iterable[str]:
    origin = "A model"
    if facts.base_model:
        origin = f"[{_text(facts.base_model)}](https://huggingface.co/{facts.base_model})"
    formats = " and ".join(facts.formats) or "bf16"
    yield f"# {_text(facts.repo.partition('/')[2])}"
    yield f"{origin} in {_text(formats)}, {_text(facts.dialect or 'no')} dialect."
    if facts.kv_cache:
        yield f"Its KV cache is {_text(facts.kv_cache)}."
    report = facts.report
    if report:
        revision = f", from revision {_text(report.source.revision)}" if report.source.revision else ""
        yield f"Made with moeconv {_text(report.versions.get('moeconv', ''))}{revision} (local paths are shortened):"
        yield _code([report.command])


def _serving(facts: CardFacts) -> Iterable[str]:
    if facts.serve:
        yield "## Serve"
        yield _code(facts.serve.values())
    rows, lines = compatibility_rows(facts.compatibility)
    yield "## Compatibility"
    yield _table(rows)
    yield _bullets([*lines, *facts.warnings])


def _checks(facts: CardFacts) -> Iterable[str]:
    conversion_checks = facts.report.checks if facts.report else []
    rows = [("When", "Check", "Status", "Detail")]
    for when, checks in (("conversion", conversion_checks), ("before upload", facts.verification)):
        rows += [(when, check.name, "ran" if check.ran else "not run", check.detail) for check in checks]
    yield "## Checks"
    yield _table(rows)


def _weight_errors(facts: CardFacts) -> Iterable[str]:
    report = facts.report
    if report is None or not any(layer.expert_errors for layer in report.layers):
        return
    rows = [("Format", "Mean over experts", "Worst expert")]
    for name in facts.formats:
        errors = [error for layer in report.layers if layer.format == name for error in layer.expert_errors]
        if errors:
            rows.append((name, f"{sum(errors) / len(errors):.4f}", f"{max(errors):.4f}"))
    yield "## Weight error"
    yield f"Relative L2 error against the source, with {_text(report.rounding or 'no')} rounding."
    yield _table(rows)
    if report.input_scales:
        yield f"Input scales are {_text(report.input_scales)}."


def _evaluation(evaluation: Evaluation | None) -> Iterable[str]:
    yield "## Evaluation"
    if evaluation is None or not evaluation.tables():
        yield "Not run: no evaluation is stored with these weights."
        return
    if not evaluation.passed:
        yield "**This model FAILED its evaluation.**"
    if any(is_inconclusive(result) for result in evaluation.texts):
        yield f"**A result on fewer than {MIN_TOKENS} tokens gives no verdict.**"
    for rows in evaluation.tables():
        yield _table(rows)


def _text(value: object) -> str:
    """Escape the value, so that it is shown as it is, whatever Markdown or HTML it holds."""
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
