"""A call of attention described by a few numbers, and its comparison with one process."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from unittest import mock

import torch
from hypothesis import strategies as st

import seqweave as sw
from properties import chance, one_of, sorted_points
from seqweave.attention import call

PER_ROW = "q", "k", "v", "cos", "sin"


@dataclass(frozen=True)
class Form:
    """Of a NormRope."""

    q_norm: str | None = "across"  # or "head"
    k_norm: str | None = "across"
    pairs: int = 0
    interleaved: bool = True
    per_sample: bool = False
    eps: float = 1e-3


@dataclass(frozen=True)
class Case:
    sizes: tuple
    heads: int = 4
    kv_heads: int | None = None
    batch: int = 1
    width: int = 8
    value_width: int | None = None
    key_sizes: tuple | None = None
    mask_shape: tuple | None = None
    mask_kind: str = "bool"  # or "bias", or "learned"
    sinks: bool = False
    form: Form | None = None
    frozen: tuple = ()
    layout: str = "contiguous"  # or "fused", "transposed", "strided"
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    seed: int = 0
    options: dict = field(default_factory=dict)

    def but(self, **options):
        return replace(self, options={**self.options, **options})

    def held(self, rank, keys=False):
        """Indices into the whole sequence of the rows that `rank` holds."""
        sizes = (keys and self.key_sizes) or self.sizes
        lead, trail = self.options.get("replicated", (0, 0))
        end = lead + sum(sizes)
        owners = owners_of(sum(sizes), len(sizes), self.options.get("order") or sizes)
        own = (lead + token for token, owner in enumerate(owners) if owner == rank)
        return [*range(lead), *own, *range(end, end + trail)]

    def whole_inputs(self):
        generator = torch.Generator().manual_seed(self.seed)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(self.device, self.dtype)

        extra = sum(self.options.get("replicated", (0, 0)))
        rows, keys = sum(self.sizes) + extra, sum(self.key_sizes or self.sizes) + extra
        kv_heads = self.kv_heads or self.heads
        inputs = {
            "q": normal(self.batch, rows, self.heads, self.width),
            "k": normal(self.batch, keys, kv_heads, self.width),
            "v": normal(self.batch, keys, kv_heads, self.value_width or self.width),
        }
        if self.mask_shape is not None:
            bias = normal(*self.mask_shape)
            inputs["attn_mask"] = bias > 0 if self.mask_kind == "bool" else bias
        if self.sinks:
            inputs["sinks"] = normal(self.heads)
        if form := self.form:
            for name, norm, heads in ("q", form.q_norm, self.heads), ("k", form.k_norm, kv_heads):
                if norm:
                    channels = self.width * (heads if norm == "across" else 1)
                    inputs[f"{name}_weight"] = 1 + normal(channels) / 4
            if form.pairs:
                # Off the unit circle, as with YaRN, so that the adjoint is not the inverse.
                angles = normal(self.batch if form.per_sample else 1, rows, form.pairs)
                inputs |= {"cos": angles.cos() * 1.125, "sin": angles.sin()}
        return inputs

    def arguments(self, inputs):
        """The keywords of attention. A NormRope takes those of `inputs` that are its own."""
        if self.form is None:
            return inputs | self.options
        own = {n: x for n, x in inputs.items() if n in ("q_weight", "k_weight", "cos", "sin")}
        rest = {name: x for name, x in inputs.items() if name not in own}
        own |= {name: own[name].squeeze(0) for name in ("cos", "sin") if name in own}
        transform = sw.NormRope(**own, eps=self.form.eps, interleaved=self.form.interleaved)
        return rest | self.options | {"qk_transform": transform}

    def trains(self, name):
        constant = "cos", "sin", *(() if self.mask_kind == "learned" else ("attn_mask",))
        return name not in (*self.frozen, *constant)

    def loss_weights(self, rank):
        generator = torch.Generator().manual_seed(self.seed + 1 + rank)
        shape = self.batch, len(self.held(rank)), self.heads, self.value_width or self.width
        return torch.randn(shape, generator=generator).to(self.device, self.dtype)

    def local_inputs(self, rank):
        inputs = self.whole_inputs()
        for name in inputs.keys() & PER_ROW:
            inputs[name] = inputs[name][:, self.held(rank, keys=name in "kv")]
        inputs.update(zip("qkv", _laid_out(self.layout, *map(inputs.get, "qkv")), strict=True))
        return {name: x.requires_grad_(self.trains(name)) for name, x in inputs.items()}


def owners_of(total, ranks, order):
    """Each token's rank. `order` may also be the sizes of shards that follow the ranks."""
    if order == "zigzag":
        pieces = torch.arange(total).tensor_split(2 * ranks)
        return [min(i, 2 * ranks - 1 - i) for i, x in enumerate(pieces) for _ in range(len(x))]
    is_order = isinstance(order, sw.Order)
    pairs = zip(order.owners, order.lengths, strict=True) if is_order else enumerate(order)
    return [rank for rank, length in pairs for _ in range(length)]


