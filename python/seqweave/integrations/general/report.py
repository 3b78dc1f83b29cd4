"""How much of a model's work is split: a report, and a warning where it is too little."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqweave.integrations.common import Split
from seqweave.integrations.installed import is_a, split_of, unwrap
from seqweave.integrations.notices import Notices
from seqweave.integrations.patching import Patch
from seqweave.sharded.meter import Meter, is_metering
from seqweave.torch_private import is_compiled, is_compiled_function, tree_leaves

MOST_WHOLE = 0.1  # of the work
LEAST_WORK = 1e9  # operations that run whole. Fewer take no time worth a warning.
GROWTH = 4  # of the inputs, after which they are counted again: a warm-up may be short
_LINES = 3, 10  # in a warning, and in a report


@dataclass(frozen=True, repr=False)
class Report:
    """Print it. Work is that of matrix products, convolutions and attention, without its mask."""

    ranks: int
    split: float
    whole: Mapping[str, float]  # by the model's line
    gathers: Mapping[tuple[str, str, tuple[int, ...]], int]  # by operator, line and shape

    @staticmethod
    def of(meter: Meter, ranks: int) -> "Report":
        by_work = sorted(meter.whole.items(), key=lambda item: -item[1])
        return Report(ranks, meter.split, dict(by_work), dict(meter.gathers))

    @property
    def total(self) -> float:
        return self.split + sum(self.whole.values())

    @property
    def share(self) -> float:
        """Of the work, that is split."""
        return self.split / self.total if self.total else 0.0

    @property
    def speed_up(self) -> float:
        """The most that this share allows."""
        return 1 / (1 - self.share + self.share / self.ranks)

    def heaviest(self, count: int) -> list[str]:
        return [f"{x / self.total:.1%} in {line}" for line, x in [*self.whole.items()][:count]]

    def __repr__(self) -> str:
        lines = [
            f"{self.share:.1%} of {self.total / 1e9:,.1f} GFLOP is split, which allows "
            f"{self.speed_up:.2f}x on {self.ranks} ranks",
            *(f"whole:  {line}" for line in self.heaviest(_LINES[1])),
        ]
        for (name, line, shape), count in self.gathers.items():
            lines.append(f"gather: {count} x {name} of {list(shape)} in {line}")
        return "\n".join(lines)


def report(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` without gradients or compiling, and say what was split.

    Every rank must call it. The result gives the `share` of the work that was split, the `speed_up`
    that this allows, the lines that ran `whole` on every rank, and the `gathers`.
    """
    if (split := split_of(model)) is None or not isinstance(model, nn.Module):
        raise ValueError("report takes an nn.Module that parallelize has split")
    if is_a(unwrap(model), "transformers", "PreTrainedModel"):
        raise ValueError(
            "report is for models on sharded tensors. A transformers model's layers run on a "
            "rank's own tokens, and seqweave warns where they do not"
        )
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), _metered(split) as meter:
        model(*args, **kwargs)
    return Report.of(meter, split.size)


@contextmanager
def _metered(split: Split) -> Iterator[Meter]:
    split.ranks.recipes.clear()  # They would repeat attention uncounted.
    with (meter := Meter()).counting():
        yield meter


def _minds_counting(module: nn.Module) -> bool:
    """It would compile twice, or leave a fast path that gives padding other outputs."""
    nests = isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor
    forward = module.forward
    has_graph = is_compiled(module) or any(
        map(is_compiled_function, (forward, Patch.beneath(forward)))
    )
    return has_graph or (nests and not module.training)


class Audit:
    """Counts a model's first forward, and warns."""

    def __init__(self, notices: Notices) -> None:
        self._notices, self._largest = notices, 0

    def is_due(self, model: nn.Module, inputs: Mapping[str, Any], split: Split) -> bool:
        size = sum(x.numel() for x in tree_leaves(inputs) if isinstance(x, Tensor))
        if size <= GROWTH * self._largest or split.size == 1 or is_metering():
            return False
        self._largest = size
        return not any(map(_minds_counting, model.modules()))

    @contextmanager
    def counting(self, model: nn.Module, split: Split) -> Iterator[None]:
        with _metered(split) as meter:
            yield
        found = Report.of(meter, split.size)
        if found.total - found.split > max(LEAST_WORK, MOST_WHOLE * found.total):
            self._notices.unsplit(
                type(model).__name__,
                f"{1 - found.share:.0%} of its work is not split, which allows "
                f"{found.speed_up:.1f}x on {split.size} ranks: "
                + ", ".join(found.heaviest(_LINES[0])),
            )
