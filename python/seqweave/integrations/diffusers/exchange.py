"""Runs a stock attention module with `sw.attention` in the place of SDPA."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.patching import Arguments, Patch, diffusers_hooks
from seqweave.integrations.diffusers.plan import Call, SelfAttention

CARRIED = "seqweave_tokens"  # the key of the token count in a plan's carrier
USE_SDPA = (
    "Use diffusers' native attention, and choose another kernel with "
    'sw.parallelize(model, group, kernel="flash2")'
)


class Exchange(TorchFunctionMode):
    """While active, `scaled_dot_product_attention` attends over all ranks' tokens.

    `sizes` are the ranks' shares; with None, the ranks ask each other. With `key_masks`, a mask of
    [B, S] is one of keys: diffusers reads it so, but knows it only by the keys' whole length.
    """

    def __init__(
        self,
        split: Split,
        sizes: list[int] | None,
        spec: SelfAttention,
        caller: str,
        key_masks: bool = False,
    ) -> None:
        super().__init__()
        self.split, self.sizes, self.spec, self.caller = split, sizes, spec, caller
        self.key_masks, self.calls = key_masks, 0
        self.projected = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            kind = self.spec.later_calls.get(self.caller) if self.calls else "self"
            self.calls += 1
            if kind is None:
                raise ValueError(
                    f"{self.caller} attends more than once, and seqweave cannot tell self- from "
                    "cross-attention: name it in later_calls of the plan's SelfAttention"
                )
            if kind == "self":
                return self._sdpa(*args, **(kwargs or {}))
        if func is F.linear:
            self.projected = True
        if func is Tensor.unflatten:  # Dynamo cannot trace the method from inside a mode.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
        """On [B, s, H, D]."""
        if self.sizes is None:
            return self.split.attention(q, k, v, check=True, **keywords)
        own = self.sizes[self.split.rank]
        text = q.shape[1] - own
        if k.shape[1] != q.shape[1] or text < 0 or (text and self.spec.text is None):
            raise ValueError(
                f"{self.caller} attends from {q.shape[1]} tokens to {k.shape[1]}, but the plan "
                f"expects self-attention on this rank's {own}"
            )
        first = self.spec.text == "first"
        mask = keywords.get("attn_mask")
        if self.spec.text_mask and mask is not None:
            others = sum(self.sizes) - own
            padding = (0, others) if first else (others, 0)
            keywords["attn_mask"] = F.pad(mask, padding, value=mask.dtype == torch.bool)
        replicated = (text, 0) if first else (0, text)
        return self.split.attention(q, k, v, sizes=self.sizes, replicated=replicated, **keywords)

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if self.key_masks and attn_mask is not None and attn_mask.shape[:-1] == query.shape[:1]:
            attn_mask = attn_mask[:, None, None]
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return self.attend(
            q, k, v, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale
        ).transpose(1, 2)


class AttentionPatch(Patch):
    """The forward of one self-attention module."""

    def __init__(
        self,
        model: nn.Module,
        split: Split,
        module: nn.Module,
        spec: SelfAttention,
        carried: bool,
        known_callers: set[str],
    ) -> None:
        super().__init__(model, split)
        self.module, self.spec, self.carried = module, spec, carried
        self.caller = type(getattr(module, "processor", module)).__name__
        self.key_masks = hasattr(module, "processor")
        self.known_callers = known_callers  # those that have been seen to call SDPA
        hooks = diffusers_hooks(module)
        self.is_cached = any(hook._is_stateful for hook in hooks)
        self.is_skipped = any(type(hook).__name__ == "AttentionProcessorSkipHook" for hook in hooks)
        self.arguments = Arguments.of(module)
        self.replace(module, "forward", self.forward)
        is_hooked = getattr(self.original, "__func__", None) is not type(module).forward
        self.fused: Callable[..., Any] | None = None
        if spec.fused is not None and not is_hooked:
            self.fused = spec.fused(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None:
            return self.original(*args, **kwargs)
        named = self.arguments.named(args, kwargs)
        total = named.pop(CARRIED, None)
        if self.spec.rope is not None:
            total = self.spec.rope.length(named)
            self.spec.rope(Call(self.module, named, self.split))
        elif self.carried and total is None:
            raise not_through_call()
        sizes = None if total is None else self.split.sizes(total)
        exchange = Exchange(self.split, sizes, self.spec, self.caller, self.key_masks)
        if self.fused is not None:
            return self.fused(self.module, exchange.attend, **named)

        args, kwargs = self.arguments.passed(named, len(args))
        with exchange:
            output = self.original(*args, **kwargs)
        # A cache or skip-layer guidance may leave attention out. Anything else that did not call
        # SDPA has attended within one shard.
        from_cache = self.is_cached and not exchange.projected and self.caller in self.known_callers
        if not (exchange.calls or from_cache or self.is_skipped or named.get("all_perturbed")):
            raise ValueError(
                f"{self.caller} did not call scaled_dot_product_attention, so its tokens were not "
                f"exchanged. {USE_SDPA}"
            )
        if exchange.calls and not torch.compiler.is_compiling():
            self.known_callers.add(self.caller)
        return output


def not_through_call() -> ValueError:
    return ValueError(
        "call a parallelized model as model(...): its forward method or one of its layers alone "
        "skips the hooks that compare and split the inputs"
    )
