"""Decides, at every forward, which of a decoder's code runs on plain rows."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from seqweave.integrations.common import Split
from seqweave.integrations.notices import Notices
from seqweave.integrations.transformers.architecture import Refusal, obstacle, refuse
from seqweave.integrations.transformers.border import Border
from seqweave.integrations.transformers.checkpointer import Checkpoints
from seqweave.integrations.transformers.fallback import Fallback
from seqweave.integrations.transformers.indexed import IndexedForward
from seqweave.integrations.transformers.masks import MaskMaker
from seqweave.integrations.transformers.mixers import MixerForward
from seqweave.integrations.transformers.origin import Origins, foreign_code, origins_of
from seqweave.integrations.transformers.private import IMPLEMENTATION
from seqweave.integrations.transformers.rehearsal import Rehearsal, Run, Traits, rehearse_decoder
from seqweave.integrations.transformers.rerouting import source_of
from seqweave.integrations.transformers.temperature import TunedForward
from seqweave.torch_private import uncompiled

LAYER_FORWARDS = TunedForward, IndexedForward, MixerForward


class Route:
    """Stock code keeps plain rows, inside a border. Where that fails, all of it falls back."""

    def __init__(
        self, decoder: Any, forward: object, run: Run, masks: MaskMaker, split: Split
    ) -> None:
        self._decoder, self._forward, self._run = decoder, forward, run
        self._masks, self._split = masks, split
        self.obstacle = obstacle(decoder)
        self.traits: Traits | None = None  # None after falling back
        self.reason = ""  # for the last fall back
        self.border, self.fallback, self.notices = Border(), Fallback(decoder, split), Notices()
        self._rehearsal = Rehearsal(decoder, self._rehearse)
        self._found, self._hooks_made = Origins([], {}, set(), set()), 0
        self._models = [x for x in decoder.modules() if isinstance(x, PreTrainedModel)]
        self.checkpoints = Checkpoints(split, self.notices)
        split.on_undo(self._clear)

    @uncompiled
    def look(self) -> dict[str, str]:
        """Finds the foreign code. Gives what the ranks must agree on, since it shapes exchanges."""
        if self.obstacle is not None:
            return {}
        self._found = origins_of(self._decoder, self._forward)
        self._hooks_made = RemovableHandle.next_id
        opened = set(self._found.foreign)
        if (self._found.hooked or self._found.watched) and self._rehearsal.is_of(self._found.parts):
            for traits in self._rehearsal.findings():
                opened |= self._opened(traits) - traits.foreign
        return {
            "added code, or hooks inside experts": self._names(opened),
            "the rehearsal": self._rehearsal.verdicts(),
        }

    @uncompiled
    def choose(self, batch: int, in_forward: bool = True) -> None:
        """After `look`."""
        try:
            traits = self._traits(batch, in_forward)
            self.fallback.stop()
            self._masks.is_stock = False
            self._draw(traits)
            self.traits = traits
        except Refusal as refusal:
            self._clear()
            self.traits, self._masks.is_stock, self.reason = None, True, refusal.reason
            self.fallback.start()
            self.notices.on_sharded_tensors(type(self._decoder).__name__, refusal.reason)

    def look_again(self, also: Callable[[], None] | None) -> None:
        """Within a forward, for hooks that foreign code has added."""
        if self._hooks_made != RemovableHandle.next_id and self.traits is not None:
            self.look()
            self._draw(self.traits)
            if also is not None:
                also()

    def _clear(self) -> None:
        self.border.clear()
        self.checkpoints.clear()

    def _traits(self, batch: int, in_forward: bool) -> Traits:
        decoder = self._decoder
        if reason := self.obstacle or self._obstacle_of_this_forward():
            refuse(decoder, reason)
        is_new = not self._rehearsal.is_of(self._found.parts)
        traits = self._rehearsal.finding(batch, self._found.parts)
        if is_new and in_forward and self._split.check:
            self._split.agree_on_inputs(type(decoder).__name__, self.look())
        if isinstance(traits, str):
            refuse(decoder, traits)
        return traits

    def _obstacle_of_this_forward(self) -> str | None:
        if self._decoder in self._found.foreign:
            return "its own forward is not the library's"
        if any(part.training and vars(part).get("layerdrop") for part in self._models):
            return "with layerdrop, ranks on streams of their own would skip different layers"
        name = getattr(self._decoder.config, IMPLEMENTATION)
        eager = getattr(source_of(self._decoder), "eager_attention_forward", None)
        attention = ALL_ATTENTION_FUNCTIONS.get(name, eager)
        if foreign_code(attention) or foreign_code(AttentionMaskInterface().get(name)):
            return f"its attention, {name!r}, is not the library's"
        return None

    def _rehearse(self, batch: int) -> Traits:
        self.fallback.stop()
        self._masks.is_stock = False
        return rehearse_decoder(self._decoder, self._run, self._found, batch)

    def _draw(self, traits: Traits) -> None:
        opened = self._opened(traits)
        unfit = {x for x in opened if x is self._decoder or any(k.fits(x) for k in LAYER_FORWARDS)}
        if unfit:
            refuse(self._decoder, f"added code or a hook reaches into {self._names(unfit)}")
        if callers := opened - traits.foreign:
            kinds = ", ".join(sorted({type(module).__name__ for module in callers}))
            reason = "a hook or added code in there is given rows that are not plainly the tokens"
            self.notices.on_sharded_tensors(kinds, reason)
        self.checkpoints.renew(traits.forms)
        self.border.draw(self._found, traits, opened)

    def _opened(self, traits: Traits) -> set[nn.Module]:
        """All ranks must reach a hook on a weight, which in an idle expert they would not."""
        return traits.forms.opened(traits.foreign, self._found.hooked | self._found.watched)

    def _names(self, modules: set[nn.Module]) -> str:
        named = self._decoder.named_modules() if modules else ()
        return ", ".join(name or "the decoder" for name, x in named if x in modules)