def sizes_in(order, total, ranks):
    return tuple(map(owners_of(total, ranks, order).count, range(ranks)))


def visible(rows, keys, is_causal=False, window=None, cu_seqlens=None, blocks=None):
    """The definition of the patterns, as [rows, keys]."""
    row, key = torch.arange(rows)[:, None], torch.arange(keys)
    seen = (key <= row) | (not is_causal)
    left, right = window or (None, None)
    if left is not None:
        seen = seen & (key >= row - left)
    if right is not None:
        seen = seen & (key <= row + right)
    if cu_seqlens is not None:
        edges = torch.as_tensor(cu_seqlens)
        seen = seen & ((row[..., None] >= edges).sum(-1) == (key[:, None] >= edges).sum(-1))
    if blocks is not None:
        in_a_block = torch.zeros_like(seen)
        for top, bottom, left, right, *causal in blocks:
            block = torch.ones(bottom - top, right - left, dtype=torch.bool)
            diagonal = block.shape[1] - block.shape[0]
            in_a_block[top:bottom, left:right] |= block.tril(diagonal) if any(causal) else block
        seen = seen & in_a_block
    return seen


def _laid_out(layout, q, k, v):
    if layout == "fused" and q.shape[1] == k.shape[1]:
        flat = [x.flatten(2) for x in (q, k, v)]
        parts = torch.cat(flat, dim=2).split([x.shape[2] for x in flat], dim=2)
        return [part.unflatten(2, x.shape[2:]) for part, x in zip(parts, (q, k, v), strict=True)]
    if layout == "transposed":
        return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
    if layout == "strided":
        return [torch.stack([x, x], dim=-1)[..., 1] for x in (q, k, v)]
    return q, k, v


def unfused(transform, q, k):
    """The definition of a NormRope."""

    def apply(x, weight):
        if weight is not None:
            groups = x.flatten(2).unflatten(2, (-1, len(weight)))
            mean_square = groups.square().mean(-1, keepdim=True)
            x = (groups / (mean_square + transform.eps).sqrt() * weight).reshape(x.shape)
        if transform.cos is None:
            return x
        cos, sin, pairs = (
            transform.cos[..., None, :],
            transform.sin[..., None, :],
            transform.cos.shape[-1],
        )
        first = torch.arange(pairs, device=x.device) * (2 if transform.interleaved else 1)
        second = first + (1 if transform.interleaved else pairs)
        a, b, rotated = x[..., first], x[..., second], x.clone()
        rotated[..., first], rotated[..., second] = a * cos - b * sin, a * sin + b * cos
        return rotated

    return apply(q, transform.q_weight), apply(k, transform.k_weight)


