"""Liger's fused loss: a `forward` that takes the place of the model's, and forms no logits."""

import inspect

from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqweave.collectives import all_reduce
from seqweave.integrations.patching import Patch
from seqweave.integrations.transformers.layout import TokenLayout
from seqweave.integrations.transformers.origin import package_of

SKIP_LOGITS = "skip_logits"  # the keyword that asks for the fused loss in evaluation too


def has_displaced_head(model: nn.Module) -> bool:
    """Whether the model's forward is Liger's, which never calls the one that it replaced."""
    first = inspect.unwrap(model.forward, stop=lambda x: isinstance(x, Patch))
    return package_of(getattr(first, "__func__", first)) == "liger_kernel"


def join_figures(output: ModelOutput, is_labelled: Tensor, layout: TokenLayout) -> None:
    """Make what it reports beside the loss the whole batch's. `is_labelled` is this rank's."""
    if (accuracy := output.get("token_accuracy")) is not None:
        count = is_labelled.sum().to(accuracy.device)
        hits = all_reduce(accuracy.nan_to_num() * count, layout.group, check=False)
        output["token_accuracy"] = hits / all_reduce(count, layout.group, check=False).clamp(min=1)
    if (tokens := output.get("predicted_tokens")) is not None:
        raised = tokens.view(is_labelled.shape) + 1  # It gives -1 for tokens with no label.
        output["predicted_tokens"] = layout.whole(raised, 1).flatten() - 1
