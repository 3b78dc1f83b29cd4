"""Cuts a denoiser's call by samples, and tests whether that gives the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqweave.torch_private import tree_flatten, tree_leaves, tree_map, tree_map_only


def batch_size(inputs: Any) -> int:
    """The samples of the input with the most dimensions, which is taken for the latents."""
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.ndim]
    return len(max(tensors, key=Tensor.dim)) if tensors else 1


def take_rows(inputs: Any, rows: slice) -> Any:
    """A guess, by lengths alone, at the call for some of the samples."""
    batch = batch_size(inputs)

    def is_batched(x: Any) -> bool:
        if isinstance(x, Tensor):
            return x.shape[:1] == (batch,)
        # Such as a list of each sample's sizes.
        is_nested = isinstance(x, list) and all(isinstance(item, list | tuple) for item in x)
        return is_nested and len(x) == batch and not any(map(torch.is_tensor, tree_leaves(x)))

    return tree_map(lambda x: x[rows] if is_batched(x) else x, inputs, is_leaf=is_batched)


def try_rows(run: Callable[[Any], Any], inputs: Any, rows: slice) -> Any | None:
    """The output for `rows` alone, if they get the same in a batch whose other samples are NaN.

    A NaN shows any mixing of samples, however slight, in any precision.
    """
    batch = batch_size(inputs)

    def poison(x: Tensor) -> Tensor:
        if x.ndim < 3 or len(x) != batch or not x.is_floating_point():
            return x
        poisoned = torch.full_like(x, torch.nan)
        poisoned[rows] = x[rows]
        return poisoned

    try:
        alone, together = run(take_rows(inputs, rows)), run(tree_map_only(Tensor, poison, inputs))
    except Exception:  # A wrong guess. If it is anything else, the uncut call will raise it again.
        return None
    (ours, our_tree), (theirs, their_tree) = tree_flatten(alone), tree_flatten(together)
    if our_tree != their_tree:
        return None
    return (
        alone if all(_match(a, b, batch, rows) for a, b in zip(ours, theirs, strict=True)) else None
    )


def _match(alone: Any, together: Any, batch: int, rows: slice) -> bool:
    if not isinstance(alone, Tensor) or not isinstance(together, Tensor):
        return alone is None and together is None
    if together.shape[:1] != (batch,) or together[rows].shape != alone.shape:
        return False
    if not alone.is_floating_point():
        return torch.equal(alone, together[rows])
    tolerance = max(1e-4, 4 * torch.finfo(alone.dtype).eps)  # Kernels differ by batch size.
    return bool((alone.float() - together[rows]).norm() <= tolerance * alone.float().norm())
