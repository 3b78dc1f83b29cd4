"""Short texts that are equal on two ranks only if the values that they stand for are."""

import dataclasses
import enum
import hashlib
import numbers
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqweave.checksum import checksum

GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState

_PLAIN = (type(None), numbers.Number, str, bytes, slice, enum.Enum, torch.dtype)


def fingerprints(inputs: Mapping[str, Any]) -> dict[str, str]:
    """A text for each leaf of `inputs`, by its path. Waits for each device once.

    Tensors, arrays, images, generators and plain values count by value, and the rest by type.
    """
    texts: dict[str, str] = {}
    sums: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for path, leaf in (pair for name, value in inputs.items() for pair in leaves(name, value)):
        texts[path] = _describe(leaf)
        if isinstance(leaf, Tensor) and leaf.numel():
            sums[leaf.device][path] = checksum(leaf)
    for on_device in sums.values():
        values = torch.stack(list(on_device.values())).tolist()
        for path, value in zip(on_device, values, strict=True):
            texts[path] += f" with checksum {value % 2**64:016x}"
    return texts


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(f"{path}.{key}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(f"{path}[{index}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(f"{path}.{field.name}", getattr(value, field.name))
    else:
        yield path, value


def number_of(*values: object) -> int:
    """A digest that fits a header."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:7], "little")


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        needs_grad = " (needs a gradient)" * (leaf.requires_grad and torch.is_grad_enabled())
        return f"{leaf.dtype}{list(leaf.shape)}{needs_grad}"
    if isinstance(leaf, torch.Generator):
        return f"a generator with seed {leaf.initial_seed()} in state {_digest(leaf.get_state())}"
    if isinstance(leaf, GENERATORS):
        return f"a generator in state {number_of(_state_of(leaf)):x}"
    if isinstance(leaf, _PLAIN):
        return repr(leaf)
    if hasattr(leaf, "__array_interface__"):
        array = np.asarray(leaf)
        return f"{array.dtype}{list(array.shape)} with checksum {_digest(array)}"
    return f"a {type(leaf).__name__}"


def _state_of(generator: Any) -> list[Any]:
    if isinstance(generator, random.SystemRandom):  # It has none, and never repeats itself.
        return [generator.random()]
    if isinstance(generator, random.Random):
        return [generator.getstate()]
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return [_describe(leaf) for _, leaf in leaves("", state)]


def _digest(array: Any) -> str:
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()[:16]
