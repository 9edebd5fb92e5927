"""The commands `pack` and `unpack`."""

from typing import Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.summary import run_job


@click.command()
@options.source
@options.kernel("The kernel to pack for.", required=True)
@options.arch
@options.output
@options.device
@options.validate
def pack(as_json: bool, **flags: Any) -> None:
    """Write MODEL's experts as a FlashInfer kernel takes them."""
    run_job(moeconv.pack, as_json, flags)


@click.command()
@click.argument("model")
@options.revision
@options.output
@options.device
def unpack(as_json: bool, **flags: Any) -> None:
    """Restore a packed MODEL's original tensors and config."""
    run_job(moeconv.unpack, as_json, flags)
