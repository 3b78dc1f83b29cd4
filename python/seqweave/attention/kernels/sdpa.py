"""The default kernels: the operators behind `scaled_dot_product_attention`, called directly.

SDPA itself hides the log-sum-exp, which merging tiles and a hand-written backward both need.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend

from seqweave.attention.kernels.base import ABILITIES, Kernel, KernelOptions, KernelResult
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.kernels.fused import FusedKernel, flash_documents, flash_window

aten = torch.ops.aten


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


class CpuFlash(FusedKernel):
    name = "sdpa (flash, CPU)"
    abilities = ABILITIES - {"window", "dropout", "mask_grad", "packed_documents"}
    width_multiple = 1

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *_swapped(q, k, v), 0.0, options.causal, attn_mask=options.mask, scale=options.scale
        )
        return KernelResult(out.transpose(1, 2), lse)

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *_swapped(grad, q, k, v, result.out),
            result.lse,
            0.0,
            options.causal,
            attn_mask=options.mask,
            scale=options.scale,
        )
        return _swapped(*grads)


class CudaFlash(FusedKernel):
    name = "sdpa (flash)"
    # ROCm lays a packed call's log-sum-exp out differently.
    abilities = ABILITIES - {
        "mask",
        "mask_grad",
        *(["packed_documents"] if torch.version.hip else []),
    }

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        out, lse, seed, offset, _ = aten._flash_attention_forward.default(
            q, k, v, *self._arguments(q, k, options), False, **self._keywords(options)
        )
        return KernelResult(out, lse, (seed, offset))

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        tensors = grad, q, k, v, result.out, result.lse
        grads: Sequence[Tensor] = aten._flash_attention_backward.default(
            *tensors, *self._arguments(q, k, options), *result.saved, **self._keywords(options)
        )
        return grads

    def _arguments(self, q: Tensor, k: Tensor, options: KernelOptions) -> tuple[object, ...]:
        lengths = flash_documents(options).values() or (None, None, q.shape[1], k.shape[1])
        return *lengths, options.dropout_p, options.causal

    def _keywords(self, options: KernelOptions) -> dict[str, float]:
        return {"scale": options.scale, **({} if options.left is None else flash_window(options))}


class CudaEfficient(FusedKernel):
    name = "sdpa (efficient)"
    abilities = ABILITIES - {"window", "mask_grad", "grouped_heads", "packed_documents"}
    equal_widths = False

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        out, lse, seed, offset = aten._scaled_dot_product_efficient_attention.default(
            *_swapped(q, k, v),
            self._bias(q, k, options.mask),
            True,
            options.dropout_p,
            options.causal,
            scale=options.scale,
        )
        rows = q.shape[1]
        return KernelResult(
            out.transpose(1, 2), lse[..., :rows], (seed, offset), lse.shape[2] - rows
        )

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        assert result.lse is not None
        grads = aten._scaled_dot_product_efficient_attention_backward.default(
            *_swapped(grad, q, k, v),
            self._bias(q, k, options.mask),
            result.out.transpose(1, 2),
            F.pad(result.lse, (0, result.memo), value=torch.inf),
            *result.saved,
            options.dropout_p,
            [True, True, True, False],
            options.causal,
            scale=options.scale,
        )
        return _swapped(*grads[:3])

    def _bias(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor | None:
        """The mask in rows that start on 16-element boundaries, as this kernel demands."""
        if mask is None:
            return None
        keys = k.shape[1]
        aligned = q.new_zeros(*mask.shape[:3], keys + -keys % 16)[..., :keys]
        return aligned.copy_(mask).expand(q.shape[0], q.shape[2], q.shape[1], keys)


class Cudnn(CudaFlash):
    """cuDNN refuses a single row or key, so those tiles go to flash."""

    name = "sdpa (cuDNN)"
    abilities = CudaFlash.abilities - {"window", "dropout", "packed_documents"}

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        if 1 in (q.shape[1], k.shape[1]):
            return super().run(q, k, v, options)
        out, lse, *_, seed, offset, _ = aten._scaled_dot_product_cudnn_attention.default(
            *_swapped(q, k, v), None, True, 0.0, options.causal, scale=options.scale
        )
        return KernelResult(out.transpose(1, 2), lse.flatten(2), (seed, offset), lse.shape)

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        if 1 in (q.shape[1], k.shape[1]):
            return super().run_backward(grad, q, k, v, result, options)
        assert result.lse is not None
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            *_swapped(grad, q, k, v, result.out),
            result.lse.view(result.memo),
            *result.saved,
            None,
            *self._arguments(q, k, options),
            scale=options.scale,
        )
        return _swapped(*grads)


CPU_FLASH, FLASH, EFFICIENT, CUDNN, MATH = (
    CpuFlash(),
    CudaFlash(),
    CudaEfficient(),
    Cudnn(),
    Blockwise(),
)
# cuDNN compiles for each new shape, and every document is one.
CUDNN_WORK = CUDNN.abilities - {"documents"}


def default_kernel(
    q: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    exact_mask: bool,
    needs: frozenset[str],
    tokens: int,
) -> Kernel:
    """The fastest operator that `sdpa_kernel` allows and that has the abilities in `needs`.

    `exact_mask` says that any mask may be cast to `dtype`. Ranks may choose differently: the choice
    changes no message.
    """

    def able(kernel: Kernel) -> bool:
        return needs - {"window"} <= kernel.abilities

    def parameters(kernel: FusedKernel) -> backends.SDPAParams:
        keys, values = (
            q.new_empty(width, dtype=dtype).expand(1, 1, max(2, tokens), -1)
            for width in kernel.padded_widths(q.shape[3], v.shape[3])
        )
        keys.requires_grad_("backward" in needs)
        return backends.SDPAParams(keys, keys, values, None, 0.0, False, False)

    if q.is_cpu:
        return CPU_FLASH if able(CPU_FLASH) and backends.flash_sdp_enabled() else MATH
    if not q.is_cuda:
        return MATH
    with torch.enable_grad():  # some head widths are supported in forward only
        flash, efficient = parameters(FLASH), parameters(EFFICIENT)
        if needs <= CUDNN_WORK and backends.can_use_cudnn_attention(flash):
            choice = torch._fused_sdp_choice(flash.query, flash.key, flash.value)
            if choice == SDPBackend.CUDNN_ATTENTION.value:
                return CUDNN
        if able(FLASH) and backends.can_use_flash_attention(flash):
            return FLASH
        if able(EFFICIENT) and exact_mask and backends.can_use_efficient_attention(efficient):
            return EFFICIENT
    return MATH
