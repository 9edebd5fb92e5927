"""Runs a job that writes a checkpoint, and prints how it went."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from moeconv.cli.options import without_unset
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table
from moeconv.report import Coverage, Report, Support, compatibility_rows, describe_kv_cache
from moeconv.units import show_size

Row = tuple[str, str]


def run_job(job: Callable[..., Report], as_json: bool, flags: dict[str, Any]) -> None:
    arguments = without_unset(flags)
    is_later_rank = os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ
    if flags.get("distributed") and is_later_rank:
        job(**arguments)  # Only the first rank prints.
        return
    with TerminalProgress() as progress:
        report = job(**arguments, progress=progress)
    if as_json:
        say_json(report.to_dict())
    else:
        summarize(report)


def summarize(report: Report) -> None:
    verb = "Would write" if report.dry_run else "Wrote"
    kind = ", ".join(filter(None, (report.format, report.dialect)))
    say(f"{verb} {report.output} ({kind})")

    rows = [*_size_rows(report), *_error_rows(report)]
    if report.calibration:
        rows.append(_calibration_row(report.calibration))
    if report.input_scales:
        rows.append(("Input scales", report.input_scales))
    if report.kv_cache:
        rows.append(("KV cache", describe_kv_cache(report.kv_cache, report.kv_cache_scales)))
    for check in report.checks:
        status = "passed" if check.ran else "NOT RUN"
        rows.append((f"{check.name.capitalize()} check", f"{status}: {check.detail}"))
    if report.faults:
        rows += [("FAULT in the source", fault) for fault in report.faults]
    else:
        rows += [("Serve" if index == 0 else "", command) for index, command in enumerate(report.serve.values())]
    if report.pushed:
        rows.append(("Pushed", report.pushed))
    say_table(rows, indent="  ")

    if report.compatibility:
        say()
        say_compatibility(report.compatibility)


def say_compatibility(table: list[Support]) -> None:
    if not table:
        return
    rows, lines = compatibility_rows(table)
    say_table(rows)
    for line in lines:
        say(f"  {line}")
    say()


def _size_rows(report: Report) -> list[Row]:
    rows = [("Size", f"{show_size(report.source.bytes)} -> {show_size(report.output_bytes)}")]
    for change in report.changes:
        sizes = f"{show_size(change.bytes_before)} -> {show_size(change.bytes_after)}"
        rows.append((change.weights.capitalize(), f"{change.matrices:,} matrices in {change.format}, {sizes}"))
    if report.free_bytes is not None:
        verdict = "enough" if report.free_bytes >= report.output_bytes else "NOT ENOUGH"
        rows.append(("Free disk", f"{show_size(report.free_bytes)}, {verdict}"))
    return rows


def _error_rows(report: Report) -> list[Row]:
    measured = [layer for layer in report.layers if layer.expert_errors]
    if not measured:
        return []
    worst = max(measured, key=lambda layer: max(layer.expert_errors))
    error = max(worst.expert_errors)
    place = worst.module
    if len(worst.expert_errors) > 1:
        place += f", expert {worst.expert_errors.index(error)}"
    rows = [("Worst error", f"{error:.4f} relative L2, in {place}")]
    if report.source.formats:
        fidelities = Counter(layer.fidelity for layer in measured)
        rows.append(("Fidelity", ", ".join(f"{name} in {count} modules" for name, count in fidelities.items())))
    return rows


def _calibration_row(coverage: Coverage) -> Row:
    counts = sorted(count for layer in coverage.expert_tokens.values() for count in layer)
    totals = f"{coverage.tokens:,} tokens of {coverage.text} and {coverage.generated_tokens:,} generated"
    return "Calibration", f"{totals}; per expert: least {counts[0]:,}, median {counts[len(counts) // 2]:,}"
