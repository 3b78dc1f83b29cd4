"""What every integration works with: the group, the options, undoable patches, the input check."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqweave.attention.api import attention
from seqweave.attention.options import KernelChoice
from seqweave.compiling import between_graphs
from seqweave.host_generators import borrowing, host_states
from seqweave.integrations.fingerprint import fingerprints, number_of
from seqweave.integrations.randomness import FirstRank
from seqweave.integrations.settings import Survey, hook_count, may_draw, settings
from seqweave.integrations.unused_weights import UnusedWeights
from seqweave.integrations.weight_hooks import WeightHooks
from seqweave.integrations.weights import Weights
from seqweave.plan.problem import Pipeline
from seqweave.plan.rows import shard_sizes
from seqweave.randomness import is_capturing, next_seed, seeded_stream
from seqweave.ranks.agreement import agree
from seqweave.ranks.failures import guard
from seqweave.sharded import SequenceGroup
from seqweave.sharded.attention.libraries import route_libraries
from seqweave.torch_private import uncompiled, under_functorch

_ABSENT = ...  # a marker that is still itself in a deep copy


class _Depth(threading.local):
    def __init__(self) -> None:
        self.depth = 0

    @between_graphs
    def __enter__(self) -> None:
        self.depth += 1

    @between_graphs
    def __exit__(self, *_: object) -> None:
        self.depth -= 1


IN_MODEL = _Depth()  # how many models' forwards this thread is in


class Split:
    """How one model is split over a group, and the changes made to it to that end.

    Patches and hooks must be bound methods, partials or plain functions that hold no model in a
    closure. Then a deep copy of the model gets patches of its own, which drive the copy.
    """

    def __init__(
        self,
        group: ProcessGroup,
        *,
        kernel: KernelChoice = None,
        chunks: int | str | Pipeline = "auto",
        wire_dtype: torch.dtype | None = None,
        check: bool = True,
        keep_attention: bool = True,
        skip_padding: bool = True,
    ) -> None:
        route_libraries()
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.options: dict[str, Any] = {
            "kernel": kernel,
            "chunks": chunks,
            "wire_dtype": wire_dtype,
        }
        self.check, self.keep_attention, self.skip_padding = check, keep_attention, skip_padding
        self.ranks = SequenceGroup(group, check, self.options)
        self._weights: WeakKeyDictionary[nn.Module, Weights] = WeakKeyDictionary()
        self._surveys: dict[int, Survey] = {}
        self._unused, self._first_rank = UnusedWeights(), FirstRank(group)
        self._undo: list[Callable[[], object]] = []
        self._weight_hooks = WeightHooks()

    @property
    def keywords(self) -> dict[str, Any]:
        """As `parallelize` was given them."""
        switches = "check", "keep_attention", "skip_padding"
        return self.options | {name: getattr(self, name) for name in switches}

    def like(self, group: ProcessGroup, **options: Any) -> "Split":
        """A new one with these settings, but for `options`."""
        return Split(group, **self.keywords | options)

    def branch(self, **options: Any) -> "Split":
        """A Split like this but for `options`. It can be undone alone, and is undone with this."""
        branch = self.like(self.group, **options)
        if not options:
            branch.ranks = self.ranks
        self.on_undo(branch.undo)
        return branch

    def survey(self, model: nn.Module) -> Survey:
        known = self._surveys.get(id(model))
        if known is None or not known.is_current():
            known = self._surveys[id(model)] = Survey(model)
        return known

    def sizes(self, total: int) -> list[int]:
        """Every rank's share of `total` tokens."""
        return list(shard_sizes(total, self.size))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
        """`sw.attention` with the user's options, inside a forward whose inputs were agreed on."""
        options = {"check": self.ranks.has_lone_hooks, **self.options, **keywords}
        return attention(q, k, v, self.group, **options)

    @contextmanager
    def forward(
        self,
        operation: str,
        inputs: Mapping[str, Any],
        model: nn.Module,
        error: str | None = None,
        survey: Survey | None = None,
    ) -> Iterator[None]:
        """Every split forward runs in this, once the ranks agree on `inputs`. It may be nested.

        If `model` trains, or the ranks were seeded apart, the global generators give all ranks one
        stream in here, which follows from the first rank's. Work on plain shards must go from
        torch's to a rank's own.
        """
        with (
            guard(self.group, operation, self.check, spans_backward=True),
            self._agree_on_forward(operation, inputs, model, error, survey),
            self.ranks.running(model),
        ):
            yield

    @uncompiled
    def _agree_on_forward(
        self,
        operation: str,
        inputs: Mapping[str, Any],
        model: nn.Module,
        error: str | None,
        survey: Survey | None,
    ) -> AbstractContextManager[None]:
        """Gives the context for the forward, in which the ranks draw alike."""
        if error is not None and (not self.check or under_functorch()):
            raise ValueError(f"{operation}: {error}")
        survey = survey or self.survey(model)
        if torch.is_grad_enabled():
            self._unused.cover(survey.modules, self.set_attribute)
        trains, has_dropout = survey.ask(may_draw)
        hooks = self._weight_hooks
        hooked = hooks.find(survey) if torch.is_grad_enabled() else {}
        if not self.check:
            hooks.precede(hooked.values(), self.ranks)
        if not self.check and (not trains or is_capturing()):
            return _running(next_seed() if trains else None, has_dropout)
        own = host_states()
        numbers = next_seed(), *self._first_rank.numbers(own)
        if self.check:
            places = number_of(*hooked)
            ranks = self._agree_on_model(operation, survey, inputs, error, (*numbers, places))
            # Those that one rank alone has can only be there to watch.
            if all(theirs[-1] == places for theirs in ranks):
                hooks.precede(hooked.values(), self.ranks)
            ranks = [theirs[:-1] for theirs in ranks]
        else:
            ranks = agree(self.group, operation, {}, numbers)
        seeds = [theirs[0] for theirs in ranks]
        first = self._first_rank.states(own, [theirs[1:] for theirs in ranks])
        is_shared = trains or len(set(seeds)) > 1
        scopes = [borrowing(own, first)]
        if self.check:
            scopes.append(_afterwards(self._weights_of(model)))
        return _running(seeds[0] if is_shared else None, has_dropout, *scopes)

    def _agree_on_model(
        self,
        operation: str,
        survey: Survey,
        inputs: Mapping[str, Any],
        error: str | None,
        numbers: Sequence[int],
    ) -> list[tuple[int, ...]]:
        model = survey.modules[0]
        weights = self._weights_of(model)
        own: list[Any] = [weights.digest(survey), survey.ask(hook_count), *numbers]
        shared = {**survey.ask(settings, torch.is_grad_enabled()), **inputs}
        ranks = self.agree_on_inputs(operation, shared, error, own)
        weights.settle([theirs[0] for theirs in ranks], model, operation)
        self.ranks.has_lone_hooks = len({theirs[1] for theirs in ranks}) > 1
        return [theirs[2:] for theirs in ranks]

    @contextmanager
    def same_weights(self, operation: str, model: nn.Module) -> Iterator[None]:
        """Around code that runs `model` in other ways than by a split forward."""
        if not self.check:
            yield
            return
        weights, survey = self._weights_of(model), self.survey(model)
        ranks = agree(self.group, operation, {}, [weights.digest(survey)()])
        weights.settle([digest for (digest,) in ranks], model, operation)
        with _afterwards(weights):
            yield

    def _weights_of(self, model: nn.Module) -> Weights:
        return self._weights.get(model) or self._weights.setdefault(model, Weights(self.group))

    @uncompiled
    def agree_on_inputs(
        self,
        operation: str,
        inputs: Mapping[str, Any],
        error: str | None = None,
        numbers: Sequence[int | Callable[[], int]] = (),
    ) -> list[tuple[int, ...]]:
        """Raise the same ValueError on every rank if any has an `error`, or their `inputs` differ.

        `inputs` maps names to nests of tensors and plain values, which are compared bit for bit.
        This takes one header round, and waits for the device once. Gives every rank's `numbers`,
        of which those that are still on the device are read after that wait.
        """
        modes = {"grad mode": torch.is_grad_enabled(), "autocast": _autocast_dtypes()}
        modes |= {"keep_attention": self.keep_attention, "skip_padding": self.skip_padding}
        try:
            fields = fingerprints({**modes, **self.options, **inputs})
        except (RuntimeError, TypeError) as failure:
            fields, error = {}, error or f"the inputs cannot be compared between ranks: {failure}"
        texts = {name: _Text(x) for name, x in fields.items()}
        values = [number() if callable(number) else number for number in numbers]
        try:
            return agree(self.group, operation, texts, values, error)
        except ValueError as failure:
            if "ranks disagree" not in str(failure):
                raise
            raise ValueError(
                f"{failure}. Every rank of the group must pass the same whole inputs: give the "
                "ranks the same samples and seeds, or send one rank's with sw.broadcast. With a "
                "transformers or TRL Trainer, call share_samples(trainer)"
            ) from None

    def set_attribute(self, target: object, name: str, value: object) -> None:
        """Set `name` on this one object, past any __setattr__, so never as a submodule."""
        self.on_undo(partial(_restore, target, name, value, vars(target).get(name, _ABSENT)))
        vars(target)[name] = value

    def add_pre_hook(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        """Call `hook(module, args, kwargs)` before the forward; it may return new ones."""
        self.on_undo(module.register_forward_pre_hook(hook, with_kwargs=True, **options).remove)

    def add_hook(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        """Call `hook(module, args, kwargs, output)` after the forward; it may return a new one."""
        self.on_undo(module.register_forward_hook(hook, with_kwargs=True, **options).remove)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def forget_models(self) -> None:
        """Drop what it has noted of them, which keeps their modules alive."""
        self._surveys.clear()
        self._weights.clear()

    def undo(self) -> None:
        """Take back every change, last first."""
        self._weight_hooks.remove()
        self.forget_models()
        while self._undo:
            self._undo.pop()()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        twin = memo[id(self)] = self.like(self.group)
        twin.ranks = copy.deepcopy(self.ranks, memo)
        twin._undo = copy.deepcopy(self._undo, memo)
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a parallelized model cannot be pickled, because it holds a process group: "
            "save its state_dict(), or call sw.unparallelize(model) first"
        )


class _Text(str):
    """Appears in messages without quotes."""

    __repr__ = str.__str__


@contextmanager
def _running(
    seed: int | None, will_draw: bool, *scopes: AbstractContextManager[None]
) -> Iterator[None]:
    with IN_MODEL, ExitStack() as stack:
        if seed is not None:
            stack.enter_context(seeded_stream(seed, always_advance=will_draw))
        for scope in scopes:
            stack.enter_context(scope)
        yield


@contextmanager
def _afterwards(weights: Weights) -> Iterator[None]:
    try:
        yield
    finally:
        weights.after_forward()


def _autocast_dtypes() -> str:
    enabled = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return ", ".join(str(torch.get_autocast_dtype(device)) for device in enabled) or "off"


def _restore(target: object, name: str, ours: object, previous: object) -> None:
    if vars(target).get(name, _ABSENT) is not ours:  # Someone has set it since, and theirs stays.
        return
    if previous is _ABSENT:
        del vars(target)[name]
    else:
        vars(target)[name] = previous
