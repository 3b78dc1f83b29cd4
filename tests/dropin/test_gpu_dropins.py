"""The drop-ins' comparisons with one process, on NCCL ranks."""

from functools import partial
from unittest import mock

import pytest
import torch

import test_dropin_diffsynth as diffsynth
import test_dropin_mamba as mamba
import test_dropin_minimax as minimax
import test_dropin_mochi as mochi
import test_dropin_wan as wan
import test_dropin_xfuser as xfuser
from dropin_cases import check_one_loss, draw, same
from seqweave.dropin import cosmos


def cosmos_splits_joins_and_broadcasts(group):
    rank, whole = group.rank(), draw(0, 2, 6, 4).transpose(1, 2)
    same(cosmos.split_inputs_cp(whole, 1, group), whole.chunk(2, 1)[rank])
    same(cosmos.broadcast_split_tensor(whole + rank, 2, group), whole.chunk(2, 2)[rank])
    same(cosmos.robust_broadcast(whole if rank else None, 1, group), whole)
    shards = whole.split([3, 1], 1)
    same(cosmos.cat_outputs_cp(shards[rank], 1, group), whole)
    join = partial(cosmos.cat_outputs_cp_with_grad, seq_dim=1, cp_group=group)
    check_one_loss(group, join, shards, partial(torch.cat, dim=1))


def diffsynth_attention(group, hooked):
    layer = diffsynth.SelfAttention
    with mock.patch.object(diffsynth, "SelfAttention", lambda: layer().cuda()):
        diffsynth.with_usp(group, diffsynth.attention, hooked)


CHECKS = {
    "cosmos": (cosmos_splits_joins_and_broadcasts,),
    "diffsynth attention": (diffsynth_attention, False),
    "diffsynth hooked attention": (diffsynth_attention, True),
    "diffsynth rope": (diffsynth.with_usp, diffsynth.rope),
    "mamba raw": (mamba.raw,),
    "mamba differentiable": (mamba.differentiable,),
    "minimax gathers": (minimax.gathers,),
    "minimax reductions": (minimax.reductions,),
    "minimax exchanges": (minimax.exchanges,),
    "minimax halos": (minimax.halos,),
    "mochi exchanges": (mochi.with_group, mochi.exchanges),
    "mochi dtypes": (mochi.with_group, mochi.round_trip, [torch.bfloat16, torch.int16]),
    "wan attention": (wan.attention,),
    "xfuser attention": (xfuser.with_xfuser, xfuser.attention),
}


def on_cuda(group, check, *args):
    """The checks draw all their data. A default device would also move the product's tensors."""
    randn = torch.randn
    with mock.patch.object(torch, "randn", lambda *args, **more: randn(*args, **more).cuda()):
        assert draw(0, 1).is_cuda
        check(group, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_against_one_process(cuda_ranks, name):
    cuda_ranks(2).run(on_cuda, *CHECKS[name])
