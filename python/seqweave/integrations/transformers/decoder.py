"""Splits a text decoder: whole inputs go in, and its modules see this rank's tokens."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from seqweave.attention.api import attention
from seqweave.attention.kernel_choice import named_kernel
from seqweave.integrations.common import Split
from seqweave.integrations.patching import holding
from seqweave.integrations.randomness import drawing
from seqweave.integrations.transformers.architecture import (
    find_mixers,
    length_dependent_ropes,
    refuse,
)
from seqweave.integrations.transformers.bounds import Bound, check_bounds, embedding_bounds
from seqweave.integrations.transformers.indexed import IndexedForward, making_index_masks
from seqweave.integrations.transformers.inputs import (
    FOR_THE_LOSS,
    PACKING,
    check_inputs,
    check_length,
    own_inputs,
)
from seqweave.integrations.transformers.interfaces import ConfigView, OuterView
from seqweave.integrations.transformers.layout import TokenLayout, choose_layout
from seqweave.integrations.transformers.masks import Mask, MaskMaker, Outline, outlines_in
from seqweave.integrations.transformers.mixers import MixerForward, handing_down
from seqweave.integrations.transformers.packing import Boundaries, Packing
from seqweave.integrations.transformers.padding import Read, choose_packing, read_by_caller
from seqweave.integrations.transformers.patch import (
    Forward,
    Inputs,
    as_asked,
    refuse_cache,
    tokens_or_embeddings,
    unsplit,
)
from seqweave.integrations.transformers.route import Route
from seqweave.integrations.transformers.temperature import TunedForward
from seqweave.integrations.transformers.tokens import (
    Attend,
    Tokens,
    mixer_documents,
    read_batch,
    requested_kernel,
    splits_at_gaps,
)
from seqweave.integrations.transformers.views import View, current, seeing, sees_whole
from seqweave.randomness import next_seed, rank_stream
from seqweave.recurrent import scan
from seqweave.sharded import Sharded, cut_evenly, whole
from seqweave.sharded.tensor import placed
from seqweave.torch_private import tree_map, uncompiled


class HeadRequest(NamedTuple):
    """What a head, which has already compared the ranks' inputs, asks of the decoder."""

    keep_split: TokenLayout | None = None  # split like this, and leave the last hidden state so
    alone: bool = False  # rehearse, without the other ranks
    bounds: tuple[Bound, ...] = ()  # to check together with the decoder's own
    use_cache: bool | None = None  # as the head's caller gave it
    scope: ExitStack | None = None  # where to keep this rank's random stream, if the head needs it
    head_inputs: Inputs | None = None  # Mamba's head does not pass on those that mark documents
    as_sharded: bool = False  # give the last hidden state as a sharded tensor
    on_new_hooks: Callable[[], None] | None = None  # that are added within the forward
    read: Read = None  # by the head, if it has not chosen a layout itself


