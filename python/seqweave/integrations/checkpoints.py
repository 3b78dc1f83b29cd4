"""Checkpoints that keep attention's output, so that their rerun repeats none of its work."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from seqweave.attention.kept import KeptAttention
from seqweave.torch_private import backward_keeps_graph

# Where a model of diffusers or transformers, or torch's wrapper, has the function that checkpoints.
CHECKPOINTERS = "_gradient_checkpointing_func", "checkpoint_fn"


class _State(threading.local):
    def __init__(self) -> None:
        self.is_keeping = False


_state = _State()


def keeping_attention(
    checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """As `checkpoint(function, *args, **kwargs)`."""
    if _state.is_keeping or not torch.is_grad_enabled():
        return checkpoint(function, *args, **kwargs)
    once = _Once(function)
    output = checkpoint(once, *args, **kwargs)
    once.save()
    return output


class _Once:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._kept = function, KeptAttention()
        self._has_run = self._is_released = False
        self._saved: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_released:
            return self._function(*args, **kwargs)
        was_keeping = _state.is_keeping
        try:
            _state.is_keeping = True
            with self._context():
                return self._function(*args, **kwargs)
        finally:
            _state.is_keeping = was_keeping

    def save(self) -> None:
        """Outside the checkpoint, so that whatever offloads its inputs takes these too."""
        self._saved = _Saves.apply(torch.empty(0, requires_grad=True), self._kept.release())

    def _context(self) -> AbstractContextManager[object]:
        if not self._has_run:
            self._has_run = True
            return self._kept.recording()
        if self._saved is None:  # A gradient is taken inside the first run.
            return self._kept.replaying(self._kept.tensors())
        tensors = list(self._saved.grad_fn.saved_tensors)
        if not backward_keeps_graph():
            self._saved, self._is_released = None, True
        return self._kept.replaying(tensors)


class _Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()
