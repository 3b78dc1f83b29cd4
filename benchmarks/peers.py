"""Other libraries' sequence-parallel attention. `python -m benchmarks.peers` installs them."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import flash_stand_in
from benchmarks.cases import Case
from benchmarks.local import local_attention
from seqweave.check.ulysses import Attention

FOLDER = Path(__file__).parent / ".peers"


def _transposed(attend: Attention) -> Attention:
    """Between [B, s, H, D] and [B, H, s, D], either way."""
    return lambda *inputs: attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def _para_attn(group: dist.ProcessGroup, case: Case) -> Attention:
    from para_attn.para_attn_interface import ulysses_attn_func

    local = _transposed(local_attention(case))
    return _transposed(
        partial(ulysses_attn_func, mesh=group, attn_func=lambda q, k, v, **_: local(q, k, v))
    )


def _deepspeed(group: dist.ProcessGroup, case: Case) -> Attention:
    backend = dist.get_backend(group)
    os.environ["DS_ACCELERATOR"] = "cuda" if backend == "nccl" else "cpu"
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    # It would compile a shared-memory all-reduce, which attention does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    layer = DistributedAttention(local_attention(case), group, 2, 1)
    return lambda q, k, v: layer(q, k, v, 0)


def _yunchang(group: dist.ProcessGroup, case: Case) -> Attention:
    from yunchang import UlyssesAttention
    from yunchang.kernels import AttnType

    layer = UlyssesAttention(group, attn_type=AttnType.TORCH_MATH)
    local = local_attention(case)
    layer.attn_fn = lambda q, k, v, **_: local(q, k, v)
    return layer


def _torch_ring(group: dist.ProcessGroup, case: Case) -> Attention:
    from seqweave.check.ring import ring_attention

    balanced = case.causal and case.order == "zigzag"
    return lambda *qkv: ring_attention(*qkv, group, case.causal, balanced)


@cache
def _llama3_module() -> ModuleType:
    # The package's __init__ is not run: it imports names that transformers has dropped.
    spec = importlib.util.find_spec("ring_flash_attn")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    interface = "flash_attn.flash_attn_interface"
    sys.modules[interface] = flash_stand_in
    try:
        return importlib.import_module(f"{spec.name}.llama3_flash_attn_varlen")
    finally:
        del sys.modules[interface]  # No other library may take it for the real one.


def _llama3(group: dist.ProcessGroup, case: Case) -> Attention:
    module = _llama3_module()
    *documents, keys = module.llama3_flash_attn_prepare_cu_seqlens(
        torch.tensor(case.cu_seqlens), case.causal, group.rank(), group.size()
    )
    # One key head at a time lets it hide the most.
    options = {"heads_k_stride": 1, "local_k_slice": keys, "causal": case.causal, "group": group}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        inputs = (x.squeeze(0) for x in (q, k, v))
        return module.llama3_flash_attn_varlen_func(*inputs, *documents, **options)[None]

    return attend


def _needs_key_heads(case: Case, ranks: int) -> str | None:
    return "needs a key/value head for each rank" if case.kv_heads < ranks else None


def _needs_even_heads(case: Case, ranks: int) -> str | None:
    uneven = "needs heads that divide by the ranks" if case.kv_heads % ranks else None
    return _needs_key_heads(case, ranks) or uneven


def _needs_dense_mask(case: Case, ranks: int) -> str | None:
    if case.is_sparse:
        return "has no windows or documents"
    return "needs equal pieces" if case.order and case.tokens % (2 * ranks) else None


def _needs_documents(case: Case, ranks: int) -> str | None:
    return None if case.documents and not case.window else "is run on documents alone"


@dataclass(frozen=True)
class Peer:
    requirements: str  # the peer itself, then what it imports and we do not already have
    build: Callable[[dist.ProcessGroup, Case], Attention]
    obstacle: Callable[[Case, int], str | None] = _needs_even_heads
    takes_zigzag: bool = False  # Otherwise it gets the same problem with its shards in order.
    cpu_only: bool = False


PEERS = {
    "para-attn": Peer("para-attn==0.3.38", _para_attn),
    "deepspeed": Peer(
        "deepspeed==0.20.4 einops==0.8.2 hjson==3.1.0 msgpack==1.2.4 psutil==7.2.2 "
        "py-cpuinfo==9.0.0",
        _deepspeed,
        _needs_key_heads,
    ),
    "yunchang": Peer("yunchang==0.6.4", _yunchang),
    "torch ring": Peer("", _torch_ring, _needs_dense_mask, takes_zigzag=True),
    "ring-flash-attn llama3, CPU stand-in": Peer(
        "ring-flash-attn==0.1.8", _llama3, _needs_documents, cpu_only=True
    ),
}


def versions() -> dict[str, str]:
    """The installed peers, which this also makes importable."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    found: dict[str, str] = {}
    for name, peer in PEERS.items():
        project = peer.requirements.partition("==")[0] or "torch"
        for package in importlib.metadata.distributions(name=project):
            found.setdefault(name, package.version)
    return found


def refusal(name: str, case: Case, ranks: int, on_gpus: bool) -> str | None:
    """Why a peer cannot run a case. Asked first, since gloo aborts on mismatched sizes."""
    if name not in versions():
        return "not installed (python -m benchmarks.peers)"
    if on_gpus and PEERS[name].cpu_only:
        return "is given only CPU kernels here"
    if case.tokens % ranks:
        return "needs equal shards"
    return PEERS[name].obstacle(case, ranks)


def install() -> None:
    """Install each peer apart from the environment, and without pulling another torch."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", FOLDER]
    failed = [
        name
        for name, peer in PEERS.items()
        if peer.requirements
        and subprocess.run([*map(str, pip), *peer.requirements.split()]).returncode
    ]
    if failed:
        sys.exit(f"pip did not install {', '.join(failed)}; the benchmarks run without")


if __name__ == "__main__":
    install()
