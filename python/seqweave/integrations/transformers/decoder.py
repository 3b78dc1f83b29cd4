"""Splits a text decoder: whole inputs go in, and its modules see this rank's tokens."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from seqweave.attention.api import attention
from seqweave.attention.kernel_choice import named_kernel
from seqweave.integrations.common import Split
from seqweave.integrations.randomness import drawing
from seqweave.integrations.transformers import rehearsal
from seqweave.integrations.transformers.architecture import length_dependent_ropes, refuse
from seqweave.integrations.transformers.bounds import Bound, check_bounds, embedding_bounds
from seqweave.integrations.transformers.interfaces import ConfigView
from seqweave.integrations.transformers.layout import Layout, choose_layout
from seqweave.integrations.transformers.mixers import handing_down, patch_mixers
from seqweave.integrations.transformers.patch import (
    Forward,
    Inputs,
    as_asked,
    holding,
    refuse_cache,
    tokens_or_embeddings,
)
from seqweave.integrations.transformers.tokens import (
    Attend,
    Boundaries,
    Tokens,
    mixer_documents,
    read_batch,
    splits_at_gaps,
)
from seqweave.randomness import rank_stream
from seqweave.recurrent import scan

# The dimension along which an input has one entry a token.
_TOKEN_DIMS = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "attention_mask": 1,
    "token_type_ids": 1,
    "per_layer_inputs": 1,
    "position_ids": -1,
}
# These describe the whole batch's documents, so the layers must not take them for a shard's.
_PACKING = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_FOR_THE_HEAD = {"labels", "shift_labels", "num_items_in_batch", "logits_to_keep"}
_CHECKED_ELSEWHERE = {"attention_mask", *_PACKING, *_FOR_THE_HEAD}


class Request(NamedTuple):
    """What a head, which has already compared the ranks' inputs, asks of the decoder."""

    keep_split: Layout | None = None  # split like this, and leave the last hidden state so
    alone: bool = False  # run without the other ranks
    bounds: tuple[Bound, ...] = ()  # to check together with the decoder's own
    use_cache: bool | None = None  # as the head's caller gave it
    scope: ExitStack | None = None  # where to keep this rank's random stream, if the head needs it
    head_inputs: Inputs | None = None  # Mamba's head does not pass on those that mark documents


