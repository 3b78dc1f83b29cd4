"""Checksums of tensors' bits that come out the same on any device, and for any strides."""

import torch
from torch import Tensor

_PIECE = 1 << 22  # words summed at a time, which bounds the temporaries
_WORD = 4  # bytes. Half as wide as the sum, or else two flipped signs would cancel.


def checksum(tensor: Tensor) -> Tensor:
    """One int64 on the tensor's device. An expanded dimension is read once."""
    rows = torch.atleast_2d(tensor.detach().resolve_conj().resolve_neg())
    if not rows.numel():
        return torch.zeros((), dtype=torch.int64, device=rows.device)
    if rows.shape[-1] < _WORD:  # The rows' sums would take more room than the tensor.
        rows = rows.reshape(1, -1)
    stored = rows[tuple(slice(None if stride else 1) for stride in rows.stride()[:-1])]
    return _row_sums(_scrambled(_row_sums(stored)).expand(rows.shape[:-1]).reshape(1, -1))[0]


def _row_sums(rows: Tensor) -> Tensor:
    """Each word times a scrambled odd weight, modulo 2^64, which no order of adding changes."""
    if rows.numel() > _PIECE and rows.shape[:-1].numel() > 1:
        dim = max(range(rows.dim() - 1), key=rows.size)
        step = max(1, rows.shape[dim] * _PIECE // rows.numel())
        return torch.cat([_row_sums(part) for part in rows.split(step, dim)], dim)
    total = None
    for piece in rows.split(_PIECE, -1):
        length = piece.shape[-1]
        padded = piece.new_zeros(*piece.shape[:-1], length + -length % _WORD)
        padded[..., :length] = piece
        words = padded.view(torch.int32)
        weights = _scrambled(torch.arange(1, words.shape[-1] + 1, device=words.device)) | 1
        sums = (words * weights).sum(-1)
        total = sums if total is None else _scrambled(total) + sums
    assert total is not None
    return total


def _scrambled(values: Tensor) -> Tensor:
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        values = values * multiplier
        values = values ^ values >> 29
    return values