class Decoder(Forward):
    def __init__(self, module: Any, split: Split) -> None:
        super().__init__(module, split)
        self.request: HeadRequest | None = None
        self.read_by_caller: Callable[[Inputs], Read] = read_by_caller  # if that is not a `Head`
        self.masks = MaskMaker()
        # Gemma 4 would run its last layers on only the last of the tokens that it sees.
        self.trims_tokens = "logits_to_keep" in self.signature.parameters
        self.positions: Tensor | None = None  # the whole batch's, during a split forward
        self.route = Route(module, self.original, self._run_with, self.masks, split)
        kernel = named_kernel(split.options["kernel"])
        self._takes_masks = kernel is None or "mask" in kernel.abilities
        # Users read a model's config, so it is a view only during the forward. Layers keep theirs,
        # because checkpointing reruns them later.
        self._models = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
        if self.route.obstacle is not None:
            return
        for part in module.modules():
            if isinstance(vars(part).get("config"), PreTrainedConfig) and part not in self._models:
                split.set_attribute(part, "config", ConfigView(part.config, self.masks))
        for rope in length_dependent_ropes(module):
            _Rope(rope, self)

    def rehearse(self) -> None:
        self.route.look()
        self.route.choose(1, in_forward=False)

    @uncompiled
    def layout(self, inputs: Inputs, read: Read) -> TokenLayout:
        """For these inputs, which may be a head's."""
        length, traits = tokens_or_embeddings(inputs).shape[1], self.route.traits
        if traits is not None and isinstance(inputs.get("position_ids"), Tensor):
            check_length("position_ids", inputs["position_ids"], length)
        layers = () if traits is None else traits.layers
        choose = partial(choose_layout, self.split, self.module.config, layers)
        if traits is None or self.route.border or current.view is not None:
            read = None  # Foreign code sees the caller's shape.
        if (packing := choose_packing(self.module, self.split, inputs, read)) is None:
            return choose(length, lambda: self._read(inputs)[1])
        layout = choose(packing.total, lambda: packing.documents(self._read(inputs)[1]))
        return replace(layout, packing=packing)

    def call_unsplit(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        self.route.fallback.pause()
        return self.original(*args, **kwargs)

    def run(self, inputs: Inputs) -> Any:
        request = self.request
        if request is not None and not request.as_sharded:
            return self._run(inputs, request)
        # Foreign code in a head may have changed the inputs and the hooks.
        inputs = inputs if request is None else tree_map(whole, inputs)
        with self.split.forward(
            type(self.module).__name__, inputs | self.route.look(), self.module
        ):
            self.route.choose(len(tokens_or_embeddings(inputs)))
            return self._run(inputs, request or HeadRequest(read=self.read_by_caller(inputs)))

    @uncompiled
    def _run_fallback(self, inputs: Inputs, request: HeadRequest) -> Any:
        refuse_cache(inputs)
        given = {name: x for name, x in inputs.items() if name not in FOR_THE_LOSS}
        given |= {"return_dict": True}
        if "use_cache" in self.signature.parameters:
            given["use_cache"] = False
        if request.alone:
            with unsplit():
                return self.call_unsplit((), given)
        self._refuse_documents(inputs)
        if self.split.check:
            check_bounds([*request.bounds])
        output = self.route.fallback.run(self.original, given)
        if request.keep_split is not None:
            output["last_hidden_state"] = request.keep_split.own(output["last_hidden_state"], 1)
            if request.scope is not None:
                request.scope.enter_context(rank_stream(self.split.rank))
        elif request.as_sharded:
            states = output["last_hidden_state"]
            output["last_hidden_state"] = cut_evenly(states, 1, self.split.ranks)
        return as_asked(output, inputs, self.module)

    def _refuse_documents(self, inputs: Inputs) -> None:
        """Unless the model's own masks keep them apart, as a split on plain rows would."""
        is_marked = any(inputs.get(name) is not None for name in PACKING)
        goes_by_positions = self.masks.reads_positions and not find_mixers(self.module)
        if (is_marked or not goes_by_positions) and self._mixer_documents(inputs) is not None:
            refuse(
                self.module,
                f"it runs on sharded tensors, because {self.route.reason}, and there it would "
                "not keep packed documents apart. Pass them as padded samples",
            )

    def _run(self, inputs: Inputs, request: HeadRequest) -> Any:
        if self.masks.is_stock:
            return self._run_fallback(inputs, request)
        given = inputs.get("attention_mask")
        if outlines := outlines_in(given):
            inputs = inputs | {"attention_mask": outlines[0].real}
        run = partial(self._run_with, outlines=given if outlines else None)
        attend_alone, scan_alone = partial(attention, group=None), partial(scan, group=None)
        if request.alone:
            return run(inputs, attend_alone, scan_alone, rehearsed=torch.arange(1)[None])
        batch, length = self._check(inputs, request)
        layout = request.keep_split
        if layout is not None and layout.length != length:
            refuse(self.module, f"it was given {length} tokens for the {layout.length} passed")
        if layout is not None and layout.packing is not None:
            self._check_padding(inputs, layout.packing)
        # Models cannot reshape an empty shard, so every rank runs so short a sequence whole.
        if length < self.split.size:
            with seeing(View()):
                output = run(inputs, attend_alone, scan_alone)
            return as_asked(output, inputs, self.module)

        layout = layout or self.layout(inputs, request.read)
        check = self.split.ranks.has_lone_hooks  # One may ask for rows that no one is sending.
        split_scan = partial(
            scan, group=layout.group, sizes=layout.sizes, order=layout.order, check=check
        )
        with ExitStack() as scope:
            draws = request.scope is not None or drawing(self.module)[0]
            if self.route.border or current.view is not None:
                scope.enter_context(seeing(self._view(layout, batch, draws, request)))
            if draws:
                (request.scope or scope).enter_context(rank_stream(self.split.rank))
            output = run(inputs, self.split.attention, split_scan, layout)
        if check:
            self.split.agree_on_inputs("the end of the layers", {})
        for name, value in list(output.items()):
            stays_split = name == "last_hidden_state" and request.keep_split is not None
            if name == "last_hidden_state" and request.as_sharded:
                output[name] = self._sharded(value, layout)
            elif not stays_split and not (
                name == "pooler_output" and hasattr(self.module, "pooler")
            ):
                output[name] = self._gathered(name, value, batch, layout)
        return as_asked(output, inputs, self.module)

    @uncompiled
    def _view(self, layout: TokenLayout, batch: int, draws: bool, request: HeadRequest) -> View:
        look_again = partial(self.route.look_again, request.on_new_hooks)
        seed = next_seed() if draws else None
        return View(layout.cut(1, self.split.ranks), batch, seed, look_again)

    @uncompiled
    def _sharded(self, rows: Tensor, layout: TokenLayout) -> Tensor:
        return placed(rows, layout.cut(1, self.split.ranks))

    @uncompiled
    def _check(self, inputs: Inputs, request: HeadRequest) -> tuple[int, int]:
        """Refuse inputs that cannot be split. Give the batch size and the length."""
        refuse_cache(inputs)
        batch, length = tokens_or_embeddings(inputs).shape[:2]
        if inputs.get("output_attentions") or self.module.config.output_attentions:
            raise ValueError("output_attentions: a parallelized model never forms those weights")
        check_inputs(self.module, inputs, length)
        inputs = inputs | {"position_ids": self._positions(inputs)}
        if self.split.check:
            check_bounds([*embedding_bounds(self.module, inputs), *request.bounds])
        return batch, length

    @uncompiled
    def _check_padding(self, inputs: Inputs, packing: Packing) -> None:
        """A model round the decoder may have made a mask of its own from the caller's."""
        mask = inputs.get("attention_mask")
        if (
            not isinstance(mask, Tensor)
            or mask.shape != (len(packing.stretches), packing.length)
            or packing.packed(mask, 1).count_nonzero() != mask.count_nonzero()
        ):
            refuse(self.module, "it is not told of the caller's padding: pass skip_padding=False")

    @uncompiled
    def _positions(self, inputs: Inputs) -> Tensor:
        if inputs.get("position_ids") is not None:
            return inputs["position_ids"]
        numbering = self.route.traits and self.route.traits.numbering
        if not numbering:
            refuse(self.module, "it works out positions in a way of its own: pass position_ids")
        return numbering(self.module, inputs)

    @uncompiled  # It branches on the batch's values.
    def _read(
        self, inputs: Inputs, outlines: object = None
    ) -> tuple[Tensor | None, Boundaries | None]:
        use_cache = self.request.use_cache if self.request else inputs.get("use_cache")
        reads_positions = self.masks.reads_positions
        if outlines is not None:  # They were built before any cache.
            reads_positions = any(x.sight.reads_positions for x in outlines_in(outlines))
            use_cache = False
        at_gaps = reads_positions and splits_at_gaps(self.module, use_cache)
        return read_batch(inputs, self._takes_masks, at_gaps)

    @uncompiled
    def _mixer_documents(self, inputs: Inputs, packing: Packing | None = None) -> Boundaries | None:
        given = (self.request and self.request.head_inputs) or {}
        withheld = {x: given.get(x) for x in (*PACKING, "position_ids") if inputs.get(x) is None}
        documents = mixer_documents(inputs | withheld)
        return documents if packing is None else packing.documents(documents)

    def _run_with(
        self,
        inputs: Inputs,
        attend: Attend,
        scan: Callable[..., Tensor],
        layout: TokenLayout | None = None,
        outlines: Outline | dict[str, Outline] | None = None,
        rehearsed: Tensor | None = None,
    ) -> ModelOutput:
        """Run the module on this rank's tokens in `layout`, or on all of them.

        rehearsed: in a rehearsal, the positions of which these tokens are some.
        """
        batch, length = tokens_or_embeddings(inputs).shape[:2]
        as_given = inputs.get("attention_mask"), inputs.get("position_ids")
        real, boundaries = self._read(inputs, outlines)
        rehearses, group = rehearsed is not None, self.split.ranks
        is_open = not rehearses and self.split.options["kernel"] is None
        kernel = requested_kernel(self.module) if is_open else None
        tokens = Tokens(
            batch, length, real, boundaries, *as_given, attend, layout, rehearses, group, kernel
        ).packed()
        local = {name: x for name, x in inputs.items() if name not in PACKING}
        if self.trims_tokens:  # It leaves them all for the head if this is not a number.
            local["logits_to_keep"] = slice(None)
        with ExitStack() as stack:
            if layout is not None:
                positions = self._positions(inputs)
                local = own_inputs(local | {"position_ids": positions}, layout)
                stack.enter_context(holding(self, "positions", positions))
                self._adapt_ends(stack, layout)
            elif rehearsed is not None:
                stack.enter_context(holding(self, "positions", rehearsed))
            if isinstance(outlines, dict):
                local["attention_mask"] = {k: Mask(tokens, x.sight) for k, x in outlines.items()}
            else:
                stack.enter_context(holding(self.masks, "given", outlines))
            stack.enter_context(holding(self.masks, "tokens", tokens))
            stack.enter_context(holding(self.route.checkpoints, "tokens", tokens))
            for part in self._models:
                stack.enter_context(holding(part, "config", ConfigView(part.config, self.masks)))
            TunedForward.patch(self.module, self.split)
            if IndexedForward.patch(self.module, self.split):
                stack.enter_context(making_index_masks(self.module, tokens))
            if MixerForward.patch(self.module, self.split):
                packing = None if layout is None else layout.packing
                scan = partial(scan, cu_seqlens=self._mixer_documents(inputs, packing))
                local = stack.enter_context(handing_down(self.module, tokens, local, scan))
            return self.original(**local | {"use_cache": False, "return_dict": True})

    def _adapt_ends(self, stack: ExitStack, layout: TokenLayout) -> None:
        """For what comes before and after the layers."""
        embedding = self.module.get_input_embeddings()
        alpha = getattr(embedding, "neftune_noise_alpha", None)
        if alpha and not self.route.border.hands_whole_to(embedding):
            # NEFTune divides its noise by the root of the length that it sees.
            alpha = alpha * (layout.sizes[self.split.rank] / layout.length) ** 0.5
            stack.enter_context(holding(embedding, "neftune_noise_alpha", alpha))
        if (pooler := getattr(self.module, "pooler", None)) is not None:
            stack.enter_context(pooler.register_forward_pre_hook(partial(_pool_whole, layout)))

    def _gathered(self, name: str, value: Any, batch: int, layout: TokenLayout) -> Any:
        if isinstance(value, tuple | list):
            return tuple(x if x is None else self._gathered(name, x, batch, layout) for x in value)
        if isinstance(value, Sharded):  # It was captured beside foreign code.
            return whole(value)
        if name == "router_logits" and value.dim() == 2:  # whole, they give the auxiliary loss
            return layout.whole(value.unflatten(0, (layout.samples(batch), -1)), 1).flatten(0, 1)
        if name not in ("last_hidden_state", "hidden_states", "router_logits"):
            refuse(self.module, f"it is not known how its output {name} divides among tokens")
        return layout.whole(value, value.dim() - 2 if name == "hidden_states" else 1)


def _pool_whole(layout: TokenLayout, pooler: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    if len(args) != 1 or args[0].dim() != 3:
        refuse(pooler, "this pooler is given a rank's first token, not the hidden states")
    return whole(args[0]) if isinstance(args[0], Sharded) else layout.whole(args[0], 1)


class _Rope(Forward):
    """Shows a rotary embedding the batch's largest position, as one more token."""

    def __init__(self, module: Any, decoder: Decoder) -> None:
        super().__init__(module, decoder.split, decoder.module)
        self._decoder = decoder

    def run(self, inputs: Inputs) -> Any:
        own, every = inputs["position_ids"], self._decoder.positions
        if every is None or sees_whole():
            return self.original(**inputs)
        if every.dim() == 3:  # RoPE gets only the last three axes.
            every = every[-3:]
        largest = every.max().to(own).expand(*own.shape[:-1], 1)
        tables = self.original(**inputs | {"position_ids": torch.cat([own, largest], -1)})
        if isinstance(tables, Tensor):
            return tables[..., :-1, :]
        return tuple(table[..., :-1, :] for table in tables)


class Outer(Forward):
    """A multimodal model round the decoder, which may build the decoder's masks."""

    def __init__(self, module: Any, decoder: Decoder) -> None:
        super().__init__(module, decoder.split, decoder.module)
        self._decoder, self._masks = decoder, decoder.masks

    def call(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        if self._decoder.request is None:  # The masks depend on the route.
            self._decoder.rehearse()
        view = OuterView(self.module.config, self._masks)
        with holding(self.module, "config", view), holding(self._masks, "is_outside", True):
            return self.original(*args, **kwargs)
