"""Any call gives one process's result on a sharded tensor, however that is cut."""

import functools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from benchmarks.census.compare import gathers
from seqweave.sharded import SequenceGroup, Sharded, runs, whole
from seqweave.sharded.aliases import memory_of
from seqweave.sharded.runs import EVERY
from seqweave.sharded.tensor import Cut, cut_as

SHAPE = 2, 4, 9, 6
TOKENS = 2
NAMES = {
    "torch": torch,
    "nn": torch.nn,
    "F": torch.nn.functional,
    "sdpa": torch.nn.functional.scaled_dot_product_attention,
    "checkpoint": checkpoint,
    "REENTRANT": {"use_reentrant": True},
    "SHAPE": SHAPE,
}


def table(text):
    return [line.strip() for line in text.strip().splitlines()]


# Programs in x and y, of SHAPE. These never gather when both are cut evenly by tokens.
LOCAL = table("""
    x + y, 2 - x, 2 / (x * x + 1), 2 ** x, x % 2, x.detach() // 0.3, torch.pow(2, x), x * w()
    x * w(9, 1) + w(4, 1, 6), w(3, 1, 1, 9, 1) - x, torch.add(input=x, other=y, alpha=2)
    torch.where(x > 0, x, y), x.masked_fill(y > 0, 1), x.clamp(min=y), torch.max(x, y)
    torch.frexp(x.detach()).mantissa, x.long() << 2, 64 >> x.long().abs(), ~(x > 0) | (y > 0)
    F.gelu(x), F.threshold(x, 0.1, 2), F.hardswish(x), F.logsigmoid(x), F.softplus(x)
    x.float(), x.to(w().float()), w(3).float().type_as(x), x.to(dtype=torch.float32), x == None
    x.size(), x.size(dim=-2), x.numel(), len(x), x.new_ones(3), torch.zeros_like(x)
    x.sum(-1), x.sum(axis=2), x.mean((1, 2), keepdims=True), x.sum(), torch.mean(x=x, axis=0)
    x.var(2), x.std(dim=(0, 2), correction=0), x.var(-1, False), torch.var_mean(x, 1)
    (x * 0).std(2), x.sum(2, dtype=torch.float32), x.sum(dim=None), x.sum([])
    x.softmax(-1), F.log_softmax(x, dim=1), x.cumsum(axis=0), F.normalize(x), F.glu(x)
    x.max(1), x.amin((0, 3), True), x.argmax(-1), x.sort(dim=1), x.topk(2, 3), x.prod(0)
    x.norm(dim=-1), torch.linalg.vector_norm(x, 2, (0, 1)), x.logsumexp(1), (x > 0).any(0)
    x.roll(1, 3), x.roll(shifts=(1, 2), dims=(0, 1)), x.flip(0, 1), torch.flip(x, dims=[-1])
    x.view(8, 9, 6), x.reshape(shape=(2, 4, -1)), x.flatten(), x.flatten(1, 2), x.view_as(y)
    x.unflatten(-1, (2, -1)), x.unsqueeze(axis=-3), x[:1].squeeze(), x[:1].squeeze(())
    x.permute(dims=(2, 0, -1, 1)), x.transpose(dim1=2, dim0=0), x.mT, x.movedim(2, 0)
    x.swapaxes(axis0=1, axis1=2), x[0, 0].t(), x[:1].expand(3, 2, -1, 9, 6), x.repeat(2, 1, 2, 1)
    x.repeat_interleave(2, dim=2), x.repeat_interleave(repeats=2, axis=1, output_size=8)
    torch.cat([x, y], -1), torch.cat((w(2, 4, 2, 6), x, y), axis=2), torch.stack([x, y], dim=-1)
    x[..., 1:7, :], x[1, None, :, -3:], x[:, :, 5:2], x[:, torch.tensor([2, 0])], x[..., ::2]
    x.split(4, 2), x.split(dim=2, split_size=[1, 0, 8]), x.chunk(2, axis=-2), x.unbind(1)
    x.narrow(2, -4, 3), x.select(axis=1, index=-1), x.index_select(3, torch.tensor([1, 1]))
    x @ w(6, 3), x @ w(2, 1, 6, 3), x.mT @ y, w(5, 9) @ x, x.__rmatmul__(w(5, 9))
    torch.einsum("bhsd,bhse->bhde", x, y), torch.einsum("...d, de -> ...e", [x, w(6, 2)])
    torch.baddbmm(w(9, 1), x[0], w(4, 6, 2), beta=2, alpha=3), torch.bmm(x[0].mT, y[1])
    F.linear(x, w(3, 6), w(3)), F.linear(input=x, weight=w(6)), F.layer_norm(x, (6,), w(6))
    F.rms_norm(x, [6]), F.group_norm(x, 2, w(4), w(4)), F.one_hot((x > 0).long(), 3)
    F.batch_norm(x, w(4).detach(), w(4).detach().exp(), w(4)), F.dropout(x, 0.5, False)
    torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2)).clone()) * 1j)
    F.conv2d(x, w(2, 4, 3, 3), w(2), padding=1), F.conv2d(x, w(4, 1, 3, 1), None, 2, 1, 1, 4)
    F.conv2d(x, w(2, 4, 3, 3), padding="same", dilation=2), F.conv2d(x[0], w(2, 4, 2, 2))
    F.conv_transpose2d(x, w(4, 2, 3, 3), w(2), 2, 1, 1), F.conv_transpose2d(x, w(4, 2, 4, 2))
    F.avg_pool2d(x, 2), F.avg_pool2d(x, (3, 2), 1, (0, 1), count_include_pad=False)
    F.pad(x, (1, 1, 2, 1)), F.pad(x, (0, 0, 2, 2), "reflect"), F.pad(x, (1, 0, 0, 4), "replicate")
    F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 4), mode="bilinear")
    F.pixel_shuffle(x, 2), F.interpolate(x, (27, 6), mode="nearest-exact")
    F.cross_entropy(x, (y[:, 0] > 0).long()), F.cross_entropy(x, y.softmax(1), w(4).detach().exp())
    F.cross_entropy(x[0, 0], (y[0, 0, :, 0] * 2).long().abs() % 6, ignore_index=0, reduction="sum")
    F.cross_entropy(x[0, 0], torch.arange(9) % 6, w(6).detach().exp(), label_smoothing=0.1)
    F.nll_loss(x, (y[:, 0] > 0).long() * -100, reduction="none"), F.mse_loss(x, y), F.l1_loss(x, y)
    F.cross_entropy(x[0, 0].repeat(1, 30), torch.arange(150, 159, dtype=torch.uint8))
    F.kl_div(x, y, reduction="batchmean", log_target=True), F.huber_loss(x, w(*SHAPE), "sum", 0.5)
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), w(9, 1).detach(), pos_weight=w(6).detach())
    x.gather(3, (y[..., :2] > 0).long()), F.embedding((x > 0).long(), w(2, 3), padding_idx=1)
    torch.addmm(w(3), x.view(-1, 6), w(6, 3))
    sdpa(x, y, y), sdpa(x, y, x, is_causal=True), sdpa(x, w(2, 4, 5, 6), w(2, 4, 5, 3))
    sdpa(x, y[:, :2], y[:, 2:], enable_gqa=True, scale=0.3), sdpa(x[0], y[0], y[1])
    sdpa(x, y, y, w(9, 9).detach() > -1), sdpa(query=x, key=y[:, :, 2:], value=x[:, :, 2:])
    layer(nn.TransformerEncoderLayer, 6, 2, 8, 0.0, batch_first=True)(x[0])
    layer(nn.TransformerDecoderLayer, 6, 2, 8, 0.0)(x[0].transpose(0, 1), y[0].transpose(0, 1))
    checkpoint(lambda x: x.sin() * x.mean(2, True), x, use_reentrant=False)
    checkpoint(lambda x: x.sin() * x.mean(2, True), x, use_reentrant=True)
    F.relu(y, True), x.mul_(y), x.__iadd__(w(9, 1))
    x.__setitem__((..., slice(2, 7), 0), y[..., 2:7, 1]), y.__setitem__((0, 1), 3)
    x.view(8, 9, 6)[1].zero_(), y.mT[..., 3:].add_(1), x.flatten(0, 1).mul_(2)
    x.mT.contiguous().add_(1), x[:, :, 1:].contiguous().add_(1), y[:, :, :8].reshape(-1).add_(1)
    x.contiguous().add_(1), y.transpose(1, 2).flatten(2).add_(1)
    x.unsqueeze_(0).shape, y.transpose_(1, 2).shape, x.squeeze_().shape
""")
OTHERS = table("""
    x.softmax(2), x.cumsum(2), x.max(), x.amax(2), x.flip(2), x.roll(2), x.sort(2), x.T
    x[:, :, 3], x[:, :, ::2], x[y > 0], x[[1, 0]], x[0, :, torch.tensor([1, 8])], list(x[0, 0])
    x[:, :, :1] * y, x[:, :, 8:].expand(-1, -1, 3, -1), x[:, :, 4:5].squeeze(2), x[:, :, :1].exp()
    x.split(torch.tensor(4), 2), x.narrow(2, torch.tensor(1), 3), x.expand(SHAPE, implicit=False)
    x.sum(torch.tensor(2)), x.unsqueeze(torch.tensor(1)), x.var(True), x[:1].var(0, correction=0)
    torch.bmm(x[0], mat2=y[0].mT), torch.baddbmm(w(1), batch1=x[0], batch2=y[0].mT), x @ w(6)
    x @ y.mT, torch.einsum("bhsd,bhtd", x, y), torch.einsum("...ss->...s", x[:, :, :6])
    F.linear(x[0, 0], w(3, 6), w(9, 3)), F.linear(w(3, 6), x[0, 0]), F.prelu(x, w(4))
    F.one_hot((x * 2).abs().long(), -1), F.one_hot((x * 2).abs().long(), num_classes=-1)
    torch.group_norm(x, 2, cudnn_enabled=False), torch.layer_norm(x, [9, 6], eps=0.1)
    F.batch_norm(x, None, None, training=True), F.instance_norm(x), F.max_pool2d(x, 2)
    F.batch_norm(x, y[0, :, 0, 0].detach(), y[1, :, 0, 0].detach().exp())
    F.batch_norm(x.detach(), *(z := y[0, :2, :4, 0].detach().exp()), training=True), z
    torch.isin(x.long(), y.long()), torch.where(x > 0), x.tolist(), int(x[:1, :1, :1, :1].long())
    F.conv2d(x, w(2, 4, 4, 2), padding="same"), F.conv2d(x, w(2, 4, 7, 1), padding=(8, 0))
    F.conv2d(x, w(2, 4, 1, 1), stride=3), F.conv2d(w(1, 4, 9, 9), x), F.conv1d(x[0], w(2, 9, 3))
    F.conv_transpose2d(x, w(4, 1, 2, 2), None, 3, 2, 2, 2, 3), F.avg_pool2d(x, 2, ceil_mode=True)
    F.pad(x, (-1, 2, -2, 1)), F.pad(x, (1, 1, 1, 1), "circular"), F.pad(x, (1, 1) * 4, value=2)
    F.interpolate(x, scale_factor=1.5), F.interpolate(x, scale_factor=2, mode="bicubic")
    F.pixel_unshuffle(x[:, :, :8], 2), F.interpolate(x, (9, 3), mode="area")
    sdpa(x, y, y, w(4, 9, 9))
    sdpa(x, y, y, x[..., :1] * y[..., :1].mT), sdpa(w(2, 4, 1, 6), x, y)
    sdpa(x, y, y[..., :4]), sdpa(x, y[:1], y[:1]), sdpa(x, y[:, :, :5], y[:, :, :5], is_causal=True)
    sdpa(x, y[:, :2], y[:, :1], enable_gqa=True), sdpa(x[0, 0], y[0, 0], y[0, 1])
    layer(nn.MultiheadAttention, 6, 2, batch_first=True)(x[0], y[0], y[1], w(4, 9).detach() > 1)
    layer(nn.LSTM, 6, 3, batch_first=True)(x[0])
    checkpoint(lambda z: checkpoint(torch.cumsum, z, 2, **REENTRANT).sin(), x, **REENTRANT)
    (z := x[:, :, 3]).unsqueeze_(1), z.shape, F.dropout2d(y, training=False).mul_(2)
    x.mT.reshape(2, 4, 27, 2).add_(1), torch.vmap(torch.sum)(y), torch.vmap(torch.sin, 2)(y)
    torch.autograd.grad((x.sin() * x.sum(2, True)).sum(), x, create_graph=True)
    torch.autograd.grad(x.cumsum(2).sin() * (v := w(6)), [x, v], y, create_graph=True)
    x.long().__ilshift__(1), (z := y.long()).__irshift__(1), z
    x[:, :, 3].mul_(2), x[:, :, ::2].add_(1), y.__setitem__(x > 0, 0), y[0, 0].diagonal().zero_()
    (z := x[:, :, ::2]), x.add_(1), z * 1, z.mul_(2), x.__setitem__((..., 0, 0), 5)
    x.mH.mul_(2), y.hsplit(2)[0].zero_(), torch.atleast_2d(x).add_(1), x.moveaxis([0], [1]).add_(1)
    x[:, :, ::2].swapdims(0, 1).mul_(2), torch.ops.aten.slice(y, 2, 1, 4).zero_()
    torch.ops.aten.add_.Tensor(x, (z := y.exp())), z, y.cumsum_(2), w(*SHAPE).clone().add_(x)
    torch.add(x.detach(), 1, out=y.detach()), nn.init.constant_(x.detach()[0], 2)
    torch._foreach_mul_([x, y], 2), x.index_fill_(2, torch.tensor([0, 8]), 1)
    setattr(z := x.detach().clone(), "data", y.detach()), z
""")
if hasattr(torch.jit, "script"):  # until torch 2.16
    OTHERS += ["scripted(x), scripted(y.mT), torch.jit.trace(nn.Softmax(2), w(1, 1, 2))(x * 1)"]
