"""Turns the `kernel=` argument into a kernel, and refuses what that kernel cannot do."""

from collections import ChainMap
from typing import Any

from torch import Tensor

from seqweave.attention.flex.kernel import FLEX, Flex
from seqweave.attention.kernels import libraries
from seqweave.attention.kernels.base import ABILITIES, Kernel
from seqweave.attention.kernels.key_masks import KeyMasked
from seqweave.attention.kernels.plain import PlainKernel
from seqweave.attention.kernels.sdpa import Mixed
from seqweave.attention.options import Inputs, KernelChoice, Options
from seqweave.plan.problem import Pipeline
from seqweave.plan.sparsity import SparsePattern

BY_NAME = ChainMap[str, Kernel](libraries.BY_NAME, {FLEX.name: FLEX})


def named_kernel(choice: KernelChoice | Tensor | Exception) -> Kernel | None:
    """None stands for SDPA, whose operator is picked once the length is known."""
    if choice is None or choice == "sdpa":
        return None
    if isinstance(choice, Exception):
        raise choice
    if isinstance(choice, Kernel):
        if unknown := set(choice.abilities) - ABILITIES:
            raise ValueError(f"kernel {choice.name!r} declares unknown abilities {sorted(unknown)}")
        return choice
    if callable(choice):
        return PlainKernel(choice)
    if not isinstance(choice, str) or choice not in BY_NAME:
        names = ", ".join(map(repr, ["sdpa", *BY_NAME]))
        raise ValueError(f"kernel must be a Kernel, a callable or one of {names}, got {choice!r}")
    kernel = BY_NAME[choice]
    try:
        if isinstance(kernel, libraries.LibraryKernel):
            libraries.import_module(kernel.module)
    except ImportError as error:
        raise ValueError(f"kernel {choice!r} is not installed: {error}") from error
    return kernel


def installed_kernel(name: str) -> Kernel | None:
    """For a model's own choice. None if its build is too old, and torch's must stand for it."""
    try:
        kernel: Any = named_kernel(name)
    except ValueError:
        return None
    is_old = name == "flash2" and not hasattr(kernel.library, "_wrapped_flash_attn_forward")
    return None if is_old else kernel


def sparsity_of(kernel: Kernel | None) -> SparsePattern | None:
    return kernel.table.pattern if isinstance(kernel, Flex) and kernel.table else None


def demands(
    inputs: Inputs[Tensor, Tensor | None], options: Options, needs_grad: Inputs[bool, bool]
) -> dict[str, str]:
    """The abilities that this call needs, each with the argument that asks for it."""
    chunks = options.chunks
    asked = [
        ("backward", "gradients", any(needs_grad)),
        ("causal", "a causal block", any(block[4] for block in options.blocks or ())),
        ("causal", "is_causal", options.is_causal),
        ("scale", "scale", options.scale is not None),
        ("softcap", "softcap", options.softcap is not None),
        ("mask", "attn_mask", inputs.attn_mask is not None),
        ("mask_grad", "a gradient for attn_mask", needs_grad.attn_mask),
        ("window", "window", options.window is not None),
        ("documents", "cu_seqlens", options.cu_seqlens is not None and len(options.cu_seqlens) > 2),
        ("row_ranges", "blocks", options.blocks is not None),
        ("dropout", "dropout_p", options.dropout_p > 0),
        ("value_width", "a value width of its own", inputs.v.shape[3] != inputs.q.shape[3]),
        ("row_ranges", "sinks", inputs.sinks is not None),
        (
            "row_ranges",
            "a Pipeline that cuts rows",
            isinstance(chunks, Pipeline) and chunks.cuts_rows,
        ),
    ]
    return {ability: argument for ability, argument, is_asked in asked if is_asked}


def hides_in_keys(kernel: Kernel) -> bool:
    """Whether it puts a mask into k itself, which the heads that read that k then share."""
    return isinstance(kernel, KeyMasked | Mixed)


def packs_with(kernel: Kernel, mask: Tensor | None) -> bool:
    return "packed_documents" in kernel.abilities and (mask is None or hides_in_keys(kernel))


def refuse_unsupported(kernel: Kernel, demanded: dict[str, str]) -> None:
    abilities = set(kernel.abilities)
    if {"mask", "causal", "row_ranges"} <= abilities:
        abilities.add("window")  # as strips of rows, each with a small mask
    if missing := [argument for ability, argument in demanded.items() if ability not in abilities]:
        raise ValueError(f"kernel {kernel.name!r} does not support {', '.join(missing)}")
    if isinstance(kernel, libraries.FlashAttention2) and {"softcap", "dropout"} <= demanded.keys():
        raise ValueError(f"kernel {kernel.name!r} does not support softcap together with dropout_p")
