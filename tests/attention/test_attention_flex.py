"""A BlockMask and a score_mod give one process's answer under every plan."""

import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import checkpoint

import seqweave as sw
from attention_cases import (
    Case,
    assert_matches,
    mask_blocks,
    orders,
    pipelines,
    run_on_rank,
    sizes_in,
)
from flex_cases import Blocks, check_flex, with_flex, with_lengths, written_out
from properties import chance, for_all, one_of, sorted_points
from seqweave.attention.flex import compiled, kernel, tables
from seqweave.attention.kernels.sdpa import CPU_FLASH


@st.composite
def cases(draw, ranks):
    tokens, kv_heads = draw(st.integers(1, 45)), draw(st.integers(1, 3))
    order = draw(one_of(None, None, "zigzag") | orders(tokens, ranks))
    sizes = sizes_in(order or sw.shard_sizes(tokens, ranks), tokens, ranks)
    options = {
        "order": order,
        "replicated": draw(one_of((0, 0), (0, 0), (3, 0), (2, 5))),
        "chunks": draw(one_of("auto") | pipelines(ranks) | pipelines(ranks)),
        "bends": draw(chance(35)),
        "softcap": draw(one_of(None, None, None, 1.5)),
    }
    batch, key_sizes, whole = draw(one_of(1, 2)), None, tokens + sum(options["replicated"])
    if draw(chance(70)):
        size = draw(one_of((4, 4), (3, 5), (8, 2), (64, 64)))
        flags = [draw(st.booleans()) for _ in range(3)]
        options["sparse"] = Blocks(size, draw(one_of(0.5, 0.15, 2, 0)), *flags, draw(one_of(0, 1)))
        if order is None and draw(chance(25)):
            key_sizes = tuple(draw(st.integers(1, 12)) for _ in range(ranks))
    else:
        options |= {"kernel": "flex", "is_causal": draw(st.booleans())}
        options["window"] = draw(one_of(None, (5, 0), (2, 3), (None, 1)))
        options["blocks"] = draw(mask_blocks(whole, whole)) if draw(chance(25)) else None
        if draw(st.booleans()):
            batch, options["cu_seqlens"] = 1, [0, *draw(sorted_points(whole, 1, 8)), whole]
    heads = kv_heads * draw(st.integers(1, 2))
    shape = {"value_width": draw(one_of(None, 4)), "key_sizes": key_sizes}
    return Case(sizes, heads, kv_heads, batch, sinks=draw(chance(15)), options=options, **shape)


@pytest.mark.parametrize(
    ("size", "backend"), [(1, "native"), (2, "late"), (3, "native"), (4, "python")]
)
def test_random_cases(ranks, size, backend):
    for_all(cases(size), 27, partial(check_flex, ranks(size), backend=backend), seed=size)


def test_bands_longer_than_a_block(ranks):
    case = Case((210, 190), heads=2, kv_heads=1).but(kernel="flex", is_causal=True)
    documents = case.but(cu_seqlens=[0, 3, 140, 141, 150, 170, 400])
    check_flex(ranks(2), case, case.but(window=(150, 0)), documents, documents.but(bends=True))


def _eagerly(q, k, v, lists, block, sees, *rest):
    """Torch's eager FlexAttention reads no lists, so its mask_mod is made to."""

    def dense(counts, indices):
        is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
        table = torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed)
        return table.expand(*q.shape[:2], -1, -1)

    by_row, full_by_row, *turned = (dense(*[*lists.values()][at : at + 2]) for at in (0, 2, 4, 6))
    partly, fully = (table.mT for table in turned)
    if q.requires_grad:  # This forward's results must be replaced.
        assert not by_row.any() and not full_by_row.any()
    else:
        assert torch.equal(by_row, partly) and torch.equal(full_by_row, fully)

    def listed(b, h, row, key):
        at = b, h, row // block[0], key // block[1]
        return fully[at] | (partly[at] & sees(b, h, row, key))

    return compiled._attend(q, k, v, lists, block, listed, *rest)


def _as_on_a_gpu(group, case):
    with (
        mock.patch.object(kernel, "strips", compiled),
        mock.patch.object(compiled, "_compiled", lambda: _eagerly),
        mock.patch.object(torch_flex, "_validate_device"),
        warnings.catch_warnings(action="ignore"),
    ):
        return run_on_rank(group, case, with_flex)


@pytest.mark.parametrize(
    ("batch", "options"),
    [(2, {"sparse": Blocks(), "bends": True}), (1, {"kernel": "flex", "window": (5, 2)})],
)
def test_the_route_of_a_gpu_on_torchs_eager_kernel(ranks, batch, options):
    case = Case((13, 18), heads=6, kv_heads=2, batch=batch, sinks=True)
    case = with_lengths(case.but(chunks=sw.Pipeline(first=1, row_groups=2), **options))
    assert_matches(case, ranks(2).run(_as_on_a_gpu, case), 1e-6, written_out)


def test_a_compiler_that_is_turned_off_is_noticed():
    assert compiled.compiler_is_on()
    with torch.compiler.set_stance("force_eager"):
        assert not compiled.compiler_is_on()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"sparse": Blocks((128, 128)), "bends": True},
        {"sparse": Blocks((64, 64), by_head=False)},
        {"kernel": "flex", "is_causal": True, "cu_seqlens": [0, 5, 300, 310, 700, 1000]},
    ],
)
def test_on_gpus(cuda_ranks, options):
    case = Case((470, 530), heads=4, kv_heads=2, width=64, dtype=torch.bfloat16, device="cuda")
    case = case.but(chunks=sw.Pipeline(first=1, row_groups=2), **options)
    check_flex(cuda_ranks(2), case, tolerance=0.15)


