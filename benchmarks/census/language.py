"""The census of transformers' causal language models."""

import re
import warnings
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from torch.distributed import ProcessGroup
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.census.compare import Finding, compare
from benchmarks.census.language_sizes import VOCABULARY, build
from seqweave.integrations import row_tiles
from seqweave.integrations.transformers import head_tiles

MODEL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_TOKENS = 13  # No count of ranks divides it, and it is longer than any window.
_TILE_BYTES = 6 * 4 * VOCABULARY * 8  # On a CPU, three tokens of each sample.
_TILE_ROWS = 6  # of a layer: three tokens of each sample
_NOTICE = "seqweave runs"


def causal_model(group: ProcessGroup, model_type: str, checkpoints: bool = False) -> Finding:
    transformers.logging.set_verbosity_error()
    try:
        model = build(model_type)
        if checkpoints:
            _checkpoint(model)
        with torch.no_grad():
            _losses(model)
    except Exception as error:
        reason = " ".join(str(error).split())[:150]
        return Finding("not built", detail=f"{type(error).__name__}: {reason}")
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        mock.patch.object(head_tiles, "TILE_BYTES", _TILE_BYTES),
        mock.patch.object(row_tiles, "most_rows", lambda *_: _TILE_ROWS),
    ):
        finding = compare(model, _losses, group)
    notices = [text for x in said if (text := str(x.message)).startswith(_NOTICE)]
    if notices and finding.verdict in ("split", "exact"):
        return finding._replace(detail=notices[0].partition(". That is exact")[0])
    return finding


def _checkpoint(model: Any) -> None:
    """That takes training mode, whose random numbers no two runs would share."""
    model.activation_checkpointing_enable()
    for module in model.train().modules():
        for holder in module, getattr(module, "config", module):
            for name, value in vars(holder).items():
                if isinstance(value, float) and re.search("^p$|drop|jitter", name):
                    vars(holder)[name] = 0.0


def _losses(model: nn.Module) -> list[Any]:
    """Of a plain batch, and of one with a sample padded on each side."""
    ids = torch.randint(3, VOCABULARY - 1, (2, _TOKENS))
    real = torch.ones_like(ids)
    real[0, :3] = real[1, -4:] = 0
    # Kernels differ in what they give for padding, so it predicts nothing.
    labels = ids.masked_fill((real == 0) | (real.roll(1, 1) == 0), -100)
    plain = model(input_ids=ids, labels=ids, use_cache=False).loss
    padded = model(input_ids=ids, attention_mask=real, labels=labels, use_cache=False).loss
    return [torch.stack([plain, padded])]
