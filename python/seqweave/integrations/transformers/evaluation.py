"""Trainer's evaluation with one process's batches and figures, however many groups share it.

Every rank runs one process's loop over all batches. Only the forwards are divided: in each round,
every group computes one of the next batches, and hands its outcome to all.
"""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch.distributed as dist

from seqweave.collectives import broadcast
from seqweave.integrations.installed import unwrap
from seqweave.integrations.patching import holding
from seqweave.integrations.transformers import trl_trainers
from seqweave.integrations.transformers.groups import Groups, batch_of
from seqweave.integrations.transformers.head import head_of
from seqweave.integrations.transformers.patch import shadowing
from seqweave.integrations.transformers.private import on_device


def evaluation_loop(
    trainer: Any, groups: Groups, stock: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    trl_trainers.check_evaluation(trainer)
    with ExitStack() as scope:
        rounds = _Rounds(trainer, groups, dataloader, scope)
        scope.enter_context(shadowing(trainer, prediction_step=rounds.prediction_step))
        return stock(rounds, *args, **kwargs)


class _Rounds:
    """Stands in for the loader, and reads a batch for each group ahead."""

    def __init__(self, trainer: Any, groups: Groups, loader: Any, scope: ExitStack) -> None:
        self._trainer, self._groups, self._loader, self._scope = trainer, groups, loader, scope
        self._stock_step = trainer.prediction_step
        self._batches: list[Any] = []
        self._turn = 0
        self._own: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Not earlier: the loop first prepares the model, which needs the real processes.
        self._scope.enter_context(self._groups.alone(self._trainer))
        self._batches = []
        for batch in self._loader:
            self._batches.append(batch)
            is_last = getattr(self._loader, "end_of_dataloader", False)
            if is_last or len(self._batches) == self._groups.count:
                yield from self._round(is_last)
        yield from self._round(True)  # left by a loader that does not announce its end

    def _round(self, is_last: bool) -> Iterator[Any]:
        for turn, batch in enumerate(self._batches):
            self._turn = turn
            # The loop trims what it collects of the batch that carries this mark.
            ends = is_last and turn == len(self._batches) - 1
            with shadowing(self._loader, end_of_dataloader=ends):
                yield batch
        self._batches = []

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._turn == 0:
            self._own = self._compute(model, *args, **kwargs)
        outcome, metrics = self._own
        if self._groups.count > 1:
            leader = self._groups.leaders[self._turn]
            outcome, metrics = broadcast(self._own, dist.group.WORLD, src=leader)
        trl_trainers.add_metrics(self._trainer, metrics)
        return outcome

    def _compute(self, model: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        # A group with no batch left repeats one, since sharded weights need all ranks.
        batch = self._batches[min(self._groups.index, len(self._batches) - 1)]
        # A collator may draw random numbers. Not _prepare_inputs, in which TRL generates.
        batch = batch_of(0, on_device(self._trainer, batch), self._groups.own)
        head = head_of(unwrap(self._trainer.model))
        with (
            holding(head, "whole_logits", not prediction_loss_only) if head else nullcontext(),
            trl_trainers.metrics_set_aside(self._trainer) as metrics,
        ):
            outcome = self._stock_step(model, batch, prediction_loss_only, *args, **kwargs)
        return outcome, dict(metrics)