class Decoder(Forward):
    def __init__(self, module: Any, split: Split) -> None:
        super().__init__(module, split)
        self.request: Request | None = None
        self.masks_read_positions = False
        # These two are set during a forward, and read only outside the checkpointed layers.
        self.tokens: Tokens | None = None
        self.positions: Tensor | None = None
        script = partial(rehearsal.rehearse_decoder, module, self._run_with)
        self._rehearsal = rehearsal.Rehearsal(module, script)
        kernel = named_kernel(split.options["kernel"])
        self._takes_masks = kernel is None or "mask" in kernel.abilities
        # Users read a model's config, so it is a view only during the forward. Layers keep theirs,
        # because checkpointing reruns them later.
        self._models = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
        for part in module.modules():
            if isinstance(vars(part).get("config"), PreTrainedConfig) and part not in self._models:
                split.set_attribute(part, "config", ConfigView(part.config, self))
        for rope in length_dependent_ropes(module):
            _Rope(rope, self)

    def rehearse(self, batch: int = 1) -> None:
        self._rehearsal.update(batch)

    @torch._disable_dynamo
    def layout(self, inputs: Inputs) -> Layout:
        """For these inputs, which may be a head's."""
        batch, length = tokens_or_embeddings(inputs).shape[:2]
        if isinstance(inputs.get("position_ids"), Tensor):
            _check_length("position_ids", inputs["position_ids"], length)
        layers = self._rehearsal.finding(batch).layers
        return choose_layout(
            self.split, self.module.config, layers, length, lambda: self._read(inputs)[1]
        )

    def run(self, inputs: Inputs) -> Any:
        if self.request is not None:
            return self._run(inputs, self.request)
        with self.split.forward(type(self.module).__name__, inputs, self.module):
            return self._run(inputs, Request())

    def _run(self, inputs: Inputs, request: Request) -> Any:
        batch, length = self._check(inputs, request)
        layout = request.keep_split
        if layout is not None and (passed := sum(layout.sizes)) != length:
            refuse(self.module, f"it was given {length} tokens for the {passed} passed")
        # Models cannot reshape an empty shard, so every rank runs so short a sequence whole.
        if request.alone or length < self.split.size:
            output = self._run_with(
                inputs, partial(attention, group=None), partial(scan, group=None)
            )
            return as_asked(output, inputs, self.module)

        layout = layout or self.layout(inputs)
        attend = partial(self.split.attention, sizes=layout.sizes, order=layout.order)
        split_scan = partial(
            scan, group=layout.group, sizes=layout.sizes, order=layout.order, check=False
        )
        with ExitStack() as scope:
            if request.scope is not None or drawing(self.module)[0]:
                (request.scope or scope).enter_context(rank_stream(self.split.rank))
            output = self._run_with(inputs, attend, split_scan, layout)
        for name, value in list(output.items()):
            if name != "last_hidden_state" or request.keep_split is None:
                output[name] = self._gathered(name, value, batch, layout)
        return as_asked(output, inputs, self.module)

    @torch._disable_dynamo
    def _check(self, inputs: Inputs, request: Request) -> tuple[int, int]:
        """Refuse inputs that cannot be split. Give the batch size and the length."""
        refuse_cache(inputs)
        batch, length = tokens_or_embeddings(inputs).shape[:2]
        self.rehearse(batch)
        counts_from_zero = self._rehearsal.finding(batch).counts_from_zero
        if inputs.get("output_attentions") or self.module.config.output_attentions:
            raise ValueError("output_attentions: a parallelized model never forms those weights")
        for name, value in inputs.items():
            if not isinstance(value, Tensor) or name in _CHECKED_ELSEWHERE:
                continue
            if name not in _TOKEN_DIMS:
                refuse(self.module, f"it is not known how its input {name} divides among tokens")
            _check_length(name, value, length)
        if inputs.get("position_ids") is None and not counts_from_zero:
            raise ValueError(
                f"{type(self.module).__name__} works out positions in a way of its own, "
                "which needs the whole sequence: pass position_ids"
            )
        if any(part.training and vars(part).get("layerdrop") for part in self._models):
            refuse(self.module, "with layerdrop, ranks would skip different layers. Set it to 0")
        if self.split.check:
            check_bounds([*embedding_bounds(self.module, inputs, length), *request.bounds])
        return batch, length

    @torch._disable_dynamo  # It branches on the batch's values.
    def _read(self, inputs: Inputs) -> tuple[Tensor | None, Boundaries | None]:
        use_cache = self.request.use_cache if self.request else inputs.get("use_cache")
        at_gaps = self.masks_read_positions and splits_at_gaps(self.module, use_cache)
        return read_batch(inputs, self._takes_masks, at_gaps)

    @torch._disable_dynamo
    def _mixer_documents(self, inputs: Inputs) -> Boundaries | None:
        given = (self.request and self.request.head_inputs) or {}
        withheld = {x: given.get(x) for x in (*_PACKING, "position_ids") if inputs.get(x) is None}
        return mixer_documents(inputs | withheld)

    def _run_with(
        self,
        inputs: Inputs,
        attend: Attend,
        scan: Callable[..., Tensor],
        layout: Layout | None = None,
    ) -> ModelOutput:
        """Run the module on this rank's tokens in `layout`, or on all of them."""
        given = tokens_or_embeddings(inputs)
        length = given.shape[1]
        tokens = Tokens(*self._read(inputs), attend)
        local = {name: x for name, x in inputs.items() if name not in _PACKING}
        positions = None
        if layout is not None:
            if local.get("position_ids") is None:
                local["position_ids"] = torch.arange(length, device=given.device)[None]
            positions = local["position_ids"]
            for name, dim in _TOKEN_DIMS.items():
                if local.get(name) is not None:
                    local[name] = layout.own(local[name], dim)
        with (
            holding(self, "tokens", tokens),
            holding(self, "positions", positions),
            ExitStack() as stack,
        ):
            for part in self._models:
                stack.enter_context(holding(part, "config", ConfigView(part.config, self)))
            embedding = self.module.get_input_embeddings()
            if layout is not None and (alpha := getattr(embedding, "neftune_noise_alpha", None)):
                # NEFTune divides its noise by the root of the length that it sees.
                alpha = alpha * (layout.sizes[self.split.rank] / length) ** 0.5
                stack.enter_context(holding(embedding, "neftune_noise_alpha", alpha))
            if patch_mixers(self.module, self.split):
                scan = partial(scan, cu_seqlens=self._mixer_documents(inputs))
                local = stack.enter_context(handing_down(self.module, local, scan))
            return self.__wrapped__(**local | {"use_cache": False, "return_dict": True})

    def _gathered(self, name: str, value: Any, batch: int, layout: Layout) -> Any:
        if isinstance(value, tuple | list):
            return tuple(x if x is None else self._gathered(name, x, batch, layout) for x in value)
        if name == "router_logits" and value.dim() == 2:  # whole, they give the auxiliary loss
            return layout.whole(value.unflatten(0, (batch, -1)), 1).flatten(0, 1)
        if name not in ("last_hidden_state", "hidden_states", "router_logits"):
            refuse(self.module, f"it is not known how its output {name} divides among tokens")
        return layout.whole(value, value.dim() - 2 if name == "hidden_states" else 1)


def _check_length(name: str, value: Tensor, length: int) -> None:
    if value.dim() < 2 or value.shape[_TOKEN_DIMS[name]] != length:
        raise ValueError(f"{name} is {list(value.shape)}, but there are {length} tokens")


class _Rope(Forward):
    """Shows a rotary embedding the batch's largest position, as one more token."""

    def __init__(self, module: Any, decoder: Decoder) -> None:
        super().__init__(module, decoder.split)
        self._decoder = decoder

    def run(self, inputs: Inputs) -> Any:
        own, whole = inputs["position_ids"], self._decoder.positions
        if whole is None:
            return self.__wrapped__(**inputs)
        if whole.dim() == 3:  # RoPE gets only the last three axes.
            whole = whole[-3:]
        largest = whole.max().to(own).expand(*own.shape[:-1], 1)
        tables = self.__wrapped__(**inputs | {"position_ids": torch.cat([own, largest], -1)})
        if isinstance(tables, Tensor):
            return tables[..., :-1, :]
        return tuple(table[..., :-1, :] for table in tables)
