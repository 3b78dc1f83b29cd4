"""Named sets of cases, and the targets that their results should meet."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from benchmarks import pipelines
from benchmarks.cases import BOTH_PASSES, OURS, PASSES, UNTIMED, Case, Option, Result
from benchmarks.peers import PEERS
from seqweave import Pipeline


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


def _bounded(bounds: dict[Case, float], what: str, ratio: Callable[[Result], float]) -> Suite:
    def targets(results: Sequence[Result]) -> Iterator[Target]:
        each_pass = [bound for bound in bounds.values() for _ in PASSES]
        for result, bound in zip(results, each_pass, strict=True):
            yield Target(f"{result}, time over {what}", ratio(result), bound)

    return Suite(list(bounds), targets)


_near_limit = partial(_bounded, what="the limit", ratio=Result.over_limit)
_grouped = partial(Case, heads=16, kv_heads=4, wire_share=2 / 3)
DIVISIONS = {  # and the most that each may take, in times the compute alone
    _grouped(3072): 1.10,
    _grouped(4096, causal=True, order="zigzag"): 1.10,
    _grouped(12288, causal=True, window=384): 1.10,
    _grouped(12288, causal=True, documents=12): 1.10,
    _grouped(4096, causal=True): 1.25,
    _grouped(8192, causal=True, documents=8, long_document=4096): 1.20,
    _grouped(8192, causal=True, documents=8, long_document=4096, long_at=3): 1.20,
    _grouped(8192, causal=True, documents=8, long_document=4096, long_at=7): 1.20,
    Case(3072, wire_share=0.5): 1.10,
}


def _memory_targets(ranks: int, results: Sequence[Result]) -> Iterator[Target]:
    for result in results:
        case = result.case
        output = case.batch * case.tokens * case.heads * case.head_dim * 4 / ranks
        ours, serial = (result.peak_bytes[name] - output for name in (OURS, "chunks=1"))
        yield Target(f"{result}, peak memory beside the output, over chunks=1", ours / serial, 0.5)


_AS_FAST_AS_PLAIN: tuple[Option, ...] = ("key mask", "replicated text", "callable", "compiled")


def _option_targets(results: Sequence[Result]) -> Iterator[Target]:
    for direction in PASSES:
        passes = [result for result in results if result.direction == direction]
        dense = {result.case.option: result for result in passes if not result.case.is_sparse}
        for option in _AS_FAST_AS_PLAIN:
            ratio = dense[option].over_limit() / dense[None].over_limit()
            yield Target(f"{option}: {direction}, ratio to the limit over the plain's", ratio, 1.1)
        for mask in "window", "documents":
            short, long = (result for result in passes if getattr(result.case, mask))
            name = f"{mask}: {direction}, growth over ten times the tokens in"
            time = long.contenders[OURS].median / short.contenders[OURS].median
            yield Target(f"{name} time", time, 12)
            yield Target(f"{name} memory", long.peak_bytes[OURS] / short.peak_bytes[OURS], 12)


def _sweep_targets(results: Sequence[Result]) -> Iterator[Target]:
    """Against the best fixed choice, and against the fastest peer."""
    fixed = {pipelines.label(x) for result in results for x in result.case.chunks}
    for ours, (rivals, what, worst) in product(
        (OURS, UNTIMED), ((fixed, "our best fixed choice", 1.1), (PEERS, "the best peer", 1.05))
    ):
        ratios = []
        for result in results:
            times = {name: timing.median for name, timing in result.contenders.items()}
            times[UNTIMED] = (result.untimed or result.contenders[OURS]).median
            if best := min(filter(rivals.__contains__, times), key=times.get, default=None):
                ratios.append((times[ours] / times[best], f"{best} on {result}"))
        if ratios:
            yield Target(
                f"{ours}: median over {what}", statistics.median(x for x, _ in ratios), 1.05
            )
            for ratio, where in sorted(ratios, reverse=True)[:3]:
                yield Target(f"{ours}: over {where}", ratio, worst)


def _fixed_choices(case: Case, ranks: int) -> tuple[pipelines.Choice, ...]:
    edges = {"first": 1, "last": 1, "share_heads": case.heads % ranks != 0}
    by_heads = [1, 4, Pipeline(8, ahead=2, **edges)]
    depth = min(max(case.kv_heads, 2), 4)
    rows = Pipeline(depth, ahead=depth, first=depth, row_groups=ranks)
    by_rows = [Pipeline(first=1, row_groups=ranks), rows]
    if case.documents or (case.causal and not case.window and not case.order):  # uneven work
        by_rows += [replace(rows, last=1, share_heads=True, balance=x) for x in (0.5, 1.0)]
    return *by_heads, *by_rows


LINKS = {"slowed": [0.25, 0.5, 2 / 3], "unshaped": [None], "any": [None, 0.25, 0.5, 2 / 3]}


def sample_cases(
    seed: int, count: int, max_gflop: float, ranks: int, links: str = "any"
) -> list[Case]:
    """Each mask in turn, on random shapes whose forward takes a quarter to all of `max_gflop`."""
    rng = random.Random(seed)
    cases: list[Case] = []
    for _ in range(10_000 * count):
        # Mostly the counts that models have, which the peers can also run.
        heads = rng.choice([1, 2, 3, 5, 6, 9, 40, *[4, 8, 12, 16, 24, 32] * 3])
        divisors = [n for n in range(1, heads + 1) if heads % n == 0]
        tokens = 8 * round(188 * (4096 / 188) ** rng.random())  # 1,504 to 32,768
        masks = [
            {"causal": False},
            {},
            {"order": "zigzag"},
            {"window": round(tokens / 2 ** rng.uniform(2, 5))},
            {"documents": rng.randint(3, 24), "seed": rng.randrange(1000), "batch": 1},
            {"documents": 8, "long_document": tokens // 2, "long_at": rng.randrange(8), "batch": 1},
        ]
        case = Case(
            tokens,
            heads,
            kv_heads=rng.choice([heads, rng.choice(divisors), rng.choice(divisors)]),
            head_dim=rng.choice([64, 64, 128]),
            batch=rng.choice([1, 1, 2]),
            causal=True,
            wire_share=rng.choice(LINKS[links]),
            passes=("forward", BOTH_PASSES),
        )
        case = replace(case, **masks[len(cases) % len(masks)])
        if max_gflop / 4 <= case.forward_flop / 1e9 <= max_gflop:
            cases.append(replace(case, chunks=_fixed_choices(case, ranks)))
        if len(cases) == count:
            return cases
    raise ValueError(f"too few shapes take about {max_gflop} GFLOP")


def suites(ranks: int, sample: Sequence[Case]) -> dict[str, Suite]:
    headline = Case(wire_share=0.5)
    plain = replace(headline, peers=False)
    linear = partial(Case, heads=8, kv_heads=8, memory=True, peers=False)
    model = partial(Case, head_dim=128, dtype="bfloat16", chunks=(1,))
    eight_each = Case(
        3072, 8 * ranks, 8 * ranks, chunks=(1,), peers=False, memory=True, passes=("forward",)
    )
    return {
        "headline": _near_limit({headline: 1.25}),
        "divisions": _bounded(DIVISIONS, "the compute alone", Result.over_compute),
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
            + [linear(tokens, window=128) for tokens in (3072, 30720)]
            + [linear(tokens, documents=tokens // 256) for tokens in (3072, 30720)],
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
