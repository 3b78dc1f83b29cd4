"""The tensor subclass, and the ways between it, its local rows and the whole."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from seqweave.collectives import all_gather, all_reduce
from seqweave.compiling import only_inlined
from seqweave.plan.orders import Order
from seqweave.sharded import bypasses, callers, runs
from seqweave.sharded.bypasses import Proxy
from seqweave.sharded.names import constant, in_usual_words, name_of, takes
from seqweave.sharded.runs import EVERY, Runs
from seqweave.torch_private import DisableTorchFunctionSubclass, tree_leaves

# Takes the operator and its arguments, and gives NotImplemented to leave them to the fallback.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_found: dict[tuple[Any, ...], str] = {}
POINTWISE, FALLBACK = "any pointwise operator", "any other"
SomeRule = TypeVar("SomeRule", bound=Rule)


class SequenceGroup:
    """The ranks that share a tensor, and the options of its attention."""

    def __init__(self, group: ProcessGroup, check: bool, options: dict[str, Any]) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.check, self.options = check, options
        self.has_lone_hooks = False  # which some ranks have on the model, and others not
        bypasses.watch_scripts()

    def __deepcopy__(self, memo: object) -> "SequenceGroup":
        return SequenceGroup(self.group, self.check, self.options)


class Cut(NamedTuple):
    dim: int
    runs: Runs
    ranks: SequenceGroup
    # The rows may be contiguous on some ranks only, so their strides must not decide on a copy.
    is_irregular: bool = False


class Sharded(Proxy):
    """Its storage and its gradient are this rank's rows. Its shape and values are the whole's."""

    cut: Cut

    @classmethod
    @only_inlined()
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            bypasses.note_inlined()
        elif callers.want_local_rows(cls, func):
            return as_stored(func, *args, **kwargs)
        given, named = in_usual_words(args, kwargs) if kwargs else (args, kwargs)
        key = _rule_for(func, len(given), tuple(named))
        if key is not None and (not named or named.get("out") is None):
            result = RULES[key](func, *given, **named)
            if result is not NotImplemented:
                return result
        return RULES[FALLBACK](func, *args, **kwargs)


@constant
def _rule_for(func: Any, count: int, keywords: tuple[str, ...]) -> str | None:
    """The key of the rule that can take such a call."""
    call = func, count, keywords
    if call in _found:
        return _found[call]
    name, is_pointwise = name_of(func)
    key = name if name in RULES else POINTWISE if is_pointwise else None
    if key is None or not count or not takes(RULES[key], count, keywords):
        return None
    _found[call] = key
    return key


def rule(names: str) -> Callable[[SomeRule], SomeRule]:
    """For the functions, methods and attributes of these names."""

    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def call(func: Any, *args: Any, **kwargs: Any) -> Any:
    """How a rule uses other rules. Inside one, the compiler would run `func` on the local rows."""
    if is_dynamo_compiling():
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Proxy):
                return type(x).__torch_function__(func, (), args, kwargs)
    return func(*args, **kwargs)


def as_stored(func: Any, *args: Any, **kwargs: Any) -> Any:
    with DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def local(x: Tensor) -> Tensor:
    """A plain view of this rank's rows."""
    if not is_dynamo_compiling():  # This is quicker, but cannot be traced.
        return x.as_subclass(Tensor)
    with DisableTorchFunctionSubclass():
        view: Tensor = torch.ops.aten.alias.default(x)
    return view


def shape_of(x: Tensor) -> list[int]:
    """The whole's."""
    if type(x) is Tensor:
        return list(x.shape)
    with DisableTorchFunctionSubclass():
        shape = list(x.shape)
    if isinstance(x, Sharded):
        shape[x.cut.dim] = runs.total(x.cut.runs)
    return shape


def placed(
    rows: Tensor,
    cut: Cut,
    dim: int | None = None,
    held: Runs | None = None,
    is_irregular: bool = False,
) -> Tensor:
    """The tensor of which this rank has `rows`. It is cut as `cut`, but for `dim` and `held`."""
    has_same_runs, held = held is None, cut.runs if held is None else held
    if len(held) == 0 or (len(held) == 1 and held[0][1] == EVERY):
        return rows
    x = rows.as_subclass(Sharded)
    dim = cut.dim if dim is None else dim
    is_same = has_same_runs and dim == cut.dim and is_irregular == cut.is_irregular
    x.cut = cut if is_same else Cut(dim, held, cut.ranks, is_irregular)
    return x