def dense_attention(
    q,
    k,
    v,
    attn_mask=None,
    sinks=None,
    is_causal=False,
    scale=None,
    window=None,
    cu_seqlens=None,
    blocks=None,
    qk_transform=None,
    softcap=None,
    **_,
):
    """The definition, with every score written out."""
    if qk_transform is not None:
        q, k = unfused(qk_transform, q, k)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (
        q.shape[3] ** -0.5 if scale is None else scale
    )
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    seen = visible(q.shape[1], k.shape[1], is_causal, window, cu_seqlens, blocks).to(q.device)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    # A far-off sink stands in for none, and makes a row that sees no key come out as zeros.
    sinks = q.new_full(q.shape[2:3], -3e4) if sinks is None else sinks
    sink_scores = sinks[:, None, None].expand(*scores.shape[:3], 1)
    weights = torch.cat([scores.masked_fill(~seen, -torch.inf), sink_scores], dim=-1).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights[..., :-1], v)


def run_on_rank(group, case, attend=sw.attention):
    """This rank's output and gradients, by name."""
    rank = 0 if group is None else group.rank()
    inputs = case.local_inputs(rank)
    before = {name: x.detach().clone() for name, x in inputs.items()}
    out = attend(group=group, **case.arguments(inputs))
    if any(x.requires_grad for x in inputs.values()):
        out.backward(case.loss_weights(rank))
    assert all(torch.equal(inputs[name], x) for name, x in before.items()), "an input changed"
    results = {"out": out.detach()} | {n: x.grad for n, x in inputs.items() if x.requires_grad}
    return {name: x.cpu() for name, x in results.items()}


@contextmanager
def long_from(tokens, slab_rows=None):
    """In this process, "auto" takes a shard of so many tokens for a long one."""
    machine_of = call.machine_of

    def changed(*arguments):
        machine = machine_of(*arguments)
        return machine._replace(long_shard=tokens, slab_rows=slab_rows or machine.slab_rows)

    with mock.patch.object(call, "machine_of", changed):
        yield


def run_all_on_rank(group, cases, attend=sw.attention):
    return [run_on_rank(group, case, attend) for case in cases]


def one_process(case, attend=dense_attention, dtype=torch.float64):
    """The output, and the gradients of the sum of all ranks' losses."""
    inputs = {
        name: (x.to(dtype) if x.is_floating_point() else x).requires_grad_(case.trains(name))
        for name, x in case.whole_inputs().items()
    }
    out = attend(**case.arguments(inputs))
    if out.requires_grad:
        ranks = range(len(case.sizes))
        sum((out[:, case.held(r)] * case.loss_weights(r)).sum() for r in ranks).backward()
    results = {"out": out.detach()} | {n: x.grad for n, x in inputs.items() if x.requires_grad}
    return {name: x.double().cpu() for name, x in results.items()}


def joined(case, by_rank, expected):
    """The ranks' results as whole tensors. Gradients of what several hold are summed."""
    whole = {name: torch.zeros_like(x) for name, x in expected.items()}
    for rank, results in enumerate(by_rank):
        assert results.keys() == expected.keys()
        for name, x in results.items():
            if name == "out":
                whole[name][:, case.held(rank)] = x.double()
            elif name in "qkv":
                whole[name][:, case.held(rank, keys=name != "q")] += x
            else:
                whole[name] += x
    return whole


def assert_matches(case, by_rank, tolerance=1e-9, attend=dense_attention):
    expected = one_process(case, attend)
    close = {"atol": tolerance, "rtol": tolerance, "msg": lambda message: f"{message}\n{case}"}
    torch.testing.assert_close(joined(case, by_rank, expected), expected, **close)
    for rank, results in enumerate(by_rank):
        assert results["out"].dtype == case.dtype
        torch.testing.assert_close(
            results["out"].double(), expected["out"][:, case.held(rank)], **close
        )


def check(pool, *cases, backend="native", tolerance=1e-9, attend=sw.attention):
    by_rank = pool.run(run_all_on_rank, cases, attend, backend=backend, timeout=300)
    for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        assert_matches(case, results, tolerance)


@cache
def pipelines(ranks):
    return st.builds(
        sw.Pipeline,
        chunks=st.integers(1, 5),
        ahead=st.integers(1, 3),
        taper=chance(30),
        share_heads=chance(60),
        first=st.integers(0, 3),
        last=st.integers(0, 3),
        parts=st.integers(2, 4),
        row_groups=one_of(*(n for n in range(1, ranks + 1) if ranks % n == 0), ranks),
        balance=one_of(0, 0.6, 1, 1),
        strip=one_of(0, 0, 0, 3, 8),
        keep=one_of(True, True, False),
    )


