"""Which of a batch's padding can be left out, with no change to what anyone reads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from seqweave.attention.kernel_choice import named_kernel
from seqweave.integrations.common import Split
from seqweave.integrations.patching import package_of
from seqweave.integrations.transformers.architecture import find_mixers
from seqweave.integrations.transformers.indexed import IndexedForward
from seqweave.integrations.transformers.origin import Origins
from seqweave.integrations.transformers.packing import Packing
from seqweave.integrations.transformers.patch import Inputs
from seqweave.ranks.agreement import agree
from seqweave.torch_private import hook_tables, uncompiled

IGNORED = -100  # as a label

Read = Tensor | None  # the tokens whose outputs are read even if they are padding. None is all.


def shifted_labels(inputs: Inputs) -> Tensor:
    """What each token predicts."""
    targets = inputs.get("shift_labels")
    if targets is None:
        return F.pad(inputs["labels"][..., 1:], (0, 1), value=inputs.get("ignore_index", IGNORED))
    return targets


def has_labelled_padding(inputs: Inputs) -> bool:
    real, labels = _real_tokens(inputs), inputs.get("labels")
    if real is None or not isinstance(labels, Tensor) or labels.shape != real.shape:
        return False
    return bool((labels[~real] != IGNORED).any())


@uncompiled
def read_by_caller(inputs: Inputs) -> Read:
    """Who may take a loss of its own, in which a token predicts the next real one."""
    real = _real_tokens(inputs)
    return None if real is None else F.pad(real[:, 1:], (0, 1))


@uncompiled
def read_by_head(head: Origins, inputs: Inputs, targets: Tensor | None = None) -> Read:
    if (by_caller := read_by_caller(inputs)) is None or any(map(_goes_by_sample, head.parts)):
        return None
    if targets is None and any(inputs.get(x) is not None for x in ("labels", "shift_labels")):
        targets = shifted_labels(inputs)
    keep = inputs.get("logits_to_keep", 0)
    if targets is not None:
        fits = isinstance(keep, int) and keep == 0 and targets.shape == by_caller.shape
        return targets != inputs.get("ignore_index", IGNORED) if fits else None
    if not isinstance(keep, int) and not (isinstance(keep, Tensor) and keep.dim() == 1):
        return None
    kept = by_caller.new_zeros(by_caller.shape[1])
    kept[slice(-keep, None) if isinstance(keep, int) else keep.to(kept.device)] = True
    # `generate` asks for the last token, whatever it is.
    return kept & by_caller if isinstance(keep, int) and keep != 1 else kept


@uncompiled
def read_by_classifier(model: Any, head: Origins, inputs: Inputs) -> Read:
    """Only one forward is known to read just a few: the last that is not the padding token."""
    is_known = type(model).forward is GenericForSequenceClassification.forward
    if not is_known or head.foreign or head.hooked or (real := _real_tokens(inputs)) is None:
        return None
    ids, padding = inputs.get("input_ids"), model.config.get_text_config().pad_token_id
    indices = torch.arange(real.shape[1], device=real.device)
    if ids is None or padding is None:
        return indices == len(indices) - 1
    return indices == (indices * (ids != padding).to(real.device)).amax(1, keepdim=True)


def choose_packing(decoder: nn.Module, split: Split, inputs: Inputs, read: Read) -> Packing | None:
    """None if all tokens run. `read` may be None on some ranks only, but all get one answer."""
    real, kernel = _real_tokens(inputs), named_kernel(split.options["kernel"])
    takes_documents = kernel is None or "documents" in kernel.abilities
    if real is None or not split.skip_padding or not takes_documents or real.all():
        return None
    is_free = read is not None and not any(map(_goes_by_sample, decoder.modules()))
    # A hook that only watches may be on one rank.
    are_all_free = all(x for (x,) in agree(split.group, "padding", {}, [int(is_free)]))
    if read is None or not are_all_free:
        return None
    real = real.cpu()
    needed, has_indexer = real | read.cpu(), any(map(IndexedForward.fits, decoder.modules()))
    # Padding on the left runs through a recurrent state, and indexers count it.
    counts_padding = has_indexer or bool(find_mixers(decoder))
    if counts_padding or getattr(decoder, "pooler", None) is not None:
        needed[:, 0] = True
    packing = Packing.around(needed)
    if counts_padding and not packing.packed(real, 1).all():
        return None
    if has_indexer and packing.total**2 > real.numel() * packing.length:  # It scores all pairs.
        return None
    return packing if split.size <= packing.total < real.numel() else None


def _real_tokens(inputs: Inputs) -> Tensor | None:
    mask = inputs.get("attention_mask")
    given = (inputs.get(name) for name in ("input_ids", "inputs_embeds"))
    shapes = [x.shape[:2] for x in given if isinstance(x, Tensor)]
    return mask.bool() if isinstance(mask, Tensor) and [mask.shape] == shapes[:1] else None


def _goes_by_sample(part: object) -> bool:
    """PEFT's hooks choose an adapter for each."""
    hooks = hook_tables(part)[0].values() if isinstance(part, nn.Module) else ()
    return any(package_of(getattr(hook, "func", hook)) == "peft" for hook in hooks)
