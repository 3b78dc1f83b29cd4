"""Rules for matrix products."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqweave.sharded import runs
from seqweave.sharded.names import name_of
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.ranks import once, summed
from seqweave.sharded.recipes import step
from seqweave.sharded.tensor import fitted, local, placed, rule
from seqweave.tensors import at_least_fp32

_BATCH = "0123456789"  # labels for dimensions that have no letter
_SCALES = {"alpha", "beta"}


def _contracted(
    run: Any, operands: Sequence[Tensor], labels: Sequence[str], out: str, sums: bool = True
) -> Any:
    """`run` on the rows that go with the first sharded operand's. Sums over them are shared."""
    pairs = zip(operands, labels, strict=True)
    cuts = [(x.cut, names[x.cut.dim]) for x, names in pairs if isinstance(x, Sharded)]
    cut, label = cuts[0]
    dims = [names.find(label) for names in labels]
    lengths = [x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim >= 0]
    if runs.total(cut.runs) == 1 or any([names.count(label) > 1 for names in labels]):
        return NotImplemented
    if label not in out and (not sums or len(lengths) < 2 or 1 in lengths):
        return NotImplemented
    rows = [fitted(x, dim, cut) for x, dim in zip(operands, dims, strict=True)]
    if label in out:
        return placed(step(run, *rows), cut, out.index(label))
    rows = [x if dim < 0 else once(x, dim, cut)[0] for x, dim in zip(rows, dims, strict=True)]
    term = run(*[x if d < 0 else x.narrow(d, 0, 0) for x, d in zip(rows, dims, strict=True)])
    if term.dtype == torch.float16:  # One rank's part may overflow where the sum does not.
        with torch.autocast(term.device.type, enabled=False):
            wide = run(*[x.half().float() for x in rows])
    else:
        wide = run(*rows).to(at_least_fp32(term.dtype) if term.is_floating_point() else term.dtype)
    return summed(wide, cut.ranks).to(term.dtype)


@rule("matmul __matmul__ bmm mm")
def _matmul(func: Any, a: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return NotImplemented
    counts = [x.ndim - 2 for x in (a, args[0])]
    if min(counts) < 0:
        return NotImplemented
    left, right, out = [_BATCH[len(_BATCH) - count :] for count in (*counts, max(counts))]
    return _contracted(func, (a, args[0]), (left + "ik", right + "kj"), out + "ij")


@rule("__rmatmul__")
def _reflected(func: Any, b: Tensor, a: Any) -> Any:
    return torch.matmul(a, b) if isinstance(a, Tensor) else NotImplemented


@rule("addmm baddbmm")
def _with_bias(func: Any, bias: Tensor, *factors: Tensor, **scales: Any) -> Any:
    ndim = 2 if name_of(func)[0] == "addmm" else 3
    if [x.ndim for x in factors] != [ndim, ndim] or bias.ndim > ndim or scales.keys() - _SCALES:
        return NotImplemented
    left, right, out = (names[3 - ndim :] for names in ("bik", "bkj", "bij"))
    labels = out[ndim - bias.ndim :], left, right
    return _contracted(partial(func, **scales), (bias, *factors), labels, out, sums=False)


@rule("_scaled_mm")
def _quantized(func: Any, a: Any, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With one scale, or one for each row. Scales by blocks have layouts of their own."""
    scale = args[0] if args else kwargs.get("scale_a")
    if not isinstance(a, Sharded) or a.cut.dim != 0 or runs.is_thin(a.cut.runs, a.cut.ranks.size):
        return NotImplemented
    if not isinstance(scale, Tensor) or not (scale.numel() == 1 or scale.shape == (len(a), 1)):
        return NotImplemented

    def rows(x: Any) -> Any:
        return fitted(x, 0 if x is scale and scale.numel() > 1 else -1, a.cut)

    named = {name: rows(x) for name, x in kwargs.items()}
    return placed(step(func, local(a), *map(rows, (b, *args)), **named), a.cut)


@rule("einsum")
def _einsum(func: Any, equation: Any, *args: Any) -> Any:
    operands = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    inputs, out = equation.replace(" ", "").split("->")
    labels, longest = [], ""
    for names, x in zip(inputs.split(","), operands, strict=True):
        dots = _BATCH[len(_BATCH) - (x.ndim - len(names.replace("...", ""))) :]
        labels.append(names.replace("...", dots))
        longest = dots if len(dots) > len(longest) else longest
    return _contracted(lambda *x: func(equation, *x), operands, labels, out.replace("...", longest))
