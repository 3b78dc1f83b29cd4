"""All that depends on TRL's private names: its fused head, its gathers and its metrics."""

import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import set_seed

from seqweave.integrations.api import parallelize
from seqweave.integrations.common import Split
from seqweave.integrations.installed import unwrap
from seqweave.integrations.transformers.decoder import Decoder
from seqweave.integrations.transformers.groups import Groups, in_turns
from seqweave.integrations.transformers.patch import Forward, Inputs, shadowing

# The keyword that selects the fused head, and its [B, S, K] inputs that are shifted as labels are.
FUSED = "fused_lm_head"
FUSED_CANDIDATES = ("support_ids", "score_ids")

_GATHERING_METHODS = ("compute_loss", "_prepare_inputs", "_generate")
_OTHER_GENERATORS = ("use_vllm", "use_transformers_continuous_batching")

Metrics = dict[str, list[float]]


class Backbone(Forward):
    """The module that TRL's fused head calls, past a `Head` that was there first.

    `share_samples` puts the `Head` in front again. But before that, a trainer's constructor may
    compute reference log-probabilities, with a batch for each rank.

    Liger's forward calls it past the `Head` too, once, if PEFT has skipped the model's own call.
    """

    def __init__(self, model: Any, decoder: Decoder, restore_head: Callable[[Any], None]) -> None:
        super().__init__(model.base_model, decoder.split, model)
        self._decoder, self._restore_head = decoder, restore_head

    def run(self, inputs: Inputs) -> Any:
        if self._decoder.request is None:
            self._restore_head(self.model)
        is_direct = self._decoder.request is None and not torch.is_grad_enabled()
        if is_direct and _fused_head_comes_first(self.model):
            return in_turns(lambda batch: self.original(**batch), inputs, self.split.group)
        return self.original(**inputs)


def adapt(trainer: Any, split: Split, groups: Groups) -> None:
    """Make a TRL trainer take each group for one process. Others are left as they are."""
    if not _is_adaptable(trainer):
        return
    if _generates(trainer):
        _check_generation(trainer, groups)
        set_seed(trainer.args.seed + groups.index)
    if getattr(trainer, "ref_model", None) is not None:
        _split_alike(trainer.accelerator.unwrap_model(trainer.ref_model), split)
    if _fused_head_comes_first(unwrap(trainer.model)):
        _split_alike(trainer.model, split)  # Its new Head comes in front.
    trainer._tp_size = groups.size  # Its samplers then lay prompts out for the groups.
    for name in _GATHERING_METHODS:
        if hasattr(trainer, name):
            setattr(trainer, name, partial(_by_groups, trainer, groups, getattr(trainer, name)))
    if stock := getattr(trainer, "compute_ref_log_probs", None):  # Its loader is not Trainer's.
        trainer.compute_ref_log_probs = partial(_reference_in_turns, stock, groups)
    if "prompt" in getattr(trainer, "_logs", ()):
        _shorten_table(trainer, groups.size)


def check_evaluation(trainer: Any) -> None:
    if _is_adaptable(trainer) and hasattr(trainer, "num_generations_eval"):
        rows = trainer.args.per_device_eval_batch_size
        _check_whole_prompts("per_device_eval_batch_size", rows, trainer.num_generations_eval)


def check_sampler(trainer: Any, sampler: object) -> None:
    if type(sampler).__name__ == "RepeatSampler" and not _is_adaptable(trainer):
        raise ValueError(
            f"{type(trainer).__name__} lays out its prompts for ranks with batches of their own, "
            "so sequence groups would skip some prompts and repeat others"
        )


@contextmanager
def metrics_set_aside(trainer: Any) -> Iterator[Metrics]:
    """Collect the evaluation figures that the block records, and keep them from the trainer."""
    metrics: Metrics = defaultdict(list)
    with ExitStack() as stack:
        if "eval" in getattr(trainer, "_metrics", ()):
            stack.enter_context(shadowing(trainer, _metrics=trainer._metrics | {"eval": metrics}))
        yield metrics


def add_metrics(trainer: Any, metrics: Metrics) -> None:
    for name, values in metrics.items():
        trainer._metrics["eval"][name].extend(values)


def _is_adaptable(trainer: Any) -> bool:
    return hasattr(trainer, "_tp_size")


def _generates(trainer: Any) -> bool:
    """Whether it samples completions of its prompts, as GRPO, RLOO and distillation do."""
    return hasattr(trainer, "_generate")


def _split_alike(model: Any, split: Split) -> None:
    parallelize(model, split.group, **split.keywords)


def _fused_head_comes_first(model: Any) -> bool:
    def is_fused(forward: object) -> bool:
        return getattr(getattr(forward, "__code__", None), "co_name", None) == "_fused_forward"

    first = inspect.unwrap(model.forward, stop=lambda x: isinstance(x, Forward) or is_fused(x))
    return is_fused(first)


def _by_groups(
    trainer: Any, groups: Groups, stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call `stock` with gathers that count a group's rows once, as a standard deviation needs."""
    with ExitStack() as stack:
        stack.enter_context(shadowing(trainer, _tp_size=1))
        if not groups.is_alone:
            stack.enter_context(groups.as_processes(trainer))
            gathers = {"gather": groups.gather, "gather_object": groups.gather_object}
            for kind in type(trainer).__mro__:
                if kind.__module__.startswith("trl."):  # They import these functions by name.
                    stack.enter_context(shadowing(sys.modules[kind.__module__], **gathers))
        return stock(*args, **kwargs)


def _reference_in_turns(stock: Callable[..., Any], groups: Groups, model: Any, inputs: Any) -> Any:
    return in_turns(partial(stock, model), inputs, groups.own)


def _shorten_table(trainer: Any, size: int) -> None:
    """The table of completions has room for every rank's rows, and so would keep older ones."""
    rows = trainer._logs["prompt"].maxlen // size
    for name, column in trainer._logs.items():
        empty = partial(deque[Any], maxlen=rows)
        trainer._logs[name] = empty() if isinstance(column, deque) else defaultdict(empty)


def _check_generation(trainer: Any, groups: Groups) -> None:
    args = trainer.args
    for name in _OTHER_GENERATORS:
        if groups.size > 1 and getattr(args, name, False):
            raise ValueError(
                f"{name}=True generates outside model.generate(), so the ranks of a sequence "
                "group would get different completions"
            )
    if hasattr(trainer, "num_generations"):
        rows = args.per_device_train_batch_size * args.steps_per_generation * groups.count
        name = "per_device_train_batch_size x steps_per_generation x sequence groups"
        _check_whole_prompts(name, rows, trainer.num_generations)


def _check_whole_prompts(name: str, rows: int, completions: int) -> None:
    if rows % completions:
        raise ValueError(
            f"{name} is {rows}, but must be a multiple of the {completions} generations of a "
            "prompt, whose rewards are compared with each other"
        )