# Steps of random chains. Each takes and gives four dimensions.
STEPS = table("""
    x.sin() + x.mean(d, True)
    x.transpose(d, e)
    x.flip(d).softmax(e)
    x.narrow(d, x.size(d) // 3, x.size(d) - x.size(d) // 3)
    x.chunk(2, d)[-1]
    torch.cat([x, x.sum(d, True), x * 2], d)
    x.flatten(1, 2).unsqueeze(d)
    x.reshape(x.shape[::-1])
    x.repeat(1, 1, 2, 1)
    x * x.select(d, -1).unsqueeze(d)
    x.clone().index_fill_(d, torch.tensor([0]), 1).mul_(x)
    F.pad(x, (1, 0, 0, 2))
    F.conv2d(x, w(2, x.size(1), 3, 2), None, (d % 2 + 1, 1), (e + 1, 1))
    F.conv_transpose2d(x, w(x.size(1), 2, 3 + d, 1), None, (e + 1, 1), (1, 0))
    F.group_norm(x, 1)
    x @ (x.mT @ x).tanh()
    sdpa(x, x.cos(), x, is_causal=d > 1)
""")


def scripted(x):
    x[0] += 1
    return x.flip(-2)


def layouts(length, ranks):
    last = ranks - 1
    yield runs.tidy([(1, 0), (length - 1, last)])
    yield ((length, last),)
    yield runs.tidy([(1, (row + 1) % ranks) for row in range(length)])
    yield runs.tidy([(1, EVERY), (length - 1, 0)])
    if length >= ranks + 2:
        yield ((1, EVERY), *runs.even(length - 2, ranks), (1, EVERY))
        yield ((1, 0), (2, EVERY), (length - 3, last))
    if length >= ranks:
        yield runs.even(length, ranks)


