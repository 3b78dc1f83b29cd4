"""The census of diffusers' transformers and VAEs."""

from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from benchmarks.census.compare import Finding, compare
from benchmarks.census.tiny_transformers import TRANSFORMERS
from benchmarks.census.tiny_vaes import VAES


def transformer(group: ProcessGroup, name: str) -> Finding:
    tiny = TRANSFORMERS[name]
    return compare(tiny.build(), lambda model: model(**tiny.inputs()), group)


def vae(group: ProcessGroup, name: str) -> Finding:
    tiny = VAES[name]

    def both_ways(model: nn.Module) -> Any:
        encoded = model.encode(**tiny.inputs())
        posterior = getattr(encoded, "latent_dist", None)
        return getattr(posterior, "parameters", encoded), model.decode(**tiny.latents())

    return compare(tiny.build(), both_ways, group)
