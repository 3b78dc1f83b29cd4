"""Wan's VAE, with each frame split by rows.

The encoder and decoder are called once for each few frames of each tile and sample. Every call is
split and gathered by itself, so tiling and slicing work as they do in one process.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqweave.collectives import all_gather, halo_pad
from seqweave.integrations.common import Split
from seqweave.integrations.diffusers.dropout import WholeDropout, numbered_dropouts
from seqweave.integrations.diffusers.exchange import Exchange
from seqweave.integrations.diffusers.patching import Arguments, Patch, Watch
from seqweave.integrations.diffusers.plan import SelfAttention
from seqweave.integrations.randomness import noted_stream
from seqweave.plan.rows import shard_sizes
from seqweave.ranks.agreement import agree

_ROWS = -2
_ENTRIES = "encode", "decode", "tiled_encode", "tiled_decode"


def split_vae(vae: Any, split: Split) -> None:
    # The options tune the transformer. This attention has one head, too wide for most kernels.
    split = split.branch(kernel=None, chunks=1, wire_dtype=None)
    coders: list[_Rows] = []
    watch = Watch(vae, split, partial(_patch_layers, vae, coders))
    watch.refresh()
    for name in _ENTRIES:
        _Entry(vae, split, name, watch, coders)


def _patch_layers(vae: Any, coders: list["_Rows"], split: Split) -> None:
    # Servers drop the one that they do not use.
    coders[:] = [_Rows(vae, split, x) for x in (vae.encoder, vae.decoder) if x is not None]
    for number, name, module in numbered_dropouts(vae):
        if not name.startswith(("encoder.", "decoder.")):
            WholeDropout(vae, split, number, module)


class _Entry(Patch):
    """A method that users call, in which the ranks agree once for all frames and tiles."""

    def __init__(
        self, vae: nn.Module, split: Split, name: str, watch: Watch, coders: list["_Rows"]
    ) -> None:
        super().__init__(vae, split)
        self.coders = coders
        self.name, self.watch = f"{type(vae).__name__}.{name}", watch
        self.arguments = Arguments(getattr(type(vae), name))
        self.replace(vae, name, self.enter)

    def enter(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None:
            return self.original(*args, **kwargs)
        try:
            with (
                self.split.forward(self.name, self._inputs(args, kwargs), self.model),
                noted_stream(self.model, self.split.rank),
            ):
                return self.original(*args, **kwargs)
        finally:
            for rows in self.coders:
                rows.sizes = None

    @torch._disable_dynamo
    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        self.watch.refresh()
        return {
            **{key: x for key, x in vars(self.model).items() if key.startswith(("use_", "tile_"))},
            **self.arguments.named(args, kwargs),
        }


class _Rows(Patch):
    """Splits the input of the encoder or decoder, and follows every rank's rows through it."""

    def __init__(self, vae: nn.Module, split: Split, coder: nn.Module) -> None:
        super().__init__(vae, split)
        self.sizes: list[int] | None = None  # None between calls, and empty while frames are whole
        self.batches: list[int] = []  # every rank's samples, while frames are whole
        self.stride = 1  # Shards start at its multiples, so that they stay aligned when halved.
        for module in coder.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d) and module.kernel_size[_ROWS] > 1:
                _Convolution(self, module)
            elif type(module).__name__ == "WanAttentionBlock":
                _Attention(self, module)
            elif type(module).__name__ == "WanResample" and module.mode != "none":
                doubles = str(module.mode).startswith("up")
                self.stride *= 1 if doubles else 2
                # Convolutions see the rows after the upsampling, and before the downsampling.
                layer = module.get_submodule("resample.0" if doubles else "resample")
                split.add_hook(layer, partial(self.rescale, doubles))
        split.add_pre_hook(coder, self.shard)
        split.add_hook(coder, self.gather)

    def shard(self, coder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.model is None:
            return None
        x, *rest = args
        # A tile at the edge can have fewer rows than there are ranks. Each then does all of it.
        if x.shape[_ROWS] < self.stride * self.split.size:
            # A rerun in backward has only shapes to tell this from even shards by. So the last rank
            # marks such a sliver, by doing it twice.
            copies = [1] * (self.split.size - 1) + [1 + torch.is_grad_enabled()]
            self.sizes, self.batches = [], [count * len(x) for count in copies]
            return (torch.cat([x] * copies[self.split.rank]), *rest), kwargs
        self.sizes = shard_sizes(x.shape[_ROWS], self.split.size, multiple_of=self.stride)
        return (x.split(self.sizes, _ROWS)[self.split.rank], *rest), kwargs

    def current(self, batch: int, rows: int) -> list[int]:
        """Every rank's rows at a layer that has `rows` here, or none if frames are whole."""
        return self._in_rerun(batch, rows) if self.sizes is None else self.sizes

    @torch._disable_dynamo
    def _in_rerun(self, batch: int, rows: int) -> list[int]:
        if torch._C._current_graph_task_id() < 0:  # not in backward, so a layer called by itself
            return []
        ranks = agree(self.split.group, "a checkpointed layer of the VAE", {}, (batch, rows))
        return [theirs for _, theirs in ranks] if ranks[0][0] == ranks[-1][0] else []

    def rescale(self, doubles: bool, *_: Any) -> None:
        if self.model is not None and self.sizes is not None:
            self.sizes = [size * 2 if doubles else size // 2 for size in self.sizes]

    def gather(self, coder: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if self.model is None or self.sizes is None:
            return output
        sizes, self.sizes = self.sizes, None
        if sizes:
            return all_gather(output, _ROWS, self.split.group, sizes=sizes, check=False)
        # Each rank has drawn its own dropout masks, so all take the first one's result.
        results = all_gather(output, 0, self.split.group, sizes=self.batches, check=False)
        return results[: self.batches[0]]


class _Convolution(Patch):
    """Reads the neighbours' rows where one process would, and zeros only at the frame's edge."""

    def __init__(self, rows: _Rows, conv: Any) -> None:
        assert rows.model is not None
        super().__init__(rows.model, rows.split)
        self.rows, self.conv = rows, conv
        self.halo = (0, 1) if conv.stride[_ROWS] == 2 else (1, 1)
        self.replace(conv, "_conv_forward", self.convolve)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if self.model is None:
            return self.original(x, weight, bias)
        conv = self.conv
        zeros = (0, 0) if conv.padding[_ROWS] else self.halo  # those that have been added already
        sizes = self.rows.current(len(x), x.shape[_ROWS] - sum(zeros))
        if not sizes:
            return self.original(x, weight, bias)
        x = x.narrow(_ROWS, zeros[0], sizes[self.split.rank])
        x = halo_pad(x, _ROWS, self.halo, self.split.group, sizes=sizes, check=False)
        padding = (*conv.padding[:_ROWS], 0, conv.padding[-1])
        convolve = F.conv2d if x.ndim == 4 else F.conv3d
        return convolve(x, weight, bias, conv.stride, padding, conv.dilation, conv.groups)


class _Attention(Patch):
    """Attention within each frame, of which a rank's rows are a run of tokens."""

    def __init__(self, rows: _Rows, block: nn.Module) -> None:
        assert rows.model is not None
        super().__init__(rows.model, rows.split)
        self.rows = rows
        self.replace(block, "forward", self.forward)

    def forward(self, x: Tensor) -> Any:
        if self.model is None or not (rows := self.rows.current(len(x), x.shape[_ROWS])):
            return self.original(x)
        sizes = [count * x.shape[-1] for count in rows]
        with Exchange(self.split, sizes, SelfAttention(), "WanAttentionBlock"):
            return self.original(x)
