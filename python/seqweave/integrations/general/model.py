"""A split model's entries, in which ranks agree on whole inputs and from which they get outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.collectives import broadcast
from seqweave.integrations.common import Split
from seqweave.integrations.general.blocks import blocks_of
from seqweave.integrations.general.boundary import (
    Boundary,
    Visit,
    checked_arguments,
    first_gathered,
    gathered,
    not_through_call,
)
from seqweave.integrations.general.fused import FusedAttention
from seqweave.integrations.general.memory import patch_for_memory
from seqweave.integrations.general.plan import Call, Plan
from seqweave.integrations.general.report import Audit
from seqweave.integrations.general.rowwise import Rowwise
from seqweave.integrations.installed import unwrap
from seqweave.integrations.notices import Notices
from seqweave.integrations.patching import Arguments, Patch, Watch, find
from seqweave.integrations.settings import Survey
from seqweave.sharded import Sharded, whole
from seqweave.sharded.history import shared
from seqweave.torch_private import (
    compiler_at_work,
    has_dual_level,
    tree_leaves,
    tree_map,
    uncompiled,
    under_functorch,
)

Settings = Callable[[Survey], Mapping[str, Any]]  # that a library adds to what ranks compare

_CODING = "encode", "decode", "tiled_encode", "tiled_decode"


def split_module(
    model: nn.Module, split: Split, plan: Plan, settings: Settings | None = None
) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a seqweave Plan, not {type(plan).__name__}")
    (SplitAutoencoder if is_autoencoder(model) else SplitModel)(model, split, plan, settings)


def is_autoencoder(model: nn.Module) -> bool:
    return all(callable(getattr(type(model), name, None)) for name in ("encode", "decode"))


class _Parts:
    """Keeps a model's boundaries in place while its layers come and go."""

    may_run_alone = False

    def __init__(
        self, model: nn.Module, split: Split, plan: Plan, settings: Settings | None
    ) -> None:
        self.model, self.split, self.plan, self._settings = model, split, plan, settings
        self.visit = Visit(self.may_run_alone)
        self._notices = Notices()
        self.watch = Watch(model, split, self._patch_layers)
        self.watch.refresh()

    def _patch_layers(self, split: Split) -> None:
        model, plan = self.model, self.plan
        for pattern, spec in plan.attention.items():
            for module in map(unwrap, find(model, pattern, plan.is_strict)):
                is_hooked = (
                    getattr(Patch.beneath(module.forward), "__func__", None)
                    is not type(module).forward
                )
                if spec.fused and not is_hooked and (fused := spec.fused(module)):
                    FusedAttention(model, split, module, fused)
        for pattern in plan.rowwise:
            for module in find(model, pattern, plan.is_strict):
                Rowwise(model, split, unwrap(module))
        boundary = cache(lambda module: Boundary(model, split, module, self.visit))
        patch_for_memory(model, split, self._cut_blocks(boundary), self._notices)
        for pattern in filter(None, dict.fromkeys([*plan.inputs, *plan.outputs])):
            for module in map(unwrap, find(model, pattern, plan.is_strict)):
                rules = plan.inputs.get(pattern, ())
                checked_arguments(module, rules)
                boundary(module).rules.extend(rules)
                if pattern in plan.outputs:
                    boundary(module).gather = gathered

    def _cut_blocks(self, boundary: Callable[[nn.Module], Boundary]) -> list[nn.Module]:
        """Gives those that may have feed-forwards."""
        raise NotImplementedError

    @contextmanager
    def running(self, operation: str, prepare: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
        """`prepare` gives the inputs to agree on."""
        inputs, error, survey = {}, None, None
        try:
            if has_dual_level() or under_functorch():
                raise ValueError(
                    "seqweave cannot follow torch.func or forward-mode derivatives round a whole "
                    "split model. Use backward(), or take them inside a block"
                )
            given = prepare()
            survey = self.watch.refresh()  # No code of the user's may run between this and its use.
            inputs = {
                **(self._settings(survey) if self._settings and self.split.check else {}),
                **given,
            }
        except Exception as failure:  # The other ranks must hear of it, whatever it is.
            error = str(failure) if isinstance(failure, ValueError) else repr(failure)
        with self.split.forward(operation, inputs, self.model, error, survey):
            self.visit.depth += 1
            try:
                yield
            finally:
                self.visit.depth -= 1


class SplitModel(_Parts):
    """A model that is called."""

    def __init__(
        self, model: nn.Module, split: Split, plan: Plan, settings: Settings | None
    ) -> None:
        super().__init__(model, split, plan, settings)
        self.audit, self.is_compiled = Audit(self._notices), False
        self.scope: ExitStack | None = None  # during a call; what it holds ends with the call
        self._arguments = checked_arguments(
            model, plan.inputs.get("", ()) if plan.is_strict else ()
        )
        # Hooks, because offloading and caches replace `forward` and later put back what they found.
        split.add_pre_hook(model, self._begin)
        split.add_hook(model, self._end)
        for name in "_call_impl", "_compiled_call_impl":
            if getattr(model, name) is not None:
                _Scope(self, name)

    def _cut_blocks(self, boundary: Callable[[nn.Module], Boundary]) -> list[nn.Module]:
        blocks, ends = blocks_of(self.model)
        if not (blocks or self.plan.inputs):
            raise ValueError(
                f"parallelize finds no blocks in {type(self.model).__name__}. Name the input to "
                'cut, as in plan=Plan(inputs={"": [Shard("x")]}) (see docs/own-models.md)'
            )
        for block in blocks:
            boundary(block).cuts = True
        for block in ends:
            boundary(block).gather = gathered
        return blocks

    @uncompiled
    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.scope is None:
            raise not_through_call()
        given = self._arguments.named(args, kwargs)
        call = Call(model, dict(given), self.split.ranks)

        def prepare() -> Mapping[str, Any]:
            call.total = self.plan.tokens(model, given) if self.plan.tokens else None
            for rule in self.plan.inputs.get("", ()):
                rule(call)
            return given

        self.scope.enter_context(self.running(type(model).__name__, prepare))
        if not self.is_compiled and self.audit.is_due(model, given, self.split):
            self.scope.enter_context(self.audit.counting(model, self.split))
        return self._arguments.passed(call.arguments, len(args))

    @uncompiled
    def _end(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """The user's later hooks get whole tensors, and the caller's generators."""
        if self.scope is None:
            return None
        if sum(isinstance(x, Tensor) for x in tree_leaves(output)) > 1:
            output = tree_map(self._from_first_rank, output)
        output = gathered(tree_map(self._with_one_gradient, output))
        self.scope.close()
        return output

    def _with_one_gradient(self, x: Any) -> Any:
        """The ranks' losses may differ, and all that is whole inside must get the same gradient."""
        return shared(x, self.split.ranks) if type(x) is Tensor else x

    def _from_first_rank(self, x: Any) -> Any:
        """Rows that all ranks hold beside their own, such as audio, are rounded apart by each."""
        if not isinstance(x, Tensor) or isinstance(x, Sharded) or not x.is_floating_point():
            return x
        first = whole(x).clone(memory_format=torch.contiguous_format)
        first.detach().copy_(broadcast(first, self.split.group, check=False))
        return first


class _Scope(Patch):
    """Goes round the model's hooks, none of which would hear of a KeyboardInterrupt."""

    def __init__(self, owner: SplitModel, name: str) -> None:
        super().__init__(owner.model, owner.split)
        self.owner = owner
        self.replace(owner.model, name, self.call)

    @uncompiled(recursive=False)
    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None or self.owner.scope is not None:
            return self.original(*args, **kwargs)
        self.owner.is_compiled = bool(compiler_at_work())
        try:
            with ExitStack() as self.owner.scope:
                return self.original(*args, **kwargs)
        finally:
            self.owner.scope = None


class SplitAutoencoder(_Parts):
    """Each call of its encoder or decoder is cut by rows and gathered, so tiling works as it is."""

    may_run_alone = True

    def __init__(
        self, model: nn.Module, split: Split, plan: Plan, settings: Settings | None
    ) -> None:
        # The options tune the transformer. A VAE's one head is too wide for most kernels.
        split = split.branch(kernel=None, chunks="auto", wire_dtype=None)
        super().__init__(model, split, plan, settings)
        for name in (*_CODING, "_call_impl"):
            if callable(getattr(type(model), name, None)):
                _Coding(self, name)

    def _cut_blocks(self, boundary: Callable[[nn.Module], Boundary]) -> list[nn.Module]:
        for name in "encoder", "decoder":  # Servers drop the one that they do not use.
            if isinstance(coder := unwrap(getattr(self.model, name, None)), nn.Module):
                for block in blocks_of(coder)[0]:
                    boundary(block).cuts = True
                edge = boundary(coder)
                edge.cuts, edge.aligns, edge.gather = True, name == "encoder", first_gathered
        return []


class _Coding(Patch):
    """A method that users call, in which the ranks agree once for all frames and tiles."""

    def __init__(self, owner: SplitAutoencoder, name: str) -> None:
        super().__init__(owner.model, owner.split)
        method = "forward" if name == "_call_impl" else name
        self.owner, self.name = owner, f"{type(owner.model).__name__}.{method}"
        self.arguments = Arguments(getattr(type(owner.model), method))
        self.replace(owner.model, name, self.call)

    @uncompiled(recursive=False)
    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None or self.owner.visit.depth:
            return self.original(*args, **kwargs)
        with ExitStack() as scope:
            self._begin(scope, args, kwargs)
            return self.original(*args, **kwargs)

    @uncompiled
    def _begin(self, scope: ExitStack, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = {
            key: x for key, x in vars(self.model).items() if key.startswith(("use_", "tile_"))
        }
        inputs |= self.arguments.named(args, kwargs)
        scope.enter_context(self.owner.running(self.name, lambda: inputs))
