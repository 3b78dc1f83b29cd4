"""Time a Llama's checkpointed step beside a plain one, stock checkpointing, and DeepSpeed's.

Stock checkpointing is split by seqweave too, but has no tiles and runs attention again. DeepSpeed
is its Ulysses, with its tiled MLP and loss under stock checkpointing. The link is used as it is.
"""

import argparse
import os
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqweave as sw
from benchmarks import memory, peers, report, timing
from benchmarks.arguments import positive, ranks_at_hand
from benchmarks.language_model import (
    OURS,
    PEER,
    Case,
    attention_alone,
    build,
    draw_batch,
    loss_and_gradients,
    ulysses_step,
    whole_batch_step,
)
from benchmarks.suites import Target
from seqweave import launch

PLAIN, STOCK = "no checkpoints", "stock"
CASES = {
    "long": Case(28672, layers=1, kv_heads=2, head_dim=16),
    "short": Case(1024, kv_heads=2),
    "documents": Case(32768, kv_heads=2, documents=256),
    "documents-mha": Case(32768, documents=256),
}
# Of our checkpointed step, over another's.
MOST = {"long": {PLAIN: 1.1, PEER: round(1 / 1.2, 3)}}
MOST_OVER_STOCK = 1.1


def _with_deepspeeds_tiles(model: nn.Module) -> None:
    """As its own documentation has it: about as many tokens in a tile as the model is wide."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    def count(x: Tensor) -> int:
        return -(-x.shape[1] // max(x.shape[2], 2048))  # Smaller ones would only slow it down.

    def mlp(module: nn.Module, x: Tensor) -> Tensor:
        return TiledMLP.apply(type(module).forward, module, x, count(x), [*module.parameters()])

    def summed(head: nn.Module, x: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(x).float(), targets, reduction="sum")

    def forward(ids: Tensor, position_ids: Tensor, num_items_in_batch: float, **labels: Tensor):
        x, head = model.model(ids, position_ids=position_ids)[0], model.lm_head
        # It takes the head's gradient in the forward, so the scale must be in there too.
        scaled = lambda *args: summed(*args) / num_items_in_batch  # noqa: E731
        arguments = x, labels["shift_labels"], None, count(x), [head.weight], "sum"
        return argparse.Namespace(loss=TiledFusedLogitsLoss.apply(scaled, head, *arguments))

    for layer in model.model.layers:
        layer.mlp.forward = partial(mlp, layer.mlp)
    model.forward = forward


def without_tiles() -> Any:
    """A context manager, or a decorator."""
    return mock.patch("seqweave.integrations.row_tiles.most_rows", lambda *_: 2**62)


def measure(
    group: dist.ProcessGroup, device: torch.device, case: Case, repeats: int, with_peer: bool
) -> tuple[dict[str, timing.Timing], dict[str, float], float]:
    """Times, peaks, and attention's share of the plain step."""
    models = {name: build(case, device) for name in (OURS, PLAIN, STOCK, *[PEER] * with_peer)}
    batch, steps = draw_batch(case, device), {}
    for name, model in models.items():
        if name != PLAIN:
            model.activation_checkpointing_enable()
        if name == PEER:
            steps[name] = ulysses_step(model, batch, case, group)
            _with_deepspeeds_tiles(model)
        else:
            sw.parallelize(model, group, keep_attention=name != STOCK)
            steps[name] = partial(whole_batch_step, model, batch)
    steps[STOCK] = without_tiles()(steps[STOCK])
    results = {name: loss_and_gradients(models[name], steps[name], group) for name in models}
    for name, result in results.items():
        error = max((a - b).norm() / b.norm() for a, b in zip(result, results[PLAIN], strict=True))
        if not error <= (1e-4 if device.type == "cpu" else 5e-2):
            raise RuntimeError(f"{name} differs from the plain step by {error:.1e}")
    alone = attention_alone(case, group.size(), models[OURS].lm_head.weight)
    times = timing.interleave({**steps, "attention": alone}, group, device, repeats)
    peaks = {
        k: timing.largest(memory.peak_bytes(x, device), group, device) for k, x in steps.items()
    }
    return times, peaks, case.layers * times.pop("attention").median / times[PLAIN].median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=positive, default=3)
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    ranks, on_gpus = ranks_at_hand(2)
    goals: list[Target] = []
    for name in args.only:
        case = CASES[name]
        absence = peers.refusal(PEER, case.attention, ranks, on_gpus)
        times, peaks, share = launch.run(measure, ranks, case, args.repeats, absence is None)[0]
        lines = [f"{name}: {case.tokens} tokens, attention {share:.0%} of the plain step"]
        lines += [
            f"  {who:16}{x.median * 1e3:9.1f} ms, spread {x.spread:4.0%}"
            f"{peaks[who] / 2**20:9.1f} MiB"
            for who, x in times.items()
        ]
        for other, most in (MOST.get(name, {}) | {STOCK: MOST_OVER_STOCK}).items():
            if other in times:
                ratio = times[OURS].median / times[other].median
                goals.append(Target(f"{name}: time over {other}", ratio, most))
        if PEER in MOST.get(name, {}) and absence is None:
            goals.append(Target(f"{name}: memory over {PEER}", peaks[OURS] / peaks[PEER], 1.0))
        if launch.is_leader():
            print(
                *lines, *[f"  {PEER} cannot run: {absence}"] * bool(absence), sep="\n", flush=True
            )
    if launch.is_leader():
        print(*map(report.verdict, goals), sep="\n")


if __name__ == "__main__":
    main()
