"""Private names of transformers and accelerate. TRL's are in `trl_trainers.py`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.output_capturing import _active_collector

IMPLEMENTATION = "_attn_implementation"  # on a config, where `ConfigView` overrides it
COUNT_LABELS = "_get_num_items_in_batch"  # Trainer's methods
COUNT_TOKENS = "_track_num_input_tokens"
LOSS_FUNCTION = "_loss_function"  # on a model, behind its property


def accelerate_hooks(module: Any) -> tuple[Any, ...]:
    hook = vars(module).get("_hf_hook")
    return () if hook is None else (hook, *getattr(hook, "hooks", ()))


def hub_functions(module: Any) -> list[Any]:
    """What runs in this layer for the functions that `kernelize` may replace."""
    return [function.forward for function in getattr(module, "_kernel_funcs", {}).values()]


def collected_outputs() -> dict[str, list[Any]]:
    """What the running forward's hooks add to, such as hidden states and router logits."""
    return _active_collector.get() or {}


@contextmanager
def collecting(names: Sequence[str]) -> Iterator[dict[str, list[Any]]]:
    """In this block those hooks add to new lists, and only to these."""
    collected: dict[str, list[Any]] = {name: [] for name in names}
    variable = _active_collector.context_var
    token = variable.set(collected)
    try:
        yield collected
    finally:
        variable.reset(token)


def offloads(checkpoint: object) -> bool:
    """Whether it is the function that `offload=True` gives the layers."""
    enable = getattr(PreTrainedModel, "_activation_checkpointing_enable", None)
    if enable is None or not isinstance(checkpoint, partial):
        return False
    code = getattr(checkpoint.func, "__code__", ...)
    return any(code is inner for inner in enable.__code__.co_consts)


def takes_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def on_device(trainer: Any, batch: Any) -> Any:
    return trainer._prepare_input(batch)


def register_loader(accelerator: Any, loader: Any) -> None:
    accelerator._dataloaders.append(loader)


def deny_remainder(loader: Any) -> None:
    """Keep `gather_for_metrics` from cutting what it gathers after a short last batch."""
    loader._drop_last = True
