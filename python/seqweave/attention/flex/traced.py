"""Makes the kernel inside a compiled graph, whose masks exist only when it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from seqweave.attention.flex.kernel import Flex
from seqweave.attention.flex.tables import Lists
from seqweave.compiling import TAGS

_TEMPLATES: WeakValueDictionary[int, "Template"] = WeakValueDictionary()


@dataclass
class Template:
    """Functions that take their captured values as further arguments. It must outlive the graph."""

    mask_mod: Callable[..., Tensor]
    score_mod: Callable[..., Tensor]
    block: tuple[int, int]
    dtype: torch.dtype
    of_mask: int  # how many of the captured values
    are_tensors: Sequence[bool]  # the others are integers

    def kernel(self, lengths: Sequence[int], lists: Sequence[Any], captured: Sequence[Any]) -> Flex:
        of_mask, of_score = captured[: self.of_mask], captured[self.of_mask :]
        return Flex.of(
            Lists((lengths[0], lengths[1]), self.block, *lists),
            lambda *indices: self.mask_mod(*indices, *of_mask),
            lambda *arguments: self.score_mod(*arguments, *of_score),
            lists[0].new_empty(0, dtype=self.dtype),
        )

    def handle(self, lengths: Sequence[int], lists: Sequence[Any], captured: Sequence[Any]) -> Any:
        """Stands for `kernel` among the attention op's arguments."""
        _TEMPLATES[id(self)] = self
        tensors = [x for x in captured if isinstance(x, Tensor)]
        numbers = [x for x in captured if not isinstance(x, Tensor)]
        return _make(id(self), list(lengths), list(lists), tensors, numbers)


@torch.library.custom_op("seqweave::flex_kernel", mutates_args=(), tags=TAGS)
def _make(
    template: int,
    lengths: Sequence[int],
    lists: Sequence[Tensor | None],
    tensors: Sequence[Tensor],
    numbers: Sequence[int],
) -> Tensor:
    known, values = _TEMPLATES[template], (iter(numbers), iter(tensors))
    captured = [next(values[is_tensor]) for is_tensor in known.are_tensors]
    kernel = known.kernel(lengths, lists, captured).with_own_operands()
    handle = torch.tensor([id(kernel)], device="cpu")
    vars(handle.untyped_storage())["kernel"] = kernel  # It lives while the graph keeps the handle.
    return handle


@_make.register_fake
def _(*_: Any) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")
