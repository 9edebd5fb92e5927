from collections import defaultdict

import click

from moeconv.cli import options
from moeconv.cli.terminal import say, say_json, say_table


@click.command()
@options.as_json
def recipes(as_json: bool) -> None:
    """List the preset recipes."""
    from moeconv.conversion.recipe import presets

    if as_json:
        say_json({name: {"description": each.description, **each.settings()} for name, each in presets().items()})
    else:
        say_table((name, recipe.description) for name, recipe in presets().items())


@click.command()
@options.device
@options.as_json
def kernels(device: str | None, as_json: bool) -> None:
    """Show FlashInfer's kernels, their limits, and which can run here."""
    from moeconv.kernels.listing import kernel_matrix

    rows = kernel_matrix(device)
    if as_json:
        return say_json(rows)
    table = [
        ("Id", "Back end", "Weights x inputs", "SM", "Clamp", "Bias", "Relu2", "Pads H, I to", "Runs here", "Tested")
    ]
    reasons = defaultdict(list)
    for row in rows:
        able = ("clamped-swiglu" in row["activations"], row["biases"], "relu2" in row["activations"])
        clamp, bias, relu2, here = ("yes" if each else "no" for each in (*able, not row["unavailable"]))
        types, archs = f"{row['weights']} x {row['inputs']}", " ".join(map(str, row["archs"]))
        multiples = f"{row['hidden_multiple']}, {row['intermediate_multiple']}"
        table.append((row["id"], row["backend"], types, archs, clamp, bias, relu2, multiples, here, row["tested"]))
        reasons[row["unavailable"]].append(row["id"])
    say_table(table)
    for reason, ids in reasons.items():
        if reason:
            say()
            say(f"{'None can' if len(ids) == len(rows) else ', '.join(ids) + ' cannot'} run here: {reason}.")
