"""A checkpointed Llama 8B as one rank of 8: its peak by torch's allocator, and its offloading."""

import pytest
import torch

pytest.importorskip("transformers")

import seqweave as sw
from benchmarks import longest
from stand_in_gpu import record, trusting_rehearsals

pytestmark = pytest.mark.stand_in

LLAMA = longest.SHAPES["Llama-8B"]
ROWS = 131072


@pytest.fixture
def group():
    with longest.one_rank_on_nvlink() as group, trusting_rehearsals():
        yield group


@pytest.mark.parametrize("mode", longest.MODES)
def test_the_peak_is_bounded_and_as_predicted(group, mode):
    shape = LLAMA._replace(depths=(2, 3))
    found = longest.slopes(group, torch.device("cuda"), shape, mode, [ROWS, 2 * ROWS])
    assert found.working <= longest.MOST_WORKING
    assert found.kept <= longest.MOST_KEPT[mode]
    assert 1 <= found.predicted < 1.15


def test_offloading_copies_on_a_side_stream_and_ahead_of_its_use(group):
    with torch.device("cuda"):
        model, loss = longest.language_step(LLAMA, 3, 8 * 40000, offload=True, document=None)
    sw.parallelize(model.bfloat16(), group)
    loss().backward()
    with record() as trace:
        loss().backward()
    copies = [(i, x) for i, x in enumerate(trace) if x.kind == "copy" and x.nbytes >= 2**24]
    out, back = (
        [(i, x) for i, x in copies if x.subject == way] for way in ("to host", "to device")
    )
    states = 40000 * 4096 * 2
    assert sum(x.nbytes for _, x in out) >= 3 * 2 * states  # inputs, and attention's outputs
    assert sum(x.nbytes for _, x in back) >= 2 * 2 * states  # The last layer's never left.
    assert 0 not in {x.stream for _, x in out + back}
    for index, copy in back:  # The compute stream has work to do before it waits.
        records = (x for x in trace[index:] if x.kind == "record" and x.stream == copy.stream)
        done = next(records).subject
        rest = [(x.kind, x.subject) for x in trace[index:] if x.stream == 0]
        assert any(kind == "kernel" for kind, _ in rest[: rest.index(("wait", done))])
