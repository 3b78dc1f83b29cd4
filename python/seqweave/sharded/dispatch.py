"""Which rule takes a call, and the floor under the rules that nothing gets past.

Torch asks `__torch_function__` of most calls, above autograd, and rules answer there. Whatever it
does not ask there comes to `__torch_dispatch__` as aten operators, with autograd already seen to.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from seqweave.compiling import only_inlined
from seqweave.sharded import recipes, runs
from seqweave.sharded.aliases import as_alias
from seqweave.sharded.attributes import ON_ANY_PROXY, PLAIN_METHODS
from seqweave.sharded.fallback import gathering, natively, resizing, written_by
from seqweave.sharded.history import dense, gathered, linked
from seqweave.sharded.names import as_function, in_usual_words, may_view, name_of, takes
from seqweave.sharded.pointwise import pointwise
from seqweave.sharded.proxy import KEYS, Proxy, Sharded, WholeView
from seqweave.sharded.shapes import FEWEST_ROWS
from seqweave.sharded.tensor import RULES, Rule, cut_evenly
from seqweave.sharded.views import VIEWS, gathered_view
from seqweave.torch_private import (
    HigherOrderOperator,
    call_past_torch_function,
    has_dual_level,
    has_own_dispatch,
    is_below_autograd,
    is_other_subclass,
    is_tracing,
    outside_functorch,
    tree_map_only,
    under_functorch,
)
from seqweave_ops import backend

_FOR_REPLAY = Sharded, WholeView, KEYS, PLAIN_METHODS, linked, as_alias, dense


@only_inlined()
def _function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    replay = backend.native("replay")
    if replay is None:
        return _by_rule(func, types, args, kwargs or {})
    return replay(_FOR_REPLAY, _without_recipe, func, types, args, kwargs)


def _without_recipe(func: Any, types: Any, args: Any, kwargs: Any, keyed: Any = None) -> Any:
    run = partial(_by_rule, func, types, args, kwargs or {})
    return run() if name_of(func)[0] in ON_ANY_PROXY else _recorded(run, func, keyed)


def _recorded(run: Callable[[], Any], func: Any, keyed: Any) -> Any:
    """`keyed` has a key and the operands, if the call is of a kind that may have a recipe."""
    if keyed is None or is_tracing():
        return run()
    key, operands = keyed
    forms = [x.form for x in operands if isinstance(x, Proxy)]
    return recipes.record(run, key, operands, (func, forms))


def as_operator(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A function of our own that takes proxies, with recipes as torch's operators have."""

    def without_recipe(func: Any, types: Any, args: Any, kwargs: Any, keyed: Any = None) -> Any:
        return _recorded(partial(rule, *args, **kwargs), func, keyed)

    def operator(*args: Any, **kwargs: Any) -> Any:
        replay = backend.native("replay")
        if replay is None:
            return rule(*args, **kwargs)
        return replay(_FOR_REPLAY, without_recipe, rule, (), args, kwargs)

    return operator


def _by_rule(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)[0]
    if name in ON_ANY_PROXY:
        return RULES[name](func, *args, **kwargs)
    if isinstance(func, HigherOrderOperator):  # Without a rule, its body asks for itself.
        if name in RULES:
            return RULES[name](func, *args, **kwargs)
        if name == "custom_function_call":  # a Function under vmap, as in `create_block_mask`
            with outside_functorch():
                args, kwargs = tree_map_only(Proxy, gathered, (args, kwargs))
            return func(*args, **kwargs)
        return call_past_torch_function(func, args, kwargs)
    if is_below_autograd() or under_functorch() or has_dual_level():
        return natively(func, *args, **kwargs)
    operands = _operands(args, kwargs)
    if others := [x for x in operands if is_other_subclass(x) and not isinstance(x, Proxy)]:
        return _by_other_subclass(others, func, types, args, kwargs)
    result = _on_rows(func, operands, args, kwargs)
    if result is not NotImplemented:
        return result
    is_view = args and (name in VIEWS or may_view(func))
    return (gathered_view if is_view else gathering)(func, *args, **kwargs)


