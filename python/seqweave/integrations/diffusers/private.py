"""diffusers' private names, so that a new release has one place to be checked against."""

import sys
from typing import Any

import torch
from torch import nn

INTERRUPT = "_interrupt"  # the flag on a pipeline that ends its loop
HOOK_REGISTRY = "_diffusers_hook"  # on a module


def execution_device(pipeline: Any) -> torch.device:
    return pipeline._execution_device


def hook_registry(module: nn.Module) -> Any:
    return vars(module).get(HOOK_REGISTRY)


def is_stateful(hook: Any) -> bool:
    return hook._is_stateful


def context_of(state_manager: Any) -> Any:
    return state_manager._context


def backend_set_on(processor: Any) -> Any:
    return getattr(processor, "_attention_backend", None)


def default_backend() -> Any:
    return _backend_registry()._active_backend


def attention_backends() -> dict[Any, Any]:
    registry = _backend_registry()
    return registry._backends if registry else {}


def _backend_registry() -> Any:
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return dispatch and dispatch._AttentionBackendRegistry
