"""Runs a job that writes a checkpoint, and prints how it went."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from moeconv.cli.options import given
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table
from moeconv.report import Report, Support, compatibility_rows
from moeconv.units import show_size


def run_job(job: Callable[..., Report], as_json: bool, options: dict[str, Any]) -> None:
    if options.get("distributed") and os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ:
        job(**given(options))  # the first rank speaks for all
        return
    with TerminalProgress() as progress:
        report = job(**given(options), progress=progress)
    if as_json:
        say_json(report.to_dict())
    else:
        summarize(report)


def summarize(report: Report) -> None:
    kind = ", ".join(filter(None, (report.format, report.dialect)))
    say(f"{'Would write' if report.dry_run else 'Wrote'} {report.output} ({kind})")
    rows = [("Size", f"{show_size(report.source.bytes)} -> {show_size(report.output_bytes)}")]
    for change in report.changes:
        sizes = f"{show_size(change.bytes_before)} -> {show_size(change.bytes_after)}"
        rows.append((change.weights.capitalize(), f"{change.matrices:,} matrices in {change.format}, {sizes}"))
    if report.free_bytes is not None:
        verdict = "enough" if report.free_bytes >= report.output_bytes else "NOT ENOUGH"
        rows.append(("Free disk", f"{show_size(report.free_bytes)}, {verdict}"))
    if measured := [layer for layer in report.layers if layer.expert_errors]:
        worst = max(measured, key=lambda layer: max(layer.expert_errors))
        error = max(worst.expert_errors)
        expert = f", expert {worst.expert_errors.index(error)}" if len(worst.expert_errors) > 1 else ""
        rows.append(("Worst error", f"{error:.4f} relative L2, in {worst.module}{expert}"))
        if report.source.formats:
            kinds = Counter(layer.fidelity for layer in measured)
            rows.append(("Fidelity", ", ".join(f"{name} in {count} modules" for name, count in kinds.items())))
    if seen := report.calibration:
        counts = sorted(count for layer in seen.expert_tokens.values() for count in layer)
        spread = f"per expert: least {counts[0]:,}, median {counts[len(counts) // 2]:,}"
        rows.append(
            ("Calibration", f"{seen.tokens:,} tokens of {seen.text} and {seen.generated_tokens:,} generated; {spread}")
        )
    if report.input_scales:
        rows.append(("Input scales", report.input_scales))
    rows += [
        (f"{check.name.capitalize()} check", f"{'passed' if check.ran else 'NOT RUN'}: {check.detail}")
        for check in report.checks
    ]
    if report.faults:
        rows += [("FAULT in the source", fault) for fault in report.faults]
    else:
        rows += [("Serve" if at == 0 else "", command) for at, command in enumerate(report.serve.values())]
    if report.pushed:
        rows.append(("Pushed", report.pushed))
    say_table(rows, indent="  ")
    if report.compatibility:
        say()
        say_compatibility(report.compatibility)


def say_compatibility(table: list[Support]) -> None:
    if table:
        rows, notes = compatibility_rows(table)
        say_table(rows)
        for note in notes:
            say(f"  {note}")
        say()
