"""Private names of transformers and accelerate. TRL's are in `trl_trainers.py`."""

from typing import Any

IMPLEMENTATION = "_attn_implementation"  # on a config, where `ConfigView` overrides it
COUNT_LABELS = "_get_num_items_in_batch"  # Trainer's methods
COUNT_TOKENS = "_track_num_input_tokens"
# Where a layer of transformers, or torch's wrapper, keeps the function that checkpoints it.
CHECKPOINTERS = "_gradient_checkpointing_func", "checkpoint_fn"
LOSS_FUNCTION = "_loss_function"  # on a model, behind its property


def accelerate_hooks(module: Any) -> tuple[Any, ...]:
    hook = vars(module).get("_hf_hook")
    return () if hook is None else (hook, *getattr(hook, "hooks", ()))


def takes_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def on_device(trainer: Any, batch: Any) -> Any:
    return trainer._prepare_input(batch)


def register_loader(accelerator: Any, loader: Any) -> None:
    accelerator._dataloaders.append(loader)


def deny_remainder(loader: Any) -> None:
    """Keep `gather_for_metrics` from cutting what it gathers after a short last batch."""
    loader._drop_last = True
