"""A collective on real ranks beside the same operation on all ranks' tensors in one process."""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import seqweave as sw
from properties import chance, for_all, one_of

MODES = ("constant", "reflect", "replicate", "circular")
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


@dataclass(frozen=True)
class Case:
    name: str
    shapes: list  # of each rank's input
    args: tuple = ()
    options: dict = field(default_factory=dict)
    seed: int = 0

    def call(self, x, group):
        result = getattr(sw, self.name)(x, *self.args, group, **self.options)
        return result.wait() if self.name.endswith("_async") else result

    def inputs(self):
        """Small whole numbers, so that sums are exact and ties and zeros are common."""
        generator = torch.Generator().manual_seed(self.seed)
        return [torch.randint(-2, 4, s, generator=generator).double() for s in self.shapes]

    def whole(self, xs):
        """Every rank's output."""
        name, ranks = self.name.removesuffix("_async"), len(xs)
        if name == "all_gather":
            return [torch.cat(xs, self.args[0])] * ranks
        if name == "all_reduce":
            return [REDUCTIONS[self.options.get("op", "sum")](torch.stack(xs), 0)] * ranks
        if name == "reduce_scatter":
            return list(self._cut(sum(xs), ranks))
        if name == "shard":
            return [self._cut(x, ranks)[rank] for rank, x in enumerate(xs)]
        if name == "all_to_all":
            pieces = [self._cut(x, ranks) for x in xs]
            return [torch.cat(column, self.args[1]) for column in zip(*pieces, strict=True)]
        dim, padding = self.args
        rows = torch.cat(xs, dim).movedim(dim, -1)
        flat = rows.reshape(1, rows.shape[:-1].numel(), rows.shape[-1])
        padded = F.pad(flat, padding, self.options["mode"], self.options.get("value"))
        padded = padded.view(*rows.shape[:-1], padded.shape[-1]).movedim(-1, dim)
        lengths = [x.shape[dim] for x in xs]
        return [
            padded.narrow(dim, sum(lengths[:rank]), length + sum(padding))
            for rank, length in enumerate(lengths)
        ]

    def _cut(self, x, ranks):
        if "scatter_sizes" in self.options:
            return x.split(self.options["scatter_sizes"], self.args[0])
        return x.tensor_split(ranks, self.args[0])


def scrambled(x, seed):
    """The same values with permuted strides, and sometimes with gaps."""
    draw = random.Random(seed)
    order = draw.sample(range(x.ndim), x.ndim)
    x = x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
    return torch.stack([x, x], -1)[..., 0] if draw.random() < 0.3 else x


def derivatives(function, xs, ranks, second=True):
    """For each of `ranks`: its output, and the gradients of a cubic loss and of their squares."""
    xs = [x.detach().requires_grad_() for x in xs]
    ys = function(xs)
    loss = sum((_weights(y, rank) * y**3).sum() for y, rank in zip(ys, ranks, strict=True))
    results = [ys, torch.autograd.grad(loss, xs, create_graph=second)]
    if second:
        # torch gives some empty tensors a gradient with no graph.
        squares = sum((grad**2 + 0 * x).sum() for grad, x in zip(results[1], xs, strict=True))
        results.append(torch.autograd.grad(squares, xs))
    return [[x.detach().cpu() for x in own] for own in zip(*results, strict=True)]


def _weights(y, rank):
    # Reversed strides make the incoming gradient non-contiguous.
    values = (torch.arange(y.numel(), device=y.device) + rank) % 3 + 1
    return values.view(y.shape[::-1]).permute(list(range(y.ndim))[::-1])


def run_on_rank(group, cases, wrap=None, second=True, device="cpu"):
    rank, results = 0 if group is None else group.rank(), []
    for case in cases:
        x = scrambled(case.inputs()[rank].to(device), case.seed + rank)
        before, call = x.clone(), case.call if wrap is None else wrap(case)
        results += derivatives(lambda xs, call=call: [call(xs[0], group)], [x], [rank], second)
        assert torch.equal(x, before), case
    return results


def assert_matches(cases, by_rank):
    for case, got in zip(cases, zip(*by_rank, strict=True), strict=True):
        expected = derivatives(case.whole, case.inputs(), range(len(got)), second=len(got[0]) > 2)
        torch.testing.assert_close(
            list(got), expected, rtol=1e-12, atol=1e-9, msg=lambda text, c=case: f"{c}: {text}"
        )


def for_all_collectives(ranks, each, check, seed):
    """`check([case])` on `each` cases of every collective, and twice as many of the halo."""
    names = "all_gather", "reduce_scatter", "all_to_all", "halo_pad", "all_reduce", "shard"
    results = []
    for name in names:
        count = each * (2 if name == "halo_pad" else 1)
        results += for_all(calls(name, ranks), count, lambda case: check([case]), (seed, name))
    return results


@st.composite
def calls(draw, name, ranks):
    least = int(name == "halo_pad" or not draw(chance(20)))  # F.pad refuses empty channels
    shape = [draw(one_of(1, least, 2, 3, 4, 5)) for _ in range(draw(st.integers(1, 5)))]
    dims = st.integers(-len(shape), len(shape) - 1)
    dim = draw(dims)
    lengths, options = [shape[dim]] * ranks, {"check": draw(st.booleans())}
    if name in ("all_gather", "all_to_all", "halo_pad") and draw(chance(70)):
        lengths = [draw(st.integers(0, 4)) for _ in range(ranks)]
        if not options["check"] or draw(chance(30)):
            options["sizes"] = lengths
    shapes = [[*shape[:dim], n, *shape[dim:][1:]] for n in lengths]
    args = (dim,)
    if name == "all_reduce":
        args, options["op"] = (), draw(one_of(*REDUCTIONS))
    elif name == "halo_pad":
        total = sum(lengths)
        mode = options["mode"] = draw(one_of(*MODES)) if total else "constant"
        widths = st.integers(0, {"reflect": total - 1, "circular": total}.get(mode, 6))
        args = dim, (draw(widths), draw(widths))
        if mode == "constant":
            options["value"] = draw(one_of(0, 7))
    elif name == "all_to_all":
        args = draw(dims), dim
    if name in ("all_to_all", "reduce_scatter") and draw(chance(30)):
        totals = {own[args[0]] for own in shapes}
        if len(totals) == 1:
            owners = [draw(st.integers(0, ranks - 1)) for _ in range(totals.pop())]
            options["scatter_sizes"] = [owners.count(rank) for rank in range(ranks)]
    if name in ("all_gather", "all_to_all", "reduce_scatter") and draw(chance(40)):
        name += "_async"
    return Case(name, shapes, args, options, draw(st.integers(0, 99)))


class Spy:
    """A transport that notes the calls on their way to another."""

    def __init__(self, transport):
        self.calls, self._transport = [], transport

    def __getattr__(self, name):
        def call(*args):
            self.calls.append((name, *args[1:]))
            return getattr(self._transport, name)(*args)

        return call
