"""Named sets of cases, and the targets that their results should meet."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.cases import OURS, PASSES, Case, Option, Result
from benchmarks.peers import PEERS


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    at_most: float

    @property
    def met(self) -> bool:
        return self.value <= self.at_most


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    targets: Callable[[Sequence[Result]], Iterator[Target]] = lambda results: iter(())
    counts_bytes: bool = False


def _near_limit(bounds: dict[Case, float]) -> Suite:
    def targets(results: Sequence[Result]) -> Iterator[Target]:
        each_pass = [bound for bound in bounds.values() for _ in PASSES]
        for result, bound in zip(results, each_pass, strict=True):
            yield Target(f"{result}, time over the limit", result.over_limit(), bound)

    return Suite(list(bounds), targets)


def _bytes_targets(results: Sequence[Result]) -> Iterator[Target]:
    for result in results:
        if ratio := result.over_ideal_bytes():
            yield Target(f"{result}, bytes over the ideal", ratio, 1.1)


def _memory_targets(ranks: int, results: Sequence[Result]) -> Iterator[Target]:
    for result in results:
        case = result.case
        output = case.batch * case.tokens * case.heads * case.head_dim * 4 / ranks
        ours, serial = (result.peak_bytes[name] - output for name in (OURS, "chunks=1"))
        yield Target(f"{result}, peak memory beside the output, over chunks=1", ours / serial, 0.5)


_AS_FAST_AS_PLAIN: tuple[Option, ...] = ("key mask", "replicated text", "callable", "compiled")
_LINEAR: tuple[Option, ...] = ("window", "documents")


def _option_targets(results: Sequence[Result]) -> Iterator[Target]:
    def having(option: Option | None, direction: str) -> list[Result]:
        return [r for r in results if (r.case.option, r.direction) == (option, direction)]

    for direction in PASSES:
        (plain,) = having(None, direction)
        for option in _AS_FAST_AS_PLAIN:
            ratio = having(option, direction)[0].over_limit() / plain.over_limit()
            yield Target(f"{option}: {direction}, ratio to the limit over the plain's", ratio, 1.1)
        for option in _LINEAR:
            short, long = having(option, direction)
            name = f"{option}: {direction}, growth over ten times the tokens in"
            time = long.contenders[OURS].median / short.contenders[OURS].median
            yield Target(f"{name} time", time, 12)
            yield Target(f"{name} memory", long.peak_bytes[OURS] / short.peak_bytes[OURS], 12)


def _sweep_targets(results: Sequence[Result]) -> Iterator[Target]:
    """The worst case against the best fixed depth, and against the fastest peer."""
    fixed, peer = [], []
    for result in results:
        ours = result.contenders[OURS]
        for name, other in result.contenders.items():
            spreads = f"spreads {ours.spread:.0%} and {other.spread:.0%}"
            where = f"{name} on {result} ({spreads})"
            if name.startswith("chunks="):
                fixed.append((ours.median / other.median, where))
            elif name in PEERS:
                peer.append(((ours.median - result.latency.median) / other.median, where))
    for what, ratios in ("auto", fixed), ("auto less one round", peer):
        if ratios:
            ratio, where = max(ratios)
            yield Target(f"worst case of {what}, over {where}", ratio, 1.05)


def sample_cases(seed: int, count: int, max_gflop: float) -> list[Case]:
    """Random shapes of rising length, whose forward pass takes at most `max_gflop`."""
    rng = random.Random(seed)
    longest = min(32768, math.sqrt(max_gflop * 1e9 / Case(1, 1, 1, causal=True).forward_flop))
    cases: list[Case] = []
    while len(cases) < count:
        heads = rng.choice([1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 24, 32, 40])
        divisors = [n for n in range(1, heads + 1) if heads % n == 0]
        place = (len(cases) + rng.random()) / count
        case = Case(
            tokens=8 * round(32 * (longest / 256) ** place),
            heads=heads,
            kv_heads=rng.choice([heads, rng.choice(divisors)]),
            batch=rng.choice([1, 4]),
            causal=rng.random() < 0.5,
            wire_share=rng.choice([None, None, 0.25, 0.5]),
            chunks=(1, 2, 4, 8),
        )
        if case.forward_flop <= max_gflop * 1e9:
            cases.append(case)
    return cases


def suites(ranks: int, sample: Sequence[Case]) -> dict[str, Suite]:
    headline = Case(wire_share=0.5)
    plain = replace(headline, peers=False)
    linear = partial(Case, heads=8, kv_heads=8, memory=True)
    model = partial(Case, head_dim=128, dtype="bfloat16", chunks=(1,))
    heads = (16, 16), (16, 4), (9, 3), (4, 1)
    eight_each = Case(
        3072, 8 * ranks, 8 * ranks, chunks=(1,), peers=False, memory=True, passes=("forward",)
    )
    return {
        "headline": _near_limit({headline: 1.25}),
        "bytes": Suite([Case(1024, *pair) for pair in heads], _bytes_targets, counts_bytes=True),
        "limit": _near_limit(
            {
                headline: 1.08,
                Case(wire_share=0.25): 1.08,
                Case(6144, 4, 4, wire_share=0.5): 1.20,
                Case(6144, 3, 3): 1.08,
                Case(wire_share=2 / 3, wire_dtype="bfloat16"): 1.25,
            }
        ),
        "options": Suite(
            [plain]
            + [replace(plain, option=option) for option in _AS_FAST_AS_PLAIN]
            + [linear(tokens, option=option) for option in _LINEAR for tokens in (3072, 30720)],
            _option_targets,
        ),
        "sweep": Suite(sample, _sweep_targets),
        "memory": Suite(
            [replace(eight_each, wire_share=share) for share in (None, 0.5)],
            partial(_memory_targets, ranks),
        ),
        "models": Suite(
            [
                model(32760, 12, 12, model="Wan 1.3B 480p"),
                model(75600, 40, 40, model="Wan 14B 720p"),
                model(44520, 24, 24, model="Mochi 480p"),
                model(65536, 32, 8, causal=True, model="Llama 8B"),
            ]
        ),
    }
