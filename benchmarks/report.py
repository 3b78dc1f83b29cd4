"""Results as a table, a JSON file and a plot."""

import json
import os
import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks import peers, pipelines
from benchmarks.cases import OURS, UNTIMED, Result
from benchmarks.suites import Target
from seqweave.integrations.versions import TESTED
from seqweave_ops.backend import transport_name

RESULTS = Path(__file__).parent / "results"


def environment(ranks: int, on_gpus: bool) -> dict[str, Any]:
    """What a figure must be quoted with."""
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    cpus = (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name"))
    return {
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "ranks": ranks,
        "hardware": {
            "cpu": next(cpus, platform.machine()),
            "cores": os.cpu_count(),
            "gpu": torch.cuda.get_device_name() if on_gpus else None,
        },
        "backend": transport_name(),
        "versions": {
            "python": platform.python_version(),
            "torch": version("torch"),
            **{name: version(name) for name in TESTED if name in sys.modules},
            **peers.versions(),
        },
    }


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Dataclasses in `content` are written as objects."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, default=asdict) + "\n")


def table(result: Result) -> str:
    compute, wire = result.compute.median, result.ulysses_wire.median
    link = f"loopback limited to {result.rate / 1e6:,.0f} Mbit/s" if result.rate else "link as is"
    rows = result.contenders | {"compute alone": result.compute, "least wire alone": result.wire}
    rows |= {UNTIMED: result.untimed} if result.untimed else {}
    if result.least_bytes < result.ulysses_bytes:
        rows["Ulysses' wire alone"] = result.ulysses_wire
    rows |= {"both at once": result.both} if result.both else {}
    width = max(map(len, rows))
    lines = [
        str(result),
        f"  {link}, Ulysses' measured wire share {wire / (compute + wire):.2f}, "
        f"{len(result.wire.samples)} rounds",
        *([f"  auto chose {pipelines.label(result.pipeline)}"] if result.pipeline else []),
        f"  {'':{width}}{'ms':>10}{'spread':>8}{'x limit':>9}{'x compute':>11}{'bytes/Ulysses':>15}"
        + (f"{'peak MiB':>10}" if result.peak_bytes else ""),
    ]
    for name, timing in rows.items():
        line = f"  {name:{width}}{timing.median * 1e3:10.2f}{timing.spread:8.0%}"
        line += f"{timing.median / result.limit:9.2f}{timing.median / compute:11.2f}"
        moved = timing.wire_bytes
        line += f"{moved / result.ulysses_bytes:15.3f}" if moved else " " * 15
        if name in result.peak_bytes:
            line += f"{result.peak_bytes[name] / 2**20:10.1f}"
        lines.append(line.rstrip())
    if predicted := result.predicted:
        error = predicted / result.contenders[OURS].median - 1
        lines.append(f"  {'cost model':{width}}{predicted * 1e3:10.2f}, {error:+.0%} from {OURS}")
    lines += [f"  {name} cannot run: {reason}" for name, reason in result.absent.items()]
    return "\n".join(lines)


def verdict(target: Target) -> str:
    word = "met" if target.met else "MISSED"
    return f"{word:7}{target.value:6.3f}, at most {target.at_most:<5g} {target.name}"


def conclude(
    path: Path, ranks: int, on_gpus: bool, content: dict[str, Any], targets: Sequence[Target]
) -> None:
    """Print the verdicts, and save them with the results."""
    print(*map(verdict, targets), sep="\n")
    judged = [asdict(target) | {"met": target.met} for target in targets]
    write_json(path, environment(ranks, on_gpus) | content | {"targets": judged})
    print(f"wrote {path}")


def plot(path: Path, results: Sequence[Result]) -> None:
    """A row for each case and a column for each pass, in multiples of the limit."""
    columns = len(results[0].case.passes)
    rows = len(results) // columns
    height = 1.1 + 0.25 * max(len(result.contenders) for result in results)
    figure = Figure(figsize=(6 * columns, height * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False)
    for axes, result in zip(panels.flat, results, strict=True):
        names = list(result.contenders)
        colours = ["tab:blue" if name == OURS else "silver" for name in names]
        ratios = [result.over_limit(name) for name in names]
        errors = [result.over_limit(n) * result.contenders[n].spread / 2 for n in names]
        axes.bar_label(axes.barh(names, ratios, xerr=errors, color=colours), fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_title(str(result), fontsize=8)
        axes.set_xlabel("time over the limit")
    figure.savefig(path, dpi=120)
