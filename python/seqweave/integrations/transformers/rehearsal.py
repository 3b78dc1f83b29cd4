"""Tries a model on a few tokens, for what splitting needs and no config tells.

Splitting is exact if, attention and scans aside, each token's output depends only on that token and
its position id. So both are replaced by functions that mix nothing. Then a NaN in one token must
reach no other, which holds in any dtype and finds even a branch whose weights are still zero. And
tokens given in reverse, with their position ids, must come out the same in reverse.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqweave.integrations.transformers.architecture import Refusal, refuse
from seqweave.integrations.transformers.layout import Layer
from seqweave.integrations.transformers.patch import Inputs
from seqweave.integrations.transformers.positions import NUMBERINGS, Numbering, from_zero
from seqweave.integrations.transformers.scans import Scan
from seqweave.integrations.transformers.stage import staged, undone
from seqweave.integrations.transformers.tokens import Attend
from seqweave.torch_private import uncompiled

_LENGTH = 8
_POISONED = 3
_MIXES = "it mixes tokens outside attention and the scans and convolutions that seqweave splits"

Finding = TypeVar("Finding")


class Traits(NamedTuple):
    """What a decoder's rehearsal shows."""

    numbering: Numbering | None  # what gives its default positions, if that is known
    layers: tuple[Layer, ...]


class Rehearsal(Generic[Finding]):
    """What `script(batch)` finds out about a model, in evaluation and in training."""

    def __init__(self, model: nn.Module, script: Callable[[int], Finding]) -> None:
        self._model, self._script = model, script
        self._parts: list[object] = []
        self._findings: dict[bool | tuple[bool, ...], Finding] = {}

    def update(self, batch: int, *others: object) -> None:
        """Rehearse, unless the model's modules and `others` are the ones already rehearsed.

        Both modes run now, so that hooks which are added later never see a rehearsal.
        """
        modules = list(self._model.modules())
        if self._parts == [*modules, *others]:
            return
        self._findings = {False: self._run((False,) * len(modules), batch)}
        with suppress(Refusal):  # The model may never be trained.
            self._findings[True] = self._run((True,) * len(modules), batch)
        self._parts = [*modules, *others]

    @uncompiled
    def finding(self, batch: int) -> Finding:
        """The script's answer for the mode that the model is in, or its refusal."""
        modes = tuple(module.training for module in self._model.modules())
        if any(modes) in self._findings:
            return self._findings[any(modes)]
        if modes not in self._findings:  # The part at fault may be frozen, or mended by now.
            self._findings[modes] = self._run(modes, batch)
        return self._findings[modes]

    def _run(self, modes: tuple[bool, ...], batch: int) -> Finding:
        try:
            with staged(self._model, modes):
                return self._script(batch)
        except (Refusal, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Refusal(
                f"seqweave cannot split {type(self._model).__name__}: it failed on {_LENGTH} "
                f"tokens with seqweave's attention and masks ({type(error).__name__}: {error})"
            ) from error


def rehearse_decoder(
    decoder: Any, run: Callable[[Inputs, Attend, Scan], ModelOutput], batch: int
) -> Traits:
    """Refuse a decoder that cannot be split."""
    layers: list[Layer] = []
    training = any(module.training for module in decoder.modules())
    when = "in training mode, " * training

    def trace(**inputs: Tensor | None) -> list[Tensor]:
        """The inputs of every attention and scan, then the output, each as [B, S, width]."""
        seen: list[Tensor] = []
        layers.clear()

        def attend(
            q: Tensor, k: Tensor, v: Tensor, window: Any, is_causal: bool, **_: object
        ) -> Tensor:
            seen.extend((q, k, v))
            left, right = window or (None, 0 if is_causal else None)
            low = None if left is None else -left
            layers.append(Layer(q.shape[2], k.shape[2], q.shape[3] + v.shape[3], low, right))
            return v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)

        def scan(recurrence: object, tokens: list[Tensor], **_: object) -> Tensor:
            seen.extend(tokens)
            return tokens[0].contiguous()

        with undone(decoder):
            output = run(inputs, attend, scan)["last_hidden_state"]
        if not seen and not training:
            refuse(decoder, "none of its layers uses transformers' AttentionInterface")
        if any(x.shape[:2] != (batch, _LENGTH) for x in (*seen, output)):
            refuse(decoder, f"{when}its layers do not keep one row for each token")
        return [x.flatten(2) for x in (*seen, output)]

    ids = _some_ids(decoder, batch)
    positions = torch.arange(_LENGTH, device=ids.device)[None]
    with decoder.get_input_embeddings().register_forward_hook(_poison_embedding):
        if any(map(_has_spread, trace(input_ids=ids, position_ids=positions))):
            refuse(decoder, when + _MIXES)

    real = (positions > 1).long().expand(batch, -1)
    given = {"input_ids": ids, "attention_mask": real, "position_ids": positions}
    forwards = trace(**given)
    backwards = trace(
        input_ids=ids.flip(1),
        position_ids=positions.flip(1),
        cu_seq_lens_q=torch.arange(batch + 1) * _LENGTH,  # or each token would be a document
    )
    if not _are_close(forwards, [x.flip(1) for x in backwards]):
        if training and not _are_identical(forwards, trace(**given)):
            # Draws that cannot be stilled, such as sampled experts, leave nothing to compare.
            with staged(decoder, [False for _ in decoder.modules()]):
                return rehearse_decoder(decoder, run, batch)
        refuse(
            decoder, f"{when}a token's output depends on its neighbours or index, not position_ids"
        )
    by_default = trace(**given | {"position_ids": None})

    def fits(numbering: Numbering) -> bool:
        if numbering is from_zero:
            return _are_close(forwards, by_default)
        return _are_close(trace(**given | {"position_ids": numbering(decoder, given)}), by_default)

    numbering = next(filter(fits, NUMBERINGS), None)
    return Traits(numbering, tuple(layers))


