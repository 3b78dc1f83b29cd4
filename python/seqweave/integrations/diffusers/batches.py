"""Cuts a denoiser's call by samples, and tests whether that gives the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqweave.integrations.proof import Trial, flaws
from seqweave.torch_private import tree_leaves, tree_map, tree_map_only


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
    """The output for `rows` alone, if the prover finds that they get the same in the batch."""
    batch, outputs = batch_size(inputs), []

    def attempt(trial: Trial) -> None:
        count = len(trial.rows)
        given = tree_map_only(
            Tensor,
            lambda x: trial.given(x, 0) if x.ndim >= 3 and len(x) == count else x,
            inputs if count == batch else take_rows(inputs, rows),
        )
        outputs.append(run(given))
        for x in tree_leaves(outputs[-1]):
            if x is not None:
                trial.found(x, 0)

    try:
        with torch.no_grad():
            found = flaws(attempt, batch, [torch.arange(batch, device="cpu")[rows]])
    except Exception:  # A wrong guess. If it is anything else, the uncut call will raise it again.
        return None
    return None if found else outputs[0]
