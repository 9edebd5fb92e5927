"""Writes down the command that does what a Python call does, for the report."""

import shlex
from pathlib import Path

_NEGATABLE = ("power_of_two_scales",)  # for these options, False is not the default


def command_line(name: str, model: str | Path, **options: object) -> str:
    """Return the command with one flag for each option that is set, in the order in which they are passed."""
    words = ["moeconv", name, str(model)]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if value is True:
            words.append(f"--{flag}")
        elif value is False:
            if key in _NEGATABLE:
                words.append(f"--no-{flag}")
        elif isinstance(value, list | tuple):
            for item in value:
                words += [f"--{flag}", str(item)]
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)
