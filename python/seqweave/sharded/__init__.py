"""Tensors that behave as the whole while each rank holds a part, so that any model code is exact.

    runs       which rank holds which rows; pure integers
    tensor     the subclass, and the ways between it, its local rows and the whole
    fallback   what runs an operator that has no rule: gather its operands
    bypasses   the parts of torch that must be made to ask the subclass
    pointwise, shapes, indexing, reductions, products, spatial, dropout, derivatives
               the rules, each of which runs an operator on the local rows or declines

Every choice in here follows from values that all ranks share, and never from a local shape or
stride. All of it is plain Python that torch.compile traces, and so a rule runs another
operator on a sharded tensor only through `call`.
"""

from seqweave.sharded import (  # noqa: F401  # They register themselves.
    derivatives,
    dropout,
    fallback,
    indexing,
    pointwise,
    products,
    reductions,
    shapes,
    spatial,
)
from seqweave.sharded.tensor import SequenceGroup, Sharded, cut_evenly, whole

__all__ = ["SequenceGroup", "Sharded", "cut_evenly", "whole"]
