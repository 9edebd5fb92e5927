"""The least that any converter does: import torch, read the source, and write and sync that many bytes."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CHUNK = 8 * 2**20


def floor(source, output, written_bytes):
    """Each thread has its own output file, since writes to one file queue."""
    chunks = []
    for path in sorted(source.glob("*.safetensors")):
        chunks += [(path, offset) for offset in range(0, path.stat().st_size, _CHUNK)]
    threads = min(len(os.sched_getaffinity(0)), 16)
    written_per_chunk = written_bytes // len(chunks)
    output.mkdir()

    def work(thread):
        start = thread * len(chunks) // threads
        stop = (thread + 1) * len(chunks) // threads
        buffer = memoryview(bytearray(_CHUNK))
        with (output / str(thread)).open("wb", buffering=0) as target:
            for path, offset in chunks[start:stop]:
                with path.open("rb", buffering=0) as file:
                    os.preadv(file.fileno(), [buffer], offset)
                target.write(buffer[:written_per_chunk])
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
