"""What sets some of a plan's tiles apart for the kernel. Tiles are named by their ids."""

from collections import defaultdict
from functools import lru_cache

from seqweave.plan.cost import CUDNN_SHAPES
from seqweave.plan.steps import Attend, RankPlan, Start, Wait
from seqweave.plan.tiles import Region, Tile

WORTH_A_GRAPH = 0.01  # of the work of a plan in strips, which takes far longer than cuDNN's builds


@lru_cache(maxsize=16)
def overlapped_tiles(plan: RankPlan) -> frozenset[int]:
    """Those beside which a transfer may run."""
    in_flight, found = 0, set[int]()
    for step in plan.steps:
        if isinstance(step, Start | Wait) and step.message.remote:
            in_flight += 1 if isinstance(step, Start) else -1
        elif isinstance(step, Attend) and in_flight:
            found.update(map(id, step.tiles))
    return frozenset(found)


@lru_cache(maxsize=16)
def cudnn_tiles(plan: RankPlan, is_masked: bool) -> frozenset[int]:
    """Those of the few shapes that hold the most work."""

    def layout(region: Region) -> tuple[int, ...]:
        slab = region.message.slabs[plan.rank]
        return len(slab.q_heads), len(slab.kv_heads), region.heads.stop - region.heads.start

    def fits(tile: Tile) -> bool:
        band = tile.band
        return (
            not tile.documents
            and (band.sides == (None, None) or band.is_causal_square)
            and min(len(band.rows), len(band.keys)) > 1
            # There, cuDNN's backward under a bias can give NaN.
            and not (is_masked and len(band.keys) % 128 == 64)
        )

    alike = defaultdict(list)
    for step in plan.steps:
        for tile in filter(fits, step.tiles if isinstance(step, Attend) else ()):
            band = tile.band
            shape = len(band.rows), len(band.keys), band.sides
            alike[shape, layout(tile.q), layout(tile.kv)].append(tile)

    def work(tiles: list[Tile]) -> int:
        return len(tiles) * len(tiles[0].heads) * tiles[0].band.area

    by_work, count = sorted(alike.values(), key=work, reverse=True), CUDNN_SHAPES
    if plan.pipeline.strip:
        least = WORTH_A_GRAPH * sum(map(work, by_work))
        count = sum(work(tiles) >= least for tiles in by_work)
    return frozenset(id(tile) for tiles in by_work[:count] for tile in tiles)
