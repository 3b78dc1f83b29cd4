"""Makes transformers' Trainer treat each sequence group as one data-parallel rank."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from seqweave.integrations.installed import split_of, unwrap
from seqweave.integrations.patching import holding
from seqweave.integrations.transformers import trl_trainers
from seqweave.integrations.transformers.evaluation import evaluation_loop
from seqweave.integrations.transformers.groups import Groups
from seqweave.integrations.transformers.head import restore_head
from seqweave.integrations.transformers.padding import has_labelled_padding
from seqweave.integrations.transformers.patch import shadowing
from seqweave.integrations.transformers.private import (
    COUNT_LABELS,
    COUNT_TOKENS,
    deny_remainder,
    register_loader,
)

AnyTrainer = TypeVar("AnyTrainer")


def share_samples(trainer: AnyTrainer) -> AnyTrainer:
    """Give the ranks of each sequence group the same batches, in place, and return `trainer`.

    Its model must be parallelized already, and every process must make this call.
    `per_device_train_batch_size` then counts the samples of one group.
    """
    if "_seqweave_samples" not in vars(trainer):
        vars(trainer)["_seqweave_samples"] = _SharedSamples(trainer)
    return trainer


class _SharedSamples:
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
        self._trainer, self._groups = trainer, Groups(split.group)
        trl_trainers.adapt(trainer, split, self._groups)
        wrappers: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": partial(self._load, self._shard_by_group),
            "get_eval_dataloader": partial(self._load, self._prepare),
            "get_test_dataloader": partial(self._load, self._prepare),
            "evaluation_loop": partial(evaluation_loop, trainer, self._groups),
            "compute_loss": self._run_labelled_padding,
            COUNT_LABELS: self._count_labels,
            COUNT_TOKENS: self._count_tokens_once,
        }
        for name, wrapper in wrappers.items():
            setattr(trainer, name, partial(wrapper, getattr(trainer, name)))
        # Trainer divides its label count, loss scale and batch size by this many ranks, which
        # it takes to hold the same batch.
        trainer.get_tp_size = split.group.size

    def _run_labelled_padding(
        self, stock: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Trainer keeps the labels from the model if it takes the loss itself."""
        takes_loss = self._trainer.label_smoother or self._trainer.compute_loss_func
        split = split_of(self._trainer.model)
        if split is None or not (takes_loss and has_labelled_padding(inputs)):
            return stock(model, inputs, *args, **kwargs)
        with holding(split, "skip_padding", False):
            return stock(model, inputs, *args, **kwargs)

    def _count_labels(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        count = stock(*args, **kwargs)
        if count is None or self._trainer.args.average_tokens_across_devices:
            return count
        return count * self._trainer.get_tp_size()  # Trainer divides even a count not summed.

    def _count_tokens_once(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._groups.as_processes(self._trainer):
            return stock(*args, **kwargs)

    def _load(
        self, prepare: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        restore_head(unwrap(self._trainer.model))  # Trainer applies Liger when training starts.
        with shadowing(self._trainer.accelerator, prepare_data_loader=prepare):
            return stock(*args, **kwargs)

    def _shard_by_group(self, loader: DataLoader[Any], **_: object) -> Any:
        trl_trainers.check_sampler(self._trainer, loader.sampler)
        count, index = self._groups.count, self._groups.index
        # A collator that draws random numbers must draw the same on a group's ranks.
        loader.worker_init_fn = partial(seed_worker, num_workers=loader.num_workers, rank=index)
        prepared = self._prepare(loader, count, index)
        deny_remainder(prepared)  # Or the groups' token counts would be taken for samples.
        return prepared

    def _prepare(self, loader: DataLoader[Any], count: int = 1, index: int = 0, **_: object) -> Any:
        """As accelerate would for process `index` of `count`."""
        # Imported here, because only Trainer needs accelerate.
        from accelerate.data_loader import prepare_data_loader  # type: ignore[import-untyped]

        accelerator = self._trainer.accelerator
        prepared = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=count,
            process_index=index,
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
        register_loader(accelerator, prepared)
        return prepared