def strided(rows: Tensor, cut: Cut, dim: int | None = None) -> Tensor:
    """As `placed`, for a view that need not be contiguous. With a row or none it may well be."""
    return placed(rows, cut, dim, None, cut.is_irregular or runs.is_thin(cut.runs, cut.ranks.size))


def own(x: Tensor, dim: int, held: Runs, rank: int) -> Tensor:
    """The rows of a plain whole tensor that `rank` holds."""
    pieces = [x.narrow(dim, start, length) for start, length in runs.spans(held, rank) or [(0, 0)]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def cut_as(x: Tensor, cut: Cut) -> Tensor:
    """A copy, so that the plain whole `x` can be freed."""
    bypasses.watch_compiler()
    rows = own(x, cut.dim, cut.runs, cut.ranks.rank).clone()
    return placed(rows, cut) if x.is_contiguous() else strided(rows, cut)


def cut_evenly(x: Tensor, dim: int, ranks: SequenceGroup, unit: int = 1) -> Tensor:
    """`x` itself if it is cut already, or is too short."""
    if isinstance(x, Sharded) or x.shape[dim] < unit * ranks.size or ranks.size == 1:
        return x
    return cut_as(x, Cut(dim % x.dim(), runs.even(x.shape[dim], ranks.size, unit), ranks))


def fitted(x: Any, dim: int, cut: Cut) -> Any:
    """An operand's rows along `dim` that go with `cut`. One that broadcasts there stays whole."""
    if not isinstance(x, Tensor):
        return x
    if isinstance(x, Sharded):
        if x.cut.dim == dim and runs.are_equal(x.cut.runs, cut.runs):
            return local(x)
        x = whole(x)
    if dim < 0 or (x.shape[dim] == 1 and runs.total(cut.runs) != 1):
        return x
    if x.shape[dim] != runs.total(cut.runs):  # Once cut, it could fit on some ranks.
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} must have length {runs.total(cut.runs)} in "
            f"dimension {dim}, to match the other operand"
        )
    return own(x, dim, cut.runs, cut.ranks.rank)


def once(rows: Tensor, dim: int, cut: Cut) -> tuple[Tensor, Runs]:
    """Without copies: the rows that every rank holds are left to the first."""
    rank = cut.ranks.rank
    if EVERY not in [owner for _, owner in cut.runs]:
        return rows, cut.runs
    if rank != 0:
        mine = [
            (n, 0 if owner == EVERY else rank) for n, owner in cut.runs if owner in (rank, EVERY)
        ]
        rows = own(rows, dim, tuple(mine), rank)
    return rows, runs.tidy([(n, 0 if owner == EVERY else owner) for n, owner in cut.runs])


def whole(x: Any) -> Any:
    """A plain tensor with the same bits on every rank, if `x` is cut. All ranks must call this."""
    if not isinstance(x, Sharded):
        return x
    dim, ranks = x.cut.dim, x.cut.ranks
    rows, held = once(local(x), dim, x.cut)
    owners = [owner for _, owner in held]
    order = None if owners == sorted(owners) else Order(*zip(*held, strict=True))
    sizes = [runs.held(held, rank) for rank in range(ranks.size)]
    return all_gather(rows, dim, ranks.group, sizes=sizes, order=order, check=will_check(ranks))


def summed(term: Tensor, ranks: SequenceGroup) -> Tensor:
    return all_reduce(term, ranks.group, check=will_check(ranks))


def will_check(ranks: SequenceGroup) -> bool:
    """Call this before any exchange. A forward has agreed once, but what outlives it has not."""
    if torch.compiler.is_compiling():
        return False
    callers.refuse_own_backward()
    if ranks.has_lone_hooks:
        callers.refuse_hook()
    return ranks.check and not callers.has_agreed(ranks.group)
