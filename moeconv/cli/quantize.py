"""The command `quantize`."""

from typing import Any

import click

import moeconv
from moeconv.cli import options
from moeconv.cli.summary import run_job
from moeconv.numerics.formats import target_formats

_GROUP_FORMAT = "FORMAT|same|bf16"


@click.command()
@options.source
@click.option("--format", metavar="FORMAT", help=f"Of the routed experts: {', '.join(target_formats())}.")
@click.option(
    "--group-size", type=int, metavar="32|64|128", help="For int4: the weights under one scale. By default 32."
)
@click.option("--attention", metavar=_GROUP_FORMAT, help="The format of attention's projections.")
@click.option("--shared-experts", metavar=_GROUP_FORMAT, help="The format of the shared experts.")
@click.option("--dense", metavar=_GROUP_FORMAT, help="The format of the MLPs in layers without experts.")
@click.option(
    "--recipe", metavar="NAME|FILE", help="A preset from `moeconv recipes`, or a TOML file. Flags override it."
)
@options.dialect
@click.option(
    "--rounding",
    metavar="absmax|search|weighted|gptq",
    help="By default the format's best: `gptq` with --calibration, else `search` or `absmax`.",
)
@click.option(
    "--calibration", metavar="FILE|DATASET", help="Plain text, JSONL, or a Hub data set as owner/name[:config[:split]]."
)
@options.text_size
@click.option("--generated-samples", type=int, help="Sequences that the model writes itself, to vary the text.")
@click.option(
    "--target-bits", type=float, help="Keep the most sensitive layers wider, within these bits per expert weight."
)
@click.option(
    "--power-of-two-scales/--no-power-of-two-scales",
    default=None,
    help="For fp8-block: scales that DeepGEMM does not round again. They are the default.",
)
@options.kv_cache
@options.output
@click.option(
    "--keep-source/--no-keep-source", default=None, help="Whether shards fetched from the Hub stay in its cache."
)
@options.device
@click.option("--backend", metavar="cpu|triton|torch|modelopt", help="By default the fastest on the device.")
@options.validate
@options.kernel("The kernel for the kernel check.")
@options.arch
@click.option("--packed", is_flag=True, help="Write that kernel's bytes, which no engine loads.")
@click.option("--push", metavar="REPO_ID", help="Then verify the result, and upload it to the Hub.")
@options.private
@options.base_model
@options.force
def quantize(as_json: bool, **flags: Any) -> None:
    """Quantize MODEL, a folder or a Hub id."""
    run_job(moeconv.quantize, as_json, flags | {"distributed": True})
