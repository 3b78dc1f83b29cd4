"""Tensors that behave as the whole while each rank holds a part, so that any model code is exact.

    runs       which rank holds which rows; pure integers
    ranks      the group that shares a tensor, and its exchanges of plain rows
    proxy      the tensor classes. They have the whole's shape and strides, and no storage.
    history    autograd: rows have a graph of their own, which a proxy's node leads into
    aliases    writes, and the views that must see them
    tensor     the ways between a proxy, its rows and the whole
    dispatch   which rule takes a call, and the floor under them that nothing gets past
    fallback   what runs an operator that has no rule: gather its operands
    recipes    what a rule did, kept so that the C++ extension can do it again
    meter      counts the work that is split, and that which is not
    tracing    what torch.compile needs of a proxy
    attributes, views, pointwise, shapes, reductions, products, attention, spatial, dropout,
    losses, quantized, derivatives
               the rules, each of which runs an operator on the local rows or declines

Every choice in here follows from values that all ranks share, and never from a local shape.
"""

from seqweave.sharded import (  # noqa: F401  # They register themselves.
    attributes,
    derivatives,
    dispatch,
    dropout,
    losses,
    pointwise,
    products,
    quantized,
    reductions,
    shapes,
    spatial,
    tracing,
    views,
)
from seqweave.sharded.attention import rules  # noqa: F401
from seqweave.sharded.attention.declared import split_by_heads
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.ranks import SequenceGroup
from seqweave.sharded.tensor import cut_evenly, whole

__all__ = ["SequenceGroup", "Sharded", "cut_evenly", "split_by_heads", "whole"]
