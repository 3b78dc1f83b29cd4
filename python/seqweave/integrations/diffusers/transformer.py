"""Applies a Plan to a transformer."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.collectives import all_gather
from seqweave.integrations.api import unwrap
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.caches import adapt_caches
from seqweave.integrations.diffusers.dropout import Dropouts
from seqweave.integrations.diffusers.exchange import (
    CARRIED,
    USE_SDPA,
    AttentionPatch,
    not_through_call,
)
from seqweave.integrations.diffusers.patching import Arguments, Patch, Watch, find
from seqweave.integrations.diffusers.plan import Call, Plan, Rule, own_tokens
from seqweave.integrations.randomness import noted_stream

# diffusers' attention backends that go through scaled_dot_product_attention.
_SDPA_BACKENDS = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")


class SplitTransformer:
    """Checks and cuts the model's inputs, and keeps its layers patched.

    Only the output's gather reads anything from here. Blocks may be rerun in backward, long after
    their forward, so they work everything out from their arguments.
    """

    def __init__(self, model: nn.Module, split: Split, plan: Plan) -> None:
        self.model, self.split, self.plan = model, split, plan
        self.scope: ExitStack | None = None  # during a call; what it holds ends with the call
        self.running = False
        texts = [spec.text for spec in plan.attention.values() if spec.text]
        self._dropouts = Dropouts(model, split, texts[0] if texts else None)
        self.total: int | None = None
        self._arguments = _checked_arguments(model, plan.inputs.get("", ()))
        self._attention: list[AttentionPatch] = []
        self._known_callers: set[str] = set()
        self._caches: dict[str, Any] = {}
        self._watch = Watch(model, split, self._patch_layers)
        self._refresh()
        # Hooks, because offloading and caches replace `forward` and later put back what they found.
        split.add_pre_hook(model, self._begin)
        split.add_hook(model, self._end)
        for name in "_call_impl", "_compiled_call_impl":
            if getattr(model, name) is not None:
                _Scope(self, name)

    def _patch_layers(self, split: Split) -> None:
        model, plan = self.model, self.plan
        self._attention = []  # The old ones are retired, even if a cache is now refused.
        self._caches = adapt_caches(model, split)
        self._dropouts.patch_layers(split)
        for pattern, rules in plan.inputs.items():
            for module in find(model, pattern) if pattern else ():
                _InputPatch(model, split, module, rules)
        carried = plan.carrier is not None
        self._attention = [
            AttentionPatch(model, split, unwrap(module), spec, carried, self._known_callers)
            for pattern, spec in plan.attention.items()
            for module in find(model, pattern)
        ]
        for pattern, dim in plan.outputs.items():
            for module in find(model, pattern):
                _OutputPatch(self, split, module, dim)

    def _refresh(self) -> None:
        self._watch.refresh()
        dispatch = sys.modules.get("diffusers.models.attention_dispatch")
        default = dispatch._AttentionBackendRegistry.get_active_backend()[0] if dispatch else None
        for patch in self._attention:
            processor = getattr(patch.module, "processor", None)
            backend = getattr(processor, "_attention_backend", None) or default
            if processor is not None and backend not in (None, *_SDPA_BACKENDS):
                name = getattr(backend, "value", backend)
                raise ValueError(f"the attention backend {name!r} cannot be exchanged. {USE_SDPA}")

    @torch._disable_dynamo
    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.scope is None:
            raise not_through_call()
        whole = self._arguments.named(args, kwargs)
        call, kind, error = Call(model, dict(whole), self.split), None, None
        try:
            self._refresh()
            kind = self._dropouts.kind_of(whole)
            if kind is not None and self._caches:
                raise ValueError("a step cache cannot be used with dropout: call model.eval()")
            self._cut(call)
        except Exception as failure:  # The other ranks must hear of it, whatever it is.
            error = str(failure) if isinstance(failure, ValueError) else repr(failure)
        must_rehearse = kind is not None and kind not in self._dropouts.known
        settings = {
            "attention layers": len(self._attention),
            "processors": ", ".join(sorted({patch.caller for patch in self._attention})),
            "cache": self._caches,
            "whether dropout is yet to be rehearsed": must_rehearse,
        }
        enter, total = self.scope.enter_context, call.total
        enter(self.split.forward(type(model).__name__, {**settings, **whole}, model, error))
        self.running, self.total = True, total
        if kind is not None:
            if must_rehearse:
                self._dropouts.rehearse(kind, partial(self._rehearsal, whole, len(args)), total)
            self._dropouts.choose(kind)
        tokens = 0 if total is None else own_tokens(total, self.split)[1]
        enter(noted_stream(model, self.split.rank, tokens))
        return self._arguments.passed(call.arguments, len(args))

    def _rehearsal(self, whole: dict[str, Any], positional: int) -> None:
        call = Call(self.model, dict(whole), self.split)
        self._cut(call)
        args, kwargs = self._arguments.passed(call.arguments, positional)
        self.model.forward(*args, **kwargs)

    def _cut(self, call: Call) -> None:
        plan = self.plan
        if plan.tokens is not None:
            call.total = plan.tokens(self.model, call.arguments)
            own_tokens(call.total, self.split)
        for rule in plan.inputs.get("", ()):
            rule(call)
        if plan.carrier is not None:
            given = call.arguments.get(plan.carrier) or {}
            call.arguments[plan.carrier] = {**given, CARRIED: call.total}

    @torch._disable_dynamo
    def _end(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """The user's later hooks get the caller's generators."""
        if self.scope is not None:
            self.scope.close()


class _Scope(Patch):
    """Goes round the model's hooks, none of which would hear of a KeyboardInterrupt."""

    def __init__(self, owner: SplitTransformer, name: str) -> None:
        super().__init__(owner.model, owner.split)
        self.owner = owner
        self.replace(owner.model, name, self.call)

    @torch._disable_dynamo(recursive=False)
    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None or self.owner.scope is not None:
            return self.original(*args, **kwargs)
        try:
            with ExitStack() as self.owner.scope:
                return self.original(*args, **kwargs)
        finally:
            self.owner.scope, self.owner.running = None, False


class _InputPatch(Patch):
    def __init__(
        self, model: nn.Module, split: Split, module: nn.Module, rules: Sequence[Rule]
    ) -> None:
        super().__init__(model, split)
        self.rules, self.arguments = rules, _checked_arguments(module, rules)
        split.add_pre_hook(module, self.apply_rules)

    def apply_rules(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.model is None:
            return None
        call = Call(module, self.arguments.named(args, kwargs), self.split)
        for rule in self.rules:
            rule(call)
        return self.arguments.passed(call.arguments, len(args))


class _OutputPatch(Patch):
    def __init__(self, owner: SplitTransformer, split: Split, module: nn.Module, dim: int) -> None:
        super().__init__(owner.model, split)
        self.owner, self.dim = owner, dim
        split.add_hook(module, self.gather)

    def gather(self, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if self.model is None:
            return output
        if not self.owner.running:
            raise not_through_call()
        total, group = self.owner.total, self.split.group
        if total is None:
            return all_gather(output, self.dim, group)
        return all_gather(output, self.dim, group, sizes=self.split.sizes(total), check=False)


def _checked_arguments(module: nn.Module, rules: Sequence[Rule]) -> Arguments:
    arguments = Arguments.of(module)
    for rule in rules:
        if (name := getattr(rule, "argument", None)) and not arguments.accepts(name):
            raise ValueError(
                f"the plan names the argument {name!r}, which {type(module).__name__} does not take"
            )
    return arguments
