"""The commands `eval` and `report`."""

from typing import Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table, verdict_command


@click.command("eval")
@options.source
@click.option("--source", metavar="SRC", help="The model that it was made from.")
@options.source_revision
@click.option("--text", metavar="FILE", multiple=True, help="Text to compare predictions on. May be given again.")
@options.text_size
@click.option("--max-kl", type=float, help="Fail above this. By default the format's own limit.")
@click.option("--weights-only", is_flag=True, help="Do not simulate quantized activations or a quantized KV cache.")
@click.option(
    "--kernel",
    metavar="auto|cutlass|trtllm|cutile|NAME",
    help=f"Run the experts through this fused kernel, on a GPU. {options.KERNEL_HELP}",
)
@click.option(
    "--tasks", metavar="TASK,...", help="lm-eval tasks: names, YAML files, or NAME=FILE for local JSON lines."
)
@click.option("--limit", type=int, help="Samples of each task.")
@click.option("--num-fewshot", type=int, help="Examples in each prompt. By default the task's.")
@click.option("--reference", metavar="TASK=SCORE,...", help="Known scores out of 100, instead of running the source.")
@click.option("--server", metavar="URL", help="Put the tasks to this OpenAI-compatible server.")
@click.option("--served-model", metavar="NAME", help="The model's name there. By default MODEL.")
@options.device
@options.as_json
def evaluate(as_json: bool, **flags: Any) -> None:
    """Measure a quantized MODEL against its source.

    Exits 0 if it passes, 1 if it fails, and 2 if it cannot be judged.
    """
    with verdict_command(), TerminalProgress() as progress:
        result = moeconv.evaluate(**options.without_unset(flags), progress=progress)
    if as_json:
        say_json(result.to_dict())
    else:
        for rows in result.tables():
            say_table(zip(*rows, strict=True))  # The tables are wide, so each result becomes a column.
            say()
        verdict = "passed" if result.passed else "FAILED"
        say(f"{flags['model']} {verdict}.")
    click.get_current_context().exit(0 if result.passed else 1)


@click.command()
@click.argument("model")
@options.revision
@click.option("-o", "--output", metavar="FILE", help="By default moeconv-report.html in MODEL's folder.")
def report(**flags: Any) -> None:
    """Write MODEL's errors, checks and evaluation as one HTML page."""
    from moeconv.publishing.report_page import write_report_page

    path = write_report_page(**options.without_unset(flags))
    say(f"Wrote {path}")
