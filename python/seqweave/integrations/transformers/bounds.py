"""Indices are checked in the whole batch: once it is cut, a bad one would fail on one rank only."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqweave.integrations.transformers.patch import Inputs


class Bound(NamedTuple):
    name: str
    values: Tensor
    allowed: range


def embedding_bounds(decoder: Any, inputs: Inputs) -> Iterator[Bound]:
    """What each of the decoder's tables can look up."""
    words = set(decoder.get_input_embeddings().modules())
    for path, table in decoder.named_modules():
        if not isinstance(table, nn.Embedding):
            continue
        if table in words:
            name = "input_ids"
        elif "token_type" in path:
            name = "token_type_ids"
        elif "position" in path or "wpe" in path:
            name = "position_ids"
        else:
            continue
        if inputs.get(name) is not None:
            offset = getattr(table, "offset", 0)
            yield Bound(name, inputs[name], range(-offset, table.num_embeddings - offset))


def check_bounds(bounds: list[Bound]) -> None:
    """Waits for the device once."""
    bounds = [bound for bound in bounds if bound.values.numel()]
    if not bounds:
        return
    extremes = [torch.stack(bound.values.aminmax()).long() for bound in bounds]
    device = next((x.device for x in extremes if not x.is_cpu), torch.device("cpu"))
    found = torch.stack([x.to(device, non_blocking=True) for x in extremes]).tolist()
    for (name, _, allowed), (low, high) in zip(bounds, found, strict=True):
        if low not in allowed or high not in allowed:
            raise ValueError(
                f"{name} reach {high if low in allowed else low}, but the model takes only "
                f"{allowed.start} to {allowed.stop - 1}"
            )
