"""Runs a pipeline's guidance passes side by side, one on each lane of a mesh.

Every rank runs the whole pipeline. A call of the denoiser goes to one lane, which runs it at once,
or is cut by samples over all. The others skip it. All get pending tensors, go on to the next call,
and gather when the pipeline first needs a value:

    lane 0:  run "cond"    skip "uncond"  | gather |  scheduler
    lane 1:  skip "cond"   run "uncond"   | gather |  scheduler

That is right only for passes that leave nothing behind. So every pass is watched, and all lanes run
the first ones, and those that follow a write.
"""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqweave.collectives import broadcast
from seqweave.integrations.common import IN_MODEL, Split
from seqweave.integrations.diffusers import denoiser_state as state
from seqweave.integrations.diffusers.batches import batch_size, take_rows, try_rows
from seqweave.integrations.diffusers.lanes import Form, Lanes
from seqweave.integrations.diffusers.parts import is_denoiser, parts_of
from seqweave.integrations.diffusers.pending import Pending
from seqweave.integrations.diffusers.private import execution_device
from seqweave.integrations.fingerprint import fingerprints, number_of
from seqweave.integrations.guidance_mesh import GuidanceMesh
from seqweave.integrations.installed import unwrap
from seqweave.integrations.settings import hook_count, modules_of, settings_of
from seqweave.plan.rows import shard_sizes
from seqweave.ranks.agreement import agree, share
from seqweave.ranks.failures import guard
from seqweave.torch_private import tree_flatten, tree_leaves