def evaluate(program, cuts, mode):
    """Its results, then its inputs as it left them, and the leaves they came from."""
    generator, leaves = torch.Generator().manual_seed(0), []
    dtype = torch.float32 if mode == "autocast" else torch.float64

    def w(*shape):
        leaves.append(torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True))
        return leaves[-1]

    def layer(kind, *args, **kwargs):
        torch.manual_seed(0)
        module = kind(*args, **kwargs, dtype=dtype).train(mode != "inference")
        leaves.extend(module.parameters())
        return module

    is_autocast = mode == "autocast"
    with torch.inference_mode(mode == "inference"), torch.autocast("cpu", enabled=is_autocast):
        x, y = (w(*SHAPE).clone() if cut is None else cut_as(w(*SHAPE), cut) for cut in cuts)
        names = {**NAMES, "x": x, "y": y, "w": w, "layer": layer}
        if "scripted" in program:
            names["scripted"] = torch.jit.script(scripted)
        with gathers() as gathered:
            results = eval(program, names)
        writes = [memory_of(z).writes for z in (x, y) if isinstance(z, Sharded)]
        return [whole(z) for z in tree_leaves((results, x, y))], leaves, gathered, writes


def gradients(results, leaves):
    generator = torch.Generator().manual_seed(1)
    losses = [
        (z * torch.randn(z.shape, generator=generator)).sum()
        for z in results
        if isinstance(z, torch.Tensor) and z.requires_grad
    ]
    if losses:
        sum(losses).backward()
    return torch.cat([(torch.zeros_like(z) if z.grad is None else z.grad).ravel() for z in leaves])


