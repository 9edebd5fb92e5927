from typing import TYPE_CHECKING, Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.summary import say_compatibility
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table, verdict_command
from moeconv.units import show_size

if TYPE_CHECKING:
    from moeconv.verification.api import Verification


@click.command()
@options.source
@click.option("--source", metavar="SRC", help="The model that it was made from, to compare every weight with.")
@options.source_revision
@click.option("--engine", metavar="vllm|sglang|trtllm|transformers", help="Judge by this engine alone.")
@click.option("--arch", metavar="sm80|sm89|sm90|sm100|sm120", help="Judge for this generation of GPU.")
@click.option("--tp", type=int, help="Judge at this tensor-parallel size. By default 1.")
@click.option("--headers-only", is_flag=True, help="Check the structure, and read or download no weights.")
@options.device
@options.as_json
def verify(as_json: bool, **given: Any) -> None:
    """Check that MODEL, from any tool, will load and answer properly.

    Exits 0 if it is sound, 1 on a fault, and 2 if it cannot be judged.
    """
    with verdict_command(), TerminalProgress() as progress:
        result = moeconv.verify(**options.given(given), progress=progress)
    if as_json:
        say_json(result.to_dict())
    else:
        say_verification(result)
    click.get_current_context().exit(0 if result.sound else 1)


def say_verification(result: "Verification") -> None:
    for each in result.findings:
        explanation = f"{each.detail} {each.effect} Remedy: {each.remedy}"
        more = f" and {each.count - 1:,} more" if each.count > 1 else ""
        say(f"{each.severity.upper()} {each.code}: {each.tensor}{more}. {explanation}")
    if result.findings:
        say()
    say_compatibility(result.compatibility)
    say_table(
        (f"{check.name.capitalize()} check", f"{'ran' if check.ran else 'NOT RUN'}: {check.detail}")
        for check in result.checks
    )
    faults = sum(each.severity == "fault" for each in result.findings)
    counts = f"faults: {faults}, warnings: {len(result.findings) - faults}"
    say(f"{result.model} is {'sound' if result.sound else 'FAULTY'} for {' and '.join(result.engines)} ({counts}).")


@click.command()
@options.source
@options.as_json
def inspect(as_json: bool, **given: Any) -> None:
    """Show MODEL's family, format and sizes, from its headers alone."""
    found = moeconv.inspect(**options.given(given))
    if as_json:
        return say_json(found.to_dict())
    say(found.model)
    rows = [
        ("Family", found.family),
        ("Format", ", ".join(found.formats) or "unquantized"),
        ("Dialect", found.dialect or "none"),
        ("Layers", f"{found.layers}, of which {found.moe_layers} have experts"),
        ("Experts", f"{found.experts} of {found.hidden_size} x {found.intermediate_size}, {found.top_k} per token"),
        ("Size", f"{show_size(found.bytes)} in {found.tensors:,} tensors; shards: {found.shards}"),
        ("Parameters", f"{found.parameters:,} at {found.bits_per_weight:.2f} bits per weight"),
    ]
    say_table(rows, indent="  ")
    say()
    parts = [
        (each.weights, each.format, f"{each.parameters:,}", show_size(each.bytes), f"{each.bits_per_weight:.2f}")
        for each in found.parts
    ]
    say_table([("Weights", "Format", "Parameters", "Size", "Bits"), *parts], indent="  ")
