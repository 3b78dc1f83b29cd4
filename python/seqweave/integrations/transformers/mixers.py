"""Recurrent and convolution layers, which are known by the functions that they call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from seqweave.integrations.transformers.architecture import refuse
from seqweave.integrations.transformers.origin import foreign_code
from seqweave.integrations.transformers.patch import Inputs, LayerForward
from seqweave.integrations.transformers.private import hub_functions
from seqweave.integrations.transformers.rerouting import Route, rerouted, source_of
from seqweave.integrations.transformers.scans import FUSED, SPLIT, Scan, calls_of
from seqweave.integrations.transformers.tokens import Tokens
from seqweave.integrations.transformers.views import sees_rows
from seqweave.recurrent.packing import has_parameter
from seqweave.torch_private import uncompiled

_MASK_BUILDER = "create_recurrent_attention_mask"


class MixerMask:
    """Goes to the mixers as their padding mask, so a checkpointed layer reruns with its own."""

    def __init__(self, tokens: Tokens, real: Tensor | None, scan: Scan) -> None:
        self.tokens = tokens
        self.real = real  # of this rank's tokens
        self.scan = scan


@contextmanager
def handing_down(
    decoder: nn.Module, tokens: Tokens, inputs: Inputs, scan: Scan
) -> Iterator[Inputs]:
    """Gives the inputs with which the decoder, in this block, passes `scan` to its mixers."""
    mask = MixerMask(tokens, inputs.get("attention_mask"), scan)
    source = source_of(decoder)
    if not hasattr(source, _MASK_BUILDER):  # With no attention, the mask goes down as it is.
        inputs = inputs | {"attention_mask": mask}
    with rerouted(source, {_MASK_BUILDER: lambda *_, **__: mask}):
        yield inputs


def _showing_its_marks(kernel: Any, module: nn.Module) -> Callable[..., Any]:
    """A recurrence packs documents only for a kernel that names their marks as parameters."""
    for code in kernel, *hub_functions(module):
        names_one = has_parameter(code, "cu_seqlens") or has_parameter(code, "seq_idx")
        if not names_one and foreign_code(code) is not None:
            return kernel

    # transformers' own functions take them by `**kwargs`, and refuse what they cannot honour.
    def call(*args: Any, cu_seqlens: Any = None, seq_idx: Any = None, **kwargs: Any) -> Any:
        marks = {"cu_seqlens": cu_seqlens, "seq_idx": seq_idx}
        return kernel(*args, **kwargs, **{name: x for name, x in marks.items() if x is not None})

    return call


class MixerForward(LayerForward):
    marker = MixerMask

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return calls_of(module) is not None

    def run_unmarked(self, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        if sees_rows():
            refuse(self.module, "added code has replaced its attention_mask, which it needs")
        return self.original(*args, **kwargs)

    @uncompiled
    def run_split(self, mask: MixerMask, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        calls = calls_of(self.module)
        assert calls is not None
        missing = set(calls.functions)

        def route(name: str, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            missing.discard(name)
            return SPLIT[name](mask.scan, _showing_its_marks(kernel, self.module), *args, **kwargs)

        routes: dict[str, Route] = {name: partial(route, name) for name in calls.functions}
        with rerouted(calls.source, routes | dict.fromkeys(FUSED, lambda *_, **__: None)):
            output = self.original(
                *(mask.real if x is mask else x for x in args),
                **{name: mask.real if x is mask else x for name, x in kwargs.items()},
            )
        if missing:
            refuse(
                self.module,
                f"it ran without {' and '.join(sorted(missing))}, so its state would stop at a "
                "rank's edge. A hub kernel or a patch has replaced more than those functions: "
                "call model.reset_kernels(), or leave this layer out of the kernel mapping",
            )
        return output
