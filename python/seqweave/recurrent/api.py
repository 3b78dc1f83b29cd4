"""`scan`, and the check of its arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives.request import Request, place_in, refusal
from seqweave.group import Group, resolve_parallel
from seqweave.plan.orders import OrderChoice, check_sizes
from seqweave.plan.pattern import document_edges
from seqweave.ranks.agreement import agree
from seqweave.ranks.failures import guard
from seqweave.recurrent.carry import scan_segments, takes_documents
from seqweave.recurrent.segments import Documents, cut
from seqweave.recurrent.summary import Recurrence
from seqweave.torch_private import uncompiled

Boundaries = Tensor | Sequence[int] | Sequence[Sequence[int]]


@uncompiled  # The segments differ between batches and between ranks.
def scan(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    group: Group,
    *,
    cu_seqlens: Boundaries | None = None,
    order: OrderChoice = None,
    sizes: Sequence[int] | None = None,
    check: bool = True,
) -> Tensor:
    """This rank's [B, s, ...] output of a recurrence over the whole sequence, from a zero state.

    `inputs` are this rank's tokens, each [B, s, ...]. `recurrence(*run, resumes=...)` is called on
    runs of them, and gives a Summary. If `resumes` is false the run starts a document, and the
    values of its transition are not used. If it also has the parameters `lengths` and `continues`,
    a run may hold several documents. `cu_seqlens` are the documents' boundaries in the whole
    sequence: one list for all samples, or one for each. `order`, `sizes` and `check` are as in
    `all_gather`.
    """
    peers = resolve_parallel(group)
    with guard(peers, "scan", check, spans_backward=True):
        return _scan(recurrence, inputs, peers, cu_seqlens, order, sizes, check)


def _scan(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    peers: ProcessGroup | None,
    cu_seqlens: Boundaries | None,
    order: OrderChoice,
    sizes: Sequence[int] | None,
    check: bool,
) -> Tensor:
    rank, ranks = place_in(peers)
    request = Request("all_gather", check, 1, sizes if peers else None, order=order)
    try:
        _check_inputs(inputs)
        request.normalize(inputs[0], rank, ranks)
        documents = _documents(cu_seqlens, len(inputs[0]))
    except (TypeError, ValueError) as error:
        raise refusal("scan", str(error), peers if check else None) from None
    lengths = request.assumed_lengths(inputs[0].shape, ranks)
    if peers is not None and check:
        fields = {
            "the inputs": [(x.dtype, len(x), "any", *x.shape[2:]) for x in inputs],
            "which inputs need gradients": [
                x.requires_grad and torch.is_grad_enabled() for x in inputs
            ],
            "cu_seqlens": documents,
            "order": order,
            "whether runs hold several documents": takes_documents(recurrence),
            "sizes": request.sizes,
        }
        lengths = tuple(n for (n,) in agree(peers, "scan", fields, [inputs[0].shape[1]]))
    # All ranks have these lengths, so all raise.
    if peers is not None and order is not None:
        check_sizes(order, lengths)
    for edges in documents or ():
        if edges[-1] != sum(lengths):
            raise ValueError(
                f"scan: cu_seqlens must end at the whole sequence's {sum(lengths)} tokens, "
                f"got {list(edges)}"
            )
    segments = cut(tuple(lengths), order if peers else None, documents, takes_documents(recurrence))
    return scan_segments(recurrence, inputs, segments, len(documents or [None]), peers, check)


def _check_inputs(inputs: Sequence[Tensor]) -> None:
    if isinstance(inputs, Tensor) or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError("inputs must be a list or tuple of tensors")
    if len({x.shape[:2] for x in inputs}) != 1 or inputs[0].dim() < 2:
        shapes = [list(x.shape) for x in inputs]
        raise ValueError(f"the inputs must all be [B, s, ...] with one B and s, got {shapes}")


def _documents(cu_seqlens: Boundaries | None, batch: int) -> Documents | None:
    if cu_seqlens is None:
        return None
    given: list = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    if not given or not isinstance(given[0], Sequence):
        return (document_edges(given),)
    if len(given) != batch:
        raise ValueError(f"cu_seqlens has {len(given)} lists, but there are {batch} samples")
    rows = tuple(map(document_edges, given))
    return rows[:1] if len(set(rows)) == 1 else rows
