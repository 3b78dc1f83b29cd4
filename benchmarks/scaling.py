"""Predict attention's time on 8 to 64 GPUs, by the cost model behind `chunks="auto"`.

Nothing is measured: the rates below are assumptions.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks.cases import Case
from seqweave import Pipeline
from seqweave.plan import cost, search
from seqweave.plan.machine import TYPICAL_GPU, Machine

RANKS = 8, 16, 32, 64
GPUS_EACH = 8
NVLINK = 300e9  # bytes a second into each GPU
NETWORKS = {  # the same, between machines
    "NVLink between all GPUs": None,
    f"Machines of {GPUS_EACH} GPUs, with 25 GB/s a GPU between them": 25e9,
    f"Machines of {GPUS_EACH} GPUs, with 3 GB/s a GPU between them": 3e9,
}
_llama = partial(Case, 131072, 32, 8, 128, causal=True, dtype="bfloat16")
_wan = partial(Case, head_dim=128, dtype="bfloat16", passes=("forward",))
CASES = [
    _llama(model="Llama 8B, causal"),
    _llama(model="Llama 8B, zigzag", order="zigzag"),
    _llama(model="Llama 8B, window of 4,096", window=4096),
    _llama(model="Llama 8B, 32 documents", documents=32),
    _wan(32760, 12, 12, model="Wan 1.3B 480p"),
    _wan(75600, 40, 40, model="Wan 14B 720p"),
]


def cluster(ranks: int, far_link: float | None) -> Machine:
    apart = far_link is not None and ranks > GPUS_EACH
    hosts = tuple(rank // GPUS_EACH for rank in range(ranks)) if apart else ()
    return TYPICAL_GPU._replace(link=NVLINK, far_link=far_link or NVLINK, hosts=hosts)


def _rings(ranks: int) -> Iterator[Pipeline]:
    """Ways to overlap the division by rows. The ring is given the best of them."""
    for chunks, parts in product((1, 2, 4, 8), (2, 4, 8)):
        for first in {0, 1, chunks}:
            yield Pipeline(chunks, first=first, parts=parts, row_groups=ranks)


def over_compute(case: Case, ranks: int, far_link: float | None) -> tuple[Pipeline, list[float]]:
    """The choice of "auto", and its time, Ulysses' and the ring's over an even share of compute."""
    problem, machine = case.problem(ranks), cluster(ranks, far_link)
    setting = cost.Setting(item_bytes=2, wire_bytes=2, training="backward" in case.passes)
    compute = case.forward_flop / ranks / machine.flops
    compute *= 1 + cost.BACKWARD_WORK * setting.training

    def ratio(pipeline: Pipeline) -> float:
        estimate, passes = cost.Estimate(problem, pipeline, machine, setting), (False, True)
        return sum(estimate.of_pass(x).seconds for x in passes[: 1 + setting.training]) / compute

    chosen = search.finalists(problem, machine, setting)[0].pipeline
    return chosen, [ratio(chosen), ratio(Pipeline()), min(map(ratio, _rings(ranks)))]


def _cell(case: Case, ranks: int, far_link: float | None) -> str:
    chosen, (auto, ulysses, ring) = over_compute(case, ranks, far_link)
    division = f"{chosen.row_groups}{'+' * (chosen.balance > 0)}"
    return f"**{auto:.2f}** / {ulysses:.2f} / {ring:.2f} ({division})"


def main() -> None:
    print(
        'Each cell is **"auto"** / Ulysses / ring, in times an even share of the compute. In\n'
        'brackets are the row groups that "auto" chose, with a + where it lends work. Ulysses is\n'
        "the serial exchange of heads. The ring divides by rows and lends nothing, but overlaps\n"
        "and moves only the keys that are read.\n"
    )
    for case in CASES:
        print(f"- {case.model}: {replace(case, model='').shape}; {' and '.join(case.passes)}")
    for network, far_link in NETWORKS.items():
        counts = [ranks for ranks in RANKS if far_link is None or ranks > GPUS_EACH]
        print(f"\n### {network}\n\n| Case | {' | '.join(f'{n} GPUs' for n in counts)} |")
        print("|---" * (1 + len(counts)) + "|")
        for case in CASES:
            print(f"| {case.model} | {' | '.join(_cell(case, n, far_link) for n in counts)} |")


if __name__ == "__main__":
    main()
