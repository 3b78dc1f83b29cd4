"""Carries states between segments. All ranks scan at once, and then pass on summaries."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.distributed import ProcessGroup

from seqweave.collectives.request import place_in
from seqweave.ranks.agreement import agree, round_number
from seqweave.recurrent.packing import has_parameter
from seqweave.recurrent.prefix import Chain, carried
from seqweave.recurrent.segments import Segment, links_of
from seqweave.recurrent.summary import Recurrence, Summary
from seqweave.recurrent.ties import tied


def scan_segments(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    segments: tuple[Segment, ...],
    rows: int,
    group: ProcessGroup | None,
    check: bool,
) -> Tensor:
    """`segments` are all ranks'. They cut the batch as a whole, or each of its `rows` samples."""
    rank, _ = place_in(group)
    own = {i: segment for i, segment in enumerate(segments) if segment.owner == rank}
    runs = zip(*(_runs(x, list(own.values()), rows) for x in inputs), strict=True)
    packs = takes_documents(recurrence)
    summaries = {i: recurrence(*next(runs), **_described(own[i], packs)) for i in own}
    # A rank with no tokens learns the shapes from a made-up one.
    like = next(iter(summaries.values()), None) or recurrence(
        *(_one_token(x.chunk(rows)[0]) for x in inputs), resumes=False
    )
    form = _common_form([like, *summaries.values()])

    before: dict[int, Tensor] = {}
    arrived = None
    if group is not None and any(segment.continues for segment in segments):
        links, shapes = links_of(segments, like.reach), (like.state.shape, like.transition.shape)
        chain = Chain(links, *shapes, like.is_matrix, group, round_number(group) if check else None)
        states = {i: summary.state for i, summary in summaries.items()}
        transitions = {i: summary.transition for i, summary in summaries.items()}
        sent = tied(
            chain.packed(states, transitions, _nothing_of(like, *inputs)), inputs, group, check
        )
        if check:
            fields = {"the shapes of state and transition, is_matrix and reach": form}
            has_tangent = unpack_dual(sent).tangent is not None
            agree(
                group,
                "scan",
                fields | {"the summaries' dtype and tangent": (sent.dtype, has_tangent)},
            )
        arrived = carried(chain, sent)
        before = {i + 1: state for i, state in chain.by_link(arrived).items()}

    outputs: list[list[Tensor]] = [[] for _ in range(rows)]
    for i, segment in own.items():
        piece = summaries.pop(i).finish(before.get(i))
        if piece.shape[1:2] != (segment.length,):
            raise ValueError(
                f"scan: finish gave {list(piece.shape)} for a run of {segment.length} tokens"
            )
        outputs[segment.row].append(piece)
    if not own:
        outputs = [[like.finish(None)[:, :0]] for _ in range(rows)]
    if group is not None and all(segment.length == 1 for segment in own.values()):
        # So few tokens may leave unused what one process has a gradient for, such as a decay.
        nothing = outputs[0][0][:, :0]
        for x in *inputs, _nothing_of(like):
            outputs[0].append(nothing + x[:0].sum().to(nothing.dtype))
    joined = [torch.cat(row, 1) for row in outputs]
    output = joined[0] if rows == 1 else torch.cat(joined)
    if group is None:
        return output
    return tied(output, inputs if arrived is None else [*inputs, arrived], group, check)


def takes_documents(recurrence: Recurrence) -> bool:
    return has_parameter(recurrence, "lengths") and has_parameter(recurrence, "continues")


def _described(segment: Segment, packs: bool) -> dict[str, object]:
    more = {"lengths": segment.lengths, "continues": segment.continues} if packs else {}
    return {"resumes": segment.resumes, **more}


def _common_form(summaries: list[Summary]) -> tuple[object, ...]:
    for summary in summaries:
        if not isinstance(summary, Summary):
            raise ValueError(f"scan: the recurrence gave a {type(summary).__name__}, not a Summary")
    form, *others = {(x.state.shape, x.transition.shape, *x[3:]) for x in summaries}
    if others:
        raise ValueError(f"scan: the runs' summaries differ in shape: {form} and {others[0]}")
    return form


def _runs(x: Tensor, own: list[Segment], rows: int) -> list[Tensor]:
    if len(own) < 2:
        return [x] * len(own)
    return [
        run
        for row, samples in enumerate(x.chunk(rows))
        for run in samples.split_with_sizes([s.length for s in own if s.row == row], 1)
    ]


def _one_token(empty: Tensor) -> Tensor:
    return torch.cat([empty, empty.new_ones(len(empty), 1, *empty.shape[2:])], 1)


def _nothing_of(summary: Summary, *inputs: Tensor) -> Tensor:
    """Empty, in at least float32. It puts the exchange in the graph of every rank."""
    both = torch.cat([x[None][:0].flatten()[None] for x in (*summary[:2], *inputs)], 1)[0]
    return both.to(torch.promote_types(both.dtype, torch.float32))