@st.composite
def mask_blocks(draw, rows, keys):
    def span(length):
        return draw(sorted_points(length, 2))

    count = draw(one_of(0, 1, 2, 3, 3, 4, 6))
    return [sw.MaskBlock(*span(rows), *span(keys), draw(st.booleans())) for _ in range(count)]


@st.composite
def orders(draw, total, ranks):
    edges = [0, *draw(sorted_points(total, 2 * ranks)), total]
    lengths = [b - a for a, b in itertools.pairwise(edges)]
    return sw.Order(lengths, [draw(st.integers(0, ranks - 1)) for _ in lengths])


@cache
def forms(width, rotates=True):
    norms = one_of(None, "head", "across", "across")
    pairs = one_of(0, 1, width // 2, width // 2) if rotates else st.just(0)
    return st.builds(Form, norms, norms, pairs, st.booleans(), st.booleans())


@st.composite
def calls(draw, ranks):
    """Cases with any combination of options. They shrink towards plain attention."""

    def sometimes(percent, strategy, otherwise=None):
        return draw(strategy) if draw(chance(percent)) else otherwise

    lengths = st.tuples(*[one_of(1, 0, 2, 3, 4, 5, 7)] * ranks)
    kv_heads = draw(st.integers(1, 5))
    heads = kv_heads * draw(one_of(1, 1, 2, 3))
    sizes, key_sizes, batch = draw(lengths), sometimes(20, lengths), draw(one_of(1, 1, 2, 3))
    order = None
    if draw(chance(40)):
        order = "zigzag" if key_sizes else sometimes(50, orders(sum(sizes), ranks), "zigzag")
        sizes, key_sizes = (x and sizes_in(order, sum(x), ranks) for x in (sizes, key_sizes))
    replicated = sometimes(30, st.tuples(st.integers(0, 3), st.integers(0, 3)), (0, 0))
    rows, keys = sum(sizes + replicated), sum((key_sizes or sizes) + replicated)
    side = one_of(None, 0, 1, 2, 5)
    options = {
        "is_causal": draw(chance(40)),
        "scale": 0.7 if draw(chance(30)) else None,
        "window": sometimes(30, st.tuples(side, side)),
        "blocks": sometimes(25, mask_blocks(rows, keys)),
        "replicated": replicated,
        "order": order,
        "chunks": sometimes(70, pipelines(ranks)) or draw(one_of(1, 2, 3, 9, "auto")),
        "softcap": sometimes(20, one_of(3.0, 0.5)),
    }
    if batch == 1 and key_sizes is None and draw(chance(40)):
        options["cu_seqlens"] = [0, *draw(sorted_points(rows, 3)), rows]
    if draw(chance(30)):
        options |= {"sizes": sizes, "key_sizes": key_sizes, "check": draw(chance(30))}
    mask_shape, mask_kind = None, "bool"
    if draw(chance(40)):
        mask_shape = tuple(draw(one_of(1, n, n)) for n in (batch, heads, rows, keys))
        mask_shape = mask_shape[draw(one_of(0, 0, 2)) :]
        if not options["blocks"]:
            mask_kind = draw(one_of("bool", "bool", "bias", "learned"))
    width, trainable = draw(one_of(3, 8)), ("q", "k", "v", "sinks", "q_weight", "k_weight")
    return Case(
        sizes,
        heads,
        kv_heads,
        batch,
        width=width,
        value_width=sometimes(30, one_of(4, 16)),
        key_sizes=key_sizes,
        mask_shape=mask_shape,
        mask_kind=mask_kind,
        sinks=draw(chance(25)),
        form=sometimes(50, forms(width, rotates=key_sizes is None)),
        frozen=tuple(name for name in trainable if draw(chance(15))),
        layout=draw(one_of("contiguous", "fused", "transposed", "strided")),
        seed=draw(st.integers(0, 99)),
        options=options,
    )
