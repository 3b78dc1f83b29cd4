"""The default kernels: the operators behind `scaled_dot_product_attention`, called directly.

SDPA itself hides the log-sum-exp, which merging tiles and a hand-written backward both need.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend

from seqweave.attention.kernels.base import (
    ABILITIES,
    Gradients,
    Kernel,
    KernelOptions,
    KernelResult,
)
from seqweave.attention.kernels.blockwise import Blockwise
from seqweave.attention.kernels.fused import FusedKernel, flash_documents, flash_window
from seqweave.attention.kernels.key_masks import KeyMasked

aten = torch.ops.aten
_OF_SDPA = ABILITIES - {"softcap"}
_PACKING = frozenset({"packed_documents", "packed_bands"})


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


class CpuFlash(FusedKernel):
    name = "sdpa (flash, CPU)"
    abilities = _OF_SDPA - {"window", "dropout", "mask_grad"} - _PACKING
    width_multiple = 1
    marks_blind_rows = False

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        q, k, v = _swapped(q, k, v)
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, options.causal, attn_mask=options.mask, scale=options.scale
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
    abilities = _OF_SDPA - {"mask", "mask_grad", *(_PACKING if torch.version.hip else ())}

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
        is_open = options.left is None and options.right is None
        return {"scale": options.scale, **({} if is_open else flash_window(options))}


class CudaEfficient(FusedKernel):
    name = "sdpa (efficient)"
    abilities = _OF_SDPA - {"window", "mask_grad", "grouped_heads"} - _PACKING
    equal_widths = False
    marks_blind_rows = False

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
    """cuDNN refuses a single row or key, so those tiles go to flash.

    What it makes of a row of -inf is not documented, so a mask must come through `KeyMasked`.
    """

    name = "sdpa (cuDNN)"
    abilities = _OF_SDPA - {"window", "dropout", "mask_grad"} - _PACKING
    equal_widths = False
    marks_blind_rows = False

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        if 1 in (q.shape[1], k.shape[1]):
            return FLASH.forward(q, k, v, options)
        q, k, v = _swapped(q, k, v)
        out, lse, *_, seed, offset, _ = torch._scaled_dot_product_cudnn_attention(
            q, k, v, options.mask, True, 0.0, options.causal, scale=options.scale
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
            return FLASH.backward(grad, q, k, v, result, options)[:3]
        assert result.lse is not None
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            *_swapped(grad, q, k, v, result.out),
            result.lse.view(*result.lse.shape, *result.memo[3:]),
            *result.saved,
            options.mask,
            *self._arguments(q, k, options),
            scale=options.scale,
        )
        return _swapped(*grads)


class Mixed(Kernel):
    """cuDNN for the tiles that `roles.cudnn_tiles` names. Called itself, it is the other kernel."""

    name = "sdpa (cuDNN and flash)"
    marks_blind_rows = True

    def __init__(self, cudnn: Kernel, other: Kernel) -> None:
        self.abilities = other.abilities
        self.cudnn = cudnn
        self._other = other

    def forward(self, *arguments: Any, **keywords: Any) -> KernelResult:
        return self._other.forward(*arguments, **keywords)

    def backward(self, *arguments: Any, **keywords: Any) -> Gradients:
        return self._other.backward(*arguments, **keywords)


CPU_FLASH, FLASH, EFFICIENT, CUDNN, MATH = (
    CpuFlash(),
    CudaFlash(),
    CudaEfficient(),
    Cudnn(),
    Blockwise(),
)
MASKED_FLASH = KeyMasked(FLASH)
MIXED, MASKED_MIXED = Mixed(CUDNN, FLASH), Mixed(KeyMasked(CUDNN), MASKED_FLASH)
# cuDNN compiles for each new shape, and every document is one.
CUDNN_WORK = CUDNN.abilities - {"documents"}


def default_kernel(
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, int],
    tokens: int,
    exact_mask: bool,
    hides_keys: bool,
    needs: frozenset[str],
) -> Kernel:
    """The fastest operator that `sdpa_kernel` allows and that has the abilities in `needs`.

    `exact_mask` says that any mask may be cast to `dtype`, and `hides_keys` that there is one that
    `KeyMasked` can take. Ranks may choose differently: the choice changes no message.
    """
    switches = sdpa_switches(device)
    return _fastest(device, dtype, widths, tokens, exact_mask, hides_keys, needs, switches)


def sdpa_switches(device: torch.device) -> tuple[int, ...]:
    """The process's settings that `default_kernel` follows."""
    _settle_priorities(device)
    return (
        *_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        *torch._C._get_sdp_priority_order(),
    )


def allows_every_operator() -> bool:
    """False where the caller has made a choice, as with `sdpa_kernel`."""
    return all(_enabled())


def _enabled() -> tuple[bool, ...]:
    return (
        backends.flash_sdp_enabled(),
        backends.cudnn_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
        backends.math_sdp_enabled(),
    )


@cache
def _settle_priorities(device: torch.device) -> None:
    """torch's first choice in a process changes the order that it reports."""
    if device.type == "cuda":
        x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # None may be on.
            torch._fused_sdp_choice(x, x, x)


@lru_cache(maxsize=64)
def _fastest(
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, int],
    tokens: int,
    exact_mask: bool,
    hides_keys: bool,
    needs: frozenset[str],
    switches: tuple[int, ...],  # that torch's answers follow
) -> Kernel:
    def able(kernel: Kernel) -> bool:
        return needs - {"window"} <= kernel.abilities

    def parameters(kernel: FusedKernel | KeyMasked) -> backends.SDPAParams:
        keys, values = (
            torch.empty(width, dtype=dtype, device=device).expand(1, 1, max(2, tokens), -1)
            for width in kernel.padded_widths(*widths)
        )
        keys.requires_grad_("backward" in needs)
        return backends.SDPAParams(keys, keys, values, None, 0.0, False, False)

    def torch_picks_cudnn() -> bool:
        asked = parameters(CUDNN)
        if not backends.can_use_cudnn_attention(asked):
            return False
        choice = torch._fused_sdp_choice(asked.query, asked.key, asked.value)
        return bool(choice == SDPBackend.CUDNN_ATTENTION.value)

    if device.type == "cpu":
        return CPU_FLASH if able(CPU_FLASH) and backends.flash_sdp_enabled() else MATH
    if device.type != "cuda":
        return MATH
    flash = MASKED_FLASH if hides_keys else FLASH
    with torch.enable_grad():  # some head widths are supported in forward only
        has_flash = able(flash) and backends.can_use_flash_attention(parameters(flash))
        if needs <= CUDNN_WORK and (has_flash or "mask" not in needs) and torch_picks_cudnn():
            return CUDNN if not has_flash else MASKED_MIXED if hides_keys else MIXED
        if has_flash:
            return flash
        if (
            able(EFFICIENT)
            and exact_mask
            and backends.can_use_efficient_attention(parameters(EFFICIENT))
        ):
            return EFFICIENT
    return MATH
