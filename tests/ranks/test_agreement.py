import gc
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from seqweave.group import resolve
from seqweave.launch import RankError
from seqweave.ranks import peers
from seqweave.ranks.agreement import agree, agree_later, round_number, share


def _lengths(group):
    before = round_number(group)
    fields = {"dtype": torch.float32, "heads": 4}
    if group.rank() % 2:
        fields = dict(reversed(fields.items()))
    lengths = agree(group, "op", fields, [2**40, -1, 7][: group.rank()])
    shared = share(group, {"name": "é" * group.rank()})
    return lengths, shared, round_number(group) - before


@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_rank_gets_all_lengths_and_shared_values(ranks, size):
    lengths = [(2**40, -1, 7)[:rank] for rank in range(size)]
    shared = [{"name": "é" * rank} for rank in range(size)]
    assert ranks(size).run(_lengths) == [(lengths, shared, 1)] * size


def _disagree(group, odd_call):
    call = {"operation": "op", "fields": {"dtype": torch.float16, "heads": 4}}
    with pytest.raises(ValueError) as raised:
        agree(group, **(call | odd_call if group.rank() == 1 else call))
    assert agree(group, "next", {}, [group.rank()]) == [(0,), (1,), (2,)]
    return str(raised.value), round_number(group)


@pytest.mark.parametrize(
    ("odd_call", "message"),
    [
        (
            {"fields": {"dtype": torch.bfloat16, "heads": 4}},
            "op: ranks disagree on dtype: "
            "torch.float16 on ranks 0, 2, but torch.bfloat16 on rank 1",
        ),
        (
            {"fields": {"dtype": torch.float16}},
            "op: ranks disagree on heads: 4 on ranks 0, 2, but not given on rank 1",
        ),
        (
            {"operation": "other"},
            "ranks are in different seqweave calls: op on ranks 0, 2, but other on rank 1",
        ),
        ({"fields": {}, "error": "q is 3-D"}, "op: on rank 1: q is 3-D"),
        (
            {"lengths": [2**63]},
            f"op: on rank 1: lengths must be at most 13 64-bit integers, not [{2**63}]",
        ),
        (
            {"lengths": range(14)},
            "op: on rank 1: lengths must be at most 13 64-bit integers, not range(0, 14)",
        ),
    ],
)
def test_a_disagreement_is_one_error_on_every_rank(ranks, odd_call, message):
    results = ranks(3).run(_disagree, odd_call)
    assert len(set(results)) == 1
    assert results[0][0] == message


def _share_badly(group):
    with pytest.raises(ValueError, match="share on rank 0, but op on rank 1"):
        agree(group, "op", {}) if group.rank() else share(group, 1)
    with pytest.raises(ValueError, match=r"on rank 1: .* not JSON serializable"):
        share(group, object() if group.rank() else 1)
    return share(group, group.rank())


def test_share_is_guarded_by_the_header(ranks):
    assert ranks(2).run(_share_badly) == [[0, 1]] * 2


def _only_members(group):
    pair = dist.new_group([0, 2])
    mesh = DeviceMesh("cpu", [0, 2])
    if group.rank() == 1:
        for outside in (pair, mesh):
            with pytest.raises(ValueError, match="not a member"):
                resolve(outside)
        return None
    return [agree(resolve(inside), "op", {}, [group.rank()]) for inside in (pair, mesh)]


def test_a_subgroup_agrees_without_the_other_ranks(throwaway_ranks):
    both = [[(0,), (2,)]] * 2
    assert throwaway_ranks(3).run(_only_members) == [both, None, both]


def _resolve_meshes(group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
    with pytest.raises(ValueError, match=r"1-D DeviceMesh.*\(2, 2\)"):
        resolve(mesh)
    return share(resolve(mesh["sp"]), group.rank())


def test_a_mesh_must_have_one_dimension(ranks):
    assert ranks(4).run(_resolve_meshes) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_resolve_takes_none_and_refuses_other_types():
    assert resolve(None) is None
    with pytest.raises(TypeError, match="not list"):
        resolve([0, 1])


def _reuse_a_store(group):
    """Groups that find their forerunners' keys in the store, as under a reused name."""
    store = dist.PrefixStore("reused", group.get_group_store())
    open_files = []
    for turn in range(4):
        again = dist.ProcessGroup(store, group.rank(), group.size())
        cpu = torch.device("cpu")
        again._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, group._get_backend(cpu))
        assert round_number(again) == 0
        assert agree(again, "op", {}, [turn]) == [(turn,)] * 2
        del again
        gc.collect()
        dist.barrier(group)
        open_files.append(len(os.listdir("/dev/fd")))
    return open_files


def test_side_groups_survive_a_reused_name_and_leak_no_sockets(throwaway_ranks):
    for open_files in throwaway_ranks(2, group_timeout=20).run(_reuse_a_store):
        assert len(set(open_files)) == 1


def _destroy_a_group(group):
    pair = dist.new_group([0, 1])
    agree(pair, "op", {})
    alive = len(peers.KNOWN)
    dist.destroy_process_group(pair)
    del pair
    return alive, len(peers.KNOWN)


def test_a_side_group_ends_with_its_group(throwaway_ranks):
    assert throwaway_ranks(2).run(_destroy_a_group) == [(1, 0)] * 2


def _lose_a_rank(group):
    agree(group, "op", {})
    if group.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        agree(group, "op", {})
    return "raised"


def test_a_killed_rank_is_an_error_on_the_others(throwaway_ranks):
    survivor, killed = throwaway_ranks(2, group_timeout=5).run(_lose_a_rank, keep_failures=True)
    assert survivor == "raised"
    assert isinstance(killed, RankError)


def _call_alone(group):
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="GLOO_SOCKET_IFNAME"):
            agree(group, "op", {})
    return group.rank()


def _late_after_a_new_timeout(group):
    agree(group, "op", {})
    group.set_timeout(timedelta(seconds=30))
    time.sleep(3 * group.rank())
    return agree(group, "op", {}, [group.rank()])


def test_the_side_group_follows_the_groups_timeout(throwaway_ranks):
    assert throwaway_ranks(2, group_timeout=2).run(_late_after_a_new_timeout) == [[(0,), (1,)]] * 2


def test_connecting_inherits_the_groups_timeout(throwaway_ranks):
    assert throwaway_ranks(2, group_timeout=3).run(_call_alone, timeout=60) == [0, 1]


def _late_fields(group):
    agree_later(group, "checksum", group.rank)
    with pytest.raises(ValueError, match="disagree on checksum: 0 on rank 0, but 1 on rank 1"):
        agree(group, "op", {})
    return agree(group, "op", {}, [group.rank()])


def test_a_late_field_joins_only_the_next_agreement(ranks):
    assert ranks(2).run(_late_fields) == [[(0,), (1,)]] * 2
