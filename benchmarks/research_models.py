"""Small models in the manner of research code, which calls attention libraries itself.

Each takes a width and a count of tokens, and makes its own inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

HEADS, TEXT, FRAMES = 4, 12, 3


def _edges(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)


def _flash(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, k, v, rows, keys, len(q), len(k))


def _turned(x: Tensor) -> Tensor:
    """RoPE of [tokens, H, D], in complex numbers."""
    angles = torch.outer(torch.arange(len(x)), 0.7 ** torch.arange(x.shape[2] // 2))[:, None]
    pairs = torch.view_as_complex(x.reshape(*x.shape[:2], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(2)


class _Parts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def heads(self, x: Tensor, context: Tensor | None = None) -> list[Tensor]:
        context = x if context is None else context
        return [y.unflatten(-1, (HEADS, -1)) for y in (self.q(x), self.k(context), self.v(context))]

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended.reshape(x.shape))
        return x + self.mlp(self.norm(x))


class _Stack(nn.Module):
    def __init__(
        self, block: Callable[[int], nn.Module], width: int, tokens: int, batch: int
    ) -> None:
        super().__init__()
        self.width, self.tokens, self.batch = width, tokens, batch
        self.blocks = nn.ModuleList(block(width) for _ in range(3))

    def normal(self, *lengths: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(1)
        return [torch.randn(self.batch, n, self.width, generator=generator) for n in lengths]


class _WanBlock(_Parts):
    def forward(self, x: Tensor, lengths: list[int], text: Tensor) -> Tensor:
        q, k, v = self.heads(self.norm(x))
        q = torch.stack(
            [torch.cat([_turned(y[:n]), y[n:]]) for y, n in zip(q, lengths, strict=True)]
        )
        k = torch.cat([_turned(y[:n]) for y, n in zip(k, lengths, strict=True)])
        v = torch.cat([y[:n] for y, n in zip(v, lengths, strict=True)])
        rows = _edges([x.shape[1]] * len(x))
        x = x + _flash(q.flatten(0, 1), k, v, rows, _edges(lengths)).view(x.shape)
        q, k, v = (y.flatten(0, 1) for y in self.heads(x, text))
        return self.finish(x, _flash(q, k, v, rows, _edges([TEXT] * len(x))))


class Wan(_Stack):
    """Padded videos. Every row attends, but only to a video's own keys, and then to its text."""

    def __init__(self, width: int, tokens: int, batch: int = 1) -> None:
        super().__init__(_WanBlock, width, tokens, batch)

    def inputs(self) -> tuple[Any, ...]:
        x, text = self.normal(self.tokens, TEXT)
        return x, [self.tokens - 3 - 4 * n for n in range(self.batch)], text

    def forward(self, x: Tensor, lengths: list[int], text: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, lengths, text)
        return x


class _JointBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.text = _Parts(width), _Parts(width)

    def forward(self, image: Tensor, text: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self.image.heads(image), self.text.heads(text), strict=True)
        q, k, v = (torch.cat(pair, 1).flatten(0, 1) for pair in pairs)
        out = _flash(q, k, v, edges, edges).view(len(image), -1, image.shape[2])
        return self.image.finish(image, out[:, :-TEXT]), self.text.finish(text, out[:, -TEXT:])


class Hunyuan(_Stack):
    """A video with its text is one document, and the text's padding another."""

    def __init__(self, width: int, tokens: int, batch: int = 1) -> None:
        super().__init__(_JointBlock, width, tokens, batch)

    def inputs(self) -> tuple[Any, ...]:
        lengths = [x for n in range(self.batch) for x in (self.tokens + 5 + n, TEXT - 5 - n)]
        return *self.normal(self.tokens, TEXT), _edges(lengths)

    def forward(self, image: Tensor, text: Tensor, edges: Tensor) -> Tensor:
        for block in self.blocks:
            image, text = block(image, text, edges)
        return image


class _FrameBlock(_Parts):
    def forward(self, x: Tensor, scales: Tensor, mask: Any, attend: Any) -> Tensor:
        def by_frame(y: Tensor) -> Tensor:
            return (y.unflatten(1, (FRAMES, -1)) * (1 + scales[:, :, None])).flatten(1, 2)

        padding = x.new_zeros(len(x), mask.shape[-1] - x.shape[1], HEADS, x.shape[2] // HEADS)
        q, k, v = (torch.cat([y, padding], 1).transpose(1, 2) for y in self.heads(by_frame(x)))
        out = attend(q, k, v, block_mask=mask)[:, :, : x.shape[1]].transpose(1, 2)
        return self.finish(x, by_frame(out.flatten(2)))


class SelfForcing(_Stack):
    """Each frame has its own modulation, and sees itself and the earlier ones."""

    def __init__(self, width: int, tokens: int, batch: int = 1) -> None:
        super().__init__(_FrameBlock, width, tokens // FRAMES * FRAMES, batch)
        self.attend = flex_attention
        self.mask: Any = None  # made in the first forward, as the published model's is

    def inputs(self) -> tuple[Any, ...]:
        return tuple(self.normal(self.tokens, FRAMES))

    def forward(self, x: Tensor, scales: Tensor) -> Tensor:
        length, size = -(-self.tokens // 128) * 128, self.tokens // FRAMES
        ends = (torch.arange(length) // size + 1) * size

        def sees(sample: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return key < ends[row]

        if self.mask is None:
            self.mask = create_block_mask(sees, None, None, length, length, "cpu")
        for block in self.blocks:
            x = block(x, scales, self.mask, self.attend)
        return x


class _LlamaBlock(_Parts):
    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        q, k, v = (y.flatten(0, 1) for y in self.heads(self.norm(x)))
        out = varlen_attn(q, k, v, edges, edges, x.shape[1], x.shape[1], window_size=(-1, 0))
        return self.finish(x, out)


class Titan(_Stack):
    """Packed documents, layers in a ModuleDict, and a loss on its own logits."""

    def __init__(self, width: int, tokens: int, batch: int = 1) -> None:
        super().__init__(_LlamaBlock, width, tokens, batch)
        self.blocks = nn.ModuleDict({str(n): block for n, block in enumerate(self.blocks)})
        self.embedding, self.head = nn.Embedding(8 * width, width), nn.Linear(width, 8 * width)

    def inputs(self) -> tuple[Any, ...]:
        ids = torch.arange(self.batch * self.tokens).view(self.batch, -1) * 7 % (8 * self.width)
        lengths = [self.tokens // n for n in (8, 2, 16)]
        return ids, _edges([*lengths, self.tokens - sum(lengths)] * self.batch)

    def forward(self, ids: Tensor, edges: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks.values():
            x = block(x, edges)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.roll(-1, 1).flatten())


MODELS: dict[str, Any] = {
    "Wan 2.1": Wan,
    "HunyuanVideo": Hunyuan,
    "Self-Forcing": SelfForcing,
    "torchtitan": Titan,
}