@functools.cache
def reference(program, mode):
    results, leaves, *_ = evaluate(program, (None, None), mode)
    return results, gradients(results, leaves)


def check(group, program, cuts, mode="training", may_gather=True):
    expected, expected_gradients = reference(program, mode)
    got, leaves, gathered, writes = evaluate(program, cuts, mode)
    # Later exchanges depend on these, so each rank must have the same.
    mine = gradients(got, leaves)
    shared = torch.tensor([*writes, *[z.grad is None for z in leaves]], dtype=mine.dtype)
    mean = torch.cat([mine, shared])
    dist.all_reduce(mean, group=group)
    mean /= group.size()
    tolerance = 0.1 if mode == "autocast" else 1e-5
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(mean[len(mine) :], shared, msg="the ranks differ")
    for index, (a, b) in enumerate(zip(got, expected, strict=True)):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, **close, msg=lambda text, n=index: f"[{n}] {text}")
        else:
            assert a == b, index
    if mode == "training":
        torch.testing.assert_close(mean[: len(mine)], expected_gradients, **close)
    assert may_gather or not gathered, gathered


def cases(group, tries, chains, seed=0):
    ranks, pick = SequenceGroup(group, False, {}), random.Random(seed)
    cuts = [Cut(d, held, ranks) for d, n in enumerate(SHAPE) for held in layouts(n, ranks.size)]
    by_tokens = [cut for cut in cuts if cut.dim == TOKENS]
    for program in LOCAL + OTHERS:
        yield program, (by_tokens[-1],) * 2, "training", program in OTHERS
        if "autograd" not in program and "checkpoint" not in program:
            # Under autocast, torch's LSTM needs a processor with bf16 instructions.
            mode = "inference" if "LSTM" in program else pick.choice(["inference", "autocast"])
            yield program, (by_tokens[-1],) * 2, mode
        for _ in range(tries):
            cut = pick.choice(pick.choice([cuts, by_tokens]))
            yield program, pick.choice([(cut, cut), (cut, pick.choice(cuts)), (cut, None)])
    for program in LOCAL + OTHERS:
        if "sdpa" in program:  # Some rank has no sample, and so nothing to attend to.
            yield program, (cuts[1], cuts[1])
    for _ in range(chains):
        program = "x"
        for step in pick.choices(STEPS, k=4):
            program = f"(lambda x, d, e: {step})({program}, *{pick.choices(range(4), k=2)})"
        yield program, (pick.choice(cuts), None)


