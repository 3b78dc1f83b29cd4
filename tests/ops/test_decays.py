"""Mamba 1's passes beside its kernel: the Triton kernel and its twin against the plain sum."""

import pytest
import torch

from seqweave_ops import backend, decays


def against_the_plain_sum(_, device, shape):
    batch, channels, tokens, width = shape
    generator = torch.Generator().manual_seed(0)
    shapes = [(channels, width), *[(batch, n, tokens) for n in (channels, channels, width)]]
    terms = [torch.rand(x, generator=generator) for x in (*shapes, (batch, channels, width))]
    terms = [x.to(device).mT.contiguous().mT.requires_grad_() for x in (-terms[0], *terms[1:])]
    A, time, amount, mix, state = terms
    decay = (time[:, :, None].double() * A[..., None]).exp() * mix[:, None]
    for ours, theirs, weights in (
        (decays.written(A, time, amount, mix), (decay * amount[:, :, None]).sum(-1), state),
        (decays.read(A, time, mix, state), (decay * state[..., None]).sum(2), amount),
    ):
        used = [x for x in terms if x is not weights]
        found = [
            [x.float(), *torch.autograd.grad(x, used, weights.detach(), retain_graph=True)]
            for x in (ours, theirs)
        ]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    return backend.use_triton(A.device)


SHAPES = [(2, 33, 130, 3), (1, 1, 1, 16), (1, 64, 300, 2)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("setting", ["python", "triton"])
def test_on_the_cpu(ranks, setting, shape):
    (fused,) = ranks(1).run(against_the_plain_sum, "cpu", shape, backend=setting)
    assert fused == (setting == "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_on_a_gpu(shape):
    assert against_the_plain_sum(None, "cuda", shape)
