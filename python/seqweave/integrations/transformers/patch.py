"""What the replaced forwards have in common."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqweave.integrations.common import Split

Inputs = dict[str, Any]


class _Mode(threading.local):
    is_unsplit = False


_mode = _Mode()


def unsplit() -> AbstractContextManager[None]:
    """A context in which this thread runs every parallelized model as the stock one."""
    return holding(_mode, "is_unsplit", True)


def is_unsplit() -> bool:
    return _mode.is_unsplit


class Forward:
    """Stands in the place of one module's `forward`, and gives `run` the arguments by name."""

    def __init__(self, module: Any, split: Split) -> None:
        self.module = module
        self.split = split
        # Trainer and generate read the forward's signature, which this name leads them to.
        self.__wrapped__ = module.forward
        self._signature = inspect.signature(type(module).forward)
        self._active = True
        split.set_attribute(module, "forward", self)
        split.on_undo(self._retire)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._active or is_unsplit():
            return self.__wrapped__(*args, **kwargs)
        _, *named = self._signature.bind_partial(None, *args).arguments.items()
        return self.run(dict(**dict(named), **kwargs))

    def run(self, inputs: Inputs) -> Any:
        raise NotImplementedError

    def _retire(self) -> None:
        # Mixed precision wraps the forward in turn, and then still calls this one.
        self.__dict__ = {"__wrapped__": self.__wrapped__, "_active": False}


class Whole(Forward):
    """A model round the decoder, such as a classifier, whose own layers run whole on every rank."""

    def run(self, inputs: Inputs) -> Any:
        with self.split.forward(type(self.module).__name__, inputs, self.module):
            return self.__wrapped__(**inputs)


def tokens_or_embeddings(inputs: Inputs) -> Tensor:
    ids = inputs.get("input_ids")
    given = inputs.get("inputs_embeds") if ids is None else ids
    if not isinstance(given, Tensor) or given.dim() != (3 if ids is None else 2):
        raise ValueError("pass input_ids as [B, S], or inputs_embeds as [B, S, width]")
    return given


def refuse_cache(inputs: Inputs) -> None:
    caches = inputs.get("cache"), inputs.get("past_key_values")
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
def holding(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    previous = getattr(target, name)
    try:
        setattr(target, name, value)
        yield
    finally:
        setattr(target, name, previous)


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
