"""The command line. Commands import their jobs only when they run, so `--help` needs no torch."""

import ctypes
import gc
import sys
from typing import Any

import click

from moeconv.cli.bench import bench
from moeconv.cli.conversion import convert, dequantize
from moeconv.cli.evaluation import evaluate, report
from moeconv.cli.listings import kernels, recipes
from moeconv.cli.packing import pack, unpack
from moeconv.cli.push import push
from moeconv.cli.quantize import quantize
from moeconv.cli.terminal import printable
from moeconv.cli.verify import inspect, verify
from moeconv.errors import MoeconvError
from moeconv.version import __version__

# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. Freed buffers are then reused, not faulted in anew for every group.
_MALLOC_OPTIONS = {-1: 256 * 2**20, -3: 32 * 2**20}


class _Commands(click.Group):
    """Prints a `MoeconvError` as one line, and lists the commands in the order in which people use them."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except MoeconvError as error:
            raise click.ClickException(printable(str(error))) from error

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        quantize,
        verify,
        evaluate,
        report,
        inspect,
        push,
        convert,
        dequantize,
        recipes,
        pack,
        unpack,
        kernels,
        bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="moeconv")
def main() -> None:
    """Quantize Mixture-of-Experts checkpoints, and check them with the fused GPU kernel before writing."""


def run() -> None:
    """Run the command line as a process of its own. It tunes Python and the allocator, which a library must not."""
    gc.set_threshold(200_000)  # Importing torch makes millions of objects, and collecting among them takes seconds.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # macOS and musl have none.
    if mallopt:
        for option, size in _MALLOC_OPTIONS.items():
            mallopt(option, size)
    try:
        main(prog_name="moeconv")
    finally:
        # This spares a last collection at the exit. Triton would then list its uncollected objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
