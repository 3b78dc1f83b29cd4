"""CPU stand-ins with the signatures and conventions of FlashAttention and SageAttention."""

import types
from unittest import mock

import torch

from attention_cases import assert_matches, run_on_rank
from seqweave.attention.kernels import libraries
from seqweave.torch_private import with_autograd


def _scores(q, k, scale, softcap, causal, left, right, pieces=None):
    """The diagonal is aligned to the bottom right, and a window as long as the keys is dropped."""
    row_edges, key_edges = pieces or (torch.tensor([0, x.shape[1]]) for x in (q, k))
    longest = int(key_edges.diff().max())
    left, right = (-1 if side >= longest else side for side in (left, right))
    right = 0 if causal else right
    if max(left, right) >= 0:
        left, right = (longest if side < 0 else side for side in (left, right))
    rows, keys = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
    of_row = torch.bucketize(rows, row_edges, right=True)
    of_key = torch.bucketize(keys, key_edges, right=True)
    distance = (keys - key_edges[of_key]) - (rows - row_edges[of_row])
    hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
    q, k = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k))
    scores = torch.einsum("bihd,bjhd->bhij", q, _repeat(k, q)) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    return scores.masked_fill(hidden | (of_row != of_key), -torch.inf)


def _repeat(x, q):
    return x.repeat_interleave(q.shape[2] // x.shape[2], dim=2)


def _pieces(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    assert len(cu_seqlens_q) == len(cu_seqlens_k)
    assert max_seqlen_q > 1, "the route for decoding ignores cu_seqlens_q"
    for x, edges, longest in (q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k):
        assert x.dim() == 3 and edges.dtype == torch.int32 and (edges[0], edges[-1]) == (0, len(x))
        assert 0 <= edges.diff().min() <= edges.diff().max() <= longest
    return cu_seqlens_q, cu_seqlens_k


def _forward(q, k, v, *visibility, **packed):
    if packed:
        out, lse = _forward(q[None], k[None], v[None], *visibility, _pieces(q, k, **packed))
        return out[0], lse[0]
    assert q.shape[3] == v.shape[3] and q.shape[3] % 8 == 0
    scores = _scores(q, k, *visibility)
    lse = scores.logsumexp(-1)
    blind = lse == -torch.inf
    weights = scores.softmax(-1).masked_fill(blind[..., None], 0).to(v.dtype)
    return torch.einsum("bhij,bjhd->bihd", weights, _repeat(v, q)), lse.masked_fill(
        blind, torch.inf
    )


def _backward(tensors, *visibility, **packed):
    if packed:
        return _backward([x[None] for x in tensors], *visibility, _pieces(*tensors[1:3], **packed))
    dout, *inputs, out, lse = (x.to(tensors[5].dtype) for x in tensors[:6])
    inputs = q, k, v = [x.detach().requires_grad_() for x in inputs]
    with with_autograd():
        weights = (_scores(q, k, *visibility) - lse[..., None]).exp()
        gains = torch.einsum("bihd,bjhd->bhij", dout, _repeat(v, q))
        loss = (weights * (gains - torch.einsum("bihd,bihd->bhi", dout, out)[..., None])).sum()
        grads = torch.autograd.grad(loss, inputs)
    for target, grad in zip(tensors[6:], grads, strict=True):
        target.copy_(grad)


def _flash2_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, return_softmax, **packed,
):  # fmt: skip
    visibility = softmax_scale, softcap, causal, window_size_left, window_size_right
    return *_forward(q, k, v, *visibility, **packed), torch.empty(0), torch.zeros(2)


def _flash2_backward(
    *tensors, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, deterministic, rng_state, **packed,
):  # fmt: skip
    visibility = softmax_scale, softcap, causal, window_size_left, window_size_right
    _backward(tensors, *visibility, **packed)


def _flash3_forward(
    q, k, v, *, softmax_scale, is_causal, window_size_left, window_size_right, num_splits,
    sm_margin, softcap, **packed,
):  # fmt: skip
    visibility = softmax_scale, softcap, is_causal, window_size_left, window_size_right
    return *_forward(q, k, v, *visibility, **packed), torch.empty(0), torch.empty(0)


def _flash3_backward(
    *tensors, softmax_scale, is_causal, window_size_left, window_size_right, deterministic,
    sm_margin, softcap, **packed,
):  # fmt: skip
    visibility = softmax_scale, softcap, is_causal, window_size_left, window_size_right
    _backward(tensors, *visibility, **packed)


def _open_as_none(*sides):
    assert all(side is None or side >= 0 for side in sides)
    return (-1 if side is None else side for side in sides)


def _flash4_forward(
    q, k, v, *, softmax_scale, causal, window_size_left, window_size_right, return_lse,
    softcap, **packed,
):  # fmt: skip
    window = _open_as_none(window_size_left, window_size_right)
    out, lse = _forward(q, k, v, softmax_scale, softcap, causal, *window, **packed)
    return out, lse if return_lse else None, None, None, None


def _flash4_backward(
    q, k, v, out, dout, lse, *, softmax_scale, causal, window_size_left, window_size_right,
    deterministic, softcap, **packed,
):  # fmt: skip
    window = _open_as_none(window_size_left, window_size_right)
    grads = tuple(map(torch.empty_like, (q, k, v)))
    _backward((dout, q, k, v, out, lse, *grads), softmax_scale, softcap, causal, *window, **packed)
    return grads


def _sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
    assert tensor_layout == "NHD" and (not is_causal or q.shape[1] == k.shape[1])
    k -= k.mean(dim=1, keepdim=True)
    return _forward(q, k, v, sm_scale, 0.0, is_causal, -1, -1)[0]


FLASH3_OPERATORS = types.SimpleNamespace(fwd=_flash3_forward, bwd=_flash3_backward)
MODULES = {
    "flash_attn.flash_attn_interface": types.SimpleNamespace(
        _flash_attn_forward=_flash2_forward,
        _flash_attn_backward=_flash2_backward,
        _flash_attn_varlen_forward=_flash2_forward,
        _flash_attn_varlen_backward=_flash2_backward,
    ),
    "flash_attn.cute.interface": types.SimpleNamespace(
        _flash_attn_fwd=_flash4_forward, _flash_attn_bwd=_flash4_backward
    ),
    "sageattention": types.SimpleNamespace(sageattn=_sageattn),
}


def with_stand_ins(group, cases, run=run_on_rank):
    with (
        mock.patch.object(libraries, "import_module", MODULES.get),
        mock.patch.object(torch.ops, "flash_attn_3", FLASH3_OPERATORS),
    ):
        return [run(group, case) for case in cases]


def check_with_stand_ins(pool, *cases, run=run_on_rank, tolerance=1e-9):
    for case, *results in zip(cases, *pool.run(with_stand_ins, cases, run), strict=True):
        assert_matches(case, results, tolerance)
