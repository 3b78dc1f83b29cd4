"""FlashAttention 2, 3 and 4 and SageAttention, imported when they are asked for."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from seqweave.attention.kernels.base import ABILITIES, Kernel, KernelOptions, KernelResult
from seqweave.attention.kernels.fused import (
    FusedKernel,
    empty_gradients,
    flash_documents,
    flash_window,
)
from seqweave.ranks.own_groups import MULTIPROCESSORS


class LibraryKernel(Kernel):
    module: str

    @property
    def library(self) -> ModuleType:
        return import_module(self.module)


def _cap(options: KernelOptions) -> dict[str, float]:
    return {"softcap": options.softcap or 0.0}  # 0 turns it off


# The FlashAttentions are called below their autograd Functions, whose backward cannot be given
# the merged output and log-sum-exp.


class FlashAttention2(FusedKernel, LibraryKernel):
    name = "flash2"
    abilities = ABILITIES - {"mask", "mask_grad"}
    module = "flash_attn.flash_attn_interface"

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        out, lse, _, random_state = self._function("forward", options)(
            q, k, v, return_softmax=False, **self._keywords(options)
        )
        return KernelResult(out, lse, (random_state,))

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        grads = empty_gradients(q, k, v)
        self._function("backward", options)(
            *(grad, q, k, v, result.out, result.lse, *grads),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            rng_state=result.saved[0],
            **self._keywords(options),
        )
        return grads

    def _function(self, direction: str, options: KernelOptions) -> Any:
        kind = "" if options.documents is None else "varlen_"
        return getattr(self.library, f"_flash_attn_{kind}{direction}")

    def _keywords(self, options: KernelOptions) -> dict[str, Any]:
        return {
            "dropout_p": options.dropout_p,
            "softmax_scale": options.scale,
            "causal": options.causal,
            "alibi_slopes": None,
            **_cap(options),
            **flash_window(options),
            **flash_documents(options),
        }


class FlashAttention3(FusedKernel, LibraryKernel):
    name = "flash3"
    abilities = ABILITIES - {"mask", "mask_grad", "dropout"}
    module = "flash_attn_3._C"  # Its operators have kept their arguments; their wrappers have not.

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        out, lse, *_ = self._operators.fwd(q, k, v, num_splits=1, **self._keywords(options))
        return KernelResult(out, lse)

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        grads = empty_gradients(q, k, v)
        self._operators.bwd(
            *(grad, q, k, v, result.out, result.lse, *grads),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._keywords(options),
        )
        return grads

    @property
    def _operators(self) -> Any:
        return torch.ops.flash_attn_3

    def _keywords(self, options: KernelOptions) -> dict[str, Any]:
        plain = {"softmax_scale": options.scale, "is_causal": options.causal}
        # Its forward holds all others until it ends, and a transfer would wait.
        margin = {"sm_margin": MULTIPROCESSORS if options.overlapped else 0}
        return plain | margin | _cap(options) | flash_window(options) | flash_documents(options)


class FlashAttention4(FusedKernel, LibraryKernel):
    name = "flash4"
    abilities = FlashAttention3.abilities
    module = "flash_attn.cute.interface"

    def padded_widths(self, width: int, value_width: int) -> tuple[int, int]:
        widths = width, value_width
        # Blackwell has no kernel for 192 twice. Hopper's backward needs that for grouped heads.
        if widths == (192, 128) and torch.cuda.get_device_capability()[0] > 9:
            return widths
        return super().padded_widths(*widths)

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        keywords = self._keywords(options)
        out, lse, *_ = self.library._flash_attn_fwd(q, k, v, return_lse=True, **keywords)
        return KernelResult(out, lse)

    def run_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Sequence[Tensor]:
        grads: Sequence[Tensor] = self.library._flash_attn_bwd(
            *(q, k, v, result.out, grad, result.lse),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._keywords(options),
        )
        return grads

    def _keywords(self, options: KernelOptions) -> dict[str, Any]:
        plain = {"softmax_scale": options.scale, "causal": options.causal}
        return (
            plain | _cap(options) | flash_window(options, open_side=None) | flash_documents(options)
        )


class ForwardOnly(Kernel):
    """A library's `function(q, k, v, is_causal, scale)`, which gives no log-sum-exp."""

    abilities = frozenset({"causal", "scale", "documents"})

    def __init__(self, name: str, function: Callable[..., Tensor]) -> None:
        self.name, self._function = name, function

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult:
        # SageAttention 1 centres k in place, and later chunks may read the same keys.
        return KernelResult(self._function(q, k.clone(), v, options.causal, options.scale))


class SageAttention(ForwardOnly, LibraryKernel):
    """One of its functions, with that function's own options."""

    abilities = ForwardOnly.abilities | {"grouped_heads"}
    module = "sageattention"

    def __init__(self, function: str = "sageattn", **keywords: Any) -> None:
        def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> Any:
            usual = {"tensor_layout": "NHD", "is_causal": is_causal, "sm_scale": scale}
            return getattr(self.library, function)(q, k, v, **usual, **keywords)

        super().__init__("sage" if function == "sageattn" else function, attend)


BY_NAME: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (FlashAttention2(), FlashAttention3(), FlashAttention4(), SageAttention())
}
