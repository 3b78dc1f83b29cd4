"""A diffusers model built tiny, and the inputs that go with it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from diffusers import models
from diffusers.models import autoencoders, transformers
from torch import nn

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Tiny:
    """Every method gives the same values on every call and rank, and leaves the seed alone."""

    model_class: type[nn.Module]
    config: Arguments
    draw_inputs: Callable[[], Arguments]

    def build(self) -> nn.Module:
        """The model in float32 and eval mode, with random weights."""
        with _seeded(0), torch.no_grad():
            # Some experts' weights are left uninitialised, for a checkpoint to fill.
            with mock.patch("torch.empty", torch.zeros):
                model = self.model_class(**self.config).float().eval()
            for parameter in model.parameters():
                # A gate that starts at zero would hide its whole branch.
                if not parameter.any():
                    parameter.normal_(std=0.1)
        return model

    def inputs(self) -> Arguments:
        """The keyword arguments of a transformer's `forward`, or of a VAE's `encode`."""
        with _seeded(1):
            return self.draw_inputs()


@dataclass(frozen=True)
class TinyVae(Tiny):
    draw_latents: Callable[[], Arguments]

    def latents(self) -> Arguments:
        """The keyword arguments of `decode`."""
        with _seeded(2):
            return self.draw_latents()


def class_named(name: str) -> type[nn.Module]:
    """The class of an entry such as "CogVideoXTransformer3DModel, with RoPE"."""
    class_name = name.partition(",")[0]
    packages = (transformers, autoencoders, models)
    return next(getattr(each, class_name) for each in packages if hasattr(each, class_name))


def accepted_by(function: Callable[..., Any], values: Mapping[str, Any]) -> Arguments:
    """Those of `values` that `function` has a parameter for."""
    return {name: values[name] for name in inspect.signature(function).parameters if name in values}


def classes_without_builder(package: ModuleType, builders: Iterable[Tiny]) -> list[str]:
    built = {tiny.model_class for tiny in builders}
    return sorted(
        name
        for name, value in vars(package).items()
        if isinstance(value, type) and issubclass(value, nn.Module) and value not in built
    )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
