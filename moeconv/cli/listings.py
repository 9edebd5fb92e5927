"""The commands `recipes` and `kernels`, which list what moeconv has."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from moeconv.cli import options
from moeconv.cli.terminal import say, say_json, say_table

if TYPE_CHECKING:
    from moeconv.kernels.listing import ListedKernel

_KERNEL_COLUMNS = [
    "Id",
    "Name",
    "Weights x inputs",
    "SM",
    "Clamp",
    "Bias",
    "Relu2",
    "Pads H, I to",
    "Runs here",
    "Tested",
]


@click.command()
@options.as_json
def recipes(as_json: bool) -> None:
    """List the preset recipes."""
    from moeconv.conversion.recipe import presets

    if as_json:
        say_json({name: {"description": recipe.description, **recipe.settings()} for name, recipe in presets().items()})
    else:
        say_table((name, recipe.description) for name, recipe in presets().items())


@click.command()
@options.device
@options.as_json
def kernels(device: str | None, as_json: bool) -> None:
    """Show the fused kernels, their limits, and which can run here."""
    from moeconv.kernels.listing import list_kernels

    listed = list_kernels(device)
    if as_json:
        say_json([asdict(kernel) for kernel in listed])
    else:
        say_table([_KERNEL_COLUMNS, *map(_kernel_row, listed)])
        _say_why_unavailable(listed)


def _kernel_row(kernel: ListedKernel) -> list[str]:
    return [
        kernel.id,
        kernel.name,
        f"{kernel.weights} x {kernel.inputs}",
        " ".join(map(str, kernel.archs)),
        _yes_or_no("clamped-swiglu" in kernel.activations),
        _yes_or_no(kernel.biases),
        _yes_or_no("relu2" in kernel.activations),
        f"{kernel.hidden_multiple}, {kernel.intermediate_multiple}",
        _yes_or_no(kernel.unavailable is None),
        kernel.tested,
    ]


def _say_why_unavailable(listed: list[ListedKernel]) -> None:
    names_by_reason = defaultdict(list)
    for kernel in listed:
        if kernel.unavailable:
            names_by_reason[kernel.unavailable].append(kernel.name)
    for reason, names in names_by_reason.items():
        say()
        if len(names) == len(listed):
            say(f"None can run here: {reason}.")
        else:
            say(f"{', '.join(names)} cannot run here: {reason}.")


def _yes_or_no(condition: bool) -> str:
    return "yes" if condition else "no"