def rehearse_head(
    model: Any, decoder: nn.Module, run: Callable[[Inputs], ModelOutput], batch: int
) -> bool:
    """Refuse a head that mixes tokens. Tell whether its loss is a sum over `shift_labels`."""
    when = "in training mode, " * any(module.training for module in model.modules())
    ids = _some_ids(decoder, batch)
    inputs: Inputs = {"input_ids": ids}
    inputs["position_ids"] = torch.arange(_LENGTH, device=ids.device).expand(batch, -1)
    with decoder.register_forward_hook(_poison_last_hidden_state), undone(model):
        output = run(inputs)
    logits = output["logits"]
    if logits.shape[:2] != ids.shape or not logits[:, _POISONED].isnan().any():
        refuse(model, f"{when}its logits do not come, token for token, from its decoder's output")
    if _has_spread(logits):
        refuse(model, when + _MIXES)
    for name, value in output.items():
        if "loss" in name and isinstance(value, Tensor) and value.isnan().any():
            refuse(model, f"{when}its {name} needs no labels, and would cover one rank's tokens")

    targets, count = ids.flip(1), 3.0
    inputs |= {"labels": ids, "shift_labels": targets, "num_items_in_batch": count}
    if getattr(decoder.config, "output_router_logits", False):
        inputs["output_router_logits"] = False
    with undone(model):
        output = run(inputs)
    logits = output["logits"].float().flatten(0, 1)
    expected = F.cross_entropy(logits, targets.flatten().to(logits.device), reduction="sum")
    return torch.allclose(output["loss"].float() * count, expected, rtol=1e-5)


def _some_ids(decoder: Any, batch: int) -> Tensor:
    """Ordinary tokens: the special ones lie at either end of a vocabulary."""
    size = decoder.config.vocab_size
    device = next(decoder.get_input_embeddings().parameters()).device
    return (torch.arange(_LENGTH, device=device) + size // 2).remainder(size).repeat(batch, 1)


def _poisoned(states: Tensor) -> Tensor:
    return states.index_fill(1, torch.tensor([_POISONED], device=states.device), torch.nan)


def _poison_embedding(module: nn.Module, args: object, output: Tensor) -> Tensor:
    return _poisoned(output)


def _poison_last_hidden_state(module: nn.Module, args: object, output: ModelOutput) -> None:
    output["last_hidden_state"] = _poisoned(output["last_hidden_state"])


def _has_spread(states: Tensor) -> bool:
    return bool(states[:, :_POISONED].isnan().any() or states[:, _POISONED + 1 :].isnan().any())


def _are_identical(these: list[Tensor], those: list[Tensor]) -> bool:
    return len(these) == len(those) and all(map(torch.equal, these, those))


def _are_close(these: list[Tensor], those: list[Tensor]) -> bool:
    """By the median token, since rounding may send a few to other experts."""
    tolerance = max(torch.finfo(x.dtype).eps for x in these) ** 0.5
    return len(these) == len(those) and all(
        ((a.float() - b.float()).norm(dim=-1) - tolerance * a.float().norm(dim=-1)).median() <= 0
        for a, b in zip(these, those, strict=True)
    )
