"""Times the kernels that could take a kind of call, on a sample, and keeps the fastest.

Each rank decides alone, since the kernel changes no message. The first such call decides for good,
so a checkpoint's rerun saves the same tensors as its forward.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqweave.attention.call import Context, PlannedCall, prepare
from seqweave.attention.flex.kernel import FLEX
from seqweave.attention.kernel_choice import installed_kernel
from seqweave.attention.kernels.base import Kernel
from seqweave.attention.kernels.sdpa import MATH, default_kernel
from seqweave.attention.kinds import Kind
from seqweave.attention.options import Inputs, Options
from seqweave.attention.passes import run_backward, run_forward
from seqweave.attention.probe import seconds_of
from seqweave.randomness import is_capturing
from seqweave.tensors import at_least_fp32
from seqweave.torch_private import keep_busy, without_dispatch_modes

SAMPLE_SIZE = 2**24  # elements of q
_MOST_GROUPED = 8  # query heads for each key head
_GAIN = 1.05  # for which torch's own choice is left
_TOLERANCE = 0.03  # in norm. Two kernels in bf16 differ by a tenth of that.
_HEAD_START = 10**7  # cycles, in which the host gets ahead of the device, as it is in a model


class Race(NamedTuple):
    winner: Kernel
    results: dict[str, float | str]  # by kernel: its seconds, or why it is out

    def described(self) -> str:
        return ", ".join(
            f"{name} is out ({x})" if isinstance(x, str) else f"{name} {x * 1e3:.2f} ms"
            for name, x in self.results.items()
        )


RACES: dict[tuple[Kind, Kernel], Race] = {}  # with torch's choice


def on_fastest_kernel(call: PlannedCall) -> tuple[PlannedCall, Race | None]:
    if (kind := call.recipe.kind) is None:
        return call, None
    if (race := RACES.get((kind, call.kernel))) is None:
        if is_capturing():
            return call, None
        # A checkpoint must record nothing that its rerun will not do.
        with (
            without_dispatch_modes(),
            torch.no_grad(),
            saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            race = RACES[kind, call.kernel] = _race(kind, call.kernel)
    return call if race.winner is call.kernel else call.on(race.winner), race


def _rivals(kind: Kind, usual: Kernel) -> Iterator[Kernel]:
    if kind.pattern == "dense" and kind.softcap is None:
        needs = frozenset(["backward"] * kind.training)
        for first in SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION:
            with sdpa_kernel([first, SDPBackend.FLASH_ATTENTION], set_priority=True):
                kernel = default_kernel(
                    kind.device, kind.dtype, kind.widths, kind.reach, True, False, needs
                )
            yield usual if kernel is MATH else kernel
    yield from filter(None, map(installed_kernel, ("flash2", "flash3", "flash4")))
    # It compiles for many seconds, and gains on a fused kernel only where it skips blocks.
    if not kind.is_long and (kind.pattern != "dense" or usual is MATH):
        yield FLEX


def _race(kind: Kind, usual: Kernel) -> Race:
    kernels = list(dict.fromkeys([usual, *_rivals(kind, usual)]))
    results: dict[str, float | str] = {}
    if len(kernels) == 1:
        return Race(usual, results)
    try:
        sample = _Sample(kind)
        expected = sample.run(usual)
    except torch.OutOfMemoryError:
        return Race(usual, {"every other": "no memory was free for a sample"})
    times = {}
    for kernel in kernels:
        try:
            _compare(kernel, sample.run(kernel), expected)
            runs = partial(keep_busy, kind.device, _HEAD_START), partial(sample.run, kernel)
            results[kernel.name] = times[kernel] = seconds_of(runs, None, kind.device)[1]
        except Exception as error:  # It may not know this GPU, or find no compiler.
            results[kernel.name] = f"{type(error).__name__}: {error}".splitlines()[0]
    best = min(times, key=times.__getitem__, default=usual)
    is_faster = usual in times and times[best] * _GAIN < times[usual]
    return Race(best if is_faster else usual, results)


def _compare(kernel: Kernel, got: list[Tensor], expected: list[Tensor]) -> None:
    norm = partial(torch.linalg.vector_norm, dtype=at_least_fp32(got[0].dtype))
    for ours, theirs in zip(got, expected, strict=True):
        if ~(norm(ours - theirs) <= _TOLERANCE * norm(theirs)):  # NaN too
            message = f"kernel {kernel.name!r} gives other values than torch's, and is not used"
            warnings.warn(message, stacklevel=1)
            raise ValueError("its values are wrong")


class _Sample:
    def __init__(self, kind: Kind) -> None:
        grouped, reach = min(kind.group_size, _MOST_GROUPED), kind.reach
        rows = SAMPLE_SIZE // max(kind.widths)
        key_heads = max(2, rows // (2 * reach * grouped)) if kind.pattern == "dense" else 2
        heads = key_heads * grouped
        tokens = max(2 * reach, rows // heads) + 8  # Real lengths fill no whole blocks.
        generator = torch.Generator(kind.device).manual_seed(0)
        draw = partial(torch.randn, generator=generator, device=kind.device, dtype=kind.dtype)
        q = draw(1, tokens, heads, kind.widths[0])
        k, v = (draw(1, tokens, key_heads, width) for width in kind.widths)
        self._grad = draw(1, tokens, heads, kind.widths[1]) if kind.training else None
        self._inputs = Inputs[Tensor, Tensor | None]._make([q, k, v, *[None] * 6])
        self._context = Context(kind.dtype, False, Inputs._make([kind.training] * 3 + [False] * 6))
        edges = [*range(0, tokens, reach * (1 + kind.is_causal) * 3 // 5 + 1), tokens]
        pairs = zip([0, *edges], edges, edges[1:], strict=False)
        self._options = Options(
            kind.is_causal,
            window=(reach // 2, reach // 2) if kind.pattern == "window" else None,
            cu_seqlens=edges if kind.pattern == "documents" else None,
            chunks=1,
            blocks=[(a, b, before, b) for before, a, b in pairs if kind.pattern == "blocks"]
            or None,
            softcap=kind.softcap,
        )

    def run(self, kernel: Kernel) -> list[Tensor]:
        """The output, and in training the gradients."""
        call = prepare(self._inputs, self._options._replace(kernel=kernel), self._context, None)
        output, saved = run_forward(call, self._inputs, None)
        grads = [] if self._grad is None else run_backward(call, saved, self._grad, self._inputs)
        return [output, *(x for x in grads if x is not None)]
