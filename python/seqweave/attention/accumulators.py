"""Put tiles' results together into slabs. A tile that fills its slab is taken with no copy."""

from typing import cast

import torch
from torch import Tensor

from seqweave.attention.coverage import Coverage
from seqweave.attention.exchange import Route
from seqweave.plan.tiles import Region
from seqweave.tensors import at_least_fp32
from seqweave_ops.packing import Tensors


def select(tensor: Tensor, region: Region) -> Tensor:
    """`region` of a [B, rows, heads, ...] slab."""
    return tensor if region.is_whole else tensor[:, region.rows, region.heads]


def _empty(route: Route, index: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    layout = route.slab
    heads = len(layout.blocks[0].kv_heads if index else layout.blocks[0].q_heads)
    shape = route.rows, layout.batch, heads, layout.widths[index]
    return torch.empty(shape, dtype=dtype, device=device).transpose(0, 1)


def _sum_dtype(dtype: torch.dtype, coverage: Coverage) -> torch.dtype:
    """A sum of two terms is taken in fp32 and rounded once, whatever holds it."""
    return at_least_fp32(dtype) if coverage.terms > 2 else dtype


class OutputSlab:
    """An outbound slab's output, [B, rows, h, Dv], and log-sum-exp, [B, rows, h]."""

    def __init__(
        self, route: Route, coverage: Coverage, device: torch.device, result: Tensor | None
    ) -> None:
        """A slab that stays on this rank is built in the call's `result`, if one is given."""
        self._route = route
        self._result = result if route.at_home else None
        self._device = device
        self._dtype = _sum_dtype(route.slab.dtype, coverage)
        self._coverage = coverage
        self._held: tuple[Tensor, Tensor | None] | None = None

    def add(self, region: Region, partial: bool, out: Tensor, lse: Tensor | None) -> None:
        if region.is_whole and self._coverage.terms == 1:
            self._held = out, lse
            return
        total, total_lse = self._contents()
        assert total_lse is not None
        total, total_lse = select(total, region), select(total_lse, region)
        if partial and id(region) not in self._coverage.first:
            assert lse is not None
            merged = total.to(lse.dtype)
            merged.lerp_(out.to(lse.dtype), torch.sigmoid(lse - total_lse).unsqueeze(-1))
            if merged is not total:
                total.copy_(merged)
            torch.logaddexp(total_lse, lse, out=total_lse)
        else:
            total.copy_(out)
            if lse is not None:
                total_lse.copy_(lse)

    def finish(self, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A sink is one more key, with the given logit and a value of zero."""
        out, lse = self._contents()
        if sinks is not None and lse is not None:
            # Finite, so that a row with neither keys nor a sink comes out as zeros.
            sinks, lse = sinks.to(lse.dtype), lse.clamp(min=torch.finfo(lse.dtype).min)
            out = out * torch.sigmoid(lse - sinks).unsqueeze(-1)
            lse = torch.logaddexp(lse, sinks)
        dtype = self._route.slab.dtype
        return out if out.dtype == dtype else out.to(dtype), lse

    def _contents(self) -> tuple[Tensor, Tensor | None]:
        if self._held is None:
            out = self._room() if self._coverage.is_filled else self._room().zero_()
            self._held = (
                out,
                out.new_full(out.shape[:3], -torch.inf, dtype=at_least_fp32(out.dtype)),
            )
        return self._held

    def _room(self) -> Tensor:
        if self._result is None or self._result.dtype != self._dtype:
            return _empty(self._route, 0, self._dtype, self._device)
        return cast(Tensor, self._route.home_views((self._result, None, None))[0])


class GradientSlab:
    """The gradients of an inbound slab's q, k and v, summed over the tiles that read it."""

    def __init__(self, route: Route, q: Coverage, kv: Coverage, device: torch.device) -> None:
        self._route = route
        self._coverages = q, kv, kv
        self._device = device
        self._sums: list[Tensor | None] = [None, None, None]

    def add(self, index: int, region: Region, grad: Tensor) -> None:
        if not self._route.slab.widths[index]:
            return
        total, coverage = self._sums[index], self._coverages[index]
        if region.is_whole and coverage.terms == 1:
            self._sums[index] = grad
            return
        if total is None:
            total = _empty(self._route, index, _sum_dtype(grad.dtype, coverage), self._device)
            self._sums[index] = total if coverage.is_filled else total.zero_()
        part = select(total, region)
        (part.copy_ if id(region) in coverage.first else part.add_)(grad)

    def finish(self) -> Tensors:
        layout = self._route.slab
        q, k, v = (
            _empty(self._route, index, layout.dtype, self._device).zero_()
            if total is None and extent
            else total
            for index, (total, extent) in enumerate(zip(self._sums, layout.extents, strict=True))
        )
        return q, k, v
