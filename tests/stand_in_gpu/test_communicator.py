"""The NCCL communicator that seqweave makes beside the caller's."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import seqweave as sw
from seqweave.attention import probe
from seqweave.ranks.own_groups import MULTIPROCESSORS
from stand_in_gpu import lone_rank, record, trusting_rehearsals

pytestmark = pytest.mark.stand_in


def test_it_has_priority_and_a_bound_and_ends_with_the_group():
    x = torch.ones(4, device="cuda")
    with ExitStack() as stack:
        group = stack.enter_context(lone_rank())
        with record() as whole:
            dist.all_reduce(x, async_op=True).wait()
            for _ in range(2):
                sw.all_gather(x, 0, group)
        with record() as end:
            stack.close()
    bounds = [int(call.subject) == MULTIPROCESSORS for call in whole.of("connect")]
    assert bounds[-1] and not any(bounds[:-1])
    first, *others = (call for call in whole if call.is_transfer)
    assert not first.has_priority and others and all(call.has_priority for call in others)
    kinds = {call.subject.split()[0] for call in whole.of("collective")[1:]}
    assert kinds == {"all_gather", "reduce_scatter", "all_reduce", "broadcast"}
    assert len(end.of("disconnect")) == 2


def beside_fsdp(group):
    from language_models import labelled, tiny

    with trusting_rehearsals():
        model = sw.parallelize(tiny(num_hidden_layers=3).to("cuda", torch.bfloat16), group)
        model.gradient_checkpointing_enable()
        for part in *model.model.layers, model:
            fully_shard(part)
        inputs = {name: x.cuda() for name, x in labelled(1, 15).items()}
        with record() as trace:
            for _ in range(2):
                model(**inputs).loss.backward()
    transfers = [call for call in trace if call.is_transfer]
    (ours,) = {call.stream for call in trace.of("send")}
    # An all-to-all is a run of sends and receives, whose peers and sizes are the rank's own.
    return [(x.stream == ours, x.subject if x.kind == "collective" else "") for x in transfers]


def test_all_ranks_launch_on_both_communicators_in_one_order(cuda_ranks):
    first, second = cuda_ranks(2).run(beside_fsdp)
    assert first == second
    assert {(False, "all_gather"), (True, "")} <= set(first)


def test_the_probe_reads_the_devices_clock_and_waits_only_at_its_end():
    with lone_rank() as group:
        sw.all_reduce(torch.ones(1, device="cuda"), group)
        with record() as trace, mock.patch.object(probe, "time", None):
            probe.machine_of(group, torch.device("cuda", 0), torch.bfloat16, repeatable=False)
    kinds = [call.kind for call in trace]
    assert "send" in kinds and "send" not in kinds[kinds.index("sync") :]


def test_it_is_on_the_ranks_own_gpu():
    """torch 2.16's backend would take the group's rank for the GPU's number."""
    with torch.cuda.device(5), lone_rank(rank=5, gpu=5):
        group = dist.new_group([4, 5, 6, 7])
        with record() as trace:
            sw.all_reduce(torch.ones(1, device="cuda"), group, check=False)
    assert trace.of("collective")[-1].has_priority
