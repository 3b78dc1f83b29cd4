"""transformers' convolution and scan functions, each written as a split scan around itself."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seqweave import recurrent
from seqweave.integrations.transformers.rerouting import Calls, calls_among

# As sw.scan, with the group, layout and documents bound. The output is shaped as the first input.
Scan = Callable[[Callable[..., recurrent.Summary], list[Tensor]], Tensor]
Kernel = Callable[..., Any]


def _convolution(
    scan: Scan, kernel: Kernel, x: Tensor, weight: Tensor, *args: Any, **options: Any
) -> Tensor:
    def convolve(run: Tensor) -> Any:
        return kernel(run.mT, weight, *args, **options).mT

    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    return scan(partial(recurrent.convolution, convolve, reach), [x.mT]).mT


def _delta_rule(
    scan: Scan,
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    return scan(partial(recurrent.delta_rule, partial(kernel, **options)), [v, q, k, g, beta]), None


def _mamba2(
    scan: Scan,
    kernel: Kernel,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, inf),
    **options: Any,
) -> Tensor:
    steps = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    recurrence = partial(recurrent.mamba2, partial(kernel, **options), A)
    return _gated(scan(recurrence, [x, steps, B, C]), z)


def _mamba1(
    scan: Scan,
    kernel: Kernel,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **options: Any,
) -> Tensor:
    steps = _time_steps(dt.mT, delta_bias, delta_softplus)
    recurrence = partial(recurrent.mamba1, partial(kernel, **options), A)
    return _gated(scan(recurrence, [x.mT, steps, B.mT, C.mT]).mT, z)


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return F.softplus(dt) if softplus else dt


def _gated(out: Tensor, z: Tensor | None) -> Tensor:
    return out if z is None else out * F.silu(z)


SPLIT: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
}
# Layers reach some of those through these, which look after the cache.
_CALLERS = {
    "causal_conv1d_forward": "causal_conv1d_fn",
    "mamba2_scan_forward": "mamba2_chunk_scan",
    "mamba_scan_forward": "mamba_selective_scan",
}
# These do a whole layer in one kernel. When one gives None, the layer takes its unfused path.
FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")


_NAMES = frozenset({*SPLIT, *_CALLERS})


def calls_of(module: nn.Module) -> Calls | None:
    """Which of SPLIT it calls, if it is a recurrent or convolution layer of transformers."""
    calls = calls_among(module, _NAMES)
    return calls and calls._replace(
        functions=frozenset(_CALLERS.get(x, x) for x in calls.functions)
    )
