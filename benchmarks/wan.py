"""Time a whole Wan step, forward and training, beside diffusers' own context parallelism.

Without GPUs the model is small, and each pass is timed twice: on the link as it is, and on a
private loopback limited so that diffusers spends 40% of its step on the wire. On GPUs the model has
the shape of Wan 1.3B at 480p, and the link is used as it is:

    torchrun --nproc-per-node 4 -m benchmarks.wan

A training step is forward and backward. It leaves out the averaging of gradients, which would be
the same for both.
"""

import argparse
import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqweave as sw
from benchmarks import link, report
from benchmarks.arguments import positive, ranks_at_hand, share
from benchmarks.cases import OURS
from benchmarks.suites import Target
from benchmarks.timing import Timing, fresh_group, interleave, time_once
from seqweave import launch

PEER = "diffusers"
SPEEDUP_ON_A_SLOW_LINK = 1.3
TEXT_TOKENS, TEXT_WIDTH = 64, 64


@dataclass(frozen=True)
class Shape:
    frames: int = 6  # This and the next two count patches.
    height: int = 32
    width: int = 32
    heads: int = 4
    head_dim: int = 64
    ffn_dim: int = 1024
    layers: int = 2

    @property
    def tokens(self) -> int:
        return self.frames * self.height * self.width

    @property
    def attention_share(self) -> float:
        """Of a block's multiplications."""
        dim = self.heads * self.head_dim
        attention = 2 * self.tokens
        return attention / (attention + 2 * TEXT_TOKENS + 6 * dim + 2 * self.ffn_dim)


WAN_1_3B = Shape(frames=21, height=32, width=52, heads=12, head_dim=128, ffn_dim=8960, layers=30)


@dataclass(frozen=True)
class Result:
    name: str
    rate: float | None  # bit/s
    wire_share: float | None  # how much of the peer's step the limited link adds
    contenders: dict[str, Timing]

    @property
    def speedup(self) -> float:
        return self.contenders[PEER].median / self.contenders[OURS].median

    def __str__(self) -> str:
        where = "link as is"
        if self.rate:
            where = (
                f"loopback limited to {self.rate / 1e6:,.0f} Mbit/s, "
                f"{PEER} spends {self.wire_share:.0%} on the wire"
            )
        lines = [f"{self.name}, {where}: {self.speedup:.2f}x as fast"]
        for name, timing in self.contenders.items():
            moved = f"{timing.wire_bytes / 2**20:8.1f} MiB" if timing.wire_bytes else ""
            lines.append(f"  {name:12}{timing.median * 1e3:9.1f} ms{timing.spread:6.0%}{moved}")
        return "\n".join(lines)


def model_and_inputs(shape: Shape, device: torch.device) -> tuple[nn.Module, list[Tensor]]:
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=shape.heads,
        attention_head_dim=shape.head_dim,
        ffn_dim=shape.ffn_dim,
        num_layers=shape.layers,
        text_dim=TEXT_WIDTH,
    )
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    latents = torch.randn(1, 16, shape.frames, 2 * shape.height, 2 * shape.width)
    inputs = latents, torch.tensor([500.0]), torch.randn(1, TEXT_TOKENS, TEXT_WIDTH)
    if device.type == "cuda":  # or 30 layers' activations would not fit
        model.enable_gradient_checkpointing()
    return model.to(device, dtype), [x.to(device, dtype) for x in inputs]


def under_diffusers(model: nn.Module, ranks: int) -> nn.Module:
    # diffusers divides by the number of accelerators.
    count = max(torch.accelerator.device_count(), 1)
    with mock.patch.object(torch.accelerator, "device_count", return_value=count):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=ranks))
    return model


def _step(model: nn.Module, inputs: list[Tensor], training: bool) -> Tensor:
    model.zero_grad()
    with torch.set_grad_enabled(training):
        output = model(*inputs, return_dict=False)[0].float()
    if training:
        output.square().mean().backward()
    return output.detach()


def _check(steps: dict[str, partial], training: bool, group: dist.ProcessGroup) -> None:
    """Warm both up, and make sure that they do the same work."""
    results = {}
    for name, step in steps.items():
        results[name] = [step()]
        if training:
            grads = torch.cat([p.grad.float().flatten() for p in step.args[0].parameters()])
            # diffusers' gather gives each rank only its own tokens' part of the gradient.
            results[name].append(sw.all_reduce(grads, group, op="sum" if name == PEER else "mean"))
    tolerance = 1e-4 if steps[OURS].args[0].dtype == torch.float32 else 5e-2
    for ours, theirs in zip(results[OURS], results[PEER], strict=True):
        if not (error := float((ours - theirs).norm() / theirs.norm())) <= tolerance:
            raise RuntimeError(f"{OURS} and {PEER} differ by {error:.1e}")


