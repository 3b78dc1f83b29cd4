"""FlashAttention's and SageAttention's functions, which ask no tensor subclass before they run."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqweave.attention.kernel_choice import installed_kernel
from seqweave.attention.kernels.base import Kernel
from seqweave.attention.kernels.libraries import SageAttention
from seqweave.compiling import between_graphs, in_graph, only_inlined
from seqweave.sharded.attention.documents import attend_batch, attend_documents
from seqweave.sharded.attention.log_sums import on_demand
from seqweave.sharded.fallback import on_whole_tensors
from seqweave.sharded.meter import on_own_rows
from seqweave.sharded.proxy import Proxy, Sharded

_FLASH = [
    f"flash_attn_{lengths}{packing}func"
    for lengths in ("", "varlen_")
    for packing in ("", "kvpacked_", "qkvpacked_")
]
_SAGE = ["sageattn", "sageattn_varlen"] + [
    f"sageattn_qk_int8_pv_{kind}"
    for kind in ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
]
LIBRARIES = {  # a module, its kernel, and its functions
    "flash_attn.flash_attn_interface": ("flash2", _FLASH),
    "flash_attn_interface": ("flash3", _FLASH),
    "flash_attn_3.flash_attn_interface": ("flash3", _FLASH),
    "flash_attn.cute.interface": ("flash4", _FLASH),
    "sageattention": ("sage", _SAGE),
}
# They tune a kernel, or repeat what the boundaries say.
_HINTS = {"deterministic", "num_splits", "pack_gqa", "sm_margin", "min_seqlen_k"}
_HINTS |= {"max_seqlen", "max_seqlen_q", "max_seqlen_k"}
_SAGES_OWN = {"quantization_backend", "qk_quant_gran", "pv_accum_dtype", "smooth_k", "smooth_v"}


class _Function(NamedTuple):
    original: Callable[..., Any]
    signature: inspect.Signature
    kernel: str


_FUNCTIONS: list[_Function] = []
_GIVES_PAIR: list[bool | None] = []  # of each: the output, and the log-sum-exp


@cache
def route_libraries() -> None:
    """All that are installed: one that only some ranks had imported would be split only there."""
    for module, (kernel, names) in LIBRARIES.items():
        with suppress(Exception):  # A build for another torch raises anything.
            library = import_module(module)
            for name in filter(vars(library).__contains__, names):
                _route(inspect.unwrap(getattr(library, name)), kernel)


def _route(function: Any, kernel: str) -> None:
    """The function itself changes, since models have imported it and stored it in many places."""
    if not isinstance(function, FunctionType) or function.__closure__:
        return
    if any(function is known.original for known in _FUNCTIONS):
        return
    signature = inspect.signature(function)
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    _FUNCTIONS.append(_Function(original, signature, kernel))
    # Releases of FlashAttention 3 without that argument differ, and only a call tells how.
    is_unknown = kernel == "flash3" and not {"qkv", "return_attn_probs"} & {*signature.parameters}
    _GIVES_PAIR.append(None if is_unknown else kernel == "flash4")
    function.__kwdefaults__ = {"_to": (_routed, original, len(_FUNCTIONS) - 1)}
    function.__code__, function.__defaults__ = _redirected.__code__, None
    vars(function)["__wrapped__"] = original


@only_inlined(with_callees=False)
def _redirected(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return _to[0](_to[1], _to[2], args, kwargs)


@only_inlined(with_callees=False)
def _routed(original: Any, number: int, args: Any, kwargs: Any) -> Any:
    if not any([isinstance(x, Proxy) for x in (*args, *kwargs.values())]):
        return original(*args, **kwargs)
    if _GIVES_PAIR[number] is None:
        _try_one_token(number, args, kwargs)
    out = _split(number, *args, **kwargs)
    return on_whole_tensors(original, args, kwargs) if out is None else out


@between_graphs
def _try_one_token(number: int, args: Any, kwargs: Any) -> None:
    function = _FUNCTIONS[number]
    given = function.signature.bind(*args, **kwargs).arguments
    q, trial = given["q"], dict[str, Any]()
    token = torch.zeros(*[1] * (q.ndim - 1), q.shape[-1], dtype=q.dtype, device=q.device)
    edges = torch.arange(2, dtype=torch.int32, device=q.device)
    values = {"q": token, "k": token, "v": token, "cu_seqlens": edges, "max_seqlen": 1}
    for name, parameter in function.signature.parameters.items():
        if parameter.default is parameter.empty:
            trial[name] = values.get(name.removesuffix("_q").removesuffix("_k"))
    with on_own_rows(0):
        _GIVES_PAIR[number] = isinstance(function.original(**trial), tuple)


@in_graph
def _split(number: int, *args: Any, **kwargs: Any) -> Any:
    """None if the call asks for more than `sw.attention` does."""
    function = _FUNCTIONS[number]
    parameters = function.signature.parameters
    given = {
        name: x
        for name, x in function.signature.bind(*args, **kwargs).arguments.items()
        if name not in _HINTS and (isinstance(x, Tensor) or x != parameters[name].default)
    }
    given.pop("kwargs", None)  # SageAttention ignores them.
    q, k, v = _unpacked(given)
    options = {
        "is_causal": given.pop("causal", given.pop("is_causal", False)),
        "window": given.pop("window_size", (None, None)),
        "scale": given.pop("softmax_scale", given.pop("sm_scale", None)),
        "dropout_p": given.pop("dropout_p", 0.0),
        "softcap": given.pop("softcap", None) or None,
        "kernel": _kernel(function, given),
    }
    both = given.pop("cu_seqlens", None)
    edges = given.pop("cu_seqlens_q", both), given.pop("cu_seqlens_k", both)
    is_heads_first = "tensor_layout" in parameters and given.pop("tensor_layout", None) is None
    is_packed = edges[0] is not None and edges[1] is not None
    is_usual = all(x.ndim == 4 - is_packed and x.dtype.itemsize > 1 for x in (q, k, v))
    if given or not is_usual or not any(isinstance(x, Sharded) for x in (q, k, v)):
        return None
    if is_heads_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = (
        attend_documents(q, k, v, *edges, **options)
        if is_packed
        else attend_batch(q, k, v, **options)
    )
    if out is NotImplemented:
        return None
    out = out.transpose(1, 2) if is_heads_first else out.contiguous()
    if not _GIVES_PAIR[number]:
        return out
    if function.kernel == "flash4" and not any(x.requires_grad for x in (q, k, v)):
        return out, None
    if not isinstance(out, Sharded):
        return None
    unsplit = partial(on_whole_tensors, function.original, args, kwargs)
    return out, on_demand(out[..., 0].mT.detach(), lambda: unsplit()[1])


def _unpacked(given: dict[str, Any]) -> tuple[Tensor, ...]:
    if "qkv" in given and "num_heads_q" not in given:
        return tuple(given.pop("qkv").unbind(-3))
    if "qkv" in given:
        qkv, heads = given.pop("qkv"), given.pop("num_heads_q")
        return tuple(qkv.split([heads, *[(qkv.shape[-2] - heads) // 2] * 2], -2))
    keys = given.pop("kv").unbind(-3) if "kv" in given else (given.pop("k"), given.pop("v"))
    return given.pop("q"), *keys


def _kernel(function: _Function, given: dict[str, Any]) -> Kernel | None:
    if function.kernel != "sage":
        return installed_kernel(function.kernel)
    name = function.original.__name__
    if name == "sageattn_varlen":  # The same kernel for one document; version 1 has no other.
        name = _SAGE[2] if hasattr(import_module("sageattention"), _SAGE[2]) else _SAGE[0]
    return _sage(name, tuple((key, given.pop(key)) for key in sorted(_SAGES_OWN & given.keys())))


@cache  # Compiled graphs hold only its id.
def _sage(function: str, keywords: tuple[tuple[str, Any], ...]) -> Kernel:
    return SageAttention(function, **dict(keywords))
