"""Notices log-sum-exps too large to hold their sum, as when a huge finite bias hides a whole row.

-1e9 + log(64) is -1e9 again. A fused backward then takes each of the 64 weights for 1.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor

from seqweave.randomness import is_capturing
from seqweave.readback import read_later

LARGE = 1024.0  # In fp32, weights are off by 6e-5 here.
_KEPT = 4096

# By number, since a custom op can save a number but not an event.
_answers: OrderedDict[int, Callable[[], bool]] = OrderedDict()
_tickets = count()


def look_for(lses: Sequence[Tensor]) -> bool | int:
    """In forward: the answer, or from a GPU a ticket for it."""
    if not lses:
        return False
    if is_capturing():
        return True
    found = torch.stack([(lse.nan_to_num(0, 0, 0).abs() > LARGE).any() for lse in lses]).any()
    if found.is_cpu:
        return bool(found)
    _answers[ticket := next(_tickets)] = read_later(found)
    if len(_answers) > _KEPT:
        _answers.popitem(last=False)
    return ticket


def were_found(ticket: bool | int) -> bool:
    """In backward. Yes is always safe, only slower."""
    if isinstance(ticket, bool):
        return ticket
    return ticket not in _answers or _answers[ticket]()
