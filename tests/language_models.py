"""Tiny transformers models, batches for them, and the comparison with one process."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import seqweave as sw
from seqweave.sharded import Sharded
from seqweave.sharded.tensor import local

TOLERANCE = 1e-4
VOCABULARY = 64
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # large enough for attention to be far from uniform
    "use_cache": False,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"num_attention_heads": 3, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0, **_MIXED},
    "gemma3_text": _MIXED,
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, **_EXPERTS},
    "gpt_oss": {**_MIXED, **_EXPERTS},  # sinks
}


def tiny_config(family, **changes):
    return transformers.AutoConfig.for_model(
        family, **copy.deepcopy(_SMALL | FAMILIES.get(family, {}) | changes)
    )


def tiny(family="llama", auto=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    return auto.from_config(tiny_config(family, **changes))


def pair(group, family="llama", **changes):
    """A parallelized model, and its twin for one process."""
    return sw.parallelize(tiny(family, **changes), group), tiny(family, **changes)


class Before(torch.nn.Module):
    """Changes a module's input, always or only in training mode."""

    def __init__(self, module, change, always=True):
        super().__init__()
        self.module, self.change, self.always = module, change, always

    def forward(self, x):
        return self.module(self.change(x) if self.always or self.training else x)


@contextmanager
def linear_inputs():
    """By weight, the rows that this rank gives each linear layer, and whether they are plain.

    A hook would be handed tensors that behave as the whole.
    """
    seen, linear = {}, F.linear

    def spy(x, weight, bias=None):
        is_plain = not isinstance(x, Sharded)
        seen.setdefault(weight, []).append((x if is_plain else local(x), is_plain))
        return linear(x, weight, bias)

    with mock.patch.object(F, "linear", spy):
        yield seen


def token_ids(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY - 1, (batch, length), generator=generator)


def labelled(batch, length, seed=0):
    ids = token_ids(batch, length, seed)
    return {"input_ids": ids, "labels": ids}


def padded(length=11):
    """One sample padded on the left and one on the right."""
    ids = token_ids(2, length)
    mask = torch.ones_like(ids)
    mask[0, :7] = mask[1, -3:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[0, 7] = -100  # Kernels differ in what they give for the padding that predicts it.
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(*samples):
    """Each sample is the lengths of its documents."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in sample]) for sample in samples])
    ids = token_ids(*positions.shape)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def assert_close(actual, expected, tolerance=TOLERANCE):
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale + 1e-7)


def assert_same_gradients(model, reference, tolerance=TOLERANCE):
    pairs = list(zip(model.parameters(), reference.parameters(), strict=True))
    assert any(theirs.grad is not None and theirs.grad.any() for _, theirs in pairs)
    for ours, theirs in pairs:
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            assert_close(whole, theirs.grad, tolerance)
    model.zero_grad()
    reference.zero_grad()


def assert_same_step(model, reference, group, inputs, reference_inputs=None, output="loss"):
    """Compare `output` and the averaged gradients of a weighted sum of it."""
    before = copy.deepcopy(inputs)
    ours, theirs = model(**inputs)[output], reference(**(reference_inputs or inputs))[output]
    assert_close(ours, theirs)
    weights = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(1))
    for result in ours, theirs:
        (result * weights).sum().backward()
    sw.average_grads(model, group)
    assert_same_gradients(model, reference)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)
