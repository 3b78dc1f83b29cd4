"""The sequence groups of a run, and how accelerate is made to take each for one process."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.collectives import broadcast
from seqweave.integrations.transformers.patch import shadowing
from seqweave.torch_private import tree_map_only


class Groups:
    """Every process must build this."""

    def __init__(self, own: ProcessGroup) -> None:
        members = tuple(dist.get_process_group_ranks(own))
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, members)
        groups = sorted(set(everyones))
        if len(set(map(len, groups))) > 1:
            raise ValueError(f"sequence groups must be of one size, got {groups}")
        self.own, self.size = own, own.size()
        self.count, self.index = len(groups), groups.index(members)
        self.leaders = [group[0] for group in groups]
        self.is_alone = False  # whether accelerate now takes this group for the only process

    def gather(self, values: Any) -> Any:
        """accelerate's `gather`, with one part for each group."""
        from accelerate.utils import gather  # type: ignore[import-untyped]

        def leaders_parts(gathered: Tensor) -> Tensor:
            parts = gathered.tensor_split(self.count * self.size)
            return torch.cat([parts[rank] for rank in self.leaders])

        return tree_map_only(Tensor, leaders_parts, gather(values))

    def gather_object(self, items: list[Any]) -> list[Any]:
        """accelerate's `gather_object`, with one part for each group."""
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, items)
        return [item for rank in self.leaders for item in everyones[rank]]

    @contextmanager
    def as_processes(self, trainer: Any) -> Iterator[None]:
        """`trainer` sees one process for each group."""
        with (
            _seeing(trainer, self.count, self.index),
            shadowing(trainer.accelerator, gather=self.gather),
        ):
            yield

    @contextmanager
    def alone(self, trainer: Any) -> Iterator[None]:
        """`trainer` sees one process, and accelerate's collectives exchange nothing."""
        from accelerate import DistributedType, PartialState  # type: ignore[import-untyped]

        shared = trainer.accelerator.state
        with (
            # This one may copy the next one's value, and must get its own back.
            shadowing(shared, distributed_type=shared.distributed_type),
            _seeing(trainer, 1, 0),
            shadowing(PartialState(), distributed_type=DistributedType.NO),
            shadowing(self, is_alone=True),
        ):
            yield


def in_turns(run: Callable[[Any], Any], batch: Any, group: ProcessGroup) -> Any:
    """`run(batch)` where each rank has a batch of its own: the group runs one after another."""
    own = None
    for turn in range(group.size()):
        result = run(batch_of(turn, batch, group))
        if turn == group.rank():
            own = result
    return own


def batch_of(rank: int, batch: Any, group: ProcessGroup) -> Any:
    return broadcast(dict(batch) if isinstance(batch, Mapping) else batch, group, src=rank)


@contextmanager
def _seeing(trainer: Any, count: int, index: int) -> Iterator[None]:
    state = copy.copy(trainer.accelerator.state)  # Every AcceleratorState() resets the shared one.
    state.num_processes, state.process_index = count, index
    with shadowing(trainer.accelerator, state=state), shadowing(trainer, get_tp_size=lambda: 1):
        yield
