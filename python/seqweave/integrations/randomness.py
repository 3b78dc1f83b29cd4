"""Dropout on tensors that all ranks hold, inside a forward whose generators are a rank's own.

Such a mask needs a seed that the ranks share, and one that checkpointing finds again when it reruns
a block, perhaps after other forwards. All that it brings back is the generators' state. So a `note`
is kept there, in the CPU generator's record of its seed, on which no draw depends.
"""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

import torch
from torch import Tensor, nn

from seqweave.compiling import TAGS, between_graphs, communicates, keep_order
from seqweave.randomness import next_seed, rank_stream

# Which rows of a tensor all ranks hold: all, none, or the text before or after the split tokens.
Rows = Literal["whole", "split", "first", "last"]

_NOTE = struct.Struct("II")  # the shared seed, and this rank's count of tokens


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def active_dropouts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if m.training and is_dropout(m)}


@between_graphs
def drawing(model: nn.Module) -> tuple[bool, bool]:
    """Whether `model` may draw, as any module in training mode may, and whether it has dropout."""
    training = [module for module in model.modules() if module.training]
    return bool(training), any(map(is_dropout, training))


@contextmanager
def noted_stream(model: nn.Module, rank: int, tokens: int = 0) -> Iterator[None]:
    """From a stream that the ranks share, go to one of `rank`'s own that `dropout` can work in."""
    trains, has_dropout = drawing(model)
    shared = next_seed()
    with rank_stream(rank) if trains else nullcontext():
        if has_dropout:
            _write_note(shared, tokens)
        yield


def dropout(x: Tensor, p: float, layer: Tensor, rows: Rows, dim: int, repeats: bool) -> Tensor:
    """Dropout with one mask, on all ranks, for the `rows` along `dim` that all of them hold.

    `layer` is a number that tells this layer's masks from the others'. One that `repeats` within a
    forward also moves the shared seed on.
    """
    seeds = _seeds(layer, torch.randint(2**62, (), device="cpu"), repeats)
    return x * _kept(x.detach(), seeds, p, rows, dim) * (1 / (1 - p) if p < 1 else 0)


def number_of(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:7], "little")


@between_graphs
def _write_note(shared: int, tokens: int) -> None:
    state = torch.get_rng_state()
    _NOTE.pack_into(state.numpy().data, 0, shared % 2**32, tokens)
    torch.set_rng_state(state)


# Apart from the mask, because a compiled checkpoint restores only the generator of an op's device.
@torch.library.custom_op(
    "seqweave::dropout_seeds", mutates_args=(), tags=(*TAGS, torch.Tag.nondeterministic_seeded)
)
def _seeds(layer: Tensor, own: Tensor, repeats: bool) -> Tensor:
    shared, tokens = _NOTE.unpack_from(torch.get_rng_state().numpy().data)
    if repeats:
        _write_note(number_of(shared), tokens)
    return torch.tensor([number_of(shared, int(layer)), int(own), tokens], device="cpu")


@_seeds.register_fake
def _(layer: Tensor, own: Tensor, repeats: bool) -> Tensor:
    keep_order()
    return layer.new_empty(3)


@torch.library.custom_op("seqweave::dropout_mask", mutates_args=(), tags=TAGS)
def _kept(x: Tensor, seeds: Tensor, p: float, rows: str, dim: int) -> Tensor:
    shared, own, tokens = seeds.tolist()

    def draw(seed: int, shape: list[int]) -> Tensor:
        generator = torch.Generator(x.device).manual_seed(seed)
        return x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - p, generator=generator)

    if rows == "whole":
        return draw(shared, list(x.shape))
    text = draw(shared, [*x.shape[:dim], x.shape[dim] - tokens, *x.shape[dim + 1 :]])
    split = draw(own, [*x.shape[:dim], tokens, *x.shape[dim + 1 :]])
    return torch.cat([text, split] if rows == "first" else [split, text], dim)


@_kept.register_fake
def _(x: Tensor, seeds: Tensor, p: float, rows: str, dim: int) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bool)


communicates(torch.ops.seqweave.dropout_seeds.default)
