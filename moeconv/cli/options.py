"""Options that several commands share. The jobs check their values, so that Python callers get the same errors."""

from collections.abc import Callable
from typing import Any

import click

from moeconv.engines.registry import SERVING_ENGINES

Decorator = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    """Combine options into one decorator. The help lists them in this order."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


KERNEL_HELP = "Give a provider, or one kernel's name or id from `moeconv kernels`."

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
revision = click.option("--revision", help="A branch, tag or commit of a Hub model.")
source_revision = click.option("--source-revision", metavar="TEXT", help="A branch, tag or commit of SRC.")
family = click.option("--family", metavar="FILE", help="A TOML file that describes a model family.")
source = together(click.argument("model"), revision, family)
device = click.option("--device", metavar="cpu|cuda[:N]", help="By default a GPU, if there is one.")
dialect = together(
    click.option(
        "--dialect", metavar="native|modelopt|compressed-tensors|quark", help="The names and config to write."
    ),
    click.option("--engine", metavar="|".join(SERVING_ENGINES), help="Choose a dialect that this engine loads."),
)
kv_cache = click.option(
    "--kv-cache", metavar="fp8|bf16", help="Declare an FP8 KV cache, or drop the source's. By default that one is kept."
)
arch = click.option("--arch", metavar="sm90|sm100|sm120", help="The GPU architecture. By default this machine's.")
validate = click.option(
    "--validate",
    metavar="auto|kernel|weights",
    help="`kernel` refuses to go on without a fused kernel, and `weights` runs none. By default one runs if it can.",
)
include = click.option(
    "--include", metavar="GLOB", multiple=True, help="Also take the files that match this. May be given again."
)
force = click.option(
    "--force", is_flag=True, help="Push despite a failed evaluation, over the base model, or over edits to the card."
)
private = click.option("--private", is_flag=True, help="Make a new repository private.")
base_model = click.option("--base-model", metavar="HUB_ID", help="For the card, when the source was a folder.")
max_memory = click.option("--max-memory", metavar="SIZE", help="By default 1.5GB on a CPU, and 8GB on a GPU.")
text_size = together(
    click.option("--samples", type=int, help="How many sequences of text to use."),
    click.option("--sequence-length", type=int, help="Tokens in each. By default 512."),
    click.option("--trust-remote-code", is_flag=True, help="Let the model's own tokenizer code run."),
)
output = together(
    click.option("-o", "--output", metavar="DIR", help="By default a new folder here, named after the model."),
    click.option("--overwrite", is_flag=True, help="Replace moeconv's own earlier output in that folder."),
    click.option(
        "--max-shard-size",
        metavar="SIZE",
        help="Such as 200MB. By default a sixteenth of the output, from 150MB to 5GB.",
    ),
    include,
    max_memory,
    click.option("--dry-run", is_flag=True, help="Show what would be written, from the headers alone."),
    as_json,
)


def kernel(purpose: str, required: bool = False) -> Decorator:
    """Return the option `--kernel`, whose help begins with `purpose`."""
    return click.option(
        "--kernel", metavar="cutlass|trtllm|cutile|NAME", required=required, help=f"{purpose} {KERNEL_HELP}"
    )


def without_unset(flags: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that the user did not set, so that the defaults of the Python function apply."""
    return {name: value for name, value in flags.items() if value is not None}
