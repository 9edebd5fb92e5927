"""The least that any converter does: import torch, read the source, and write and sync that many bytes."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CHUNK = 8 * 2**20


def floor(source, output, written_bytes):
    """Each thread has its own output file, since writes to one file queue."""
    chunks = [
        (path, at) for path in sorted(source.glob("*.safetensors")) for at in range(0, path.stat().st_size, _CHUNK)
    ]
    threads, share = min(len(os.sched_getaffinity(0)), 16), written_bytes // len(chunks)
    output.mkdir()

    def work(number):
        buffer = memoryview(bytearray(_CHUNK))
        with (output / str(number)).open("wb", buffering=0) as target:
            for path, at in chunks[number * len(chunks) // threads : (number + 1) * len(chunks) // threads]:
                with path.open("rb", buffering=0) as file:
                    os.preadv(file.fileno(), [buffer], at)
                target.write(buffer[:share])
            os.fsync(target.fileno())

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


if __name__ == "__main__":
    gc.set_threshold(200_000)  # as moeconv does
    import torch

    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")
    floor(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    gc.freeze()
