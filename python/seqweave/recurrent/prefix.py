"""The state that each link carries, in a number of exchanges that is the logarithm of the ranks.

A link carries `state + transition @ (what the link before it carries)`. In each round, a link takes
in the summary of as many links before it as it covers already. So a rank holds only a few
summaries, and keeps only its own for the backward, which is the same scan from last to first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.ranks import transport
from seqweave.ranks.agreement import agree
from seqweave.recurrent.segments import Link

Tensors = dict[int, Tensor]  # by link


@dataclass(frozen=True)
class Chain:
    """Equal on all ranks."""

    links: dict[int, Link]  # in the sequence's order. One of depth 1 or more follows number - 1.
    state: torch.Size
    transition: torch.Size
    is_matrix: bool
    group: ProcessGroup
    number: int | None  # pairs a backward with its forward, if the call is checked

    def apply(self, transition: Tensor, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return transition @ x if self.is_matrix else transition * x

    def leaving(self) -> list[int]:
        return [i for i, link in self.links.items() if link.source == self.group.rank()]

    def arriving(self) -> list[int]:
        return [i for i, link in self.links.items() if link.target == self.group.rank()]

    def packed(self, states: Tensors, transitions: Tensors, empty: Tensor) -> Tensor:
        """What this rank's links leave with. A link of depth 0 has no transition."""
        own = self.leaving()
        parts = [states[i] for i in own] + [transitions[i] for i in own if self.links[i].depth]
        # As rows, since `cat` gives an empty vector a gradient with no history.
        return torch.cat([x.flatten().to(empty.dtype)[None] for x in (empty, *parts)], 1)[0]

    def unpacked(self, packed: Tensor) -> tuple[Tensors, Tensors]:
        own = self.leaving()
        deep = [i for i in own if self.links[i].depth]
        parts = _split(packed, [self.state] * len(own) + [self.transition] * len(deep))
        return {i: next(parts) for i in own}, {i: next(parts) for i in deep}

    def by_link(self, arrived: Tensor) -> Tensors:
        own = self.arriving()
        return dict(zip(own, _split(arrived, [self.state] * len(own)), strict=True))

    def reversed(self) -> "Chain":
        links: dict[int, Link] = {}
        for i, link in reversed(self.links.items()):
            is_followed = i + 1 in self.links and self.links[i + 1].depth
            links[-i] = Link(
                link.target, link.source, links[-i - 1].depth + 1 if is_followed else 0
            )
        shape = self.transition
        if self.is_matrix:
            shape = torch.Size((*shape[:-2], shape[-1], shape[-2]))
        return replace(self, links=links, transition=shape)


def carried(chain: Chain, packed: Tensor) -> Tensor:
    """From what `Chain.packed` gives, what `Chain.by_link` takes."""
    return _Carried.apply(chain, packed)


class _Carried(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, packed: Tensor) -> Tensor:
        arrived = _scan(chain, *chain.unpacked(packed), packed)
        ctx.chain = chain
        ctx.save_for_backward(packed, arrived)
        ctx.save_for_forward(packed, arrived)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        chain, (packed, arrived), back = ctx.chain, ctx.saved_tensors, ctx.chain.reversed()
        if chain.number is not None:
            agree(chain.group, "scan backward", {"which forward call this is for": chain.number})
        transitions, before = chain.unpacked(packed)[1], chain.by_link(arrived)
        turned: Callable[[Tensor], Tensor] = (lambda x: x.mT) if chain.is_matrix else (lambda x: x)
        sent = back.packed(
            {-i: x for i, x in chain.by_link(grad).items()},
            {1 - i: turned(x) for i, x in transitions.items()},
            packed[:0],  # It gives every rank's result a history, under `create_graph`.
        )
        returned = carried(back, sent)
        states = {-i: x for i, x in back.by_link(returned).items()}
        of_transitions = {
            i: chain.apply(states[i], turned(before[i - 1])).sum_to_size(chain.transition)
            for i in transitions
        }
        return None, chain.packed(states, of_transitions, returned[:0])

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        chain, (packed, arrived) = ctx.chain, ctx.saved_tensors
        (states, changes), before = chain.unpacked(tangent), chain.by_link(arrived)
        states |= {i: states[i] + chain.apply(x, before[i - 1]) for i, x in changes.items()}
        return _scan(chain, states, chain.unpacked(packed)[1], packed)


def _scan(chain: Chain, states: Tensors, transitions: Tensors, like: Tensor) -> Tensor:
    links, step = chain.links, 1
    while hops := [i for i, link in links.items() if link.depth >= step]:
        # Where a summary reaches back to its chain's start, its transition has no further use.
        ways = [(links[i - step].source, links[i].source, i - step) for i in hops]
        parcels = [(*way, 0) for way in ways] + [(*x, 1) for x in ways if links[x[2]].depth >= step]
        got = _send(chain, parcels, (states, transitions), like)
        for i in (i for i in hops if i in states):
            states[i] = states[i] + chain.apply(transitions[i], got[i - step, 0])
            if (i - step, 1) in got:
                transitions[i] = chain.apply(transitions[i], got[i - step, 1])
        step *= 2
    got = _send(chain, [(x.source, x.target, i, 0) for i, x in links.items()], (states,), like)
    return torch.cat([like.new_empty(0), *(got[i, 0].flatten() for i in chain.arriving())])


def _send(
    chain: Chain, parcels: list[tuple[int, int, int, int]], held: Sequence[Tensors], like: Tensor
) -> dict[tuple[int, int], Tensor]:
    """A parcel is a source, a target, a link, and 0 for its state or 1 for its transition."""
    rank, shapes = chain.group.rank(), (chain.state, chain.transition)
    leaving = sorted(x[1:] for x in parcels if x[0] == rank)
    arriving = sorted((x[0], *x[2:]) for x in parcels if x[1] == rank)
    counts = [0] * chain.group.size(), [0] * chain.group.size()
    for of_side, side in zip(counts, (arriving, leaving), strict=True):
        for peer, _, kind in side:
            of_side[peer] += shapes[kind].numel()
    send = torch.cat([like.new_empty(0), *(held[kind][i].flatten() for _, i, kind in leaving)])
    recv = transport.all_to_all(chain.group, like.new_empty(sum(counts[0])), send, *counts).wait()
    parts = _split(recv, [shapes[kind] for *_, kind in arriving])
    return {(i, kind): next(parts) for _, i, kind in arriving}


def _split(flat: Tensor, shapes: list[torch.Size]) -> Iterator[Tensor]:
    parts = flat.split_with_sizes([shape.numel() for shape in shapes]) if shapes else ()
    return (part.reshape(shape) for part, shape in zip(parts, shapes, strict=True))
