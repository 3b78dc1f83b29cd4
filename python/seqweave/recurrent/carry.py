"""Carries states between segments. All ranks scan at once, and then gather once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import all_gather
from seqweave.collectives.request import place_in
from seqweave.ranks.agreement import agree
from seqweave.recurrent.segments import Segment
from seqweave.recurrent.summary import Recurrence, Summary
from seqweave.recurrent.ties import tied


def scan_segments(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    segments: Sequence[Segment],
    rows: int,
    group: ProcessGroup | None,
    check: bool,
) -> Tensor:
    """`segments` are all ranks'. They cut the batch as a whole, or each of its `rows` samples."""
    rank, _ = place_in(group)
    own = {i: segment for i, segment in enumerate(segments) if segment.owner == rank}
    runs = zip(*(_runs(x, list(own.values()), rows) for x in inputs), strict=True)
    summaries = {i: recurrence(*next(runs), resumes=own[i].resumes) for i in own}
    # A rank with no tokens learns the shapes from a made-up one.
    like = next(iter(summaries.values()), None) or recurrence(
        *(_one_token(x.chunk(rows)[0]) for x in inputs), resumes=False
    )
    form = _common_form([like, *summaries.values()])

    before: dict[int, Tensor] = {}
    gathered = None
    if group is not None and any(segment.continues for segment in segments):
        if check:
            agree(group, "scan", {"the shapes of state and transition, and is_matrix": form})
        senders = sorted((x.owner, i) for i, x in enumerate(segments) if x.continues)
        counts = [sum(owner == peer for owner, _ in senders) for peer in range(group.size())]
        # The empty part puts the gather in the graph of a rank that sends nothing.
        parts = [_packed(summaries[i]) for i in own if own[i].continues] or [_packed(like)[:0]]
        sent = tied(torch.cat(parts), inputs, group, check)
        gathered = all_gather(sent, 0, group, sizes=counts, check=check)
        arrived = dict(zip((i for _, i in senders), gathered.unbind(), strict=True))
        before = _states_before(segments[: max(own, default=0)], arrived, like)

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
        for x in *inputs, _packed(like):
            outputs[0].append(nothing + x[:0].sum().to(nothing.dtype))
    joined = [torch.cat(row, 1) for row in outputs]
    output = joined[0] if rows == 1 else torch.cat(joined)
    if group is None:
        return output
    return tied(output, inputs if gathered is None else [*inputs, gathered], group, check)


def _common_form(summaries: list[Summary]) -> tuple[object, ...]:
    for summary in summaries:
        if not isinstance(summary, Summary):
            raise ValueError(f"scan: the recurrence gave a {type(summary).__name__}, not a Summary")
    form, *others = {(x.state.shape, x.transition.shape, x.is_matrix) for x in summaries}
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


def _packed(summary: Summary) -> Tensor:
    """[1, width], in at least float32."""
    both = torch.cat([summary.state.flatten(), summary.transition.flatten()])
    return both.to(torch.promote_types(both.dtype, torch.float32))[None]


def _states_before(
    segments: Sequence[Segment], arrived: dict[int, Tensor], like: Summary
) -> dict[int, Tensor]:
    """By the index of each segment that resumes from one of `segments`."""
    before: dict[int, Tensor] = {}
    apply = torch.matmul if like.is_matrix else torch.mul
    for i, segment in enumerate(segments):
        if not segment.continues:
            continue
        state, transition = arrived[i].split([like.state.numel(), like.transition.numel()])
        state = state.view(like.state.shape)
        if segment.resumes:
            with torch.autocast(state.device.type, enabled=False):
                state = state + apply(transition.view(like.transition.shape), before[i])
        before[i + 1] = state
    return before
