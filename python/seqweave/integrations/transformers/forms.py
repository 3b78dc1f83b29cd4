"""Where the tensors that enter and leave each module have their tokens, seen at two lengths.

One length would not do: a rank may hold as many tokens as the model has heads or channels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from functools import cache
from typing import Any

from torch import Tensor, nn

from seqweave.integrations.installed import unwrap
from seqweave.integrations.patching import Arguments
from seqweave.integrations.transformers.inputs import TOKEN_DIMS
from seqweave.integrations.transformers.origin import is_container

OUTPUT = ("return",)

Path = tuple[object, ...]  # an argument's name or OUTPUT's, then indices and keys
# By a tensor's path and number of dimensions. Dimension 0 has the samples' tokens end to end.
Form = dict[tuple[Path, int], int | None]


def converted(value: Any, convert: Callable[[Path, Tensor], Tensor], path: Path = ()) -> Any:
    """Lists and mappings change in place, because layers hand things on by writing to them."""
    if isinstance(value, Tensor):
        return convert(path, value)
    if isinstance(value, tuple):
        items = [converted(x, convert, (*path, index)) for index, x in enumerate(value)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, list | MutableMapping):
        for key, old in list(enumerate(value) if isinstance(value, list) else value.items()):
            if (new := converted(old, convert, (*path, key))) is not old:
                value[key] = new
    return value


def tensors_in(value: Any, path: Path = ()) -> list[tuple[Path, Tensor]]:
    found = []

    def note(path: Path, x: Tensor) -> Tensor:
        found.append((path, x))
        return x

    converted(value, note, path)
    return found


def token_dim(form: Form, path: Path, x: Tensor, length: int) -> int | None:
    """None also where it is broadcast. Each sample is to have `length` tokens."""
    if (path, x.dim()) in form:
        dim = form[path, x.dim()]
        return None if dim is None or x.shape[dim] == 1 != length else dim
    if x.dim() < 2:
        return None
    dim = TOKEN_DIMS.get(str(path[0]), 1) % x.dim()  # an input that no rehearsal has
    return dim if x.shape[dim] == length else None


def arguments_of(module: nn.Module) -> Arguments:
    kind: type = type(unwrap(module))
    return _arguments(kind)


@cache
def _arguments(kind: Any) -> Arguments:
    return Arguments(getattr(kind, "forward", nn.Module.forward))


class Shapes:
    """Of one forward."""

    def __init__(self, batch: int, length: int) -> None:
        self.batch, self.length = batch, length
        self.seen: dict[nn.Module, dict[tuple[Path, int], list[tuple[int, ...]]]] = {}
        self.callers: dict[nn.Module, set[nn.Module]] = defaultdict(set)

    def note(self, module: nn.Module, value: Any, path: Path = ()) -> None:
        shapes = self.seen.setdefault(module, defaultdict(list))
        for place, x in tensors_in(value, path):
            shapes[place, x.dim()].append(tuple(x.shape))


class Forms:
    """A module has no form if its rows are not plainly the tokens, as an expert's are not."""

    def __init__(self, decoder: nn.Module, short: Shapes, long: Shapes) -> None:
        self.decoder = decoder
        self.callers = {x: short.callers[x] | long.callers[x] for x in {*short.seen, *long.seen}}
        self._parents = {x: parent for parent in decoder.modules() for x in parent.children()}
        # The names under which any module was given a tensor.
        self.arguments = {path[0] for shapes in long.seen.values() for path, _ in shapes if path}
        forms = {x: _form(short, long, x) for x in self.callers}
        batched = {decoder, *(x for x, form in forms.items() if form and any(form.values()))}
        self.of = {
            module: form
            for module, form in forms.items()
            # Rows that are handed on with no batch dimension may have been sorted by experts.
            if form is not None
            and (
                module in batched or (self.callers[module] <= batched and not self.is_item(module))
            )
        }

    def is_item(self, module: nn.Module) -> bool:
        return is_container(self._parents[module])

    def has_tokens(self, module: nn.Module) -> bool:
        return any(dim is not None for dim in self.of.get(module, {}).values())

    def gives_rows(self, module: nn.Module) -> bool:
        dims = [dim for (path, _), dim in self.of.get(module, {}).items() if path[:1] == OUTPUT]
        return bool(dims) and None not in dims

    def is_one_to_one(self, module: nn.Module) -> bool:
        """Whether it takes one [B, S, width] and gives another."""
        form = self.of.get(module, {})
        return [(ndim, dim) for (_, ndim), dim in form.items()] == [(3, 1)] * 2 and (
            OUTPUT,
            3,
        ) in form

    def opened(self, foreign: Iterable[nn.Module], hooked: Iterable[nn.Module]) -> set[nn.Module]:
        """`foreign`, and the callers that must run on sharded tensors for want of a form."""
        opened = set(foreign)
        waiting = [*opened, *hooked]
        for module in waiting:
            if module not in self.of and module is not self.decoder:
                callers = self.callers.get(module) or self._likely_callers(module)
                waiting += callers - opened
                opened |= callers
        return opened

    def _likely_callers(self, module: nn.Module) -> set[nn.Module]:
        """Of one that did not run. If it is beside some with no form, it is an idle expert."""
        while module not in self.callers and module is not self.decoder:
            module = self._parents[module]
        has_experts = any(x in self.callers and x not in self.of for x in module.modules())
        return {module} if has_experts and module is not self.decoder else set()


def _form(short: Shapes, long: Shapes, module: nn.Module) -> Form | None:
    these, those = short.seen.get(module), long.seen.get(module)
    if these is None or those is None or these.keys() != those.keys():
        return None
    form: Form = {}
    for key, shapes in these.items():
        if len(shapes) != len(those[key]):
            return None
        for a, b in zip(shapes, those[key], strict=True):
            dims = [dim for dim in range(len(a)) if a[dim] != b[dim]]
            dim = dims[0] if dims else None
            if len(dims) > 1 or form.setdefault(key, dim) != dim:
                return None
            samples = short.batch if dim == 0 else 1
            lengths = samples * short.length, samples * long.length
            if dim is not None and (a[dim], b[dim]) != lengths:
                return None
    return form
