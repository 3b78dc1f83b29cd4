"""The interface of a local attention kernel."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from torch import Tensor

ABILITIES = frozenset(
    {"backward", "causal", "scale", "mask", "mask_grad", "window", "documents", "dropout"}
    | {"grouped_heads", "value_width", "row_ranges", "packed_documents", "packed_bands"}
    | {"softcap"}
)

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Documents(NamedTuple):
    """Documents that lie end to end in a batch of 1. `causal` and `left` hold within each."""

    boundaries: Tensor  # int32, on the device, from 0
    longest: int


class KernelOptions(NamedTuple):
    """Of one kernel call. Nothing is asked that the kernel has not declared."""

    scale: float
    # The diagonal ends at the last row and the last key. Without "window" the call is square.
    causal: bool = False
    left: int | None = None  # a row sees at most this many keys before its diagonal key
    mask: Tensor | None = None  # additive; broadcasts to [B, h, rows, keys]
    mask_grad: bool = False
    dropout_p: float = 0.0
    training: bool = False  # backward may follow
    documents: Documents | None = None
    # Only with "packed_bands", and only beside `documents`:
    right: int | None = None  # a row sees at most this many keys after its diagonal key
    key_documents: Documents | None = None  # the keys' own boundaries; a piece may be empty
    overlapped: bool = False  # a hint: a transfer may need part of the device meanwhile
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap), then masked
    # Which of the whole attention's query heads, rows and keys the tensors hold.
    heads: range = range(0)
    rows: tuple[range, ...] = ()
    keys: tuple[range, ...] = ()


class KernelResult(NamedTuple):
    out: Tensor  # [B, rows, h, Dv]
    lse: Tensor | None = None  # [B, h, rows], natural log, fp32 (fp64 for fp64)
    saved: tuple[Tensor, ...] = ()  # more tensors for backward, such as a dropout seed
    memo: Any = None  # anything else for backward


# By id, since a custom op can be handed a number but not an object.
INSTANCES: "WeakValueDictionary[int, Kernel]" = WeakValueDictionary()


class Kernel(ABC):
    """Attention on one device, over [B, tokens, heads, width] tensors whose last stride is 1.

    `name` is the same on all ranks, and `abilities` is a subset of `ABILITIES`. With "row_ranges",
    forward gives the log-sum-exp, and backward takes `out` and `lse` merged over all of a row's
    keys, of which it may be given only some.
    """

    name: str
    abilities: frozenset[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kernel = super().__new__(cls)
        INSTANCES[id(kernel)] = kernel
        return kernel

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> KernelResult: ...

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: KernelResult,
        options: KernelOptions,
    ) -> Gradients:
        """The gradients of q, k, v and, if `options.mask_grad`, the mask."""
        raise NotImplementedError(f"kernel {self.name!r} has no backward")
