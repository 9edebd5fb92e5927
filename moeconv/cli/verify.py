"""The commands `verify` and `inspect`."""

from typing import TYPE_CHECKING, Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.summary import say_compatibility
from moeconv.cli.terminal import TerminalProgress, say, say_json, say_table, verdict_command
from moeconv.engines.registry import ENGINES
from moeconv.report import describe_kv_cache
from moeconv.units import show_size

if TYPE_CHECKING:
    from moeconv.verification.api import Verification


@click.command()
@options.source
@click.option("--source", metavar="SRC", help="The model that it was made from, to compare every weight with.")
@options.source_revision
@click.option("--engine", metavar="|".join(ENGINES), help="Verify for this engine alone.")
@click.option("--arch", metavar="sm80|sm89|sm90|sm100|sm120", help="Verify for this generation of GPU.")
@click.option("--tp", type=int, help="Verify at this tensor-parallel size. By default 1.")
@click.option("--headers-only", is_flag=True, help="Check the structure, and read or download no weights.")
@options.device
@options.as_json
def verify(as_json: bool, **flags: Any) -> None:
    """Check that MODEL, from any tool, will load and answer properly.

    Exits 0 if no fault is found, 1 on a fault, and 2 if it cannot be judged.
    """
    with verdict_command(), TerminalProgress() as progress:
        result = moeconv.verify(**options.without_unset(flags), progress=progress)
    if as_json:
        say_json(result.to_dict())
    else:
        say_verification(result)
    click.get_current_context().exit(0 if result.sound else 1)


def say_verification(result: "Verification") -> None:
    for finding in result.findings:
        subject = finding.tensor
        if finding.count > 1:
            subject += f" and {finding.count - 1:,} more"
        explanation = f"{finding.detail} {finding.effect} Remedy: {finding.remedy}"
        say(f"{finding.severity.upper()} {finding.code}: {subject}. {explanation}")
    if result.findings:
        say()
    say_compatibility(result.compatibility)
    say_table(
        (f"{check.name.capitalize()} check", f"{'ran' if check.ran else 'NOT RUN'}: {check.detail}")
        for check in result.checks
    )
    say(_verdict(result))


def _verdict(result: "Verification") -> str:
    faults = [finding for finding in result.findings if finding.severity == "fault"]
    counts = f"faults: {len(faults)}, warnings: {len(result.findings) - len(faults)}"
    if not result.sound:
        return f"{result.model} is FAULTY for {' and '.join(result.engines)} ({counts})."
    if not result.unknown:
        return f"{result.model} is sound for {' and '.join(result.engines)} ({counts})."

    verdict = f"No fault was found in {result.model} ({counts})."
    known = [engine for engine in result.engines if engine not in result.unknown]
    if known:
        verdict += f" It is sound for {' and '.join(known)}."
    return f"{verdict} It is unknown whether {' or '.join(result.unknown)} loads it: moeconv has no rule for that."


@click.command()
@options.source
@options.as_json
def inspect(as_json: bool, **flags: Any) -> None:
    """Show MODEL's family, format and sizes, from its headers alone."""
    inspection = moeconv.inspect(**options.without_unset(flags))
    if as_json:
        say_json(inspection.to_dict())
        return
    say(inspection.model)
    expert_shape = f"{inspection.hidden_size} x {inspection.intermediate_size}"
    rows = [
        ("Family", inspection.family),
        ("Format", ", ".join(inspection.formats) or "unquantized"),
        ("Dialect", inspection.dialect or "none"),
        ("Layers", f"{inspection.layers}, of which {inspection.moe_layers} have experts"),
        ("Experts", f"{inspection.experts} of {expert_shape}, {inspection.top_k or 'an unknown number'} per token"),
        ("Size", f"{show_size(inspection.bytes)} in {inspection.tensors:,} tensors; shards: {inspection.shards}"),
        ("Parameters", f"{inspection.parameters:,} at {inspection.bits_per_weight:.2f} bits per weight"),
    ]
    if inspection.kv_cache:
        rows.append(("KV cache", describe_kv_cache(inspection.kv_cache, inspection.kv_cache_scales)))
    say_table(rows, indent="  ")
    say()
    parts = [
        (part.weights, part.format, f"{part.parameters:,}", show_size(part.bytes), f"{part.bits_per_weight:.2f}")
        for part in inspection.parts
    ]
    say_table([("Weights", "Format", "Parameters", "Size", "Bits"), *parts], indent="  ")
