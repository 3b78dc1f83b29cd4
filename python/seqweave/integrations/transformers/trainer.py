"""Makes transformers' Trainer treat each sequence group as one data-parallel rank."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from seqweave.collectives import broadcast
from seqweave.integrations.installed import split_of, unwrap
from seqweave.integrations.transformers import trl_trainers
from seqweave.integrations.transformers.head import head_of
from seqweave.integrations.transformers.patch import holding

AnyTrainer = TypeVar("AnyTrainer")


def share_samples(trainer: AnyTrainer) -> AnyTrainer:
    """Give the ranks of each sequence group the same batches, in place, and return `trainer`.

    Its model must be parallelized already, and every process must make this call.
    `per_device_train_batch_size` then counts the samples of one group.
    """
    if not isinstance(getattr(vars(trainer).get("prediction_step"), "__self__", None), _Groups):
        _Groups(trainer)
    return trainer


class _Groups:
    def __init__(self, trainer: Any) -> None:
        split = split_of(trainer.model)
        if split is None:
            raise ValueError("call sw.parallelize(model, group) before share_samples(trainer)")
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            raise ValueError("share_samples does not combine with Trainer's own model parallelism")
        if trainer.args.train_sampling_strategy == "batch_rebalance":
            raise ValueError('"batch_rebalance" gives every rank samples of its own')
        if trainer.accelerator.dispatch_batches:
            raise ValueError("dispatch_batches gives every rank samples of its own")
        if trainer.accelerator.num_processes != dist.get_world_size():
            raise ValueError(
                f"Trainer sees {trainer.accelerator.num_processes} of the {dist.get_world_size()} "
                "processes, so it would not average gradients: start them with torchrun, and "
                'without GPUs pass ddp_backend="gloo" and use_cpu=True'
            )
        own = tuple(dist.get_process_group_ranks(split.group))
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, own)
        groups = sorted(set(everyones))
        if len(set(map(len, groups))) > 1:
            raise ValueError(f"sequence groups must be of one size, got {groups}")

        self._trainer, self._split = trainer, split
        self._count, self._index = len(groups), groups.index(own)
        trl_trainers.join_ranks(trainer, split.size, self._index)
        self._stock = {}
        for name in ("get_train_dataloader", "_get_num_items_in_batch", "prediction_step"):
            self._stock[name] = getattr(trainer, name)
            setattr(trainer, name, getattr(self, name))
        # Trainer divides its label count, loss scale and batch size by this many ranks, which
        # it takes to hold the same batch.
        trainer.get_tp_size = split.group.size
        trainer._track_num_input_tokens = partial(self._count_once, trainer._track_num_input_tokens)
        if trl_trainers.generates(trainer):
            trainer._generate = partial(self._generate, trainer._generate)

    def get_train_dataloader(self) -> DataLoader[Any]:
        with holding(self._trainer.accelerator, "prepare_data_loader", self._shard_by_group):
            loader: DataLoader[Any] = self._stock["get_train_dataloader"]()
        return loader

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = self._stock["_get_num_items_in_batch"](*args, **kwargs)
        if count is None or self._trainer.args.average_tokens_across_devices:
            return count
        return count * self._split.size  # Trainer divides even a count that it has not summed.

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluation keeps a batch for each rank, and a group runs its ranks' batches in turn."""
        if trl_trainers.generates(self._trainer):
            trl_trainers.check_evaluation(self._trainer)
        # Not _prepare_inputs, in which TRL generates.
        inputs, result = self._trainer._prepare_input(inputs), None
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        step = self._stock["prediction_step"]
        head = head_of(unwrap(self._trainer.model))
        for turn in range(self._split.size):
            batch = broadcast(inputs, self._split.group, src=turn)
            with holding(head, "whole_logits", not prediction_loss_only) if head else nullcontext():
                outcome = step(model, batch, prediction_loss_only, *args, **kwargs)
            if turn == self._split.rank:
                result = outcome
        return result

    def _generate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._count_once(stock, *args, **kwargs)
        trl_trainers.log_token_count(self._trainer)
        return result

    def _count_once(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `stock`, which adds every rank's tokens to the number seen."""
        state = self._trainer.state
        before = state.num_input_tokens_seen
        result = stock(*args, **kwargs)
        state.num_input_tokens_seen = (
            before + (state.num_input_tokens_seen - before) // self._split.size
        )
        return result

    def _shard_by_group(self, loader: DataLoader[Any], **_: object) -> Any:
        # Imported here, because only Trainer needs accelerate.
        from accelerate.data_loader import prepare_data_loader  # type: ignore[import-untyped]

        trl_trainers.check_sampler(self._trainer, loader.sampler)
        accelerator = self._trainer.accelerator
        # A collator that draws random numbers must draw the same on a group's ranks.
        loader.worker_init_fn = partial(
            seed_worker, num_workers=loader.num_workers, rank=self._index
        )
        loader = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=self._count,
            process_index=self._index,
            split_batches=accelerator.split_batches,
            put_on_device=True,
            rng_types=accelerator.rng_types.copy(),
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
            non_blocking=accelerator.non_blocking,
            use_stateful_dataloader=accelerator.use_stateful_dataloader,
        )
        # Or gather_for_metrics would take the ranks' token counts for samples, and drop some of
        # them after a short last batch. No sample is dropped by this.
        loader._drop_last = True  # type: ignore[attr-defined]
        accelerator._dataloaders.append(loader)
        return loader
