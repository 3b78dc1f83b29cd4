"""The edges of foreign code, where plain rows become sharded tensors, and the other way round."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from seqweave.integrations.randomness import drawing
from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.forms import (
    OUTPUT,
    Form,
    Path,
    arguments_of,
    converted,
    tensors_in,
    token_dim,
)
from seqweave.integrations.transformers.origin import has_foreign_hooks
from seqweave.integrations.transformers.patch import Inputs, StandIn, is_unsplit
from seqweave.integrations.transformers.tokens import Tokens
from seqweave.integrations.transformers.views import (
    View,
    as_rows,
    as_whole,
    current,
    sees_rows,
)
from seqweave.sharded import Sharded, runs, whole
from seqweave.sharded.proxy import Proxy
from seqweave.sharded.tensor import Cut, fitted, placed
from seqweave.torch_private import has_own_dispatch, in_backward, uncompiled

Convert = Callable[[Path, Tensor], Tensor]


class Edge(StandIn):
    """Converts the tensors on their way into the method that it stands for, and out again."""

    form: Form | None = None

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_live or is_unsplit():
            return self.original(*args, **kwargs)
        return self.cross(current.view, args, kwargs)

    def cross(self, view: View | None, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        raise NotImplementedError

    def _call(self, into: Convert, out: Convert, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        arguments = arguments_of(self.module)
        named = converted(arguments.named(args, kwargs), into)
        args, kwargs = arguments.passed(named, len(args))
        output = converted(self.original(*args, **kwargs), out, OUTPUT)
        for name, value in named.items():
            if not isinstance(value, Tensor | tuple):
                converted(value, out, (name,))
        return output

    def _cut(self, view: View, path: Path, x: Tensor, are_rows: bool) -> Cut | None:
        """How `x` is cut if it has tokens. It is this rank's rows, or else the whole."""
        assert view.rows is not None and self.form is not None
        held, rank = view.rows.runs, view.rows.ranks.rank
        length = runs.held(held, rank) if are_rows else runs.total(held)
        if (dim := token_dim(self.form, path, x, length)) is None:
            return None
        if dim == 0:
            held, length = runs.repeated(held, view.batch), length * view.batch
        if x.shape[dim] == length:
            return Cut(dim, held, view.rows.ranks)
        if are_rows and x.shape[dim] == runs.total(held):
            return None
        raise _Misfit(
            f"seqweave cannot split {type(self.module).__name__}: its {path[0]} value is "
            f"{list(x.shape)}, where dimension {dim} should have {length} tokens. Hooks and added "
            "code are given tensors that behave as the whole, and must give whole ones: leave "
            "out sw.shard"
        )

    def _placed(self, view: View, path: Path, x: Tensor) -> Tensor:
        cut = None if isinstance(x, Sharded) else self._cut(view, path, x, are_rows=True)
        if cut is not None and type(x) not in (Tensor, nn.Parameter):
            x = x.clone()  # Tensor parallelism gives a result whose exchange has yet to end.
            if type(x) is not Tensor:
                refuse(self.module, f"a {type(x).__name__} cannot be handed to its added code")
        return x if cut is None else placed(x, cut)

    def _rows(self, view: View, path: Path, x: Tensor) -> Tensor:
        cut = self._cut(view, path, x, are_rows=False)
        if cut is None:
            return whole(x)
        # Slices of what it wraps would still be sharded, and differently on each rank.
        is_wrapper = has_own_dispatch(x) and not isinstance(x, Proxy)
        if is_wrapper and any(isinstance(inner, Proxy) for inner in vars(x).values()):
            refuse(self.module, f"stock layers cannot take the {type(x).__name__} that it gives")
        rows = fitted(x, cut.dim, cut)
        return rows.contiguous() if x.is_contiguous() else rows


class _Misfit(ValueError):
    """A tensor does not have the tokens that its place calls for."""


class ToWhole(Edge):
    """Before foreign hooks or a foreign forward."""

    follows_rows = False  # whether its caller runs on plain rows

    def cross(self, view: View | None, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        is_lost = view is None and self.follows_rows and in_backward()
        # A later forward may have left this edge behind.
        is_lost = is_lost and (
            self.name == "forward" or any(map(has_foreign_hooks, (self.module, None)))
        )
        if is_lost and not any(isinstance(x, Sharded) for _, x in tensors_in((args, kwargs))):
            refuse(
                self.module,
                "a checkpoint reruns its hooks or added code without saying which tokens this "
                "rank held. Use gradient_checkpointing_enable() or torch's checkpoint_wrapper",
            )
        if view is None or view.rows is None:
            return self.original(*args, **kwargs)
        if self.form is None:
            refuse(self.module, "it has a hook or added code, but did not run in the rehearsal")
        with as_whole(view):
            into, out = partial(self._placed, view), partial(self._rows, view)
            output = self._call(into, out, args, kwargs)
        if view.look_again is not None:
            view.look_again()
        return output


class ToRows(Edge):
    """Before stock code that foreign code calls. On other tokens it keeps sharded tensors."""

    def cross(self, view: View | None, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        rows = None if sees_rows() else self._view(arguments_of(self.module).named(args, kwargs))
        if rows is None:
            return self.original(*args, **kwargs)
        if view is not None and view.look_again is not None:
            view.look_again()
            rows.look_again = view.look_again
        with as_rows(rows, *drawing(self.module)):
            into, out = partial(self._rows, rows), partial(self._placed, rows)
            return self._call(into, out, args, kwargs)

    def _view(self, named: Inputs) -> View | None:
        """By the mask if there is one, since attention will go by that."""
        assert self.form is not None
        tensors = tensors_in(named)
        masks = (getattr(x, "tokens", None) for x in named.values() if not isinstance(x, Tensor))
        if (tokens := next((x for x in masks if isinstance(x, Tokens)), None)) is not None:
            view = View(tokens.cut(), tokens.batch)
        else:
            views = (
                View(x.cut, len(x) if x.cut.dim else 1)
                for path, x in tensors
                if isinstance(x, Sharded) and self.form.get((path, x.dim())) == x.cut.dim
            )
            view = next(views, View())
        if view.rows is None or {x for _, x in view.rows.runs} != {*range(view.rows.ranks.size)}:
            return None
        try:
            cuts = [self._cut(view, path, x, are_rows=False) for path, x in tensors]
        except _Misfit:
            return None
        return view if any(cuts) else None
