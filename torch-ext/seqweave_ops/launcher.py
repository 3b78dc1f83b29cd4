"""Launches a Triton kernel without the search for its compiled form, which takes most of 50 us."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from .layout import ALIGNMENT

_compiled: dict[Hashable, Any] = {}


def form_of(constants: Hashable, tensors: Iterable[Tensor | None]) -> Hashable:
    """All that NVIDIA's compiler specialises on, given that integers travel as tagged words."""
    pointers = [x if x is None else (x.dtype, not x.data_ptr() % ALIGNMENT) for x in tensors]
    return constants, *pointers


def launch(
    kernel: Any,
    programs: int,
    arguments: tuple[Any, ...],
    form: Hashable,
    device: torch.device,
    **options: Any,
) -> None:
    """`form` is the `form_of` the constexpr `arguments`, of `options` and of every tensor."""
    key = id(kernel), device.index, form
    compiled = _compiled.get(key)
    if compiled is not None and device.index == torch._C._cuda_getDevice():
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        compiled[programs, 1, 1](*arguments, stream=stream)
        return
    with torch.cuda.device(device if device.type == "cuda" else -1):
        compiled = kernel[(programs,)](*arguments, **options)
    if device.type == "cuda" and not torch.version.hip:  # AMD's also goes by a tensor's size.
        _compiled[key] = compiled
