"""What each rank does: shape the link, check the contenders, and time them beside the limit."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import link, needs, peers
from benchmarks.cases import OURS, UNTIMED, Case, Result
from benchmarks.memory import peak_bytes
from benchmarks.timing import Step, Timing, fresh_group, interleave, largest, time_once
from benchmarks.workload import Workload, exchange_step, side_by_side
from seqweave.attention.contests import contests_of

_PEER_TIMEOUT = timedelta(minutes=2)  # Frees the other ranks when a peer fails on just one.


def best_compute(work: Workload, group: dist.ProcessGroup) -> tuple[Step, float]:
    """The fastest local attention, warmed up, and the part of its time that is a rank's share."""
    steps, part = work.compute_steps()
    for step in steps:
        step()
    if len(steps) == 1:
        return steps[0], part
    timings = interleave({str(n): step for n, step in enumerate(steps)}, group, work.device, 3)
    return steps[int(min(timings, key=lambda name: timings[name].median))], part


def shape_link(
    work: Workload, compute: Step, part: float, group: dist.ProcessGroup
) -> float | None:
    """Give the link the case's wire share, counted on Ulysses' bytes before any narrowing."""
    share, device = work.case.wire_share, work.device
    if share is None:
        return None
    seconds = interleave({"compute": compute}, group, device, 3)["compute"].median * part
    nbytes = work.passes * needs.ulysses_bytes(work.case, group.size(), narrowed=False)
    exchange = exchange_step(nbytes, group, device)
    exchange()  # TCP's window is still closed in the first one.
    wanted = seconds * share / (1 - share)
    return link.calibrate(nbytes, wanted, lambda: time_once(exchange, group, device), group)


def mismatch(got: Any, expected: Any, case: Case) -> str | None:
    """How far tensors are from ours, if that is more than the narrowest dtype explains."""
    epsilon = max(torch.finfo(getattr(torch, t)).eps for t in (case.dtype, case.wire_dtype) if t)
    for a, b in zip(got, expected, strict=True):
        if a.shape != b.shape:
            return f"gives shape {tuple(a.shape)}, not {tuple(b.shape)}"
        error = float((a - b).norm(dtype=torch.float64) / (b.norm(dtype=torch.float64) + 1e-30))
        if not error <= min(max(4 * epsilon, 1e-4), 0.25):
            return f"differs from {OURS} by {error:.1e}"
    return None


def _any_rank(problem: str | None, group: dist.ProcessGroup) -> str | None:
    problems: list[str | None] = [None] * group.size()
    dist.all_gather_object(problems, problem, group)
    return next(filter(None, problems), None)


def _checked_steps(
    work: Workload, group: dist.ProcessGroup, own_group: dist.ProcessGroup, groups: ExitStack
) -> tuple[dict[str, Step], dict[str, str]]:
    """Contenders that match ours, warmed up by the check; and why the others are absent."""
    case = work.case
    untimed = work.explain(own_group).pipeline
    contests_of(own_group).repeats = 0  # as if the shape had come up often enough
    steps = {name: work.step(attend) for name, attend in work.own_contenders(own_group).items()}
    expected = steps[OURS]()
    if work.explain(own_group).pipeline != untimed:
        steps[UNTIMED] = work.step(work.ours(own_group, untimed))
    as_given = work.shard, expected
    in_order = [work.in_rank_order(tensors, group) for tensors in as_given]
    wanted = dict.fromkeys(list(steps)[1:], expected)
    if not case.option:
        steps["serial"] = work.step(work.serial(own_group), in_order[0])
        wanted["serial"] = in_order[1]
    for name, tensors in wanted.items():
        if problem := _any_rank(mismatch(steps[name](), tensors, case), group):
            raise RuntimeError(f"{case}, {work.direction}: {name} {problem}")
    absent = {}
    for name, peer in peers.PEERS.items() if case.peers and not case.option else ():
        refusal = peers.refusal(name, case, group.size(), work.device.type != "cpu")
        if not (problem := _any_rank(refusal, group)):
            peer_group = groups.enter_context(fresh_group(_PEER_TIMEOUT))
            inputs, outputs = as_given if peer.takes_zigzag else in_order
            try:
                steps[name] = work.step(peer.build(peer_group, case), inputs)
                problem = mismatch(steps[name](), outputs, case)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}".splitlines()[0]
            problem = _any_rank(problem, group)
        if problem:
            absent[name] = problem
            steps.pop(name, None)
    return steps, absent


def _measure(
    work: Workload,
    group: dist.ProcessGroup,
    repeats: int,
    min_seconds: float,
    say: Callable[[str], None],
) -> Result:
    case, device = work.case, work.device
    least = work.passes * needs.least_bytes(case, work.ranks)
    ulysses = work.passes * needs.ulysses_bytes(case, work.ranks)
    compute, part = best_compute(work, group)
    limits = {"wire": exchange_step(least, group, device)}
    if least < ulysses:
        limits["ulysses wire"] = exchange_step(ulysses, group, device)
    if part == 1:
        limits["both"] = side_by_side(limits["wire"], compute)
    for step in limits.values():
        step()
    limits["compute"] = compute
    rate = shape_link(work, compute, part, group)
    with ExitStack() as groups:
        say("checking")
        own_group = groups.enter_context(fresh_group())
        steps, absent = _checked_steps(work, group, own_group, groups)
        plan = work.explain(own_group)
        predicted = largest(plan.predicted()[work.direction == "backward"].seconds, group, device)
        say("timing")
        timings = interleave(steps | limits, group, device, repeats, min_seconds)
        peaks = {
            # The profiler misses a buffer that one of gloo's threads is the last to let go of.
            name: largest(min(peak_bytes(step, device) for _ in range(3)), group, device)
            for name, step in steps.items()
            if case.memory
        }
    if rate:
        link.set_rate(None, group)
    share = Timing([seconds * part for seconds in timings.pop("compute").samples])
    wire, both = timings.pop("wire"), timings.pop("both", None)
    untimed = timings.pop(UNTIMED, None)
    ulysses_wire = timings.pop("ulysses wire", wire)
    return Result(
        case,
        work.direction,
        least,
        ulysses,
        rate,
        share,
        wire,
        ulysses_wire,
        timings,
        absent,
        peaks,
        plan.pipeline,
        predicted,
        untimed,
        both,
    )


def measure_cases(
    group: dist.ProcessGroup,
    device: torch.device,
    cases: Sequence[Case],
    repeats: int,
    min_seconds: float,
) -> list[Result]:
    def say(text: str, end: str = " ... ") -> None:
        if group.rank() == 0:
            print(text, end=end, file=sys.stderr, flush=True)

    results = []
    passes = [(case, direction) for case in cases for direction in case.passes]
    for number, (case, direction) in enumerate(passes, 1):
        say(f"[{number}/{len(passes)}] {case}: {direction}")
        work = Workload(case, direction, group.rank(), group.size(), device)
        results.append(_measure(work, group, repeats, min_seconds, say))
        say(f"{results[-1].over_limit():.2f}x the limit", end="\n")
    return results
