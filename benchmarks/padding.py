"""Time a Llama's training step on a padded batch, beside the same samples packed.

DeepSpeed's Ulysses gets them packed too, since it would run all of the padding. The link is used
as it is.
"""

import argparse
import copy
import os
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import seqweave as sw
from benchmarks import cases, language_model, memory, peers, report, timing
from benchmarks.arguments import positive, ranks_at_hand
from benchmarks.language_model import IGNORED, PEER, Batch
from benchmarks.suites import Target
from seqweave import launch

PADDED, PACKED, EVERY_TOKEN = "padded", "packed", "skip_padding=False"


@dataclass(frozen=True)
class Case(language_model.Case):
    longest: int = 0  # sample
    side: str = "right"

    @property
    def attention(self) -> cases.Case:
        shape = self.tokens, self.heads, self.kv_heads, self.head_dim
        return cases.Case(*shape, causal=True, documents=self.documents, long_document=self.longest)


CASES = (
    Case(6904, documents=8, longest=4096),
    Case(6904, documents=8, longest=4096, side="left"),
    Case(12288, kv_heads=2, documents=24, longest=1024),
    Case(512, documents=4, longest=256),
)


def padded(packed: Batch, case: Case) -> Batch:
    lengths = [stop - start for start, stop in pairwise(case.attention.cu_seqlens)]

    def pad(x: torch.Tensor, value: int = 0) -> torch.Tensor:
        return pad_sequence(list(x[0].split(lengths)), True, value, case.side)

    return {
        "input_ids": pad(packed["input_ids"]),
        "attention_mask": pad(torch.ones_like(packed["input_ids"])),
        "labels": pad(packed["labels"], IGNORED),
    }


def measure(
    group: dist.ProcessGroup, device: torch.device, case: Case, repeats: int, with_peer: bool
) -> dict[str, tuple[float, float]]:
    """Seconds and the largest rank's peak bytes."""
    stock, packed = language_model.build(case, device), language_model.draw_batch(case, device)
    ours = sw.parallelize(copy.deepcopy(stock), group)
    every_token = sw.parallelize(copy.deepcopy(stock), group, skip_padding=False)
    steps = {
        PADDED: partial(language_model.whole_batch_step, ours, padded(packed, case)),
        PACKED: partial(language_model.whole_batch_step, ours, packed),
        EVERY_TOKEN: partial(language_model.whole_batch_step, every_token, padded(packed, case)),
    }
    if with_peer:
        steps[PEER] = language_model.ulysses_step(stock, packed, case, group)
    losses = torch.stack([step().float() for step in steps.values()])
    if not losses.allclose(losses[0], rtol=1e-4 if stock.dtype == torch.float32 else 2e-2):
        raise RuntimeError(f"the losses differ: {dict(zip(steps, losses.tolist(), strict=True))}")
    close = {name: step for name, step in steps.items() if name != EVERY_TOKEN}
    times = timing.interleave(close, group, device, repeats, min_seconds=10)
    times |= timing.interleave({EVERY_TOKEN: steps[EVERY_TOKEN]}, group, device, 1)
    return {
        name: (times[name].median, timing.largest(memory.peak_bytes(step, device), group, device))
        for name, step in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.padding", description=__doc__)
    parser.add_argument("--ranks", type=positive, default=2, metavar="N")
    parser.add_argument("--repeats", type=positive, default=9, metavar="N")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    ranks, on_gpus = ranks_at_hand(args.ranks)
    for case in CASES:
        absence = peers.refusal(PEER, case.attention, ranks, on_gpus)
        found = launch.run(measure, ranks, case, args.repeats, absence is None)[0]
        if launch.is_leader():
            shape = f"{case.documents} x {case.longest:,}, padded on the {case.side}"
            print(f"\n{shape}, with {case.tokens:,} real tokens")
            for name, (seconds, peak) in found.items():
                print(f"  {name:20}{seconds * 1e3:10.1f} ms{peak / 2**20:10.1f} MiB")
            if absence:
                print(f"{PEER} cannot run: {absence}")
            print(
                report.verdict(Target("padded / packed", found[PADDED][0] / found[PACKED][0], 1.1))
            )


if __name__ == "__main__":
    main()
