"""A GPU's time for a recurrent layer as a middle rank of 8, beside its kernel's on the same tokens.

    python -m benchmarks.recurrent

It takes flash-linear-attention's and Mamba 2's kernels where they are installed. Mamba 1's row has
no kernel: it is the two passes that seqweave adds. Transfers are copies, as in `one_rank`.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

import seqweave as sw
from benchmarks.kernels import seconds
from benchmarks.memory import peak_bytes
from benchmarks.one_rank import RANKS, playing

ROWS, DOCUMENT = 16384, 250
Layer = tuple[Callable[..., sw.recurrent.Summary], list[Tensor]]


def _draw(*shape: int) -> Tensor:
    return torch.randn(1, ROWS, *shape, device="cuda", dtype=torch.bfloat16)


def _delta_rule() -> Layer:
    """As in Qwen3.5."""
    kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    v, q, k = (_draw(32, 128) for _ in range(3))
    rule = partial(sw.recurrent.delta_rule, partial(kernel, use_qk_l2norm_in_kernel=True))
    return rule, [v, q, k, -F.softplus(_draw(32).float() - 4), _draw(32).sigmoid()]


def _mamba2() -> Layer:
    """As in Nemotron-H 8B."""
    kernel = import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    rule = partial(sw.recurrent.mamba2, partial(kernel, chunk_size=128), -torch.ones(128).cuda())
    return rule, [_draw(128, 64), F.softplus(_draw(128).float() - 4), _draw(8, 128), _draw(8, 128)]


def _mamba1() -> Layer:
    """As in Jamba."""
    A = (-torch.rand(8192, 16, device="cuda") - 0.1).requires_grad_()
    x, dt = (_draw(8192).mT.contiguous().mT for _ in range(2))
    rule = partial(sw.recurrent.mamba1, lambda x, *_: x, A)
    return rule, [x, F.softplus(dt.float() - 4), _draw(16), _draw(16)]


LAYERS = {"delta-rule": _delta_rule, "mamba2": _mamba2, "mamba1": _mamba1}


def rows(name: str, training: bool) -> Iterator[str]:
    device, (recurrence, inputs) = torch.device("cuda"), LAYERS[name]()
    inputs = [x.requires_grad_(training) for x in inputs]
    grad = torch.randn_like(inputs[0])

    def step(group: object, edges: list[int] | None) -> None:
        with torch.set_grad_enabled(training):
            out = sw.scan(recurrence, inputs, group, cu_seqlens=edges, check=False)
        if training:
            torch.autograd.grad(out, inputs, grad, allow_unused=True)

    alone = seconds(partial(step, None, None), device)
    with playing(RANKS // 2, device, torch.float32) as group:
        for edges in None, [*range(0, RANKS * ROWS, DOCUMENT), RANKS * ROWS]:
            ours = seconds(partial(step, group, edges), device)
            peak = peak_bytes(partial(step, group, edges), device) / 2**30
            what = "one document" if edges is None else f"documents of {DOCUMENT}"
            yield f"{name:12}{what:18}{alone * 1e3:8.2f}{ours * 1e3:10.2f}{peak:10.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=LAYERS, default=list(LAYERS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    for training in False, True:
        print(f"{'both passes' if training else 'forward':30}   alone  seqweave  peak GiB")
        for name in args.only:
            try:
                print(*rows(name, training), sep="\n", flush=True)
            except (ImportError, RuntimeError) as error:  # fla refuses some releases of Triton.
                print(f"{name:12}cannot run: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
