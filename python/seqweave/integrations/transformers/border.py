"""Keeps the edges in place round a decoder's foreign code, as that comes and goes."""

from torch import nn

from seqweave.integrations.transformers.edges import Edge, ToRows, ToWhole
from seqweave.integrations.transformers.origin import Origins
from seqweave.integrations.transformers.patch import StandIn
from seqweave.integrations.transformers.rehearsal import Traits
from seqweave.torch_private import CALL, COMPILED_CALL

_Place = tuple[nn.Module, str]


class Border:
    def __init__(self) -> None:
        self._placed: dict[_Place, StandIn] = {}

    def __bool__(self) -> bool:
        return bool(self._placed)

    def hands_whole_to(self, module: nn.Module) -> bool:
        """Whether its hooks get sharded tensors."""
        return isinstance(self._placed.get((module, CALL)), ToWhole)

    def draw(self, found: Origins, traits: Traits, opened: set[nn.Module]) -> None:
        """`opened` are the modules whose own code runs on sharded tensors."""
        forms, wanted = traits.forms, _edges(found, traits, opened)
        for place in self._placed.keys() - wanted.keys():
            self._placed.pop(place).remove()
        for place, kind in wanted.items():
            edge = self._placed.get(place)
            if edge is None or type(edge) is not kind or not edge.is_outermost:
                if edge is not None:
                    edge.remove()
                edge = self._placed[place] = kind(*place)
            if isinstance(edge, Edge):
                edge.form = forms.of.get(edge.module)
            if isinstance(edge, ToWhole):
                callers = forms.callers.get(edge.module, set())
                is_first = edge.name != "forward" or edge.module not in found.hooked
                edge.follows_rows = is_first and callers <= traits.plain - opened

    def clear(self) -> None:
        while self._placed:
            self._placed.popitem()[1].remove()


def _edges(found: Origins, traits: Traits, opened: set[nn.Module]) -> dict[_Place, type[StandIn]]:
    forms, wanted = traits.forms, dict[_Place, type[StandIn]]()
    hooked, on_rows = found.hooked - {forms.decoder}, traits.plain - opened
    if not hooked and not opened:
        return wanted

    def round_hooks(module: nn.Module, kind: type[Edge]) -> None:
        wanted[module, CALL] = kind
        if getattr(module, COMPILED_CALL) is not None:
            wanted[module, COMPILED_CALL] = kind

    for module in on_rows:
        if forms.has_tokens(module) and (module in hooked or forms.callers[module] - on_rows):
            wanted[module, "forward"] = ToRows
            round_hooks(module, ToRows)
    for module in hooked:
        round_hooks(module, ToWhole)
        # The compiler passes over a module's own call, unless its forward breaks the graph.
        wanted.setdefault((module, "forward"), ToWhole)
    for module in opened:
        wanted[module, "forward"] = ToWhole
    return wanted
