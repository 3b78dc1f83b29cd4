"""Which of a batch's padding can be left out, with no change to what anyone reads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from seqweave.integrations.common import Split
from seqweave.integrations.patching import package_of
from seqweave.integrations.transformers.architecture import find_mixers
from seqweave.integrations.transformers.indexed import IndexedForward
from seqweave.integrations.transformers.packing import Packing
from seqweave.integrations.transformers.patch import Inputs, tokens_or_embeddings
from seqweave.ranks.agreement import agree
from seqweave.torch_private import hook_tables, is_compiled, is_compiled_function, uncompiled

IGNORED = -100  # as a label

Read = Tensor | bool  # the tokens whose outputs are read even if they are padding: some, or all


def shifted_labels(inputs: Inputs) -> Tensor:
    """What each token predicts."""
    targets = inputs.get("shift_labels")
    if targets is None:
        return F.pad(inputs["labels"][..., 1:], (0, 1), value=inputs.get("ignore_index", IGNORED))
    return targets


@uncompiled
def read_by_head(model: nn.Module, inputs: Inputs, targets: Tensor | None = None) -> Read:
    """Those that have a target, or the last one if `generate` may be asking."""
    if not _has_padding_mask(inputs) or _depends_on_samples(model):
        return True
    if targets is None and any(inputs.get(x) is not None for x in ("labels", "shift_labels")):
        targets = shifted_labels(inputs)
    keep = inputs.get("logits_to_keep", 0)
    if targets is None:
        return _last_token(inputs) if isinstance(keep, int) and keep == 1 else False
    keeps_all = isinstance(keep, int) and keep == 0
    if not keeps_all or targets.shape != inputs["attention_mask"].shape:
        return True
    return targets != inputs.get("ignore_index", IGNORED)


def read_by_classifier(kind: Any, config: Any, inputs: Inputs) -> Read:
    """By a model of that `kind` round the decoder. Only one is known to read just a few."""
    if kind.forward is not GenericForSequenceClassification.forward:
        return True
    ids = inputs.get("input_ids")
    if ids is None or config.pad_token_id is None:
        return _last_token(inputs)
    indices = torch.arange(ids.shape[1], device=ids.device)
    return indices == (indices * (ids != config.pad_token_id)).amax(1, keepdim=True)


def choose_packing(
    decoder: nn.Module, split: Split, inputs: Inputs, read: Read, is_free: bool
) -> Packing | None:
    """None if all tokens run. `read` and `is_free` are this rank's, and all ranks get one answer.

    is_free: whether the batch's shape is hidden from foreign code and from the compiler.
    """
    if not split.skip_padding or not _has_padding_mask(inputs):
        return None
    real = inputs["attention_mask"].bool().cpu()
    if real.all():
        return None
    is_free = is_free and read is not True and not _depends_on_samples(decoder)
    # A hook that only watches may be on one rank.
    if not all(free for (free,) in agree(split.group, "padding", {}, [int(is_free)])):
        return None
    needed = real | (read.cpu() if isinstance(read, Tensor) else read)
    # Padding on the left runs through a recurrent state, and indexers count it.
    counts_padding = bool(find_mixers(decoder)) or any(map(IndexedForward.fits, decoder.modules()))
    if counts_padding or getattr(decoder, "pooler", None) is not None:
        needed[:, 0] = True
    packing = Packing.around(needed)
    if counts_padding and not packing.packed(real, 1).all():
        return None
    return packing if split.size <= packing.total < real.numel() else None


def _has_padding_mask(inputs: Inputs) -> bool:
    mask = inputs.get("attention_mask")
    return isinstance(mask, Tensor) and mask.shape == tokens_or_embeddings(inputs).shape[:2]


def _last_token(inputs: Inputs) -> Tensor:
    length = tokens_or_embeddings(inputs).shape[1]
    return torch.arange(length, device="cpu") == length - 1


def _depends_on_samples(model: nn.Module) -> bool:
    """PEFT's hooks choose an adapter for each. Compiled layers have a graph for each packing."""
    for module in model.modules():
        hooks = (getattr(x, "func", x) for x in hook_tables(module)[0].values())
        if any(package_of(hook) == "peft" for hook in hooks):
            return True
        if is_compiled(module) or is_compiled_function(vars(module).get("forward")):
            return True
    return False
