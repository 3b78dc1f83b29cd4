"""What a run of tokens does to the state."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Summary(NamedTuple):
    """A run of tokens takes the state `x` to `transition * x + state`, or with `@` if `is_matrix`.

    `finish` gives the run's [B, s, ...] output from the state before it, or from None at the start
    of a document. No shape but the output's may depend on the run's length. If a run of
    `reach` tokens leaves nothing of the state before it, saying so saves exchanges.
    """

    state: Tensor
    transition: Tensor
    finish: Callable[[Tensor | None], Tensor]
    is_matrix: bool = False
    reach: int | None = None


Recurrence = Callable[..., Summary]  # (*inputs of a run, resumes: bool)
