"""The xfuser drop-in, called as Wan 2.1 and HunyuanVideo call it."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch

from attention_cases import dense_attention
from dropin_cases import check_mean_gradients, draw
from seqweave.dropin import _sequence_group, xfuser

JOINT = "joint_tensor_query", "joint_tensor_key", "joint_tensor_value"
TOKENS, TEXT, HEADS = 7, 2, 5


def with_xfuser(group, check):
    with mock.patch.object(_sequence_group, "_group", None):
        xfuser.init_distributed_environment(rank=group.rank(), world_size=group.size())
        xfuser.initialize_model_parallel(
            sequence_parallel_degree=group.size(), ring_degree=1, ulysses_degree=group.size()
        )
        check(group)


def shard(x):
    size, rank = xfuser.get_sequence_parallel_world_size(), xfuser.get_sequence_parallel_rank()
    return x.tensor_split(size, 1)[rank]


def video_only(q, k, v, **options):
    attend = xfuser.xFuserLongContextAttention()
    output = attend(None, query=shard(q), key=shard(k), value=shard(v), **options)
    return xfuser.get_sp_group().all_gather(output, dim=1)


def with_text(*qkv, strategy, **options):
    text, video = slice(-TEXT, None), slice(-TEXT)
    if strategy == "front":
        text, video = slice(TEXT), slice(TEXT, None)
    joint = {name: x[:, text] for name, x in zip(JOINT, qkv, strict=True)}
    shards = [shard(x[:, video]) for x in qkv]
    attend = xfuser.xFuserLongContextAttention()
    output = attend(None, *shards, **joint, joint_strategy=strategy, **options)
    parts = [xfuser.get_sp_group().all_gather(output[:, video], dim=1), output[:, text]]
    return torch.cat(parts[::-1] if strategy == "front" else parts, 1)


def attention(group):
    inputs = [draw(seed, 2, TOKENS + TEXT, HEADS, 8) / 3 for seed in range(3)]
    for split in video_only, *(partial(with_text, strategy=side) for side in ("front", "rear")):
        for theirs, ours in (
            ({"dropout_p": 0.0, "causal": False}, {}),
            ({"window_size": (2, -1)}, {"window": (2, None)}),
            ({"causal": True, "softmax_scale": 0.2}, {"is_causal": True, "scale": 0.2}),
        ):
            whole = partial(dense_attention, **ours)
            check_mean_gradients(group, inputs, partial(split, **theirs), whole)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_output_and_gradients_equal_one_process(ranks, size):
    ranks(size).run(with_xfuser, attention)


def errors(group):
    x, attend = draw(0, 1, 3, 2, 8), xfuser.xFuserLongContextAttention()
    joint = dict.fromkeys(JOINT, x) | {"joint_strategy": "rear"}
    for fault, message in (
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes is not supported"),
        ({"causal": True, "query": x[:, :2]}, "as many keys as queries"),
        (joint | {"joint_strategy": "none"}, "joint_strategy must be"),
        (joint | {"joint_tensor_key": None}, "must all be given"),
        (joint | {"joint_tensor_key": x[:, :2]}, "one number of tokens"),
        (joint, "disagree on replicated"),
    ):
        with pytest.raises(ValueError, match=message):
            attend(None, **{"query": x, "key": x, "value": x} | (fault if group.rank() else {}))
    with pytest.raises(ValueError, match="must keep their defaults"):
        xfuser.xFuserLongContextAttention(use_kv_cache=True)
    check_mean_gradients(group, [x, x, x], video_only, dense_attention)


def test_one_ranks_bad_input_raises_on_every_rank(ranks):
    ranks(2).run(with_xfuser, errors)


def pairs(world):
    with pytest.raises(ValueError, match="do not make the world of 4"):
        xfuser.initialize_model_parallel(ulysses_degree=2)
    with pytest.raises(ValueError, match="degrees must be 1"):
        xfuser.initialize_model_parallel(ring_degree=4, tensor_parallel_degree=1 + world.rank())
    xfuser.initialize_model_parallel(data_parallel_degree=2, ring_degree=2)
    first = 2 * xfuser.get_data_parallel_rank()
    members = xfuser.get_sp_group().all_gather(torch.tensor([world.rank()]))
    assert members.tolist() == [first, first + 1]
    x = draw(first, 1, TOKENS, HEADS, 8)
    group = xfuser.get_sp_group().device_group
    check_mean_gradients(group, [x, x, x], video_only, dense_attention)


def test_groups_beside_data_parallelism(ranks):
    ranks(4).run(with_xfuser, pairs)


def test_it_starts_the_process_group_that_it_is_asked_for(monkeypatch):
    # The real call would listen on every interface.
    with mock.patch("torch.distributed.init_process_group") as start:
        xfuser.init_distributed_environment(4, 3, "file:///store", backend="gloo")
    start.assert_called_once_with("gloo", init_method="file:///store", world_size=4, rank=3)


def test_the_manuals_aliases_serve_the_projects_imports():
    names = "xfuser", "xfuser.core.distributed", "xfuser.core.long_ctx_attention"
    with mock.patch.dict(sys.modules, dict.fromkeys(names, xfuser)):
        from xfuser.core.distributed import get_sp_group
        from xfuser.core.long_ctx_attention import xFuserLongContextAttention
    x = draw(0, 1, 3, 2, 8)
    output = get_sp_group().all_gather(xFuserLongContextAttention()(None, x, x, x), dim=1)
    torch.testing.assert_close(output, dense_attention(x, x, x))
