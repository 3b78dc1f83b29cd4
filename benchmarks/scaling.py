"""Predict forward's time on 8 to 64 GPUs, by replaying the real plans through the cost model.

Nothing is measured: the rates below are assumptions.
"""

from seqweave.attention.probe import TYPICAL_GPU
from seqweave.plan import cost
from seqweave.plan.pattern import Pattern
from seqweave.plan.shards import Sharding, shard_sizes
from seqweave.plan.work import Pipeline, Problem

RANKS = 8, 16, 32, 64
LINKS = {"NVLink": 300e9, "PCIe": 20e9, "Ethernet": 3e9}  # bytes a second, for each GPU
MODELS = {  # tokens, query heads, key heads, causal
    "Wan 1.3B 480p": (32760, 12, 12, False),
    "Wan 14B 720p": (75600, 40, 40, False),
    "Llama 8B 128K": (131072, 32, 8, True),
}
WIDTH = 128
SETTING = cost.Setting(item_bytes=2, wire_bytes=2, training=False)


def over_limit(model: str, ranks: int, link: float) -> tuple[float, float]:
    """Predicted time of "auto" and of the serial exchange, over the limit of an even split."""
    tokens, heads, kv_heads, causal = MODELS[model]
    shards = Sharding(tuple(shard_sizes(tokens, ranks)))
    pattern = Pattern(tokens, tokens, high=0 if causal else None)
    problem = Problem(1, heads, kv_heads, (WIDTH,) * 3, shards, shards, pattern)
    machine = TYPICAL_GPU._replace(link=link)
    auto, serial = (
        cost.slowest(problem, pipeline, machine, SETTING)
        for pipeline in (cost.choose(problem, machine, SETTING), Pipeline())
    )
    compute = 4 * WIDTH * heads * pattern.area(tokens) / ranks / machine.flops
    limit = max(compute, min(auto.wire, serial.wire))
    return auto.seconds / limit, serial.seconds / limit


def main() -> None:
    print(f"| Model | Link | {' | '.join(f'{ranks} ranks' for ranks in RANKS)} |")
    print("|---" * (2 + len(RANKS)) + "|")
    for model in MODELS:
        for name, link in LINKS.items():
            cells = ("{:.2f} ({:.2f})".format(*over_limit(model, ranks, link)) for ranks in RANKS)
            print(f"| {model} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
