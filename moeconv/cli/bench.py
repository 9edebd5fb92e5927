"""The command `bench`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from moeconv.cli import options
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table

if TYPE_CHECKING:
    from moeconv.evaluation.bench.api import BenchReport


@click.command()
@options.source
@click.option("--layer", type=int, help="By default the first with quantized experts.")
@click.option("--tokens", metavar="N,N,...", help="By default 1,16,128,1024,4096.")
@options.kernel("Time only this one.")
@click.option("-o", "--output", metavar="DIR", help="For the timings, the plot and the tuning cache.")
@options.device
@options.as_json
def bench(as_json: bool, **flags: Any) -> None:
    """Time one of MODEL's MoE layers on each kernel that runs here."""
    from moeconv.evaluation.bench import api

    with TerminalProgress() as progress:
        report = api.bench(**options.without_unset(flags), progress=progress)
    if as_json:
        say_json(asdict(report))
    else:
        _say_timings(report)
    wrong = [f"{timing.name}'s {timing.tactic} tactic" for timing in report.timings if not timing.is_right]
    if wrong:
        raise click.ClickException(f"Wrong output from {', '.join(wrong)}. Do not serve with it.")


def _say_timings(report: BenchReport) -> None:
    say(f"{report.module} on {report.gpu}, microseconds per call")
    rows = [["Kernel", "Tactic", *(f"{count} tokens" for count in report.tokens), "Worst error"]]
    for timing in report.timings:
        times = [f"{microseconds:.0f}" for microseconds in timing.microseconds]
        rows.append([timing.name, timing.tactic, *times, f"{timing.error:.4f}"])
    say_table(rows, indent="  ")
    say(f"Saved in {report.output}: {', '.join(report.files)}")
