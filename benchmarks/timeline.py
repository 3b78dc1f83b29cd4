"""When the link and the processor were busy, as torch.profiler saw it on rank 0."""

from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch.autograd import DeviceType

from benchmarks import link
from benchmarks.cases import OURS, Case
from benchmarks.measure import best_compute, shape_link
from benchmarks.timing import Step, fresh_group, synchronize
from benchmarks.workload import Workload

Spans = dict[str, list[tuple[float, float]]]  # activity -> (start, length) in milliseconds
Traces = dict[str, dict[str, tuple[float, Spans]]]  # pass -> contender -> (length, spans)
_COLOURS = {"exchange": "#e8913a", "attention": "#3572b0", "pack and unpack": "#5aa469"}
_TITLES = {"serial": "serial exchange", OURS: OURS}


def _activity(name: str, on_gpu: bool) -> str | None:
    if name.startswith("ncclDevKernel" if on_gpu else "gloo:all_to_all"):
        return "exchange"
    if name.startswith(("seqweave::pack", "seqweave::unpack")):
        return "pack and unpack"
    if name.startswith(("seqweave::attend", "aten::_scaled_dot_product")):
        return "attention"
    if on_gpu and any(word in name.lower() for word in ("flash", "fmha", "sdpa")):
        return "attention"
    return None


def _trace(step: Step, group: dist.ProcessGroup, device: torch.device) -> tuple[float, Spans]:
    """One step's length, and its spans."""
    on_gpu = device.type == "cuda"
    with torch.profiler.profile() as profile:
        dist.barrier(group)
        synchronize(device)
        with torch.profiler.record_function("step"):
            step()
            synchronize(device)
    events = profile.events()
    whole = next(
        e.time_range for e in events if (e.name, e.device_type) == ("step", DeviceType.CPU)
    )
    spans: Spans = {activity: [] for activity in _COLOURS}
    for event in events:
        activity = _activity(event.name, on_gpu)
        nested = event.cpu_parent and _activity(event.cpu_parent.name, on_gpu) == activity
        if activity and not nested and (event.device_type == DeviceType.CUDA) == on_gpu:
            start = event.time_range.start - whole.start
            spans[activity].append((start / 1e3, event.time_range.elapsed_us() / 1e3))
    return whole.elapsed_us() / 1e3, spans


def record(group: dist.ProcessGroup, device: torch.device, case: Case, repeats: int) -> Traces:
    """For each pass, the median trace of the serial exchange and of ours."""
    traces: Traces = {}
    for direction in case.passes:
        work = Workload(case, direction, group.rank(), group.size(), device)
        rate = shape_link(work, *best_compute(work, group), group)
        with fresh_group() as fresh:
            steps = {
                "serial": work.step(work.serial(fresh), work.in_rank_order(work.shard, group)),
                OURS: work.step(work.own_contenders(fresh)[OURS]),
            }
            traces[direction] = {}
            for name, step in steps.items():
                step()
                runs = [_trace(step, group, device) for _ in range(repeats)]
                traces[direction][name] = sorted(runs, key=lambda run: run[0])[repeats // 2]
        if rate:
            link.set_rate(None, group)
    return traces


def draw(path: Path, title: str, traces: Traces) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(len(_TITLES), len(traces), sharex="col", sharey=True, squeeze=False)
    for column, (direction, contenders) in zip(panels.T, traces.items(), strict=True):
        for axes, (name, (length, spans)) in zip(column, contenders.items(), strict=True):
            for activity, colour in _COLOURS.items():
                lane = 1 if activity == "exchange" else 0
                edge = 0 if activity == "pack and unpack" else 0.6  # Thinner than an edge.
                bars = spans[activity]
                axes.broken_barh(bars, (lane - 0.4, 0.8), fc=colour, ec="white", linewidth=edge)
            axes.set_title(
                f"{_TITLES[name]}, {direction}: {length:,.0f} ms", fontsize=10, loc="left"
            )
            axes.set_yticks([0, 1], ["compute", "link"])
            axes.tick_params(left=False)
            axes.spines[["top", "right", "left"]].set_visible(False)
        column[-1].set_xlim(0, 1.01 * max(length for length, _ in contenders.values()))
        column[-1].set_xlabel("ms")
    legend = [Patch(color=colour, label=activity) for activity, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(title, fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
