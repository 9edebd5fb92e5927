"""Launches a conversion on two ranks, over loopback."""

import os
import socket
import subprocess
import sys


def two_ranks(source, output, launcher, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    job = ["-m", "moeconv", "quantize", source, "-o", output, *flags]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if launcher == "torchrun":
        commands = [
            (
                [
                    "-m",
                    "torch.distributed.run",
                    "--nproc-per-node",
                    "2",
                    "--master-addr",
                    "127.0.0.1",
                    "--master-port",
                    port,
                    *job,
                ],
                env,
            )
        ]
    else:  # nothing here kills the other rank for us
        commands = [
            (job, env | {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
            for rank in "01"
        ]
    running = [
        subprocess.Popen([sys.executable, *words], env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for words, env in commands
    ]
    try:
        return [(each.communicate(timeout=120)[0], each.returncode) for each in running]
    finally:
        for each in running:
            each.kill()
