"""Time a Llama's training step under sw.parallelize, beside DeepSpeed's Ulysses.

Both run the same weights, batch and local attention, and must agree in loss and gradients. A step
is the forward, the loss and the backward. Averaging gradients and the optimizer are left out: they
are the same for both, and do not grow with the length. Without GPUs, the link is the rate-limited
loopback of a private network, slowed until the peer spends --wire-share of its step on it. On GPUs
it is used as it is:

    torchrun --nproc-per-node 8 -m benchmarks.language_model --tokens 131072 --heads 32

The `grouped` and `packed` cases have 4 query heads to a key head, and the peer 60% on the wire.
`python -m benchmarks.peers` installs DeepSpeed.

The `hybrid` case is a Qwen3.5, with three gated delta layers to one of attention. It is timed
beside one process on one core or GPU. On CPUs it also counts a recurrent layer's bytes.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedModel

import seqweave as sw
from benchmarks import cases, link, memory, peers, report, timing
from benchmarks.arguments import positive, ranks_at_hand, share
from benchmarks.local import local_attention
from benchmarks.suites import Target
from seqweave import launch

OURS, PEER = "seqweave", "deepspeed"
ALONE = "one process"
BYTES_GROWTH = 1.05  # The link also counts headers and acknowledgements.
MEMORY_OVERHEAD = 1.15
IGNORED = -100  # as a label
Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    tokens: int = 10240
    layers: int = 2
    heads: int = 8
    kv_heads: int = 8
    head_dim: int = 32
    vocabulary: int = 1024
    documents: int | None = None  # packed into the one sequence
    wire_share: float | None = 0.4
    speedup: float = 1.3  # that is asked for, over the peer or else over one process
    hybrid: bool = False

    @property
    def attention(self) -> cases.Case:
        shape = self.tokens, self.heads, self.kv_heads, self.head_dim
        return cases.Case(*shape, causal=True, documents=self.documents)


_GROUPED = Case(kv_heads=2, wire_share=0.6, speedup=2.2)
CASES = {
    "plain": Case(),
    "grouped": _GROUPED,
    "packed": replace(_GROUPED, documents=10),
    "hybrid": Case(8192, layers=4, kv_heads=2, wire_share=None, speedup=1.7, hybrid=True),
}
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Result:
    one_process_bytes: int
    rank_bytes: dict[str, float]  # the largest rank's
    attention_share: float  # of our step on the link as it is
    peer_error: float | None  # in loss and gradients, relative to ours
    free: dict[str, timing.Timing]  # on the link as it is
    shaped: dict[str, timing.Timing] | None
    rate: float | None

    @property
    def peer_wire_share(self) -> float | None:
        return (
            None if self.shaped is None else 1 - self.free[PEER].median / self.shaped[PEER].median
        )


@dataclass(frozen=True)
class HybridResult:
    one_process_bytes: int
    rank_bytes: dict[str, float]
    free: dict[str, timing.Timing]
    layer_bytes: dict[int, float]  # on the link in a step of one recurrent layer, by the tokens


def build(case: Case, device: torch.device) -> PreTrainedModel:
    width = case.heads * case.head_dim
    recurrent = {
        "head_dim": case.head_dim,
        "linear_key_head_dim": case.head_dim,
        "linear_value_head_dim": case.head_dim,
        "linear_num_key_heads": case.heads,
        "linear_num_value_heads": case.heads,
    }
    config = AutoConfig.for_model(
        "qwen3_5_text" if case.hybrid else "llama",
        **recurrent if case.hybrid else {},
        vocab_size=case.vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=case.layers,
        num_attention_heads=case.heads,
        num_key_value_heads=case.kv_heads,
        max_position_embeddings=case.tokens,
        use_cache=False,
    )
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return AutoModelForCausalLM.from_config(config).to(device, dtype)


def draw_batch(case: Case, device: torch.device) -> Batch:
    """Positions restart with each document, whose first token is not predicted."""
    ids = torch.randint(case.vocabulary, (1, case.tokens)).to(device)
    edges = case.attention.cu_seqlens or (0, case.tokens)
    positions = torch.cat([torch.arange(b - a) for a, b in pairwise(edges)])[None].to(device)
    labels = ids.masked_fill(positions == 0, IGNORED)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def whole_batch_step(model: nn.Module, batch: Batch) -> Tensor:
    model.zero_grad(set_to_none=False)  # Gradients stay allocated, so that peaks are activations.
    loss = model(**batch).loss
    loss.backward()
    return loss.detach()


def ulysses_step(
    model: PreTrainedModel, batch: Batch, case: Case, group: dist.ProcessGroup
) -> Step:
    """DeepSpeed's layer in the same model, fed as its users feed it: shift labels, then shard."""
    peers.versions()  # makes it importable
    layer = peers.PEERS[PEER].build(group, case.attention)

    def attend(
        module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        return layer(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)), None

    AttentionInterface.register(PEER, attend)
    model.set_attn_implementation(PEER)
    shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    own_ids, own_positions, targets = (
        sw.shard(x, 1, group) for x in (batch["input_ids"], batch["position_ids"], shifted)
    )
    labels = {"labels": targets, "shift_labels": targets}
    count = int((shifted != IGNORED).sum()) / group.size()

    def step() -> Tensor:
        model.zero_grad(set_to_none=False)
        loss = model(own_ids, position_ids=own_positions, num_items_in_batch=count, **labels).loss
        loss.backward()
        return sw.all_reduce(loss.detach(), group, op="mean", check=False)

    return step


