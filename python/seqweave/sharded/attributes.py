"""Rules for a proxy's attributes, and for what is done to the object and not to its values."""

from typing import Any

import torch
from torch import Tensor

from seqweave.sharded.aliases import as_array, has_aliases
from seqweave.sharded.fallback import natively, resizing
from seqweave.sharded.history import local
from seqweave.sharded.meter import place_in_model
from seqweave.sharded.names import attribute_name, words
from seqweave.sharded.proxy import Proxy, Sharded
from seqweave.sharded.recipes import discard
from seqweave.sharded.tensor import RULES, fitted, rule, whole
from seqweave.torch_private import DisableTorchFunctionSubclass

# What the proxy itself knows.
_OWN = words(
    "dtype device layout shape size numel nelement __len__ ndim dim ndimension itemsize nbytes "
    "element_size get_device stride is_contiguous storage_offset untyped_storage is_complex "
    "is_floating_point is_inference is_cpu is_cuda is_xpu is_mps is_meta is_mkldnn is_nested "
    "is_sparse is_sparse_csr is_quantized requires_grad requires_grad_ detach_ is_leaf grad_fn "
    "grad_dtype output_nr result_type names _version _base _is_view _backward_hooks __hash__ "
    "__dir__ is_same_size _is_zerotensor _has_symbolic_sizes_strides _cdata __delete__ dim_order"
)
PLAIN_METHODS = frozenset(
    getattr(Tensor, name) for name in words("size dim numel stride is_contiguous is_floating_point")
)


@rule(" ".join(_OWN))
def _of_proxy(func: Any, *args: Any, **kwargs: Any) -> Any:
    with DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@rule("is_conj is_neg is_pinned record_stream")
def _of_rows(func: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    return func(x.rows, *args, **kwargs)


@rule("__set__")
def _assign(setter: Any, x: Proxy, value: Any) -> Any:
    name = attribute_name(setter)
    if name in ("real", "imag"):
        return getattr(x, name).copy_(value)
    if name == "grad":
        x.retained = None
    if name != "data":
        return natively(setter, x, value)
    if not isinstance(x, Sharded) or value.shape != x.shape or value.dtype != x.dtype:
        raise resizing()
    if has_aliases(x):  # They keep the old values.
        raise resizing()
    local(x).data = torch.empty_like(x.rows).copy_(fitted(value.detach(), x.cut.dim, x.cut))
    x.memory = None
    discard()
    return None


@rule("__repr__ __format__")
def _describe(func: Any, x: Proxy, *args: Any, **kwargs: Any) -> str:
    """Exchanges nothing, since often one rank alone prints."""
    if not isinstance(x, Sharded):
        return str(func(x.rows, *args, **kwargs))
    return f"Sharded({list(x.shape)}, cut in dimension {x.cut.dim}; this rank has {x.rows})"


@rule("__deepcopy__")
def _copy(func: Any, x: Proxy, memo: object) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


@rule("__reduce_ex__")
def _pickle(func: Any, x: Proxy, protocol: int) -> Any:
    if isinstance(x, Sharded):
        raise TypeError("a sharded tensor cannot be saved: take sw.whole(x) on every rank first")
    return func(whole(x).clone(), protocol)


@rule("data_ptr const_data_ptr __cuda_array_interface__ __dlpack__")
def _refuse_address(func: Any, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    raise ValueError(
        f"{place_in_model()} hands a split tensor's address to a kernel that seqweave "
        "cannot follow. If it is attention, declare it with sw.split_by_heads. Else register it "
        "with torch.library.custom_op, or pass it sw.whole(x)"
    )


def _as_subclass(x: Proxy, cls: type) -> Any:
    return x if cls is Tensor else whole(x).as_subclass(cls)


Proxy.as_subclass = _as_subclass  # type: ignore[assignment]  # Torch asks no subclass of this.


@rule("resize_ resize_as_ as_strided_")
def _refuse_resizing(func: Any, *args: Any, **kwargs: Any) -> Any:
    raise resizing()


@rule("numpy")
def _numpy(func: Any, x: Proxy, force: bool = False) -> Any:
    discard()
    is_shared = isinstance(x, Sharded) and x.is_cpu and not (force or x.requires_grad)
    return as_array(x) if is_shared else func(whole(x), force=force)  # type: ignore[arg-type]


# These take a proxy of either class, at any time. `derivatives` has the last few.
ON_ANY_PROXY = {
    *(name for name, x in RULES.items() if x.__module__ == __name__),
    *("backward", "grad", "register_hook", "retain_grad", "retains_grad"),
}
