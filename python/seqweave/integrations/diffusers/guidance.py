"""Runs a pipeline's guidance passes side by side, one on each lane of a mesh.

Every rank runs the whole pipeline. A call of the denoiser goes to one lane, which runs it at once,
or is cut by samples over all. The others skip it. All get pending tensors, go on to the next call,
and gather when the pipeline first needs a value:

    lane 0:  run "cond"    skip "uncond"  | gather |  scheduler
    lane 1:  skip "cond"   run "uncond"   | gather |  scheduler
"""

import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqweave.collectives import broadcast
from seqweave.group import GuidanceMesh
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers import denoiser_state as state
from seqweave.integrations.diffusers.batches import batch_size, take_rows, try_rows
from seqweave.integrations.diffusers.lanes import Form, Lanes
from seqweave.integrations.diffusers.parts import is_denoiser, parts_of
from seqweave.integrations.diffusers.pending import Pending
from seqweave.integrations.diffusers.private import execution_device
from seqweave.integrations.fingerprint import fingerprints
from seqweave.integrations.installed import unwrap
from seqweave.plan.rows import shard_sizes
from seqweave.ranks.agreement import agree, share
from seqweave.ranks.failures import guard
from seqweave.torch_private import tree_flatten, tree_leaves

_MOST_KINDS = 256
_PLAIN = Tensor, type(None), str, numbers.Number, torch.dtype, torch.device
# Module.__call__ prefers this to all else, so it goes round every hook, patch and compiled graph.
_ENTRY = "_compiled_call_impl"


_Kind = tuple[object, ...]  # equal for calls that can be handled alike


class _Call(NamedTuple):
    run: Callable[[Any], Any]
    inputs: Any
    kind: _Kind
    texts: dict[str, str]  # by which the lanes compare their inputs


class _Known(NamedTuple):
    """What the first call of a kind has shown."""

    form: Form | None  # None if the output cannot be promised
    can_cut: bool


