"""Other libraries' sequence-parallel attention. `python -m benchmarks.peers` installs them."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from benchmarks.serial import sdpa

FOLDER = Path(__file__).parent / ".peers"
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [B, s, H, D]


def _para_attn(group: dist.ProcessGroup, causal: bool) -> Attention:
    from para_attn.para_attn_interface import ulysses_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return ulysses_attn_func(q, k, v, is_causal=causal, mesh=group).transpose(1, 2)

    return attend


def _deepspeed(group: dist.ProcessGroup, causal: bool) -> Attention:
    backend = dist.get_backend(group)
    os.environ["DS_ACCELERATOR"] = "cuda" if backend == "nccl" else "cpu"
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    # It would compile a shared-memory all-reduce, which attention does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    layer = DistributedAttention(partial(sdpa, causal=causal), group, 2, 1)
    return lambda q, k, v: layer(q, k, v, 0)


def _yunchang(group: dist.ProcessGroup, causal: bool) -> Attention:
    from yunchang import UlyssesAttention
    from yunchang.kernels import AttnType

    layer = UlyssesAttention(group, attn_type=AttnType.TORCH_MATH)
    layer.attn_fn = lambda q, k, v, **_: sdpa(q, k, v, causal)
    return layer


@dataclass(frozen=True)
class Peer:
    requirements: str  # the peer itself, then what it imports and we do not already have
    build: Callable[[dist.ProcessGroup, bool], Attention]
    uneven_heads: bool = False


PEERS = {
    "para-attn": Peer("para-attn==0.3.38", _para_attn),
    "deepspeed": Peer(
        "deepspeed==0.20.4 einops==0.8.2 hjson==3.1.0 msgpack==1.2.4 psutil==7.2.2 "
        "py-cpuinfo==9.0.0",
        _deepspeed,
        uneven_heads=True,
    ),
    "yunchang": Peer("yunchang==0.6.4", _yunchang),
}


def versions() -> dict[str, str]:
    """The installed peers, which this also makes importable."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    found: dict[str, str] = {}
    for name in PEERS:
        for package in importlib.metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return found


def refusal(name: str, tokens: int, kv_heads: int, ranks: int) -> str | None:
    """Why a peer cannot run a shape. Asked first, since gloo aborts on mismatched sizes."""
    if name not in versions():
        return "not installed (python -m benchmarks.peers)"
    if tokens % ranks:
        return "needs equal shards"
    if kv_heads < ranks:
        return "needs a key/value head for each rank"
    if kv_heads % ranks and not PEERS[name].uneven_heads:
        return "needs heads that divide by the ranks"
    return None


def install() -> None:
    """Install each peer apart from the environment, and without pulling another torch."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", FOLDER]
    failed = [
        name
        for name, peer in PEERS.items()
        if subprocess.run([*map(str, pip), *peer.requirements.split()]).returncode
    ]
    if failed:
        sys.exit(f"pip did not install {', '.join(failed)}; the benchmarks run without")


if __name__ == "__main__":
    install()
