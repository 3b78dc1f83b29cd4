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
from seqweave.integrations.diffusers.exchange import Exchange
from seqweave.integrations.diffusers.patching import Arguments, Patch, Watch
from seqweave.integrations.diffusers.plan import SelfAttention
from seqweave.integrations.randomness import forked
from seqweave.plan.shards import shard_sizes

_ROWS = -2
_ENTRIES = "encode", "decode", "tiled_encode", "tiled_decode"


def split_vae(vae: Any, split: Split) -> None:
    # The options tune the transformer. This attention has one head, too wide for most kernels.
    split = split.branch(kernel=None, chunks=1, wire_dtype=None)
    watch = Watch(vae, split, partial(_patch_layers, vae))
    watch.refresh()
    for name in _ENTRIES:
        _Entry(vae, split, name, watch)


def _patch_layers(vae: Any, split: Split) -> None:
    for coder in vae.encoder, vae.decoder:
        if coder is not None:  # Servers drop the one that they do not use.
            _Rows(vae, split, coder)


class _Entry(Patch):
    """A method that users call, in which the ranks agree once for all frames and tiles."""

    def __init__(self, vae: nn.Module, split: Split, name: str, watch: Watch) -> None:
        super().__init__(vae, split)
        self.name, self.watch = f"{type(vae).__name__}.{name}", watch
        self.arguments = Arguments(getattr(type(vae), name))
        self.replace(vae, name, self.enter)

    def enter(self, *args: Any, **kwargs: Any) -> Any:
        if self.model is None:
            return self.original(*args, **kwargs)
        self._agree(args, kwargs)
        with forked(self.model, self.split.rank):
            return self.original(*args, **kwargs)

    @torch._disable_dynamo
    def _agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.watch.refresh()
        inputs = {
            **{key: x for key, x in vars(self.model).items() if key.startswith(("use_", "tile_"))},
            **self.arguments.named(args, kwargs),
        }
        self.split.agree_on_inputs(self.name, inputs, model=self.model)


class _Rows(Patch):
    """Splits the input of the encoder or decoder, and follows every rank's rows through it."""

    def __init__(self, vae: nn.Module, split: Split, coder: nn.Module) -> None:
        super().__init__(vae, split)
        self.sizes: list[int] | None = None  # None while frames are whole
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
            self.sizes = None
            return None
        self.sizes = shard_sizes(x.shape[_ROWS], self.split.size, multiple_of=self.stride)
        return (x.split(self.sizes, _ROWS)[self.split.rank], *rest), kwargs

    def rescale(self, doubles: bool, *_: Any) -> None:
        if self.model is not None and self.sizes is not None:
            self.sizes = [size * 2 if doubles else size // 2 for size in self.sizes]

    def gather(self, coder: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if self.model is None or self.sizes is None:
            return output
        sizes, self.sizes = self.sizes, None
        return all_gather(output, _ROWS, self.split.group, sizes=sizes, check=False)


class _Convolution(Patch):
    """Reads the neighbours' rows where one process would, and zeros only at the frame's edge."""

    def __init__(self, rows: _Rows, conv: Any) -> None:
        assert rows.model is not None
        super().__init__(rows.model, rows.split)
        self.rows, self.conv = rows, conv
        self.halo = (0, 1) if conv.stride[_ROWS] == 2 else (1, 1)
        self.replace(conv, "_conv_forward", self.convolve)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if self.model is None or self.rows.sizes is None:
            return self.original(x, weight, bias)
        conv, sizes = self.conv, self.rows.sizes
        if not conv.padding[_ROWS]:  # Then the zeros have been added already.
            x = x.narrow(_ROWS, self.halo[0], sizes[self.split.rank])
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
        if self.model is None or self.rows.sizes is None:
            return self.original(x)
        sizes = [rows * x.shape[-1] for rows in self.rows.sizes]
        with Exchange(self.split, sizes, SelfAttention(), "WanAttentionBlock"):
            return self.original(x)
