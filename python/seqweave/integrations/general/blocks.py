"""Finds a model's blocks, and the tensor and dimension that most likely hold a block's tokens."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from seqweave.integrations.installed import unwrap
from seqweave.torch_private import Convolution, children_of

_LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_FAR_LONGER = 4
_COARSEST_ROWS = 16  # that a VAE folds into one


def stacks_in(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists of modules that are each made of several layers."""
    children = [unwrap(child) for child in model.children()]
    if isinstance(model, _LISTS) and any(children) and all(map(_is_block, children)):
        yield children
    else:
        for child in children:
            yield from stacks_in(child)


def blocks_of(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """All blocks, and the last of each small stack, such as one that refines the text.

    What such a stack gives is gathered, since the main blocks may each need all of it.
    """
    stacks = list(stacks_in(model))
    loose = [x for x in map(unwrap, model.children()) if _is_block(x) and not any(stacks_in(x))]
    kinds = Counter(map(type, loose))
    repeated = [x for x in loose if kinds[type(x)] > 1]
    if not stacks or _weight(repeated) > 3 * sum(map(_weight, stacks)):  # as beside a few heads
        stacks.append(repeated if stacks else loose)
    weights = list(map(_weight, stacks))
    ends = [stack[-1] for stack, n in zip(stacks, weights, strict=True) if 3 * n < max(weights)]
    blocks = [block for stack in stacks for block in stack]
    inner = [x for block in blocks if any(stacks_in(block)) for x in blocks_of(block)[0]]
    return blocks + inner, ends


def main_argument(arguments: Mapping[str, Any]) -> str | None:
    for name in "hidden_states", *arguments:
        x = arguments.get(name)
        if isinstance(x, Tensor) and x.ndim >= 2 and x.dtype.is_floating_point and not x.is_nested:
            return name
    return None


def token_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """The main one. Where its name says nothing, it may be the text before a far longer stream."""
    if (main := main_argument(arguments)) is None:
        return []
    first, names = arguments[main], [main]
    for name, x in arguments.items() if main != "hidden_states" else ():
        is_alike = isinstance(x, Tensor) and (x.ndim, x.dtype) == (first.ndim, first.dtype)
        if is_alike and not x.is_nested and x.shape[-1] == first.shape[-1]:
            names += [name] if x.numel() > _FAR_LONGER * first.numel() else []
    return names


def has_channels_first(block: nn.Module) -> bool:
    """Whether it takes [B, C, T]."""
    layers = (x for x in block.modules() if isinstance(x, nn.Linear | Convolution))
    return isinstance(next(layers, None), nn.Conv1d | nn.ConvTranspose1d)


def token_dim(x: Tensor, channels_first: bool) -> int:
    """The tokens of [B, S, C] or [S, B, C], or the rows of images."""
    if x.dim() != 3:
        return -2
    return -1 if channels_first else 0 if x.shape[0] > x.shape[1] else 1


def row_unit(rows: int, ranks: int) -> int:
    """Cuts at its multiples stay aligned while an encoder halves the rows."""
    unit = 1
    while unit < _COARSEST_ROWS and rows % (2 * unit) == 0 and 2 * unit * ranks * 2 <= rows:
        unit *= 2
    return unit


def _weight(blocks: list[nn.Module]) -> int:
    return sum(p.numel() for block in blocks for p in block.parameters())


def _is_block(module: nn.Module) -> bool:
    return bool(children_of(module)) and next(module.parameters(), None) is not None
