"""What the replaced forwards have in common."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqweave.integrations.common import Split
from seqweave.integrations.patching import Patch
from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.views import sees_whole
from seqweave.torch_private import uncompiled

Inputs = dict[str, Any]


class _Mode(threading.local):
    scope: ExitStack  # of the innermost `unsplit`

    def __init__(self) -> None:
        self.is_unsplit = False


_mode = _Mode()


@contextmanager
def unsplit() -> Iterator[None]:
    """A context in which this thread runs every parallelized model as the stock one."""
    with ExitStack() as scope, shadowing(_mode, is_unsplit=True, scope=scope):
        yield


def after_unsplit(action: Callable[[], object]) -> None:
    _mode.scope.callback(action)


def is_unsplit() -> bool:
    return _mode.is_unsplit


class _OfClass:
    """A module's method, as its class has it at the time of the call."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name = module, name

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self._module), self._name).__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._module), self._name)(self._module, *args, **kwargs)


class StandIn:
    """Takes the place of a module's method, until `remove`. It knows nothing else of the model."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.is_live = module, name, True
        self.original: Any = vars(module).get(name) or _OfClass(module, name)
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Any:
        return self.original

    @property
    def is_outermost(self) -> bool:
        return vars(self.module).get(self.name) is self

    @property
    def is_in_place(self) -> bool:
        """Perhaps inside someone else's wrapper."""
        method: Any = vars(self.module).get(self.name)
        return inspect.unwrap(method, stop=lambda x: x is self) is self

    def remove(self) -> None:
        """Inside someone else's wrapper it stays, and does nothing."""
        self.is_live = False
        if self.is_outermost and isinstance(self.original, _OfClass):
            del vars(self.module)[self.name]
        elif self.is_outermost:
            vars(self.module)[self.name] = self.original


class Forward(Patch):
    """Stands in the place of one module's `forward`, and gives `run` the arguments by name.

    A deep copy is live only if it includes `model`, which defaults to the module.
    """

    def __init__(self, module: Any, split: Split, model: nn.Module | None = None) -> None:
        super().__init__(module if model is None else model, split)
        self.module = module
        self.signature = inspect.signature(type(module).forward)
        self.replace(module, "forward", self)
        if self.original == type(module).forward.__get__(module):
            self.original = _OfClass(module, "forward")

    @property
    def __self__(self) -> Patch:
        """By which `beneath` knows a patch."""
        return self

    @property
    def __wrapped__(self) -> Any:
        """Trainer and generate read the forward's signature, which this leads them to."""
        return self.original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None:
            return self.original(*args, **kwargs)
        return self.call_unsplit(args, kwargs) if is_unsplit() else self.call(args, kwargs)

    def call_unsplit(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        return self.original(*args, **kwargs)

    def call(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        _, *named = self.signature.bind_partial(None, *args).arguments.items()
        return self.run(dict(**dict(named), **kwargs))

    def run(self, inputs: Inputs) -> Any:
        raise NotImplementedError


class LayerForward(Forward):
    """A layer's own forward, unless a `marker` among the arguments shows that they are split."""

    marker: type[Any]

    @staticmethod
    def fits(module: nn.Module) -> bool:
        raise NotImplementedError

    @classmethod
    @uncompiled
    def patch(cls, decoder: nn.Module, split: Split) -> bool:
        """Tell whether any layer fits. Every forward asks, since `kernelize` removes patches."""

        def is_live(forward: object) -> bool:
            return isinstance(forward, cls) and forward.model is not None

        layers = list(filter(cls.fits, decoder.modules()))
        for layer in layers:
            if not is_live(inspect.unwrap(layer.forward, stop=is_live)):
                cls(layer, split, decoder)
        return bool(layers)

    def call(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        for value in *args, *kwargs.values():
            if isinstance(value, self.marker):
                if sees_whole() and value.tokens.layout is not None:
                    refuse(self.module, "added code runs it on other tokens than its mask is for")
                return self.run_split(value, args, kwargs)
        return self.run_unmarked(args, kwargs)

    def run_unmarked(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        return self.original(*args, **kwargs)

    def run_split(self, mask: Any, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        raise NotImplementedError


class Whole(Forward):
    """A model round the decoder, such as a classifier, whose own layers run whole on every rank."""

    def run(self, inputs: Inputs) -> Any:
        with self.split.forward(type(self.module).__name__, inputs, self.module):
            return self.original(**inputs)


def tokens_or_embeddings(inputs: Inputs) -> Tensor:
    ids = inputs.get("input_ids")
    given = inputs.get("inputs_embeds") if ids is None else ids
    if not isinstance(given, Tensor) or given.dim() != (3 if ids is None else 2):
        raise ValueError("pass input_ids as [B, S], or inputs_embeds as [B, S, width]")
    return given


def refuse_cache(inputs: Inputs) -> None:
    caches = map(inputs.get, ("cache", "past_key_values", "cache_params"))
    if inputs.get("use_cache") or any(cache is not None for cache in caches):
        raise ValueError(
            "a split forward keeps no key/value cache, because each rank holds only its own "
            "tokens. Pass use_cache=False, call generate(), or call sw.unparallelize(model) first"
        )


def as_asked(output: ModelOutput, inputs: Inputs, module: nn.Module) -> Any:
    """`output`, or its tuple if the call or the config asks for one."""
    return_dict = inputs.get("return_dict")
    if return_dict is None:
        return_dict = getattr(module.config, "return_dict", True)
    return output if return_dict else output.to_tuple()


@contextmanager
def shadowing(target: object, **values: object) -> Iterator[None]:
    """`holding` for names that may be the class's, such as methods, which it leaves so."""
    table = vars(target)
    previous = {name: table[name] for name in values if name in table}
    try:
        table.update(values)
        yield
    finally:
        for name in values:
            table.pop(name, None)
        table.update(previous)
