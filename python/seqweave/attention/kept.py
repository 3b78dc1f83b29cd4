"""Attention that a checkpoint runs once: the first run keeps the output, and reruns take it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.attention.bundle import bundle, unbundle
from seqweave.attention.call import Context, PlannedCall
from seqweave.attention.kernel_choice import BY_NAME
from seqweave.attention.kernels.base import Kernel
from seqweave.attention.options import Inputs, Options
from seqweave.attention.passes import attend, dropout_seed, flatten, run_forward, unflatten
from seqweave.attention.schedule import Saved
from seqweave.attention.trials import prepare_to_run
from seqweave.attention.watch import Watch, on_any_rank
from seqweave.torch_private import current_rerun_scope

Tensors = Inputs[Tensor, Tensor | None]


class _Record(NamedTuple):
    """What the host keeps of one call."""

    place: int  # among the kept calls
    call: PlannedCall
    seed: Tensor | None
    forms: list[object]  # of the inputs
    contents: Tensor  # the index of the bundle that holds all but the output
    structure: object
    watches: list[Watch]  # on the output, and on each copy that a rerun has handed out


@dataclass
class _Run:
    """One run of a checkpointed function."""

    records: dict[int, _Record]  # by the call's number in the run
    outputs: list[Tensor]
    bundles: list[Tensor]
    is_first: bool
    scope: tuple[int, object] = field(default_factory=current_rerun_scope)
    calls: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.runs: tuple[_Run, ...] = ()  # the innermost first


THREAD = _Thread()


class KeptAttention:
    """The attention calls of one checkpointed function. All ranks must use it alike."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._outputs: list[Tensor] = []
        self._bundles: list[Tensor] = []

    def recording(self) -> AbstractContextManager[None]:
        """Round the function's first run."""
        self._records, self._outputs, self._bundles = {}, [], []
        return _running(self._records, self._outputs, self._bundles, is_first=True)

    def tensors(self) -> list[Tensor]:
        """All that it has kept on the device: each call's output, then one more for each."""
        return [*self._outputs, *self._bundles]

    def release(self) -> list[Tensor]:
        """Hands those over."""
        tensors = self.tensors()
        self._outputs.clear()
        self._bundles.clear()
        return tensors

    def replaying(self, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Round a rerun. `tensors` are those of `release`, or copies of them."""
        count = len(self._records)
        if len(tensors) != 2 * count:
            raise ValueError(f"{2 * count} tensors were kept, but {len(tensors)} came back")
        return _running(self._records, [*tensors[:count]], [*tensors[count:]], is_first=False)


@contextmanager
def _running(
    records: dict[int, _Record], outputs: list[Tensor], bundles: list[Tensor], is_first: bool
) -> Iterator[None]:
    outer = THREAD.runs
    THREAD.runs = _Run(records, outputs, bundles, is_first), *outer
    try:
        yield
    finally:
        THREAD.runs = outer


def attend_once(
    inputs: Tensors, options: Options, context: Context, group: ProcessGroup | None
) -> Tensor | None:
    """A call under `recording` or `replaying`. None if it must run as any other."""
    if (turn := _take_turn()) is None or not _can_be_kept(options.kernel):
        return None
    run, number = turn
    record = run.records.get(number)
    if record is None and not run.is_first:
        return None
    if record is not None and _still_holds(record, inputs, context):
        call, seed = record.call, record.seed
        dropout_seed(call.recipe.dropout_p)  # Later draws must be those of the first run.
        output, saved = _restored(run, record, inputs)
    else:
        call = prepare_to_run(inputs, options, _as_for_training(context, inputs), group)
        seed = dropout_seed(call.recipe.dropout_p)
        with torch.no_grad():
            output, saved = run_forward(call, inputs, seed)
        if run.is_first:
            _keep(run, number, call, seed, inputs, output, saved)
    call = call._replace(recipe=call.recipe._replace(needs_grad=context.needs_grad))
    return attend(call, seed, inputs, (output, saved))


def _take_turn() -> tuple[_Run, int] | None:
    """The run that this call belongs to, and its number there."""
    backward, checkpoint = current_rerun_scope()
    innermost = THREAD.runs[0]
    if innermost.scope[0] != backward:  # A backward inside the run is rerunning something else.
        return None
    # Outer runs count it too, since an inner checkpoint may be there in only one of their runs.
    for run in THREAD.runs:
        run.calls += run.scope[0] == backward
        if not run.is_first:
            break
    # A plain checkpoint inside would rerun it without us, and then save other tensors.
    own = innermost.scope[1]
    is_own = checkpoint is own or (own is None and innermost.is_first)
    return (innermost, innermost.calls) if is_own else None


def _can_be_kept(choice: object) -> bool:
    """A callable's graph holds its own q, k and v."""
    if torch.is_inference_mode_enabled():
        return False
    kernel = BY_NAME.get(choice) if isinstance(choice, str) else choice
    return kernel is None or (isinstance(kernel, Kernel) and "backward" in kernel.abilities)


def _as_for_training(context: Context, inputs: Tensors) -> Context:
    """Without grad mode, nothing tells which inputs will need gradients in the rerun."""
    is_learned = getattr(inputs.attn_mask, "requires_grad", False)
    needs = context.needs_grad._replace(q=True, k=True, v=True, attn_mask=is_learned)
    return context._replace(needs_grad=needs, is_recorded=True)


def _forms(inputs: Tensors) -> list[object]:
    return [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in inputs]


def _keep(
    run: _Run,
    number: int,
    call: PlannedCall,
    seed: Tensor | None,
    inputs: Tensors,
    output: Tensor,
    saved: Saved,
) -> None:
    tensors, structure = flatten(saved._replace(originals=[]))
    data, index = bundle(tensors, None, output.device)
    place, watches = len(run.records), [Watch(output)]
    run.records[number] = _Record(place, call, seed, _forms(inputs), index, structure, watches)
    run.outputs.append(output.data)  # A write is for the watches to see, and no error.
    run.bundles.append(data)


def _still_holds(record: _Record, inputs: Tensors, context: Context) -> bool:
    needs, planned = context.needs_grad, record.call.recipe.needs_grad
    is_spoilt = (
        any(watch.saw_a_write() for watch in record.watches)
        or _forms(inputs) != record.forms
        or (needs.attn_mask and not planned.attn_mask)  # That takes another kernel.
        or needs.cos  # `prepare` refuses these two.
        or needs.sin
    )
    return not on_any_rank(record.call.group, is_spoilt)


def _restored(run: _Run, record: _Record, inputs: Tensors) -> tuple[Tensor, Saved]:
    output = run.outputs[record.place].data
    record.watches.append(Watch(output))
    tensors, _ = unbundle(run.bundles[record.place], record.contents)
    return output, unflatten([*tensors, *inputs[:3], output.data], record.structure)
