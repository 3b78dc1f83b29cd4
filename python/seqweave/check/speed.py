"""Times the default beside plain Ulysses and torch's ring, on the shapes of real models."""

import platform
from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import seqweave
from seqweave.attention.contests import contests_of
from seqweave.attention.probe import machine_of, seconds_of
from seqweave.check.ulysses import Attention, sdpa, serial_attention
from seqweave.plan.machine import Machine
from seqweave.ranks.agreement import share

WIDTH = 128
LONGEST_CALL = 0.6  # seconds, as predicted. With about 50 calls a shape, that bounds the whole run.
_DOCUMENTS = 9, 2, 1, 14, 3, 1, 6, 2  # their lengths in turn, in 128ths of the sequence
_NAMES = "seqweave", "Ulysses", "ring"


class Shape(NamedTuple):
    name: str
    tokens: int
    heads: int
    kv_heads: int
    is_language: bool = False  # causal, and with a backward
    has_documents: bool = False

    def options(self) -> dict[str, Any]:
        if not self.has_documents:
            return {"is_causal": self.is_language}
        lengths = (max(1, n * self.tokens // 128) for n in cycle(_DOCUMENTS))
        starts = takewhile(self.tokens.__gt__, accumulate(lengths, initial=0))
        return {"is_causal": True, "cu_seqlens": [*starts, self.tokens]}

    def fitted(self, machine: Machine, ranks: int, item_bytes: int) -> "Shape":
        """Shortened where the device or the link is slow, to a length that the ring can cut."""
        tokens, passes = float(self.tokens), 3.5 if self.is_language else 1
        while True:
            compute = 4 * self.heads * WIDTH * tokens**2 / ranks / machine.flops
            heads = 2 * max(self.kv_heads, (self.heads + self.kv_heads) / ranks)  # ring or Ulysses
            wire = tokens * heads * WIDTH * item_bytes / min(machine.link, machine.far_link)
            if passes * (compute / (1 + self.is_language) + wire) <= LONGEST_CALL:
                return self._replace(tokens=max(1, int(tokens) // (2 * ranks)) * 2 * ranks)
            tokens /= 2


SHAPES = (
    Shape("Wan 1.3B, forward", 32760, 12, 12),
    Shape("Wan 14B, forward", 75600, 40, 40),
    Shape("Llama 8B, training", 131072, 32, 8, is_language=True),
    Shape("the same, packed", 131072, 32, 8, is_language=True, has_documents=True),
)


def report(group: ProcessGroup, device: torch.device) -> list[str]:
    if group.size() == 1:
        raise ValueError("--speed needs at least 2 ranks")
    is_cpu = device.type == "cpu"
    dtype = torch.float32 if is_cpu else torch.bfloat16
    machine = machine_of(group, device, dtype, repeatable=False)
    contests_of(group).repeats = 0  # as in a long run
    hardware = f"{platform.machine()} CPU" if is_cpu else torch.cuda.get_device_name(device)
    shapes = (shape.fitted(machine, group.size(), dtype.itemsize) for shape in SHAPES)
    return [
        f"{group.size()} ranks on {len(set(machine.hosts)) or 1} machine(s): {hardware}, {dtype}",
        machine.described(),
        "",
        f"{'ms a call':20}{'tokens':>8}{''.join(f'{name:>10}' for name in _NAMES)}  plan",
        *(_row(shape, group, device, dtype) for shape in shapes),
    ]


def _row(shape: Shape, group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> str:
    rows, options = shape.tokens // group.size(), shape.options()
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(group.rank()))
    counts = shape.heads, shape.kv_heads, shape.kv_heads, shape.heads
    *qkv, grad = (draw(1, rows, count, WIDTH, device=device, dtype=dtype) for count in counts)
    qkv = [x.requires_grad_(shape.is_language) for x in qkv]

    def step(attend: Attention) -> tuple[Tensor, ...]:
        out = attend(*qkv)
        return out, *(torch.autograd.grad(out, qkv, grad) if shape.is_language else ())

    # An order that suits the mask is the ring's best, and `parallelize` takes one too.
    order = "zigzag" if shape.is_language and not shape.has_documents else None
    ours = partial(seqweave.attention, group=group, **options)
    local = partial(ours, group=None) if shape.has_documents else partial(sdpa, causal=bool(order))
    ulysses = partial(serial_attention, group=group, sizes=[rows] * group.size(), attend=local)
    rivals: dict[str, tuple[Attention, str | None]] = {"Ulysses": (ulysses, None)}
    if not shape.has_documents:
        rivals["ring"] = _ring(group, causal=shape.is_language), order
    steps, cells = {"seqweave": partial(step, partial(ours, order=order))}, {}
    for name, (attend, its_order) in rivals.items():
        if fault := _fault(partial(step, attend), step(partial(ours, order=its_order)), group):
            cells[name] = fault
        else:
            steps[name] = partial(step, attend)
    times = seconds_of(list(steps.values()), group, device)
    cells |= {name: f"{seconds * 1e3:.1f}" for name, seconds in zip(steps, times, strict=True)}
    plan = seqweave.explain(qkv[0], qkv[1], qkv[2], group, order=order, **options)
    figures = "".join(f"{cells.get(name, '-'):>10}" for name in _NAMES)
    return f"{shape.name:20}{shape.tokens:8}{figures}  {plan.division()}"


def _ring(group: ProcessGroup, causal: bool) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from seqweave.check.ring import ring_attention  # It is not among torch's stable names.

        return ring_attention(q, k, v, group, causal, balanced=causal)

    return attend


def _fault(
    step: Callable[[], tuple[Tensor, ...]], expected: tuple[Tensor, ...], group: ProcessGroup
) -> str | None:
    """A time for a rival that gives another answer would mean nothing."""
    try:
        pairs = zip(step(), expected, strict=True)
        errors = [(a - b).float().norm() / b.float().norm() for a, b in pairs]
        fault = None if all(error < 0.05 for error in errors) else "differs"
    except Exception:  # torch may change its ring, and the other figures still count.
        fault = "fails"
    return next(filter(None, share(group, fault)), None)
