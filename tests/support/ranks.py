"""Launches a conversion on two ranks, over loopback."""

import os
import socket
import subprocess
import sys


def two_ranks(source, output, launcher, *flags):
    """Run `moeconv quantize`, and return the output and the exit status of each process that was started here.

    The launcher "torchrun" is one process. Any other name starts the two ranks directly, so that nothing kills one of
    them when the other fails.
    """
    port = free_port()
    job = ["-m", "moeconv", "quantize", source, "-o", output, *flags]
    if launcher == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
        processes = [start([*torchrun, "--master-addr", "127.0.0.1", "--master-port", port, *job])]
    else:
        processes = [start(job, RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port) for rank in "01"]
    try:
        return [(process.communicate(timeout=120)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start(arguments, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
