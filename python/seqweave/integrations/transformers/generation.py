"""`generate` on a parallelized model: every rank of the group gets one process's tokens."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from seqweave.collectives import broadcast
from seqweave.integrations.common import Split
from seqweave.integrations.settings import settings_of
from seqweave.integrations.transformers.patch import Inputs, is_unsplit, unsplit
from seqweave.ranks.failures import guard


class Generate:
    """Stands in the place of a model's `generate`. With a cache, every rank runs it whole."""

    def __init__(self, model: Any, split: Split) -> None:
        self._model, self._split = model, split
        self.__wrapped__ = model.generate
        split.set_attribute(model, "generate", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_unsplit():  # as an assistant model is
            return self.__wrapped__(*args, **kwargs)
        split = self._split
        inputs = inspect.signature(self.__wrapped__).bind_partial(*args).arguments | kwargs
        with guard(split.group, "generate", split.check):
            if split.check:
                split.agree_on_inputs("generate", self._shared(inputs))
            with (
                split.same_weights("generate", self._model),
                _first_ranks_stream(split, self._model.device),
                unsplit() if self._uses_cache(inputs) else nullcontext(),
            ):
                output = self.__wrapped__(*args, **kwargs)
            # Devices may round differently, and max_time may stop the ranks at different tokens.
            if isinstance(output, Tensor):
                return broadcast(output, split.group)
            output["sequences"] = broadcast(output["sequences"], split.group)
            return output

    def _configs(self, inputs: Inputs) -> list[Inputs]:
        """Where `generate` looks for a setting after its keywords, in order."""
        configs = inputs.get("generation_config"), self._model.generation_config
        return [config.to_dict() for config in configs if config is not None]

    def _uses_cache(self, inputs: Inputs) -> bool:
        choices = (source.get("use_cache") for source in (inputs, *self._configs(inputs)))
        return next((bool(choice) for choice in choices if choice is not None), True)

    def _shared(self, inputs: Inputs) -> Inputs:
        shared = {name: x for name, x in inputs.items() if name != "streamer"}  # One rank prints.
        return settings_of(self._model) | shared | {"generation_config": self._configs(inputs)}


@contextmanager
def _first_ranks_stream(split: Split, device: torch.device) -> Iterator[None]:
    """Draw what the first rank draws. Ranks that were in step with it stay so."""
    gpus = [device.index] if device.type == "cuda" else []
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
    own = [generator.get_state() for generator in generators]
    firsts = broadcast(own, split.group)
    is_in_step = all(map(torch.equal, own, firsts))
    with torch.random.fork_rng(gpus, enabled=not is_in_step, device_type="cuda"):
        for generator, state in zip(generators, firsts, strict=True):
            generator.set_state(state.clone())  # set_state misreads a view into a larger buffer.
        yield