_MOST_KINDS = 256
# How many passes in a row must write nothing before the lanes divide them.
_FIRST_DOUBT, _DOUBT_AFTER_A_WRITE = 2, 4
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
        self._across = Split(mesh.across, check=split.check)  # Its ranks hold the same shards.
        self._known: dict[_Kind, _Known] = {}
        self._first_doubts: dict[_Kind, float] = {}  # by a denoiser's identity, as a call begins
        self._denoisers: list[_Diversion] = []  # during a call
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
                    self._agree_on_denoiser(name, denoiser)
                    stack.enter_context(self._across.same_weights(name, unwrap(denoiser)))
                    divert = _Diversion(denoiser, name, device, self._call)
                    stack.callback(divert.remove)
                    self._denoisers.append(divert)
                    self._identify(divert)
                # A rank that fails must reach its peers in whichever group they are waiting.
                for group in self._mesh.lane, self._mesh.across:
                    stack.enter_context(guard(group, "guidance", self._split.check, True))
                    agree(group, "guidance", {})
                yield
                lanes.backlog.settle()
        except BaseException:
            lanes.backlog.abandon()
            self._known.clear()  # The ranks may have stopped at different points.
            self._homes.clear()
            raise
        finally:
            self._lanes, self._denoisers = None, []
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
            for denoiser in self._denoisers:
                self._identify(denoiser)
        finally:
            self._lanes = lanes

    def _agree_on_denoiser(self, name: str, denoiser: nn.Module) -> None:
        """Compare it between lanes, which its own checks do not."""
        model = unwrap(denoiser)
        state.refuse_weights_outside(self._mesh.lane, name, denoiser)
        if self._split.check:
            caches = {type(hook).__name__: vars(hook) for hook in state.stateful_hooks(model)}
            self._split.agree_on_inputs(name, {**settings_of(model), "cache": caches})

    def _identify(self, denoiser: "_Diversion") -> None:
        """Wherever the user may have given it other code, of which nothing is known."""
        group, model = self._split.group, denoiser.model
        code = share(group, number_of(hook_count(modules_of(model)), denoiser.writes.code()))
        if (identity := (denoiser.name, type(model), *code)) != denoiser.identity:
            denoiser.identity = identity
            denoiser.doubt = max(share(group, self._first_doubts.get(identity, _FIRST_DOUBT)))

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
            partial(self._run_alone, denoiser),
            inputs,
            (denoiser.identity, processors, key is None, _outline(inputs)),
            fingerprints({"input": inputs}) if self._split.check else {},
        )
        if key == state.ALL_PASSES:
            call = call._replace(run=denoiser.run_cleanly)
            return self._on_one_lane(call, lanes, homes.setdefault(key, 0))
        known = self._known.get(call.kind)
        if (known is None or denoiser.doubt) and key not in homes:
            # A cache may decide from the whole batch, so that is never cut.
            may_cut = key is None and not any(map(state.treats_samples_by_place, processors))
            return self._on_all_lanes(call, lanes, denoiser, may_cut)
        if key is not None:
            return self._on_one_lane(call, lanes, homes.setdefault(key, len(homes) % lanes.count))
        if known is not None and known.form is not None and known.can_cut:
            shares, rows = _shares(call, lanes)
            return lanes.defer(shares, known.form, call.run(take_rows(inputs, rows)), call.texts)
        return self._on_one_lane(call, lanes, lanes.idlest_first()[0])

    def _on_all_lanes(
        self, call: _Call, lanes: Lanes, denoiser: "_Diversion", may_cut: bool
    ) -> Any:
        """All lanes then have whatever the pass leaves behind."""
        agree(self._mesh.across, "parallel guidance", call.texts)
        with denoiser.writes.watching():
            output = denoiser.run_cleanly(call.inputs)
        output = broadcast(output, self._mesh.across)  # Devices may round differently.
        if self._has_written(denoiser):
            return output
        denoiser.doubt = max(denoiser.doubt - 1, 0)
        if not denoiser.doubt:
            self._first_doubts.setdefault(denoiser.identity, 0)
        if not denoiser.doubt and call.kind not in self._known:
            may_cut = may_cut and batch_size(call.inputs) >= lanes.count
            can_cut = may_cut and self._can_cut(call, lanes, denoiser)
            self._remember(call.kind, _Known(Form.of(output), can_cut))
        return output

    def _can_cut(self, call: _Call, lanes: Lanes, denoiser: "_Diversion") -> bool:
        with denoiser.writes.watching():
            output = try_rows(denoiser.run_cleanly, call.inputs, _shares(call, lanes)[1])
        return not self._has_written(denoiser) and all(share(self._split.group, output is not None))

    def _has_written(self, denoiser: "_Diversion") -> bool:
        if not any(share(self._split.group, denoiser.writes.place)):
            return False
        denoiser.doubt = max(denoiser.doubt, _DOUBT_AFTER_A_WRITE)
        if not self._first_doubts.get(denoiser.identity):  # It may write as each call begins.
            self._first_doubts[denoiser.identity] = _FIRST_DOUBT
        return True

    def _run_alone(self, denoiser: "_Diversion", inputs: Any) -> Any:
        """Run what other lanes skip."""
        with denoiser.writes.watching():
            output = denoiser.run_cleanly(inputs)
        if (place := denoiser.writes.place) is not None:
            self._first_doubts[denoiser.identity] = math.inf
            raise ValueError(
                f"{type(denoiser.model).__name__} has begun to keep state between its passes, in "
                f"{place}, after they had been divided among the lanes. From the next call on, "
                f"every lane runs them all. {state.USE_ONE_DIMENSION}"
            )
        return output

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
        device: torch.device,
        handle: Callable[["_Diversion", Any], Any],
    ) -> None:
        self.name, self.model = name, unwrap(denoiser)
        self.identity: _Kind = ()
        self.writes = state.Writes(denoiser)
        self.doubt: float = 0  # passes that all lanes must still run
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
            with IN_MODEL:
                return self._denoiser(*inputs[0], **inputs[1])
        finally:
            self._insert()

    def run_cleanly(self, inputs: Any) -> Any:
        with state.leaving_no_trace(self.model, inputs, self._device):
            return self.run(inputs)


def _shares(call: _Call, lanes: Lanes) -> tuple[dict[int, int], slice]:
    """Each lane's count of samples, in their order, and this lane's samples."""
    order, sizes = lanes.idlest_first(), shard_sizes(batch_size(call.inputs), lanes.count)
    place = order.index(lanes.own)
    return dict(zip(order, sizes, strict=True)), slice(sum(sizes[:place]), sum(sizes[: place + 1]))


def _outline(inputs: Any) -> _Kind:
    """What like calls have in common. Numbers, such as scales, may change from step to step."""
    leaves, tree = tree_flatten(inputs)
    return str(tree), *(
        (x.shape, x.dtype) if isinstance(x, Tensor) else x if isinstance(x, bool | str) else type(x)
        for x in leaves
    )
