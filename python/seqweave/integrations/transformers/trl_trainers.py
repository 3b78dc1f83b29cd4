"""What TRL's trainers work out for themselves about ranks that hold the same batch."""

from typing import Any

from transformers import set_seed


def generates(trainer: Any) -> bool:
    """Whether it samples completions of its prompts, as GRPO, RLOO and distillation do."""
    return hasattr(trainer, "_tp_size") and hasattr(trainer, "_generate")


def join_ranks(trainer: Any, size: int, index: int) -> None:
    """Do what the constructor does for tensor-parallel ranks, for group `index` of `size` ranks."""
    if not hasattr(trainer, "_tp_size"):
        return
    if generates(trainer):
        args = trainer.args
        if size > 1 and hasattr(trainer, "num_generations"):
            rows = args.per_device_train_batch_size * args.steps_per_generation
            name = "per_device_train_batch_size x steps_per_generation"
            _check_whole_prompts(name, rows, trainer.num_generations)
            _check_normalisation(args)
        set_seed(args.seed + index)
    trainer._tp_size = size


def check_evaluation(trainer: Any) -> None:
    if trainer._tp_size > 1 and hasattr(trainer, "num_generations_eval"):
        rows = trainer.args.per_device_eval_batch_size
        _check_whole_prompts("per_device_eval_batch_size", rows, trainer.num_generations_eval)


def check_sampler(trainer: Any, sampler: object) -> None:
    if type(sampler).__name__ == "RepeatSampler" and not hasattr(trainer, "_tp_size"):
        raise ValueError(
            f"{type(trainer).__name__} lays out its prompts for ranks with batches of their own, "
            "so sequence groups would skip some prompts and repeat others"
        )


def log_token_count(trainer: Any) -> None:
    mode = "train" if trainer.model.training else "eval"
    trainer._metrics[mode]["num_tokens"] = [trainer.state.num_input_tokens_seen]


def _check_whole_prompts(name: str, rows: int, completions: int) -> None:
    if rows % completions:
        raise ValueError(
            f"{name} is {rows}, but must be a multiple of the {completions} generations of a "
            "prompt: rewards are compared within one sequence group's batch"
        )


def _check_normalisation(args: Any) -> None:
    for name, value in (
        ("scale_rewards", "batch"),
        ("multi_objective_aggregation", "normalize_then_sum"),
        ("normalize_advantages", True),
    ):
        if getattr(args, name, None) == value:
            raise ValueError(
                f"{name}={value!r} takes a standard deviation over all ranks' rewards, which "
                "would count each one once for every rank of its sequence group"
            )
