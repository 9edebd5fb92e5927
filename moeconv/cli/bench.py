from dataclasses import asdict
from typing import Any

import click

from moeconv.cli import options
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table


@click.command()
@options.source
@click.option("--layer", type=int, help="By default the first with quantized experts.")
@click.option("--tokens", metavar="N,N,...", help="By default 1,16,128,1024,4096.")
@options.kernel("Time only this one.")
@click.option("-o", "--output", metavar="DIR", help="For the timings, the plot and the tuning cache.")
@options.device
@options.as_json
def bench(as_json: bool, **given: Any) -> None:
    """Time one of MODEL's MoE layers on each kernel that runs here."""
    from moeconv.evaluation.bench.api import bench

    with TerminalProgress() as progress:
        report = bench(**options.given(given), progress=progress)
    if as_json:
        say_json(asdict(report))
    else:
        say(f"{report.module} on {report.gpu}, microseconds per call")
        rows: list[tuple[object, ...]] = [
            ("Kernel", "Tactic", *(f"{count} tokens" for count in report.tokens), "Worst error")
        ]
        for each in report.timings:
            rows.append((each.kernel, each.tactic, *(f"{time:.0f}" for time in each.microseconds), f"{each.error:.4f}"))
        say_table(rows, indent="  ")
        say(f"Saved in {report.output}: {', '.join(report.files)}")
    if report.wrong:
        raise click.ClickException(f"Wrong output from {', '.join(report.wrong)}. Do not serve with it.")
