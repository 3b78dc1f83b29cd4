"""Warnings that work is not split or not tiled."""

import warnings

from seqweave.torch_private import uncompiled


class Notices:
    """Each is given once for a model."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def on_sharded_tensors(self, what: str, reason: str) -> None:
        self._give(
            f"seqweave runs {what} on sharded tensors",
            f"{reason}. That is exact, but slower, and work that mixes tokens may run whole on "
            "every rank. See docs/transformers.md",
        )

    def untiled(self, what: str, reason: str) -> None:
        self._give(
            f"seqweave runs {what} on all of a rank's tokens at once",
            f"{reason}. That is exact, but takes more memory than tiles. See docs/memory.md",
        )

    def unsplit(self, what: str, reason: str) -> None:
        self._give(
            f"seqweave runs much of {what} whole on every rank",
            f"{reason}. Declare an attention kernel with sw.split_by_heads, or give a plan that "
            "cuts the tokens earlier. sw.report lists the gathers. See docs/splitting.md",
        )

    @uncompiled
    def _give(self, news: str, reason: str) -> None:
        if news not in self._given:
            self._given.add(news)
            warnings.warn(f"{news}, because {reason}", stacklevel=1)
