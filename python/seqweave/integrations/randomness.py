"""Which of a model's modules may draw random numbers."""

from torch import nn

from seqweave.compiling import between_graphs
from seqweave.torch_private import Dropout


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, Dropout) and module.p > 0


@between_graphs
def drawing(model: nn.Module) -> tuple[bool, bool]:
    """Whether `model` may draw, as any module in training mode may, and whether it has dropout."""
    training = [module for module in model.modules() if module.training]
    return bool(training), any(map(is_dropout, training))
