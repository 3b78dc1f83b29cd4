"""Short texts that are equal on two ranks only if the values that they stand for are."""

import dataclasses
import enum
import hashlib
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PIECE = 1 << 22  # words summed at a time, which bounds the temporaries
_WORDS = {1: torch.int8, 2: torch.int16}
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
            sums[leaf.device][path] = _weighted_sums(leaf)
    for on_device in sums.values():
        on_host = torch.cat(list(on_device.values())).cpu()
        parts = on_host.split([len(part) for part in on_device.values()])
        for path, part in zip(on_device, parts, strict=True):
            texts[path] += f" with checksum {_digest(part.numpy())}"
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


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        needs_grad = " (needs a gradient)" * (leaf.requires_grad and torch.is_grad_enabled())
        return f"{leaf.dtype}{list(leaf.shape)}{needs_grad}"
    if isinstance(leaf, torch.Generator):
        return f"a generator with seed {leaf.initial_seed()} in state {_digest(leaf.get_state())}"
    if isinstance(leaf, _PLAIN):
        return repr(leaf)
    if hasattr(leaf, "__array_interface__"):
        array = np.asarray(leaf)
        return f"{array.dtype}{list(array.shape)} with checksum {_digest(array)}"
    return f"a {type(leaf).__name__}"


def _digest(array: Any) -> str:
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()[:16]


def _weighted_sums(tensor: Tensor) -> Tensor:
    """Sums of the tensor's bits, each word times a scrambled odd weight, modulo 2^64.

    Integer sums come out the same in any order, so on any device. Words are at most half as wide as
    the sum, or else two flipped signs would cancel.
    """
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    weights = torch.arange(1, min(len(words), _PIECE) + 1, device=words.device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        weights *= multiplier
        weights ^= weights >> 29
    weights |= 1
    return torch.stack([(piece * weights[: len(piece)]).sum() for piece in words.split(_PIECE)])
