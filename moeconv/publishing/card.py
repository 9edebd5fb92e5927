"""The model card: what was done and measured, above the source's own card."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from moeconv.evaluation_report import Evaluation
from moeconv.report import Check, Report, Support, compatibility_rows

_START, _END = "<!-- moeconv card -->", "<!-- end of moeconv card -->"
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


def model_card(source_card: str, facts: CardFacts) -> str:
    metadata, text = _split(source_card)
    metadata = {key: value for key, value in metadata.items() if key not in _NOT_INHERITED}
    tags = metadata["tags"] if isinstance(metadata.get("tags"), list) else []
    metadata["tags"] = list(dict.fromkeys([*map(str, tags), "moeconv", *facts.formats]))
    if facts.base_model:
        metadata |= {"base_model": facts.base_model, "base_model_relation": "quantized"}
    ours = "\n\n".join(_sections(facts))
    theirs = re.sub(f"{_START}.*?{_END}", "", text, flags=re.DOTALL).strip()
    front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    return f"---\n{front}---\n\n{_START}\n\n{ours}\n\n{'---' if theirs else ''}\n{_END}\n\n{theirs}\n"


def _split(card: str) -> tuple[dict[str, Any], str]:
    if match := re.match(r"\s*---[ \t]*\r?\n(.*?)\n---[ \t]*\r?(\n|$)", card, re.DOTALL):
        try:
            # Aliases can make a small text an enormous value.
            if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(match[1])):
                metadata = yaml.safe_load(match[1])
                return metadata if isinstance(metadata, dict) else {}, card[match.end() :]
        except (yaml.YAMLError, RecursionError, ValueError):
            pass  # it stays in the card as text, licence included
    return {}, card


def _sections(facts: CardFacts) -> Iterable[str]:
    report = facts.report
    origin = (
        f"[{_text(facts.base_model)}](https://huggingface.co/{facts.base_model})" if facts.base_model else "A model"
    )
    yield f"# {_text(facts.repo.partition('/')[2])}"
    yield f"{origin} in {_text(' and '.join(facts.formats) or 'bf16')}, {_text(facts.dialect or 'no')} dialect."
    if report:
        revision = f", from revision {_text(report.source.revision)}" if report.source.revision else ""
        yield f"Made with moeconv {_text(report.versions.get('moeconv', ''))}{revision}:"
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
    if facts.evaluation:
        yield "## Evaluation"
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
