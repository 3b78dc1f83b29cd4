"""A boolean key mask on kernels that take no mask, or whose rows must all see some key.

Hidden keys and values become zeros, whatever they held, and their scores one finite floor. A row
that sees nothing then comes out as zeros, and is known by a log-sum-exp near that floor.
"""

from typing import cast

import torch
from torch import Tensor

from seqweave.attention.kernels.base import Gradients, Kernel, KernelOptions, KernelResult
from seqweave.attention.kernels.fused import FusedKernel, narrowed, widened

# With a smaller one, the floor that fp16 can reach comes too near to real scores.
LEAST_SCALE = 2.0**-10


class KeyMasked(Kernel):
    """`options.mask` is 0 or -inf, [B or 1, key heads or 1, 1, keys or 1].

    A kernel with no "mask" gets the floor as the product of one more channel of q and k.
    """

    marks_blind_rows = True

    def __init__(self, kernel: FusedKernel) -> None:
        self.name = kernel.name
        # A cap would lift the floor of a hidden key back among the real scores.
        self.abilities = (kernel.abilities | {"mask"}) - {"softcap"}
        self._kernel = kernel
        self._adds_channel = "mask" not in kernel.abilities

    def padded_widths(self, width: int, value_width: int) -> tuple[int, int]:
        return self._kernel.padded_widths(width + self._adds_channel, value_width)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        result = self._kernel.forward(*self._operands(q, k, v, options))
        least = torch.finfo(cast(Tensor, result.lse).dtype).min
        lse = self._where_blind(result, least, q.dtype, options)
        return result._replace(out=narrowed(result.out, v), lse=lse)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        *wide, inner = self._operands(q, k, v, options)
        out, value_width = result.out, wide[2].shape[3]
        if value_width != v.shape[3]:
            grad, out = widened(grad, value_width), widened(out, value_width)
        # Against a log-sum-exp of 0, a key at the floor has no weight.
        result = result._replace(out=out, lse=self._where_blind(result, 0, q.dtype, options))
        dq, dk, dv, _ = self._kernel.backward(grad, wide[0], wide[1], wide[2], result, inner)
        return narrowed(dq, q), narrowed(dk, k), narrowed(dv, v), None

    def _operands(
        self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions
    ) -> tuple[Tensor, Tensor, Tensor, KernelOptions]:
        mask, channel = cast(Tensor, options.mask), q.shape[3]
        hidden = (mask != 0).permute(0, 3, 1, 2)
        width, value_width = self.padded_widths(channel, v.shape[3])
        if (width, value_width) != (channel, v.shape[3]):
            q = widened(q, width)
        k, v = _zeroed(k, hidden, width), _zeroed(v, hidden, value_width)
        if not self._adds_channel:
            bias = q.new_zeros(*mask.shape[:3], k.shape[1])
            bias.masked_fill_(hidden.permute(0, 2, 3, 1), self._floor(q.dtype, options))
            return q, k, v, options._replace(mask=bias)
        q[..., channel].fill_(_factor(q.dtype))
        k[..., channel : channel + 1].masked_fill_(hidden, -_factor(q.dtype))
        return q, k, v, options._replace(mask=None)

    def _floor(self, dtype: torch.dtype, options: KernelOptions) -> float:
        if self._adds_channel:
            return -(_factor(dtype) ** 2) * options.scale
        return max(torch.finfo(dtype).min, -(2.0**24))

    def _where_blind(
        self, result: KernelResult, value: float, dtype: torch.dtype, options: KernelOptions
    ) -> Tensor:
        lse = cast(Tensor, result.lse)
        return lse.masked_fill(lse < 0.99 * self._floor(dtype, options), value)


def _zeroed(x: Tensor, hidden: Tensor, width: int) -> Tensor:
    """A copy with fresh strides."""
    if width == x.shape[3]:
        return x.masked_fill(hidden, 0)
    return widened(x, width).masked_fill_(hidden, 0)


def _factor(dtype: torch.dtype) -> float:
    """A power of two. FlashAttention rounds a row's scaled peak but not its scaled scores, and the
    difference at any other huge score would overflow the exponential."""
    return 2.0**15 if dtype == torch.float16 else 2.0**40
