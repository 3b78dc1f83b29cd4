"""What stands in the place of attention masks. None of it is S x S."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.attention.options import compute_dtype
from seqweave.integrations.transformers.sight import Sight
from seqweave.integrations.transformers.tokens import Tokens
from seqweave.torch_private import may_vary

Block = tuple[int, int, int, int, bool]  # as sw.MaskBlock
Options = dict[str, Any]  # of sw.attention


class Outline(NamedTuple):
    """A mask that a multimodal model built round its decoder, for the whole sequence."""

    sight: Sight
    real: Tensor | None  # the attention_mask that it was built from


def outlines_in(mask: object) -> list[Outline]:
    """Those of a decoder's attention_mask, which may have one for each type of layer."""
    parts: list[Any] = list(mask.values()) if isinstance(mask, dict) else [mask]
    return parts if all(isinstance(part, Outline) for part in parts) else []


class Mask:
    """Goes to the layers as their attention mask, so a checkpointed layer reruns with its own."""

    def __init__(self, tokens: Tokens, sight: Sight) -> None:
        self.tokens, self.sight = tokens, sight
        self._key_mask = None if tokens.real is None else tokens.real[:, None, None, :]
        self._samples = [{}] if tokens.is_rehearsal else self._patterns()
        self._for_graphs = self._samples
        if (layout := tokens.layout) is not None:
            # One document and the plain order are spelled out, so that they need no other graph.
            common: Options = {"sizes": layout.sizes, "order": layout.pieces}
            if tokens.batch == 1:
                common["cu_seqlens"] = 0, tokens.length
            self._samples = [common | x for x in self._samples]
            self._for_graphs = list(map(_as_data, self._samples))

    def _patterns(self) -> list[Options]:
        """Each sample's, or one for all."""
        tokens, sight = self.tokens, self.sight
        boundaries = tokens.chunks(sight.chunk) if sight.chunk else tokens.boundaries
        spans = [[]] * tokens.batch if sight.spans is None else tokens.spans(sight.spans).tolist()
        blocks = [tuple(_blocks(numbers)) for numbers in spans]
        if boundaries is None and len(set(blocks)) <= 1:
            return [self._with_spans(blocks[0]) if any(blocks) else {}]
        return [
            ({"cu_seqlens": edges} if edges else {}) | (self._with_spans(own) if own else {})
            for edges, own in zip(boundaries or [None] * tokens.batch, blocks, strict=True)
        ]

    def _with_spans(self, blocks: tuple[Block, ...]) -> Options:
        left, length = self.sight.left, self.tokens.length
        reach = self.sight.outreached
        if reach is not None and any(stop - start - 1 > reach for start, _, _, stop, _ in blocks):
            rule = "a span that sees both ways and is longer than the sliding window"
            self.sight = self.sight._replace(unknown=(rule,))
        return {
            "is_causal": False,
            "window": None if left is None else (left, None),
            "blocks": ((0, length, 0, length, True), *blocks),
        }

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
        """Attention of this rank's [B, s, H, D] to what its tokens may see."""
        left, right = self.sight.left, self.sight.right
        has_window = left is not None or bool(right)
        options |= {"is_causal": right == 0, "window": (left, right) if has_window else None}
        mask = None if self._key_mask is None else self._key_mask.to(q.device)
        is_plain = mask is None and not options.get("dropout_p")
        if self.tokens.kernel and is_plain and compute_dtype(q).itemsize == 2:
            options["kernel"] = self.tokens.kernel
        patterns = self._for_graphs if torch.compiler.is_compiling() else self._samples
        if len(patterns) == 1:
            return self.tokens.attend(q, k, v, attn_mask=mask, **options | patterns[0])
        masks = [None] * len(q) if mask is None else mask.split(1)
        samples = zip(q.split(1), k.split(1), v.split(1), masks, patterns, strict=True)
        return torch.cat(
            [
                self.tokens.attend(*qkv, attn_mask=keys, **options | own)
                for *qkv, keys, own in samples
            ]
        )


def _as_data(options: Options) -> Options:
    """Integers would be constants of a graph, which then serves one batch."""
    on_host, order = partial(torch.tensor, device="cpu"), options["order"]
    listed = (name for name in ("cu_seqlens", "blocks") if name in options)
    return {
        **options,
        "sizes": on_host(options["sizes"]),
        "order": may_vary(on_host([order.lengths, order.owners]), 1),
        **{name: may_vary(on_host(options[name]), 0) for name in listed},
    }


def _blocks(numbers: list[int]) -> Iterator[Block]:
    """What one sample's spans add to a causal mask. A span may be in several runs."""
    runs: dict[int, list[tuple[int, int]]] = {}
    stop = 0
    for number, run in groupby(numbers):
        start, stop = stop, stop + len(list(run))
        if number >= 0:
            runs.setdefault(number, []).append((start, stop))
    for span in runs.values():
        for rows, keys in combinations_with_replacement(span, 2):
            yield (*rows, *keys, False)


class MaskMaker:
    """One decoder's. transformers' mask functions reach it through the config."""

    def __init__(self) -> None:
        self.reads_positions = False
        # These two are set during the decoder's forward, and read outside its checkpointed layers.
        self.tokens: Tokens | None = None
        self.given: Outline | None = None  # As in one process, it stands for every mask.
        self.is_stock = False  # whether the decoder runs on sharded tensors, with stock masks
        self.is_outside = False  # whether a model round the decoder is running

    def make(self, sight: Sight, real: Tensor | None) -> Mask | Outline:
        if self.tokens is None and self.is_outside:
            return Outline(sight, real)
        if self.tokens is None:
            raise RuntimeError("the layers of a parallelized model run only through its forward")
        self.reads_positions |= sight.reads_positions  # A gap in the rehearsal's shows it.
        if self.given is not None:
            sight = self.given.sight
        elif sight.spans is not None:
            sight = sight._replace(spans=None, unknown=("spans numbered from one rank's tokens",))
        return Mask(self.tokens, sight)
