"""The DiffSynth drop-in's tests that do not need the diffsynth package."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqweave as sw
from dropin_cases import draw, leaf, same
from seqweave.dropin import _sequence_group
from seqweave.dropin import diffsynth as usp


def with_usp(group, check, *args):
    with mock.patch.object(_sequence_group, "_group", None):
        usp.initialize_usp("cpu")
        return check(group, *args)


def freqs_of(tokens, heads=1):
    return torch.exp(1j * draw(7, tokens, heads, 2))


def rotated(x, freqs, heads):
    pairs = torch.view_as_complex(x.unflatten(2, (heads, -1, 2)))
    return torch.view_as_real(pairs * freqs).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.num_heads = 3
        self.q, self.k, self.v, self.o = (nn.Linear(12, 12) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(12, eps=1e-3) for _ in range(2))
        for norm in self.norm_q, self.norm_k:
            nn.init.normal_(norm.weight)
        self.double()

    def forward(self, x, freqs):
        q, k = (rotated(x, freqs, 3) for x in (self.norm_q(self.q(x)), self.norm_k(self.k(x))))
        q, k, v = (x.unflatten(2, (3, 4)).transpose(1, 2) for x in (q, k, self.v(x)))
        return self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def cuts(group):
    return usp.get_current_chunk, lambda x: x.tensor_split(group.size(), 1)[group.rank()]


def attention(group, hooked):
    for tokens, heads in (1, 1), (5, 1), (7, 1), (9, 1), (1, 3), (7, 3):
        for cut in cuts(group):
            layer, whole_layer, freqs = SelfAttention(), SelfAttention(), freqs_of(tokens, heads)
            if hooked:
                for each in layer, whole_layer:
                    each.norm_k.register_forward_hook(lambda norm, args, output: 2 * output)
            x = leaf(draw(0, 2, tokens, 12))
            expected = whole_layer(x, freqs)
            expected.sin().sum().backward()
            output = usp.gather_all_chunks(usp.usp_attn_forward(layer, cut(x), freqs), tokens)
            same(output, expected)
            output.sin().sum().backward()
            sw.average_grads(layer, group)
            same([p.grad for p in layer.parameters()], [p.grad for p in whole_layer.parameters()])


@pytest.mark.parametrize(("size", "hooked"), [(1, False), (2, True), (4, False)])
def test_attention_ignores_padding_and_can_be_trained(ranks, size, hooked):
    ranks(size).run(with_usp, attention, hooked)


def rope(group):
    for tokens, heads in (2, 1), (5, 1), (8, 1), (9, 1), (5, 3):
        x, freqs = draw(0, 2, tokens, 12), freqs_of(tokens, heads)
        for cut in cuts(group):
            same(usp.rope_apply(cut(x), freqs, 3), cut(rotated(x, freqs, 3)))
            assert usp.rope_apply(cut(x).bfloat16(), freqs, 3).dtype == torch.bfloat16


def test_rope_on_padded_and_unpadded_shards(ranks):
    ranks(4).run(with_usp, rope)


def errors(group):
    rank, layer = group.rank(), SelfAttention()
    for call in (
        lambda x, freqs: usp.rope_apply(x, freqs, 3),
        lambda x, freqs: usp.usp_attn_forward(layer, x, freqs),
    ):
        for rows, tokens in (4, 6), (3 + rank, 6), (2, 6):
            with pytest.raises(ValueError, match="freqs has 6 positions"):
                call(draw(0, 1, rows, 12), freqs_of(tokens))
        with pytest.raises(ValueError, match="disagree on freqs"):
            call(draw(0, 1, 3, 12), freqs_of(5 + rank))
        with pytest.raises(ValueError, match="must be complex"):
            call(draw(0, 1, 3, 12), freqs_of(6).real)
    layer.k.weight.requires_grad_(rank == 0)
    with pytest.raises(ValueError, match=r"k\.weight needs a gradient"):
        usp.usp_attn_forward(layer, draw(0, 1, 3, 12), freqs_of(6))
    rope(group)


def test_bad_input_raises_on_every_rank(ranks):
    ranks(2).run(with_usp, errors)


def pairs(world):
    for size in 0, 3, 8:
        with pytest.raises(ValueError, match="does not divide"):
            usp.initialize_usp("cpu", size)
    with pytest.raises(ValueError, match="disagree on sp_size"):
        usp.initialize_usp("cpu", 4 if world.rank() else 2)
    usp.initialize_usp(torch.device("cpu"), 2)
    assert usp.is_evenly_divisible(6) and not usp.is_evenly_divisible(5)
    whole = draw(usp.get_data_parallel_rank(), 1, 6, 4, 2)
    heads = usp.all_to_all_4d(usp.get_current_chunk(whole), 2, 1)
    same(heads, usp.get_current_chunk(whole, -2))
    return (
        (usp.get_sequence_parallel_rank(), usp.get_sequence_parallel_world_size()),
        (usp.get_data_parallel_rank(), usp.get_data_parallel_world_size()),
        usp.get_sp_group().all_gather(torch.tensor([[world.rank()]]), dim=1).tolist(),
    )


def test_consecutive_ranks_form_the_groups(ranks):
    assert ranks(4).run(with_usp, pairs) == [
        ((0, 2), (0, 2), [[0, 1]]),
        ((1, 2), (0, 2), [[0, 1]]),
        ((0, 2), (1, 2), [[2, 3]]),
        ((1, 2), (1, 2), [[2, 3]]),
    ]


def test_initialize_usp_starts_the_process_group_from_the_environment(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("RANK", "11")
    cuda = mock.Mock(device_count=lambda: 8)
    monkeypatch.setattr(torch, "get_device_module", lambda device: cuda)
    # The real call would listen on every interface.
    with mock.patch("torch.distributed.init_process_group", side_effect=InterruptedError) as start:
        for device in "cpu", "cuda":
            with pytest.raises(InterruptedError):
                usp.initialize_usp(device)
    assert start.call_args_list == [mock.call("gloo"), mock.call("nccl")]
    cuda.set_device.assert_called_once_with(3)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.bfloat16])
def test_sinusoidal_embedding(dtype):
    embedding = usp.sinusoidal_embedding_1d(4, torch.tensor([0, 992], dtype=dtype))
    rows = [[f(a) for f in (math.cos, math.sin) for a in (t, t / 100)] for t in (0, 992)]
    expected = torch.tensor(rows, dtype=dtype if dtype.is_floating_point else torch.float32)
    torch.testing.assert_close(embedding, expected)


def test_pad_freqs():
    freqs = freqs_of(3)
    same(usp.pad_freqs(freqs, 5), torch.cat([freqs, torch.ones(2, 1, 2)]))
    same(usp.pad_freqs(freqs, 3), freqs)
    with pytest.raises(ValueError, match="cannot pad"):
        usp.pad_freqs(freqs, 2)