@only_inlined()
def _dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    operands = _operands(args, kwargs)
    if any(has_own_dispatch(x) and not isinstance(x, Proxy) for x in operands):
        return NotImplemented
    if torch.Tag.inplace_view in func.tags:
        if func is not torch.ops.aten.detach_.default:
            raise resizing()
        return args[0]
    if name_of(func)[0] in ("_make_dual", "_fw_primal"):  # Below autograd they are just that.
        func, args = torch.ops.aten.alias.default, args[:1]
    # Inference mode leaves it to us to take a composite apart.
    if torch.is_inference_mode_enabled() and func.namespace == "aten":
        result = natively(func.decompose, *args, **kwargs)
        if result is not NotImplemented:
            return result
    with torch.no_grad():
        result = _on_rows(func, operands, args, kwargs)
        if result is not NotImplemented:
            return result
        return (gathered_view if func.is_view else gathering)(func, *args, **kwargs)


def _operands(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += _operands(x, {})
    return found


def _on_rows(func: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    given, named = in_usual_words(args, kwargs) if kwargs else (args, kwargs)
    rule = _rule_for(func, len(given), tuple(named))
    if rule is None or named.get("out") is not None:
        return NotImplemented
    name = name_of(func)[0]
    if name not in VIEWS and any(isinstance(x, WholeView) for x in operands):
        if any(isinstance(x, WholeView) for x in written_by(func, args, kwargs)):
            return NotImplemented
        if not any(isinstance(x, Sharded) for x in operands):
            return _on_whole_views(func, operands, args, kwargs)
        given, named = tree_map_only(WholeView, gathered, (given, named))
    return rule(as_function(func), *given, **named)


def _on_whole_views(func: Any, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    """For an operator with a rule, which so gives no view but perhaps its operand."""
    is_image = args and isinstance(args[0], WholeView) and args[0].origin is not None
    if is_image and name_of(func)[0] in ("conv2d", "conv3d"):
        image = cut_evenly(args[0], -2, args[0].form.ranks)  # Tokens were gathered to make it.
        if isinstance(image, Sharded):
            recipes.discard()
            return func(image, *args[1:], **kwargs)
    writes = any(x is not None for x in written_by(func, args, kwargs))
    if name_of(func)[1] and len(operands) > 1 and not writes and (frames := _by_frames(operands)):
        recipes.discard()
        args, kwargs = tree_map_only(Tensor, lambda x: frames.get(id(x), x), (args, kwargs))
        return func(*args, **kwargs)
    first = gathered(operands[0])
    args, kwargs = tree_map_only(
        Tensor, lambda x: first if x is operands[0] else gathered(x), (args, kwargs)
    )
    result = recipes.step(func, *args, **kwargs)
    return operands[0] if result is first else result


def _by_frames(operands: list[Tensor]) -> dict[int, Tensor]:
    """Tokens that were gathered to be viewed as frames, by their id, with each frame cut."""
    for x in operands:
        if isinstance(x, WholeView) and x.origin is not None and x.is_contiguous():
            source, ranks = x.origin.source, x.form.ranks
            dim, count = source.cut.dim, source.ndim
            is_framed = x.ndim == count + 1 and x.shape[:dim] == source.shape[:dim]
            is_framed = is_framed and x.shape[dim + 2 :] == source.shape[dim + 1 :]
            is_few = is_framed and x.shape[dim] * ranks.size <= runs.MOST_RUNS
            if is_few and x.shape[dim + 1] >= FEWEST_ROWS * ranks.size:
                return {id(x): cut_evenly(x, dim + 1, ranks)}
    return {}


@lru_cache(maxsize=4096)
def _rule_for(func: Any, count: int, keywords: tuple[str, ...]) -> Rule | None:
    name, is_pointwise = name_of(func)
    rule = RULES.get(name, pointwise if is_pointwise else None)
    return rule if rule is not None and count and takes(rule, count, keywords) else None


def _by_other_subclass(others: list[Any], func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """It must see the whole: it may take a scale from all tokens, or stand for a mask."""
    recipes.discard()
    for kind in types:
        if not issubclass(kind, Proxy):
            result = kind.__torch_function__(func, types, args, kwargs)
            if result is not NotImplemented:
                return result
    is_wrapper = any(map(has_own_dispatch, others))
    return (natively if is_wrapper else gathering)(func, *args, **kwargs)


Proxy.__torch_function__ = classmethod(_function)  # type: ignore[assignment]
Proxy.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
