"""Hooks on a weight's gradient, which must get one process's and not this rank's part of it."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from seqweave.integrations.settings import Survey
from seqweave.sharded import SequenceGroup
from seqweave.sharded.ranks import averaged
from seqweave.torch_private import gradient_hooks, own_parameters


class WeightHooks:
    """Puts a hook that averages before the user's."""

    def __init__(self) -> None:
        self._handles: dict[int, RemovableHandle] = {}  # by the weight's id

    def find(self, survey: Survey) -> dict[int, Tensor]:
        """The weights that have the user's hooks, by their place in the model."""
        hooked = survey.ask(_hooked)
        for key in self._handles.keys() & map(id, hooked.values()):
            self._handles.pop(key).remove()
        return {
            at: x for at, x in hooked.items() if not all(map(_is_ours, gradient_hooks(x).values()))
        }

    def precede(self, weights: Iterable[Tensor], ranks: SequenceGroup) -> None:
        """All ranks must give the same `weights`."""
        for key, weight in {id(x): x for x in weights if x.requires_grad}.items():
            table = gradient_hooks(weight)
            theirs = dict(table)
            table.clear()
            self._handles[key] = weight.register_hook(unserializable_hook(partial(_mean, ranks)))
            table.update(theirs)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()


def _hooked(modules: list[nn.Module]) -> dict[int, Tensor]:
    weights = enumerate(chain.from_iterable(map(dict.values, map(own_parameters, modules))))
    return {at: x for at, x in weights if type(x) is nn.Parameter and gradient_hooks(x)}


def _is_ours(hook: object) -> bool:
    """A model inside another has hooks from both."""
    return isinstance(hook, partial) and hook.func is _mean


def _mean(ranks: SequenceGroup, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else averaged(gradient, ranks)