def measure(
    group: dist.ProcessGroup,
    device: torch.device,
    shape: Shape,
    wire_share: float | None,
    repeats: int,
) -> list[Result]:
    diffusers.logging.set_verbosity_error()
    ours, inputs = model_and_inputs(shape, device)
    peer = under_diffusers(copy.deepcopy(ours), group.size())

    def race(steps: dict[str, partial], training: bool) -> dict[str, Timing]:
        with fresh_group() as fresh:
            sw.parallelize(ours, fresh)
            _check(steps, training, group)
            return interleave(steps, group, device, repeats)

    results = []
    for name, training in ("forward", False), ("training", True):
        steps = {OURS: partial(_step, ours, inputs, training)}
        steps[PEER] = partial(_step, peer, inputs, training)
        fast = race(steps, training)
        results.append(Result(name, None, None, fast))
        if wire_share:
            compute = fast[PEER].median
            rate = _limit_link(steps[PEER], fast[PEER], wire_share, group, device)
            slow = race(steps, training)
            link.set_rate(None, group)
            results.append(Result(name, rate, 1 - compute / slow[PEER].median, slow))
    return results


def _limit_link(
    step: partial, fast: Timing, wire_share: float, group: dist.ProcessGroup, device: torch.device
) -> float:
    nbytes = sw.broadcast(fast.wire_bytes, group)
    seconds = fast.median * wire_share / (1 - wire_share)
    return link.calibrate(
        nbytes, seconds, lambda: time_once(step, group, device) - fast.median, group
    )


def targets(results: list[Result], wire_share: float | None) -> Iterator[Target]:
    for result in results:
        where, speedup = ("slow", SPEEDUP_ON_A_SLOW_LINK) if result.rate else ("unshaped", 1.0)
        name = f"{result.name}, {where} link: our time over {PEER}' ({speedup}x as fast)"
        yield Target(name, 1 / result.speedup, 1 / speedup)
        if result.wire_share is not None and wire_share is not None:
            name = f"{result.name}, slow link: distance of {PEER}' wire share from {wire_share}"
            yield Target(name, abs(result.wire_share - wire_share), 0.05)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    """With the options that the benchmarks of diffusion models share."""
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--ranks", type=positive, default=2, help="ranks to start, outside torchrun (2)")
    add("--repeats", type=positive, default=3, help="rounds (3)")
    add("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for the JSON")
    for field in fields(Shape):
        option = f"--{field.name.replace('_', '-')}"
        add(option, type=positive, default=argparse.SUPPRESS, metavar="N")
    return parser


def setting_of(args: argparse.Namespace) -> tuple[int, bool, Shape]:
    """The ranks, whether each has a GPU, and the shape."""
    ranks, on_gpus = ranks_at_hand(args.ranks)
    custom = {f.name: getattr(args, f.name) for f in fields(Shape) if f.name in args}
    return ranks, on_gpus, replace(WAN_1_3B if on_gpus else Shape(), **custom)


def main() -> None:
    parser = parser_for("wan", __doc__)
    parser.add_argument(
        "--wire-share", type=share, default=0.4, help="of diffusers' step (0.4); 0 skips that"
    )
    args = parser.parse_args()
    ranks, on_gpus, shape = setting_of(args)
    if ranks < 2 or shape.tokens % ranks or shape.heads % ranks:
        sys.exit(f"{PEER} needs 2 or more ranks that divide the tokens and --heads: {shape}")
    wire_share = None if on_gpus else args.wire_share
    if not on_gpus:
        link.enter_private_network(needed=wire_share is not None)

    results = launch.run(measure, ranks, shape, wire_share, args.repeats)[0]
    if launch.is_leader():
        goals = list(targets(results, wire_share))
        title = (
            f"Wan on {ranks} ranks: {shape.tokens} tokens, {shape.heads} heads of "
            f"{shape.head_dim}, {shape.layers} layers; attention is {shape.attention_share:.0%} "
            "of a block's work"
        )
        print(title, *results, "", sep="\n\n")
        content = {"shape": shape, "results": results}
        report.conclude(args.output / "wan.json", ranks, on_gpus, content, goals)


if __name__ == "__main__":
    main()