def loss_and_gradients(model: nn.Module, step: Step, group: dist.ProcessGroup) -> list[Tensor]:
    loss = step()
    sw.average_grads(model, group)
    return [loss.float(), torch.cat([x.grad.flatten() for x in model.parameters()]).float()]


def attention_alone(case: Case, ranks: int, like: Tensor) -> timing.Step:
    """One layer's local attention on one rank's heads, forward and backward."""
    shape = 1, case.tokens, -(-case.heads // ranks), case.head_dim
    q, k, v = (like.new_empty(shape).normal_().requires_grad_() for _ in range(3))
    attend = local_attention(case.attention)
    return lambda: torch.autograd.grad(attend(q, k, v).sum(), (q, k, v))


def measure(
    group: dist.ProcessGroup, device: torch.device, case: Case, repeats: int, with_peer: bool
) -> Result:
    ours = build(case, device)
    batch = draw_batch(case, device)
    steps: dict[str, Step] = {OURS: partial(whole_batch_step, ours, batch)}
    if with_peer:
        peer = copy.deepcopy(ours)
        steps[PEER] = ulysses_step(peer, batch, case, group)
    whole_batch_step(ours, {name: x[:, :16] for name, x in batch.items()})
    # Unpacked, since transformers would build a mask of all pairs and flatter the comparison.
    unpacked = {name: batch[name] for name in ("input_ids", "labels")}
    one_process_bytes = memory.peak_bytes(partial(whole_batch_step, ours, unpacked), device)

    sw.parallelize(ours, group)
    expected, error = loss_and_gradients(ours, steps[OURS], group), None
    if with_peer:
        pairs = zip(loss_and_gradients(peer, steps[PEER], group), expected, strict=True)
        error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
        if not error <= (1e-4 if ours.dtype == torch.float32 else 5e-2):
            raise RuntimeError(f"{PEER} differs from {OURS} by {error:.1e}")
    alone = attention_alone(case, group.size(), ours.lm_head.weight)
    free = timing.interleave({**steps, "attention": alone}, group, device, repeats)
    attention_share = case.layers * free.pop("attention").median / free[OURS].median

    def peaks() -> dict[str, float]:
        return {
            name: timing.largest(memory.peak_bytes(step, device), group, device)
            for name, step in steps.items()
        }

    found = partial(Result, one_process_bytes)
    if not (with_peer and case.wire_share):
        return found(peaks(), attention_share, error, free, None, None)

    # The peer overlaps nothing, so what the slower link adds to its step is its time on the wire.
    compute = free[PEER].median
    rate = link.calibrate(
        int(timing.largest(free[PEER].wire_bytes or 0, group, device)),
        compute * case.wire_share / (1 - case.wire_share),
        lambda: timing.time_once(steps[PEER], group, device) - compute,
        group,
    )
    with timing.fresh_group() as slow_group:
        sw.parallelize(ours, slow_group)
        steps[OURS]()
        shaped = timing.interleave(steps, group, device, repeats)
        rank_bytes = peaks()  # with the chunks that were timed
    link.set_rate(None, group)
    return found(rank_bytes, attention_share, error, free, shaped, rate)


def recurrent_layer_bytes(
    group: dist.ProcessGroup, device: torch.device, case: Case
) -> dict[int, float]:
    """For a tenth of the case's tokens, and for ten times that. Empty if the link cannot count."""
    if not link.is_private():
        return {}
    model = sw.parallelize(build(replace(case, layers=1), device), group)
    found = {}
    short = max(case.tokens // 10, 2 * group.size())
    for tokens in short, 10 * short:
        batch = draw_batch(replace(case, tokens=tokens), device)
        step = partial(whole_batch_step, model, batch)
        step()
        found[tokens] = timing.interleave({OURS: step}, group, device, 1)[OURS].wire_bytes or 0
    return found


def measure_hybrid(
    group: dist.ProcessGroup, device: torch.device, case: Case, repeats: int
) -> HybridResult:
    torch.set_num_threads(1)
    whole, ours = build(case, device), sw.parallelize(build(case, device), group)
    batch = draw_batch(case, device)
    alone, split = (partial(whole_batch_step, model, batch) for model in (whole, ours))
    error = float((split() / alone() - 1).abs())
    if not error <= (1e-4 if ours.dtype == torch.float32 else 5e-2):
        raise RuntimeError(f"the loss differs from one process's by {error:.1e}")
    steps = {OURS: split, ALONE: alone if group.rank() == 0 else lambda: None}
    return HybridResult(
        memory.peak_bytes(alone, device),
        {OURS: timing.largest(memory.peak_bytes(split, device), group, device)},
        timing.interleave(steps, group, device, repeats),
        recurrent_layer_bytes(group, device, case),
    )


def targets(result: Result | HybridResult, ranks: int, speedup: float) -> list[Target]:
    memory_share = result.rank_bytes[OURS] / result.one_process_bytes
    found = [
        Target(
            "a rank's activations x ranks / one process's", memory_share * ranks, MEMORY_OVERHEAD
        )
    ]
    rival, timings = (PEER, result.shaped) if isinstance(result, Result) else (ALONE, result.free)
    if timings:
        ratio = timings[OURS].median / timings[rival].median
        name = f"our step / {rival}'s ({1 / ratio:.2f}x as fast, {speedup}x asked)"
        found.append(Target(name, ratio, round(1 / speedup, 4)))
    if isinstance(result, HybridResult) and result.layer_bytes:
        short, long = result.layer_bytes.values()
        name = "a recurrent layer's bytes at 10x the tokens / at 1x"
        found.append(Target(name, long / short, BYTES_GROWTH))
    return found


def table(result: Result | HybridResult) -> str:
    links = {"link as is": result.free}
    if isinstance(result, HybridResult):
        lines = [
            f"a recurrent layer moves {moved:,.0f} bytes in a step of {tokens:,} tokens"
            for tokens, moved in result.layer_bytes.items()
        ]
    else:
        lines = [f"attention is {result.attention_share:.0%} of our step on the link as it is"]
        if result.peer_error is not None:
            lines.append(f"{PEER} agrees in loss and gradients to {result.peer_error:.1e}")
        if result.shaped and result.rate:
            title = f"loopback limited to {result.rate / 1e6:,.0f} Mbit/s"
            links[f"{title}, {PEER} on the wire for {result.peer_wire_share:.0%}"] = result.shaped
    for title, timings in links.items():
        lines.append(title)
        lines += [
            f"  {name:12}{step.median * 1e3:10.1f} ms, spread {step.spread:.0%}"
            for name, step in timings.items()
        ]
    lines.append("peak activations of a rank")
    peaks = {ALONE: result.one_process_bytes, **result.rank_bytes}
    return "\n".join(lines + [f"  {name:12}{n / 2**20:10.1f} MiB" for name, n in peaks.items()])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.language_model",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("case", nargs="?", choices=list(CASES), default="plain", help="(%(default)s)")
    add("--ranks", type=positive, default=2, metavar="N", help="(%(default)s)")
    add("--repeats", type=positive, default=3, metavar="N", help="(%(default)s)")
    add("--output", type=Path, default=report.RESULTS, metavar="FOLDER", help="for the JSON")
    add = parser.add_argument_group(
        "changes to the case", argument_default=argparse.SUPPRESS
    ).add_argument
    for name in "tokens", "layers", "heads", "kv-heads", "head-dim", "vocabulary", "documents":
        add(f"--{name}", type=positive, metavar="N")
    add("--wire-share", type=share, help="of the peer's step; 0 is unshaped")
    return parser


def _chosen_case(args: argparse.Namespace) -> Case:
    case = CASES[args.case]
    changes = {f.name: getattr(args, f.name) for f in fields(Case) if f.name in args}
    kv_heads = max(1, changes.get("heads", case.heads) * case.kv_heads // case.heads)
    return replace(case, **{"kv_heads": kv_heads, **changes})


def main() -> None:
    args = _parser().parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    ranks, on_gpus = ranks_at_hand(args.ranks)
    case = _chosen_case(args)
    if ranks < 2 or case.heads % case.kv_heads:
        sys.exit("there must be at least 2 ranks, and --kv-heads must divide --heads")
    if (case.documents or 1) >= case.tokens:
        sys.exit("there must be more tokens than documents")
    if case.hybrid and (case.documents or case.wire_share):
        sys.exit("the hybrid case takes neither --documents nor --wire-share")
    absence = None if case.hybrid else peers.refusal(PEER, case.attention, ranks, on_gpus)
    if on_gpus:
        case = replace(case, wire_share=None)
    else:
        link.enter_private_network(needed=bool(case.wire_share and not absence))

    result: Result | HybridResult
    if case.hybrid:
        result = launch.run(measure_hybrid, ranks, case, args.repeats)[0]
    else:
        result = launch.run(measure, ranks, case, args.repeats, absence is None)[0]
    if launch.is_leader():
        print(f"\n{ranks} ranks, {case}", table(result), sep="\n")
        if absence:
            print(f"{PEER} cannot run: {absence}")
        name = "language-model" + f"-{args.case}" * (args.case != "plain")
        content, found = {"case": case, "result": result}, targets(result, ranks, case.speedup)
        report.conclude(args.output / f"{name}.json", ranks, on_gpus, content, found)


if __name__ == "__main__":
    main()
