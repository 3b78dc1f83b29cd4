"""Runs commands as a user would, in a process of their own."""

import os
import subprocess
import sys

TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


def python(*args, executable=sys.executable, cwd=None, timeout=300, **settings):
    """Run Python with `settings` added to the environment. SEQWEAVE_BACKEND is not inherited."""
    environment = os.environ | {"SEQWEAVE_BACKEND": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [executable, *map(str, args)],
        env=environment | {name: str(value) for name, value in settings.items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
