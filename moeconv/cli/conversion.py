"""The commands `convert` and `dequantize`."""

from typing import Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.summary import run_job


@click.command()
@options.source
@options.dialect
@options.kv_cache
@options.output
def convert(as_json: bool, **flags: Any) -> None:
    """Move a quantized MODEL to another dialect, without touching a code."""
    run_job(moeconv.convert, as_json, flags)


@click.command()
@options.source
@options.output
@options.device
def dequantize(as_json: bool, **flags: Any) -> None:
    """Decode a quantized MODEL to BF16, in its family's original layout."""
    run_job(moeconv.dequantize, as_json, flags)
