"""How each of a decoder's inputs divides among ranks."""

from torch import Tensor, nn

from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.layout import TokenLayout
from seqweave.integrations.transformers.patch import Inputs
from seqweave.torch_private import tree_leaves, uncompiled

# The dimension along which an input has one entry a token.
TOKEN_DIMS = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "attention_mask": 1,
    "token_type_ids": 1,
    "mm_token_type_ids": 1,
    "per_layer_inputs": 1,
    "visual_pos_masks": 1,
    "position_ids": -1,
}
# For some layers, a row for each of the batch's tokens that visual_pos_masks marks.
_DEEPSTACK = "deepstack_visual_embeds"
# These describe the whole batch's documents, so the layers must not take them for a shard's.
PACKING = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
FOR_THE_LOSS = {"labels", "shift_labels", "num_items_in_batch"}
_CHECKED_ELSEWHERE = {"attention_mask", "logits_to_keep", _DEEPSTACK, *PACKING, *FOR_THE_LOSS}


def check_inputs(decoder: nn.Module, inputs: Inputs, length: int) -> None:
    for name, value in inputs.items():
        if name in _CHECKED_ELSEWHERE or not any(isinstance(x, Tensor) for x in tree_leaves(value)):
            continue
        if name not in TOKEN_DIMS:
            refuse(decoder, f"it is not known how its input {name} divides among tokens")
        check_length(name, value, length)


def check_length(name: str, value: Tensor, length: int) -> None:
    if value.dim() < 2 or value.shape[TOKEN_DIMS[name]] != length:
        raise ValueError(f"{name} is {list(value.shape)}, but there are {length} tokens")


def own_inputs(inputs: Inputs, layout: TokenLayout) -> Inputs:
    own = {
        name: layout.own(inputs[name], dim)
        for name, dim in TOKEN_DIMS.items()
        if inputs.get(name) is not None
    }
    if inputs.get(_DEEPSTACK) is not None:
        rows = _own_rows(inputs["visual_pos_masks"], layout)
        return inputs | own | {_DEEPSTACK: [x[rows.to(x.device)] for x in inputs[_DEEPSTACK]]}
    return inputs | own


@uncompiled
def _own_rows(marked: Tensor, layout: TokenLayout) -> Tensor:
    rows = marked.flatten().cumsum(0).view(marked.shape) - 1
    return layout.own(rows, 1)[layout.own(marked, 1)]
