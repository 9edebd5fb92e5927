"""Kills a conversion at chosen writes, syncs and renames, in a fork, and then runs it again."""

import errno
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch

import moeconv
from moeconv.storage import journal


def convert(source, output):
    return moeconv.quantize(
        source, output, format="nvfp4", device="cpu", max_shard_size="500kB", max_memory="502MB", overwrite=False
    )


def with_fault(point, fault, *arguments):
    """Convert with a fault at call number `point`, and return the number of calls. `fault` is kill, or an errno."""
    calls = count(1)

    def faulty(real_call):
        def call(*positional, **options):
            if next(calls) == point:
                if fault != "kill":
                    raise OSError(getattr(errno, fault), fault)
                if real_call is pwrite:  # a torn write
                    real_call(positional[0], positional[1][: len(positional[1]) // 2], positional[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return real_call(*positional, **options)

        return call

    pwrite = os.pwrite
    for name in ("pwrite", "fsync", "rename", "unlink", "rmdir"):
        setattr(os, name, faulty(getattr(os, name)))
    try:
        convert(*arguments)
    except moeconv.MoeconvError:
        return 0
    return next(calls)


def in_fork(work):
    read, write = os.pipe()
    child = os.fork()
    if child == 0:
        os.write(write, str(work()).encode())
        os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with os.fdopen(read) as answer:
        return answer.read()


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def main(source, output, shares):
    torch.set_num_threads(1)
    journal._SECONDS_BETWEEN_FLUSHES = 0.002
    convert(source, output)
    clean = contents(output)
    output.rename(output.with_name("clean"))
    total = int(in_fork(lambda: with_fault(0, "kill", source, output)))
    for number, (fault, share) in enumerate(shares):
        output.rename(output.with_name(f"done-{number}"))
        # The last calls publish, and are tried one by one.
        point = total + share if share < 0 else int(share * total) + 1
        in_fork(lambda fault=fault, point=point: with_fault(point, fault, source, output))
        visible = {path.name: path.read_bytes() for path in output.glob("*") if path.is_file()}
        assert not list(output.rglob("config.json")) or visible == clean, (fault, point, "looks finished")
        convert(source, output)
        assert contents(output) == clean, (fault, point, "differs")
    print(len(shares))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
