"""Finds out which dropout layers act on split tokens, and gives the others one mask on all ranks.

A shape alone does not tell: 512 rows may be the text, or a half of the image. So the model is
rehearsed on shards of unequal lengths, and a dimension is split if it then differs between ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.patching import Patch
from seqweave.integrations.fingerprint import leaves
from seqweave.integrations.randomness import Rows, active_dropouts, dropout, is_dropout, number_of
from seqweave.randomness import next_seed, seeded_stream
from seqweave.ranks.agreement import share

Shape = Sequence[int]


class Role(NamedTuple):
    rows: Rows
    dim: int = 0
    repeats: bool = False


# A layer's role by its input's number of dimensions, so that it holds for a late rerun too.
Roles = dict[int, Role]


class Dropouts:
    """What rehearsals have shown of a transformer's dropout layers."""

    def __init__(self, model: nn.Module, split: Split, text: Rows | None) -> None:
        self.model, self.split, self.text = model, split, text
        self.shapes: dict[str, list[Shape]] | None = None  # each layer's inputs, in a rehearsal
        self.known: dict[int, dict[str, Roles]] = {}  # for each kind of call
        self.roles: dict[str, Roles] = defaultdict(dict)  # from the latest calls

    def patch_layers(self, split: Split) -> None:
        for number, name, module in numbered_dropouts(self.model):
            _Rehearsed(self, split, number, name, module)

    def kind_of(self, arguments: Mapping[str, Any]) -> int | None:
        """A number for all that decides which layers get which rows, or None without dropout."""
        layers = list(active_dropouts(self.model))
        if not layers:
            return None
        adapters = [vars(module).get("_active_adapter") for module in self.model.modules()]
        outline = [
            (path, [n == 1 for n in x.shape] if isinstance(x, Tensor) else x is None or x is False)
            for path, x in leaves("", arguments)
        ]
        return number_of(layers, adapters, outline)

    def rehearse(self, kind: int, forward: Callable[[], object], total: int | None) -> None:
        shapes = self.shapes = defaultdict(list)
        try:
            with (
                self.split.uneven(),
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                seeded_stream(next_seed()),
            ):
                sizes = None if total is None else self.split.sizes(total)
                forward()
        finally:
            self.shapes = None
            torch.clear_autocast_cache()  # Weights that were cast without gradients would get none.
        ranks = share(self.split.group, shapes)
        self.known[kind] = {
            name: self._roles_of(name, [theirs.get(name, []) for theirs in ranks], sizes)
            for name in dict.fromkeys(name for theirs in ranks for name in theirs)
        }

    def choose(self, kind: int) -> None:
        for name, roles in self.known[kind].items():
            self.roles[name].update(roles)

    def _roles_of(self, name: str, ranks: list[list[Shape]], sizes: list[int] | None) -> Roles:
        if len({len(calls) for calls in ranks}) > 1:  # Only the tokens can have set ranks apart.
            return {len(shape): Role("split") for calls in ranks for shape in calls}
        roles: Roles = {}
        for shapes in zip(*ranks, strict=True):
            role = self._role_of(name, shapes, sizes)._replace(repeats=len(ranks[0]) > 1)
            if roles.setdefault(len(shapes[0]), role) != role:
                raise _refusal(name, "acts now on split tokens and now on a tensor that all hold")
        if type(self.model.get_submodule(name)).forward is not nn.Dropout.forward and any(
            role.rows != "split" for role in roles.values()
        ):
            raise _refusal(name, "acts on rows that all ranks hold, as only an nn.Dropout may")
        return roles

    def _role_of(self, name: str, shapes: Sequence[Shape], sizes: list[int] | None) -> Role:
        by_dim = enumerate(zip(*shapes, strict=True))
        unequal = [(dim, lengths) for dim, lengths in by_dim if len(set(lengths)) > 1]
        if not unequal:
            return Role("whole")
        if self.text is None:
            return Role("split")
        if sizes is None:
            raise _refusal(name, "may act on the text, which only a plan with tokens can tell")
        dim, lengths = unequal[0]
        extra = {length - size for length, size in zip(lengths, sizes, strict=True)}
        if len(extra) == 1 and min(extra) > 0:
            return Role(self.text, dim)
        if len({length / size for length, size in zip(lengths, sizes, strict=True)}) > 1:
            raise _refusal(name, "acts on rows in which the text cannot be told from the rest")
        return Role("split")


class WholeDropout(Patch):
    """A dropout layer whose input all ranks hold."""

    def __init__(self, model: nn.Module, split: Split, number: int, module: Any) -> None:
        super().__init__(model, split)
        self.module = module
        # A tensor, so that one compiled graph serves all blocks.
        self.number = torch.tensor(number, device="cpu")
        self.replace(module, "forward", self.forward)

    def role(self, x: Tensor) -> Role:
        return Role("whole", repeats=True)

    def forward(self, x: Tensor) -> Any:
        if self.model is None or not self.module.training:
            return self.original(x)
        role = self.role(x)
        if role.rows == "split":
            return self.original(x)
        return dropout(x, self.module.p, self.number, *role)


class _Rehearsed(WholeDropout):
    def __init__(self, owner: Dropouts, split: Split, number: int, name: str, module: Any) -> None:
        super().__init__(owner.model, split, number, module)
        self.owner, self.name, self.roles = owner, name, owner.roles[name]

    def role(self, x: Tensor) -> Role:
        if self.owner.shapes is not None:
            self.owner.shapes[self.name].append(x.shape)
            return Role("split")
        if x.ndim not in self.roles:
            self.owner.known.clear()
            raise ValueError(
                f"the dropout {self.name} did not run when the model was rehearsed, so it is not "
                "known whether its input is split. Call model(...) again, which rehearses anew"
            )
        return self.roles[x.ndim]


def numbered_dropouts(model: nn.Module) -> list[tuple[int, str, nn.Module]]:
    layers = [(name, module) for name, module in model.named_modules() if is_dropout(module)]
    return [(number, *layer) for number, layer in enumerate(layers)]


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"the dropout {name} {reason}. Set its p to 0, or call model.eval()")