def _checkpointed(q, k, v, group, **options):
    return checkpoint(partial(with_flex, group=group, **options), q, k, v, use_reentrant=False)


def _compiled(q, k, v, group, sparse, lengths):
    mask = sparse.block_mask(q.shape[0], q.shape[2], *lengths)
    attend = torch.compile(
        lambda q: sw.attention(q * 1, k, v, group, block_mask=mask), backend="aot_eager"
    )
    return attend(q)


@pytest.mark.parametrize("attend", [_checkpointed, _compiled])
def test_under_a_checkpoint_and_the_compiler(ranks, attend):
    check_flex(ranks(2), Case((9, 14)).but(sparse=Blocks()), attend=attend)


def _band(tokens, reach, size=4):
    return torch_flex.create_block_mask(
        lambda b, h, row, key: (row - key).abs() <= reach, 1, 1, tokens, tokens, "cpu", size
    )


def test_empty_blocks_are_skipped():
    q = torch.randn(1, 64, 2, 8)
    with mock.patch.object(CPU_FLASH, "run", wraps=CPU_FLASH.run) as spy:
        sw.attention(q, q, q, None, block_mask=_band(64, 4))
    assert [k.shape[1] for (_, k, *_), _ in spy.call_args_list] == [8, *[12] * 14, 8]


def _bytes(group):
    q = torch.randn(1, 64, 4, 8)
    rows = sw.Pipeline(row_groups=3)
    return sw.explain(q, q, q, group, block_mask=_band(192, 4), chunks=rows).bytes_sent


def test_only_the_keys_that_are_read_travel(ranks):
    block = 4 * 4 * 2 * 8 * 4
    assert ranks(3).run(_bytes) == [block, 2 * block, block]


def test_backward_uses_the_closure_that_forward_saw():
    q, shift = torch.randn(1, 8, 1, 4, requires_grad=True), torch.arange(8.0)

    def gradient(then):
        nonlocal shift
        out = sw.attention(q, q, q, None, score_mod=lambda x, b, h, row, key: x * shift[key])
        kept, shift = shift, then(shift)
        (grad,), shift = torch.autograd.grad(out.square().sum(), q), kept
        return grad

    assert torch.equal(gradient(lambda x: x), gradient(lambda x: x.flip(0)))
    with pytest.raises(RuntimeError, match="changed in place before backward"):
        gradient(lambda x: x.add_(1))


def test_a_mask_is_read_once_until_it_changes():
    q, mask = torch.randn(1, 16, 1, 4), _band(16, 4)
    with mock.patch.object(tables, "_read", wraps=tables._read) as spy:
        first = [sw.attention(q, q, q, None, block_mask=mask) for _ in range(2)][-1]
        assert spy.call_count == 1
        mask.kv_num_blocks[..., 0] = mask.full_kv_num_blocks[..., 0] = 0
        second = sw.attention(q, q, q, None, block_mask=mask)
        mask.kv_num_blocks.data[..., 3] = mask.full_kv_num_blocks.data[..., 3] = 0  # uncounted
        assert not sw.attention(q, q, q, None, block_mask=mask)[:, 12:].any()
    assert first[:, :4].all() and not second[:, :4].any()
    assert torch.equal(first[:, 4:], second[:, 4:])


def _hidden_rows(group):
    def padded(score, b, h, row, key):
        score += torch.where(row < 40, 0, -1e9)
        return score

    torch.manual_seed(0)
    q = torch.randn(1, 64, 2, 8, requires_grad=True)
    own = q.split([10, 54], 1)[group.rank()]
    out = sw.attention(own, own, own, group, score_mod=padded, chunks=sw.Pipeline(first=1))
    out.sum().backward()
    expected = sw.attention(q, q, q, None, score_mod=padded)
    torch.testing.assert_close(out, expected.split([10, 54], 1)[group.rank()])


def test_a_huge_bias_on_whole_rows_does_not_follow_the_plan(ranks):
    ranks(2).run(_hidden_rows)


def _refusals(group):
    q, learned = torch.randn(1, 8, 2, 4), torch.ones(2, requires_grad=True)
    mask, is_first = _band(16, 4), group.rank() == 0
    calls = {
        "needs 16 rows and 16 keys, got 8 and 8": {"block_mask": _band(8, 4)},
        "ranks disagree on block_mask": {"block_mask": _band(16, 4 if is_first else 9)},
        "on rank 0: block_mask must be a BlockMask": {"block_mask": q if is_first else mask},
        "does not support is_causal": {"block_mask": mask, "is_causal": True},
        "does not support dropout_p": {"block_mask": mask, "dropout_p": 0.1},
        "either blocks or a block_mask": {"block_mask": mask, "blocks": [(0, 4, 0, 4)]},
        "not on 'sage'": {"block_mask": mask, "kernel": "sage"},
        "is for 1 samples and 3 heads": {"block_mask": Blocks().block_mask(1, 3, 16, 16)},
        "needs a gradient": {"score_mod": lambda x, b, h, row, key: x * learned[h]},
        "into a Python value": {"score_mod": lambda x, b, h, row, key: x if row > key else -x},
        "must give a tensor with no": {"score_mod": lambda *_: 1.0},
    }
    for message, options in calls.items():
        with pytest.raises(ValueError, match=message):
            sw.attention(q, q, q, group, **options)
    assert sw.attention(q, q, q, group, block_mask=mask).shape == q.shape


def test_bad_input_is_refused_on_every_rank(ranks):
    ranks(2).run(_refusals)
