"""CPU stand-ins with the signatures and conventions of FlashAttention 2 and 3 and SageAttention."""

import types

import torch


def _scores(q, k, scale, causal, left, right, boundaries=None):
    """The diagonal is aligned to the bottom right, and a window as long as the keys is dropped."""
    rows, keys = q.shape[1], k.shape[1]
    left, right = (-1 if side >= keys else side for side in (left, right))
    right = 0 if causal else right
    if max(left, right) >= 0:
        left, right = (keys if side < 0 else side for side in (left, right))
    distance = torch.arange(keys) - torch.arange(rows)[:, None] - (keys - rows)
    hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
    if boundaries is not None:
        document = torch.bucketize(torch.arange(rows), boundaries, right=True)
        hidden = hidden | (document[:, None] != document)
    scores = torch.einsum("bihd,bjhd->bhij", q, _repeat(k, q)) * scale
    return scores.masked_fill(hidden, -torch.inf)


def _repeat(x, q):
    return x.repeat_interleave(q.shape[2] // x.shape[2], dim=2)


def _boundaries(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    assert q.dim() == 3 and cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q is cu_seqlens_k
    assert (cu_seqlens_q[0], cu_seqlens_q[-1]) == (0, len(q))
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    return cu_seqlens_q


def _forward(q, k, v, *visibility, **packed):
    if packed:
        out, lse = _forward(q[None], k[None], v[None], *visibility, _boundaries(q, **packed))
        return out[0], lse[0]
    assert q.shape[3] == v.shape[3] and q.shape[3] % 8 == 0
    scores = _scores(q, k, *visibility)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), _repeat(v, q)), scores.logsumexp(-1)


def _backward(tensors, *visibility, **packed):
    if packed:
        return _backward([x[None] for x in tensors], *visibility, _boundaries(tensors[1], **packed))
    dout, *inputs, out, lse = tensors[:6]
    inputs = q, k, v = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        weights = (_scores(q, k, *visibility) - lse[..., None]).exp()
        gains = torch.einsum("bihd,bjhd->bhij", dout, _repeat(v, q))
        loss = (weights * (gains - torch.einsum("bihd,bihd->bhi", dout, out)[..., None])).sum()
    for target, grad in zip(tensors[6:], torch.autograd.grad(loss, inputs), strict=True):
        target.copy_(grad)


def _flash2_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, return_softmax, **packed,
):  # fmt: skip
    visibility = softmax_scale, causal, window_size_left, window_size_right
    return *_forward(q, k, v, *visibility, **packed), torch.empty(0), torch.zeros(2)


def _flash2_backward(
    *tensors, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
    alibi_slopes, deterministic, rng_state, **packed,
):  # fmt: skip
    _backward(tensors, softmax_scale, causal, window_size_left, window_size_right, **packed)


def _flash3_forward(
    q, k, v, *, softmax_scale, is_causal, window_size_left, window_size_right, num_splits, **packed
):  # fmt: skip
    visibility = softmax_scale, is_causal, window_size_left, window_size_right
    return *_forward(q, k, v, *visibility, **packed), torch.empty(0), torch.empty(0)


def _flash3_backward(
    *tensors, softmax_scale, is_causal, window_size_left, window_size_right, deterministic, **packed
):  # fmt: skip
    _backward(tensors, softmax_scale, is_causal, window_size_left, window_size_right, **packed)


def _sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
    assert tensor_layout == "NHD" and (not is_causal or q.shape[1] == k.shape[1])
    k -= k.mean(dim=1, keepdim=True)
    return _forward(q, k, v, sm_scale, is_causal, -1, -1)[0]


FLASH3_OPERATORS = types.SimpleNamespace(fwd=_flash3_forward, bwd=_flash3_backward)
MODULES = {
    "flash_attn.flash_attn_interface": types.SimpleNamespace(
        _flash_attn_forward=_flash2_forward,
        _flash_attn_backward=_flash2_backward,
        _flash_attn_varlen_forward=_flash2_forward,
        _flash_attn_varlen_backward=_flash2_backward,
    ),
    "sageattention": types.SimpleNamespace(sageattn=_sageattn),
}
