"""A plan as a picture: which rank computes what, and what travels. Needs matplotlib."""

from typing import Any

from seqweave.plan.steps import RankPlan

_MOST_LABELLED = 16  # ranks


def draw(plan: RankPlan, item_bytes: int) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    work, traffic = figure.subplots(1, 2)
    _draw_work(work, plan)
    _draw_traffic(traffic, bytes_between(plan, item_bytes))
    return figure


def bytes_between(plan: RankPlan, item_bytes: int) -> list[list[int]]:
    """In forward, by sender and receiver."""
    ranks = range(plan.problem.ranks)

    def sent(source: int, target: int) -> int:
        there = sum(message.elements(source, target, plan.problem) for message in plan.inbound)
        back = sum(message.elements(target, source, plan.problem) for message in plan.outbound)
        return (there + back) * item_bytes * (source != target)

    return [[sent(source, target) for target in ranks] for source in ranks]


def _draw_work(axes: Any, plan: RankPlan) -> None:
    """One box for each chunk, in its rank's colour."""
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle

    problem = plan.problem
    for rank, chunks in enumerate(plan.work):
        colour = colormaps["Set3"](rank % 12)
        for heads, rows in ((chunk.heads, run) for chunk in chunks for run in chunk.rows):
            corner = heads.start, rows.start
            axes.add_patch(Rectangle(corner, len(heads), len(rows), fc=colour, ec="black", lw=0.5))
            if problem.ranks <= _MOST_LABELLED:
                middle = heads.start + len(heads) / 2, rows.start + len(rows) / 2
                axes.text(*middle, rank, ha="center", va="center")
    axes.set(xlim=(0, problem.heads), ylim=(max(1, problem.queries.total), 0))
    axes.set(title="Which rank computes each chunk", xlabel="query heads", ylabel="query rows")
    axes.locator_params(integer=True)


def _draw_traffic(axes: Any, sent: list[list[int]]) -> None:
    image = axes.imshow([[n / 1e6 for n in row] for row in sent], cmap="Blues", vmin=0)
    axes.figure.colorbar(image, label="MB")
    axes.set(title="What travels in forward", xlabel="to rank", ylabel="from rank")
    axes.locator_params(integer=True)
