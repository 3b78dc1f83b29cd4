"""One model on real ranks against one process: output, gradients, and how much work is split."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import seqweave as sw

TOLERANCE = 2e-4  # of the largest value, in fp32
SPLIT_BELOW = 1.35  # times an even share. Text and embeddings are large in a tiny model.
Run = Callable[[nn.Module], Any]


class Finding(NamedTuple):
    verdict: Literal["split", "exact", "refused", "WRONG", "CRASHED", "not built"]
    share: float = 1.0  # of one process's matrix products and convolutions
    detail: str = ""  # the operators that gather, or the reason


Examine = Callable[[ProcessGroup, str], Finding]


def on_rank(group: ProcessGroup, device: torch.device, examine: Examine, name: str) -> Finding:
    with warnings.catch_warnings(action="ignore"):
        return examine(group, name)


class _Work(TorchDispatchMode):
    """Of all of a VAE, or of a transformer's blocks.

    Exchanged attention counts as this rank's rows against as many keys from each rank.
    """

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.flop, self.depth, self._ranks = 0, 0, ranks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self.depth:
            return result
        if func is torch.ops.seqweave.attention.default:
            self.flop += 4 * args[0].numel() * args[1].shape[1] * self._ranks
        elif "attention" in str(func):
            self.flop += 4 * args[0].numel() * args[1].shape[2]
        elif count := flop_registry.get(func.overloadpacket):
            self.flop += count(*args, **kwargs or {}, out_val=result)
        return result


@contextmanager
def gathers() -> Iterator[list[str]]:
    """The operators that found no rule, as seqweave logs them."""
    names: list[str] = []
    log, handler = logging.getLogger("seqweave"), logging.Handler()
    handler.emit = lambda record: names.append(record.args[0])
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield names
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def compare(reference: nn.Module, run: Run, group: ProcessGroup) -> Finding:
    """`run` gives any nest of tensors. All ranks get the same verdict."""
    model = copy.deepcopy(reference)
    expected, whole_work = _step(reference, run), _work(reference, run, 1)
    try:
        with sw.fail_together(group):
            got = _step(sw.parallelize(model, group), run)
            with gathers() as gathered:
                share = _work(model, run, group.size()) / whole_work
    except Exception as error:
        is_refusal = isinstance(error, ValueError) and "seqweave" in str(error)
        reason = f"{type(error).__name__}: " * (not is_refusal) + str(error).splitlines()[0]
        return Finding("refused" if is_refusal else "CRASHED", detail=reason)
    sw.average_grads(model, group)
    pairs = list(zip(model.named_parameters(), reference.parameters(), strict=True))
    errors = {"output": _error(got, expected)}
    largest = max(float(q.grad.abs().max()) for _, q in pairs if q.grad is not None and q.numel())
    errors |= {name: _error([p.grad], [q.grad], 1e-3 * largest) for (name, p), q in pairs}
    worst = max(errors, key=errors.__getitem__)
    error, share = sw.all_reduce(torch.tensor([errors[worst], share]), group, op="max").tolist()
    if TOLERANCE < error < 10 * TOLERANCE and torch.get_default_dtype() != torch.float64:
        return _in_float64(reference, run, group)
    if not error <= TOLERANCE:
        return Finding("WRONG", share, f"{worst} is off by {error:.1e}")
    verdict = "split" if share * group.size() <= SPLIT_BELOW else "exact"
    counts = (f"{name} {gathered.count(name)}" for name in dict.fromkeys(gathered))
    return Finding(verdict, share, ", ".join(counts))


def _in_float64(reference: nn.Module, run: Run, group: ProcessGroup) -> Finding:
    """Tells a model that magnifies rounding from one that is wrong."""
    reference.zero_grad()
    torch.set_default_dtype(torch.float64)
    try:
        return compare(reference.double(), run, group)
    finally:
        torch.set_default_dtype(torch.float32)


def _outputs(model: nn.Module, run: Run) -> list[Tensor]:
    torch.manual_seed(0)
    return [x for x in tree_leaves(run(model)) if isinstance(x, Tensor) and x.is_floating_point()]


def _step(model: nn.Module, run: Run) -> list[Tensor]:
    outputs = _outputs(model, run)
    # Each place has a weight of its own, so that a permutation shows.
    weighed = [x * torch.linspace(-1, 2, x.numel()).view(x.shape) for x in outputs]
    if any(x.requires_grad for x in weighed):
        sum(x.mean() for x in weighed if x.numel()).backward()
    return [x.detach() for x in outputs]


@torch.no_grad()
def _work(model: nn.Module, run: Run, ranks: int) -> int:
    work = _Work(ranks)
    lists = [x for x in model.modules() if isinstance(x, nn.ModuleList | nn.Sequential)]
    blocks = {x for each in lists for x in each.children() if len([*x.parameters()]) > 4} or {model}

    def count(change: int, *_: object) -> None:
        work.depth += change

    work.depth = hasattr(model, "decode") or blocks == {model}
    with ExitStack() as hooks, work:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(partial(count, 1)))
            hooks.enter_context(block.register_forward_hook(partial(count, -1)))
        _outputs(model, run)
    return work.flop


def _error(got: list[Any], expected: list[Any], floor: float = 1e-6) -> float:
    if len(got) != len(expected):
        return torch.inf
    errors = [0.0]
    for a, b in zip(got, expected, strict=True):
        if (a is None) != (b is None) or (b is not None and a.shape != b.shape):
            return torch.inf
        if b is not None and b.numel():
            error = (a - b).abs().max() / b.abs().max().clamp(min=floor)
            errors.append(float(error.nan_to_num(torch.inf)))
    return max(errors)