class Guidance:
    """Every choice in here follows from values that all ranks of the mesh share."""

    def __init__(self, split: Split, mesh: GuidanceMesh) -> None:
        self._split, self._mesh = split, mesh
        self._known: dict[_Kind, _Known] = {}
        self._homes: dict[str, dict[str, int]] = {}  # by denoiser, the lane of each cache context
        self._lanes: Lanes | None = None  # during a call, but for its callbacks

    @contextmanager
    def side_by_side(self, pipeline: Any) -> Iterator[None]:
        """Around one call of the pipeline."""
        device = execution_device(pipeline)
        denoisers = {x: name for name, x in parts_of(pipeline).items() if is_denoiser(name)}
        lanes = self._lanes = Lanes(self._mesh.across, device)
        try:
            with ExitStack() as stack:
                for denoiser, name in denoisers.items():
                    hooks = self._agree_on_denoiser(name, denoiser)
                    divert = _Diversion(denoiser, name, hooks, device, self._call)
                    stack.callback(divert.remove)
                # A rank that fails must reach its peers in whichever group they are waiting.
                for group in self._mesh.lane, self._mesh.across:
                    stack.enter_context(guard(group, "guidance", self._split.check, True))
                    agree(group, "guidance", {})
                yield
                lanes.backlog.settle()
        except BaseException:
            lanes.backlog.abandon()
            self._known.clear()  # The ranks may have stopped at different points.
            raise
        finally:
            self._lanes = None
        if not lanes.have_overlapped:
            warnings.warn(
                "no two passes of this call ran side by side, so a 1-D group would be faster. "
                "See docs/diffusers-pipelines.md for what can",
                stacklevel=1,
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around code that may run on some ranks only, and so must meet no pending tensor."""
        lanes, self._lanes = self._lanes, None
        assert lanes is not None
        try:
            lanes.backlog.settle()
            yield
        finally:
            self._lanes = lanes

    def _agree_on_denoiser(self, name: str, denoiser: nn.Module) -> tuple[int, ...]:
        """Compare it between lanes, which its own checks do not. Gives the ranks' hook counts."""
        split, model = self._split, unwrap(denoiser)
        state.refuse_weights_outside(self._mesh.lane, name, denoiser)
        if split.check:
            caches = {type(hook).__name__: vars(hook) for hook in state.stateful_hooks(model)}
            with Split(split.group).forward(name, {"cache": caches}, model):
                pass
        return tuple(share(split.group, state.count_hooks(model)))

    def _call(self, denoiser: "_Diversion", inputs: Any) -> Any:
        if (lanes := self._lanes) is None:
            raise ValueError("a callback cannot call the denoiser while guidance runs in parallel")
        leaves = tree_leaves(inputs)
        if any(isinstance(x, Pending) for x in leaves):
            lanes.backlog.settle()
        key, homes = state.state_key(denoiser.model), self._homes.setdefault(denoiser.name, {})
        # The model may write to an object, such as a cache of keys, that later passes read.
        if torch.is_grad_enabled() or not all(isinstance(x, _PLAIN) for x in leaves):
            if key in homes:
                raise ValueError(
                    f"this call of {denoiser.name} must run on all lanes, but only one has its "
                    "step cache's state. Pass a 1-D group"
                )
            return denoiser.run(inputs)

        processors = state.processors(denoiser.model)
        call = _Call(
            partial(denoiser.run_alone, may_count=key == state.ALL_PASSES),
            inputs,
            (denoiser.identity, processors, key is None, _outline(inputs)),
            fingerprints({"input": inputs}) if self._split.check else {},
        )
        if key is not None:  # A cache may decide from the whole batch, so that is never cut.
            home = 0 if key == state.ALL_PASSES else len(homes) % lanes.count
            return self._on_one_lane(call, lanes, homes.setdefault(key, home))
        # PAG treats samples by their place in the batch, too slightly for a trial in bf16 to show.
        may_cut = not any(name.startswith("PAG") for name in processors)
        output = self._by_samples(call, lanes) if may_cut else None
        return self._on_one_lane(call, lanes, lanes.idlest_first()[0]) if output is None else output

    def _by_samples(self, call: _Call, lanes: Lanes) -> Any | None:
        """None if the batch cannot be cut, which the first call of its kind tries out."""
        batch, known = batch_size(call.inputs), self._known.get(call.kind)
        if batch < lanes.count or (known is not None and not known.can_cut):
            return None
        order, sizes = lanes.idlest_first(), shard_sizes(batch, lanes.count)
        place = order.index(lanes.own)
        rows = slice(sum(sizes[:place]), sum(sizes[: place + 1]))
        if known is None:
            output = try_rows(call.run, call.inputs, rows)
            known = _Known(Form.of(output), can_cut=True)
            if not all(share(self._split.group, known.form is not None)):
                return None
            self._remember(call.kind, known)
        else:
            output = call.run(take_rows(call.inputs, rows))
        assert known.form is not None
        return lanes.defer(dict(zip(order, sizes, strict=True)), known.form, output, call.texts)

    def _on_one_lane(self, call: _Call, lanes: Lanes, lane: int) -> Any:
        output = call.run(call.inputs) if lane == lanes.own else None
        if (known := self._known.get(call.kind)) and known.form is not None:
            return lanes.defer({lane: batch_size(call.inputs)}, known.form, output, call.texts)
        # The other lanes cannot yet tell what to promise, so they wait.
        agree(self._mesh.across, "parallel guidance", call.texts)
        output = broadcast(output, self._mesh.across, src=lane)
        self._remember(call.kind, _Known(Form.of(output), can_cut=False))
        return output

    def _remember(self, kind: _Kind, known: _Known) -> None:
        if len(self._known) >= _MOST_KINDS:
            self._known.clear()
        self._known[kind] = known


class _Diversion:
    """Sends a denoiser's calls to `handle`. It is out of the way while the denoiser runs."""

    def __init__(
        self,
        denoiser: nn.Module,
        name: str,
        hooks: tuple[int, ...],
        device: torch.device,
        handle: Callable[["_Diversion", Any], Any],
    ) -> None:
        self.name, self.model = name, unwrap(denoiser)
        self.identity = name, type(self.model), hooks
        self._denoiser, self._device, self._handle = denoiser, device, handle
        self._insert()

    def _insert(self) -> None:
        self._displaced = vars(self._denoiser).get(_ENTRY)
        vars(self._denoiser)[_ENTRY] = self._enter

    def remove(self) -> None:
        vars(self._denoiser).pop(_ENTRY, None)
        if self._displaced is not None:
            vars(self._denoiser)[_ENTRY] = self._displaced

    def _enter(self, *args: Any, **kwargs: Any) -> Any:
        return self._handle(self, (args, kwargs))

    def run(self, inputs: Any) -> Any:
        self.remove()
        try:
            return self._denoiser(*inputs[0], **inputs[1])
        finally:
            self._insert()

    def run_alone(self, inputs: Any, may_count: bool) -> Any:
        """Run a call that other lanes skip."""
        with state.leaving_no_trace(self.model, inputs, self._device, may_count):
            return self.run(inputs)


def _outline(inputs: Any) -> _Kind:
    """What like calls have in common. Numbers, such as scales, may change from step to step."""
    leaves, tree = tree_flatten(inputs)
    return str(tree), *(
        (x.shape, x.dtype) if isinstance(x, Tensor) else x if isinstance(x, bool | str) else type(x)
        for x in leaves
    )
