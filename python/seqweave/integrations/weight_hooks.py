"""Hooks on a weight's gradient, which must get one process's and not this rank's part of it."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from seqweave.sharded import SequenceGroup
from seqweave.sharded.ranks import averaged
from seqweave.torch_private import gradient_hooks, own_parameters


class WeightHooks:
    """Puts a hook that averages before the user's."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def find(self, modules: Iterable[nn.Module]) -> dict[int, Tensor]:
        """The weights that have the user's hooks, by their place in the model."""
        self.remove()
        weights = enumerate(chain.from_iterable(map(dict.values, map(own_parameters, modules))))
        return {at: x for at, x in weights if type(x) is nn.Parameter and gradient_hooks(x)}

    def precede(self, weights: Iterable[Tensor], ranks: SequenceGroup) -> None:
        """All ranks must give the same `weights`."""
        for weight in {id(x): x for x in weights if x.requires_grad}.values():
            table = gradient_hooks(weight)
            theirs = dict(table)
            table.clear()
            self._handles.append(weight.register_hook(unserializable_hook(partial(_mean, ranks))))
            table.update(theirs)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _mean(ranks: SequenceGroup, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else averaged(gradient, ranks)
