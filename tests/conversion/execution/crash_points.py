"""Kills a conversion at each of the given writes, syncs and renames, in a fork, and then runs it again."""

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
    """Returns how many calls were made. `fault` is kill, or the errno to raise."""
    calls = count(1)

    def faulty(sound):
        def call(*given, **options):
            if next(calls) == point:
                if fault != "kill":
                    raise OSError(getattr(errno, fault), fault)
                if sound is pwrite:  # a torn write
                    sound(given[0], given[1][: len(given[1]) // 2], given[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return sound(*given, **options)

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
    if not (child := os.fork()):
        os.write(write, str(work()).encode())
        os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with os.fdopen(read) as answer:
        return answer.read()


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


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
        visible = (
            {name: data for name, data in contents(output).items() if data is not False} if output.exists() else {}
        )
        assert not list(output.rglob("config.json")) or visible == clean, (fault, point, "looks finished")
        convert(source, output)
        assert contents(output) == clean, (fault, point, "differs")
    print(len(shares))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