def _compare_all(group):
    warnings.simplefilter("ignore")
    for program, cuts, *options in cases(group, tries=1, chains=20, seed=group.size()):
        try:
            for _ in range(2):  # The second follows recipes.
                check(group, program, cuts, *options)
        except Exception as error:
            raise AssertionError(f"{program} under {cuts}, {options}") from error


@pytest.mark.parametrize("size", [2, 3])
def test_programs_give_one_process_result(ranks, size):
    ranks(size).run(_compare_all)


def _composed(x, y):
    """Rules that use other rules, and calls that the compiler treats in ways of its own."""
    y = torch.cat((y, x), 2)
    y[:, :, 3:12] = x
    views = x.narrow(2, 3, 4), x.select(2, 7), x.movedim(2, 0), x.mT.flatten(1, 2), x.view_as(x)
    scores = torch.baddbmm(x[0, :, :, :1], x[0], x[1].mT)
    others = torch.nn.functional.hardswish(x), x.std(2), torch.stack((x, x))
    first, second = x
    return [whole(z) for z in (y, scores, *views, *others, first * len(second[0]))]


def _compile(group):
    cut = Cut(TOKENS, runs.even(SHAPE[TOKENS], group.size()), SequenceGroup(group, False, {}))
    x, y = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))
    compiled = torch.compile(_composed, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(cut_as(x, cut), cut_as(y, cut)), _composed(x, y))
    # The compiler reaches these by other ways, and they are all that their graphs hold.
    for alone in lambda x: x.mT, lambda x: torch.nn.functional.pad(x, (0, 0, 1, 2)):
        compiled = torch.compile(alone, backend="eager", fullgraph=True)
        torch.testing.assert_close(whole(compiled(cut_as(x, cut))), alone(x))


def test_compiled_programs_give_one_process_result(ranks):
    ranks(2).run(_compile)


def _refuse(group):
    cut = Cut(TOKENS, runs.even(SHAPE[TOKENS], group.size()), SequenceGroup(group, False, {}))
    for program in table("""
        x.detach().resize_(3)
        x.detach().set_(torch.ones(3, dtype=x.dtype))
        setattr(x, "data", y[0].detach())
        setattr(w(3), "data", x.detach())
        x.as_strided_((2,), (1,))
        torch.ones(3, dtype=x.dtype).set_(x.detach())
    """):
        with pytest.raises(ValueError, match="seqweave cannot follow"):
            evaluate(program, (cut, cut), "training")


def test_what_cannot_be_followed_is_refused(ranks):
    ranks(2).run(_refuse)
