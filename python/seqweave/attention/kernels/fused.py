"""What fused kernels have in common: they take only some head widths, so others are padded."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from seqweave.attention.kernels.base import Gradients, Kernel, KernelOptions, KernelResult


class FusedKernel(Kernel):
    width_multiple = 8
    equal_widths = True
    marks_blind_rows = True  # gives a row that sees no key an infinite log-sum-exp

    @abstractmethod
    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult: ...

    @abstractmethod
    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]: ...

    def padded_widths(self, width: int, value_width: int) -> tuple[int, int]:
        if self.equal_widths:
            width = value_width = max(width, value_width)
        return (
            width + -width % self.width_multiple,
            value_width + -value_width % self.width_multiple,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        padded_q, padded_k, padded_v = self._padded(q, k, v)
        if options.documents is None:
            result = self.run(padded_q, padded_k, padded_v, options)
        else:  # packed calls have no batch dimension
            result = self.run(padded_q[0], padded_k[0], padded_v[0], options)
            result = result._replace(out=result.out[None], lse=cast(Tensor, result.lse)[None])
        return result if padded_v is v else result._replace(out=narrowed(result.out, v))

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        tensors = [*self._padded(q, k, v, grad, result.out), cast(Tensor, result.lse)]
        if not q.is_cpu:  # GPU kernels assume these layouts, unchecked
            tensors[3:] = [aligned(x) for x in tensors[3:]]
        packed = options.documents is not None
        padded_q, padded_k, padded_v, grad, out, lse = (x[0] if packed else x for x in tensors)
        result = result._replace(out=out, lse=lse)
        grads = self.run_backward(grad, padded_q, padded_k, padded_v, result, options)
        dq, dk, dv = (x[None] if packed else x for x in grads[:3])
        return narrowed(dq, q), narrowed(dk, k), narrowed(dv, v), None

    def _padded(self, q: Tensor, k: Tensor, *values: Tensor) -> list[Tensor]:
        widths = q.shape[3], values[0].shape[3]
        width, value_width = self.padded_widths(*widths)
        if (width, value_width) == widths:
            return [q, k, *values]
        # All are copied: beside an odd width, the others' rows are misaligned too.
        pairs = [(q, width), (k, width), *((value, value_width) for value in values)]
        return [widened(x, to) for x, to in pairs]


def widened(tensor: Tensor, width: int) -> Tensor:
    """A copy with fresh strides. `contiguous` would keep those of dimensions of length 1."""
    wide = tensor.new_zeros(*tensor.shape[:3], width)
    wide[..., : tensor.shape[3]] = tensor
    return wide


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, at a 16-byte boundary, and with the usual stride in dimensions of length 1."""
    if not tensor.is_contiguous() or tensor.storage_offset() * tensor.itemsize % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(-1).view(tensor.shape)


def narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape[3] == like.shape[3] else tensor[..., : like.shape[3]]


def flash_window(options: KernelOptions, open_side: int | None = -1) -> dict[str, Any]:
    sides = {"left": options.left, "right": 0 if options.causal else options.right}
    return {f"window_size_{name}": open_side if n is None else n for name, n in sides.items()}


def flash_documents(options: KernelOptions) -> dict[str, Any]:
    if options.documents is None:
        return {}
    rows, keys = options.documents, options.key_documents or options.documents
    return {
        "cu_seqlens_q": rows.boundaries,
        "cu_seqlens_k": keys.boundaries,
        # At 1, FlashAttention takes the call for decoding, with exactly one row in each piece.
        "max_seqlen_q": max(2, rows.longest),
        "max_seqlen_k": keys.longest,
    }


def empty_gradients(*inputs: Tensor) -> list[Tensor]:
    return [torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs]
