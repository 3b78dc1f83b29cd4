"""`parallelize` for transformers' language models.

    Head         labels, loss and logits_to_keep of a model with a language-model head
    LoneHead     that head without the decoder, so that the loss can run on tiles of tokens
    Decoder      whole inputs in, this rank's tokens through the embedding and the layers
    Route        which of the decoder's code runs on plain rows, by its origin and a rehearsal
    Border       the edges round foreign code, such as a hook, which is handed sharded tensors
    Checkpoints  the layers' checkpoints, with a TiledLayer inside each if the shard is long
    Fallback     the general route, for a model that cannot run on plain rows at all
    TokenLayout  which rank holds which tokens of one batch
    Packing      the tokens of a padded batch that run, as one packed sample
    Generate     generate(), with one random stream for the group, and unsplit if it uses a cache
    Tokens       what one forward's layers must know of the whole batch
    Mask         those Tokens, and which of them a query sees; it travels as the layers' mask

Whatever lies outside the head and the decoder, such as a vision tower or a classifier, runs
whole on every rank.
"""

from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from seqweave.integrations.common import Split
from seqweave.integrations.notices import Notices
from seqweave.integrations.transformers.architecture import (
    find_decoder,
    find_outer_models,
    find_stacks,
    has_language_head,
)
from seqweave.integrations.transformers.classifier import Classifier
from seqweave.integrations.transformers.decoder import Decoder, Outer
from seqweave.integrations.transformers.fallback import General
from seqweave.integrations.transformers.generation import Generate
from seqweave.integrations.transformers.head import Head, restore_head
from seqweave.integrations.transformers.patch import Whole
from seqweave.integrations.transformers.scores import TokenScores, token_scores
from seqweave.integrations.transformers.trainer import share_samples
from seqweave.integrations.transformers.trl_trainers import Backbone

__all__ = ["TokenScores", "install", "share_samples", "token_scores"]


def install(model: Any, split: Split) -> None:
    if (found := find_decoder(model)) is None:
        _fall_back(model, split)
        return
    outermost: Decoder | Head
    outermost = decoder = Decoder(found, split)
    for outer in find_outer_models(model, decoder.module):
        Outer(outer, decoder)
    if has_language_head(model):
        outermost = Head(model, decoder)
        Generate(model, split)
        if model.base_model is not model:
            Backbone(model, decoder, restore_head)
    elif model is not decoder.module:
        Classifier(model, decoder)
    if _can_run(model):  # Otherwise the first forward rehearses.
        outermost.rehearse()


def _fall_back(model: Any, split: Split) -> None:
    stacks = find_stacks(model)
    for stack in stacks:
        General(stack, split)
    if model not in stacks:
        Whole(model, split)
    if isinstance(model, GenerationMixin):
        Generate(model, split)
    Notices().on_sharded_tensors(type(model).__name__, "it is not one stack of layers for text")


def _can_run(model: nn.Module) -> bool:
    """Whether the weights are loaded, whole, and on the device that they will compute on."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return all(
        type(weight) is nn.Parameter and weight.numel() and weight.device.type == device.type
        for weight in model.parameters()
    )
