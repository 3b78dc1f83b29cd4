"""Tests whether code treats each row by itself, so that a rank may run it on its own rows alone.

A piece of an input runs alone, and again at its places in the longer input, whose other rows are
NaN. Each of its rows must get the same results and gradients both times. A NaN shows any mixing,
however slight and in any precision. The rest shows what follows from a row's index or the length.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

SHORTEST = 19  # rows of a longer input. It is a prime, so no period divides it.
MIXES = "it mixes tokens"
COUNTS = "a token's result depends on its index, the length or a random draw"
RESHAPES = "it does not keep one row for each token"

_Key = tuple[str, int]  # a part of the code, and how often it came before
_Rows = dict[_Key, Tensor]  # with the rows in the first dimension


class Flaw(NamedTuple):
    part: str
    reason: str
    row: int = -1


class Trial:
    """One run of the code, on these `rows` of the longer input.

    A run may be in stages. If each is `given` what the last one `found`, rounding does not add up.
    """

    def __init__(self, rows: Tensor, piece: "Trial | None" = None) -> None:
        self.rows, self._piece = rows, piece
        self.inputs: _Rows = {}
        self.results: _Rows = {}
        self._counts: Counter[tuple[bool, str]] = Counter()

    def given(self, x: Tensor, dim: int, part: str = "") -> Tensor:
        """What to use in the place of an input that has its rows along `dim`."""
        key, rows = self._key(True, part), x.detach().movedim(dim, 0)
        if self._piece is not None and key in self._piece.inputs:
            rows = torch.full_like(rows, torch.nan) if x.is_floating_point() else rows.clone()
            rows[self._piece.rows] = self._piece.inputs[key].detach()
        rows = rows.clone().requires_grad_(x.is_floating_point() and torch.is_grad_enabled())
        self.inputs[key] = rows
        return rows.movedim(0, dim).clone()

    def found(self, x: Tensor, dim: int | None, part: str = "") -> None:
        """Note a result. One with no `dim` must be the same for any rows."""
        rows = x.expand(len(self.rows), *x.shape) if dim is None else x.movedim(dim, 0)
        self.results[self._key(False, part)] = rows.clone()

    def _key(self, is_input: bool, part: str) -> _Key:
        self._counts[is_input, part] += 1
        return part, self._counts[is_input, part]


def flaws(
    run: Callable[[Trial], object], length: int, pieces: Sequence[Tensor] | None = None
) -> set[Flaw]:
    """Empty if `run` treats each of `length` rows by itself. In grad mode, backward counts too.

    pieces: the rows to try alone. By default both ends together, as in a zigzag, and the middle.
    """
    every = torch.arange(length, device="cpu")
    if pieces is None:
        low, high = length // 6, length - length // 4
        pieces = torch.cat([every[:low], every[high:]]), every[low:high]
    found: set[Flaw] = set()
    for rows in pieces:
        run(alone := Trial(rows))
        run(together := Trial(every, alone))
        found |= {*_compared(alone.results, together.results, rows, length)}
        if not found and torch.is_grad_enabled():
            ours, theirs = _gradients(alone, slice(None)), _gradients(together, rows)
            found |= {*_compared(ours, theirs, rows, length)}
    return found


def rows_apart(these: Tensor, those: Tensor) -> Tensor:
    """Which rows differ by more than kernels for different lengths may round."""
    a, b = (x.detach().reshape(len(x), -1) for x in (these, those))
    if not (a.is_floating_point() or a.is_complex()):
        return (a != b).any(1)
    tolerance = max(1e-4, 4 * _precision(a))
    a, b = (x.to(torch.complex64 if x.is_complex() else torch.float32) for x in (a, b))
    error = (a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).norm(dim=1)
    sizes = a.masked_fill(~a.isfinite(), 0).norm(dim=1)
    return ~(error <= tolerance * sizes.maximum(sizes.median()))


@contextmanager
def woken(module: nn.Module) -> Iterator[None]:
    """Give the weights that are still zero a value, so that what they will read shows now."""
    weights = [x for x in module.parameters() if type(x) is nn.Parameter and x.is_floating_point()]
    zeros = [
        x.data
        for x in weights
        if x.untyped_storage().nbytes() and not (x.is_meta or x.bool().any())
    ]
    try:
        for weight in zeros:
            weight.copy_(_pattern(weight) / 16)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _compared(alone: _Rows, together: _Rows, rows: Tensor, length: int) -> Iterator[Flaw]:
    yield from (Flaw(part, COUNTS) for part, _ in alone.keys() ^ together.keys())
    for key in alone.keys() & together.keys():
        ours, theirs = alone[key], together[key]
        if len(ours) != len(rows) or theirs.shape != (length, *ours.shape[1:]):
            yield Flaw(key[0], RESHAPES)
        elif ((theirs := theirs[rows]).isnan() & ~ours.isnan()).any():
            yield Flaw(key[0], MIXES)
        elif ours.numel():
            yield from (
                Flaw(key[0], COUNTS, x) for x in rows[rows_apart(ours, theirs).cpu()].tolist()
            )


def _gradients(trial: Trial, rows: Tensor | slice) -> _Rows:
    """Of a sum in which each of the results' `rows` has weights of its own, and the rest NaN."""
    inputs = {key: x for key, x in trial.inputs.items() if x.requires_grad}
    results = [x for x in trial.results.values() if x.requires_grad]
    if not inputs or not results:
        return {}
    weights = [torch.full_like(x, torch.nan) for x in results]
    for weight in weights:
        weight[rows] = _pattern(weight[rows])
    gradients = torch.autograd.grad(results, [*inputs.values()], weights, materialize_grads=True)
    return dict(zip(inputs, gradients, strict=True))


def _pattern(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).cos().view(like.shape).to(like.dtype)


def _precision(x: Tensor) -> float:
    """Of the products that may have led to `x`."""
    dtypes, device = [x.dtype], x.device.type
    if torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    if x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)
