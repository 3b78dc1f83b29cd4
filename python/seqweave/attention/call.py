"""From attention's arguments to a call that all ranks have agreed on and planned."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeGuard, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.attention import norm_rope
from seqweave.attention.contests import contests_of
from seqweave.attention.flex.kernel import Flex
from seqweave.attention.kernel_choice import (
    BY_NAME,
    demands,
    named_kernel,
    packs_with,
    refuse_unsupported,
    sparsity_of,
)
from seqweave.attention.kernels.base import Kernel
from seqweave.attention.kernels.key_masks import LEAST_SCALE
from seqweave.attention.kernels.plain import PlainKernel
from seqweave.attention.kernels.sdpa import (
    FLASH,
    MASKED_FLASH,
    MATH,
    Mixed,
    allows_every_operator,
    default_kernel,
    sdpa_switches,
)
from seqweave.attention.kinds import Kind, kind_of
from seqweave.attention.masks import four_dimensional, varies_along
from seqweave.attention.options import Inputs, Options, check_tensors
from seqweave.attention.probe import machine_of
from seqweave.attention.signature import signature
from seqweave.checksum import checksum
from seqweave.plan import cost, search
from seqweave.plan.bands import Native
from seqweave.plan.blocks import MaskBlock
from seqweave.plan.machine import Machine
from seqweave.plan.orders import Order, OrderChoice, check_sizes
from seqweave.plan.packs import FEW
from seqweave.plan.pattern import Pattern
from seqweave.plan.problem import Pipeline, Problem
from seqweave.plan.shards import Sharding
from seqweave.plan.sparsity import SparsePattern
from seqweave.plan.steps import RankPlan, cached_plan
from seqweave.randomness import is_capturing
from seqweave.ranks.agreement import agree, agree_later, round_number
from seqweave.ranks.failures import is_guarded
from seqweave.readback import read_later
from seqweave_ops.packing import Flags

Counts = tuple[int, ...]
# Of a mask with a row for each query, so many rows are converted at a time: on a GPU, on the CPU.
MASK_STRIP_ROWS = 4096, 256


class Context(NamedTuple):
    """What the caller's thread says about a call, which a custom op can no longer ask."""

    dtype: torch.dtype
    autocast: bool
    needs_grad: Inputs[bool, bool]
    is_recorded: bool = False  # by a checkpoint, so that no worker may keep anything


class Recipe(NamedTuple):
    """What calls with one signature share. It holds no tensor, no group and no caller's kernel."""

    plan: RankPlan
    setting: cost.Setting
    is_named_kernel: bool
    repeatable: bool  # whether the plan may depend on neither timings nor gradients
    mask_dtype: torch.dtype  # to which an additive mask is rounded
    device: torch.device
    dtype: torch.dtype
    wire_dtype: torch.dtype
    input_dtypes: tuple[torch.dtype, ...]
    scale: float
    dropout_p: float
    softcap: float | None
    needs_grad: Inputs[bool, bool]
    checks: bool
    eps: float  # of the qk_transform, whose tensors are among the inputs
    interleaved: bool
    finalists: tuple[search.Finalist, ...]
    shape: str  # under which all ranks count the call, if its finalists may be timed
    kind: Kind | None  # if kernels may race for it

    def following(self, pipeline: Pipeline) -> "Recipe":
        plan = self.plan
        return self._replace(plan=cached_plan(plan.problem, pipeline, plan.rank, plan.native))

    @property
    def returning_grads(self) -> Flags:
        """Which of dq, dk and dv go back to their owners. A norm's weight needs its input's."""
        needs = self.needs_grad
        return needs.q or needs.q_weight, needs.k or needs.k_weight, needs.v


class PlannedCall(NamedTuple):
    recipe: Recipe
    kernel: Kernel
    group: ProcessGroup | None  # None for a single rank too
    guarded: bool  # as in a model that has agreed
    number: int  # among the group's agreements; pairs a backward with its forward

    def on(self, kernel: Kernel) -> "PlannedCall":
        """For a call that has no mask."""
        plan = self.recipe.plan
        native = _native_for(plan.problem.pattern, kernel, None)
        plan = cached_plan(plan.problem, plan.pipeline, plan.rank, native)
        return self._replace(recipe=self.recipe._replace(plan=plan), kernel=kernel)


class _Checked(NamedTuple):
    options: Options  # normalized, and without the kernel and the transform's tensors
    demanded: frozenset[str]
    lengths: Counts
    header: dict[str, object]


class _Known:
    """What has been worked out for one signature."""

    checked: _Checked | None = None
    # With what else they follow, the last recipe and the default kernel if it takes that.
    planned: tuple[object, Recipe, Kernel | None] | None = None


@lru_cache(maxsize=16)
def _known(*signature: Hashable) -> _Known:
    return _Known()


def prepare(
    inputs: Inputs[Tensor, Tensor | None],
    options: Options,
    context: Context,
    group: ProcessGroup | None,
    operation: str = "attention",
) -> PlannedCall:
    """A repeated call is not checked or planned again, but it talks to its peers as any other."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    group = group if ranks > 1 else None
    peers = group if options.check else None
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        named = named_kernel(options.kernel)
        key = signature(inputs, options, named)
        known = _Known() if key is None else _known(key, context, rank, ranks, deterministic)
        checked = known.checked = known.checked or _check(inputs, options, context, named, group)
    except Exception as error:  # whatever an odd argument raises, the peers must hear of it
        if peers is not None:
            agree(peers, operation, {}, error=str(error))
        raise

    is_open = options.kernel is None
    options, _, lengths, header = checked
    if peers is None:
        sizes = _assumed_sizes(options, lengths, ranks)
    else:
        agreed = _agree(peers, operation, header, lengths, inputs.attn_mask)
        sizes = tuple(zip(*agreed, strict=True))
    # Dropout's masks, and the last bits, follow the plan and the operator. A rerun with another
    # link, or under reentrant checkpointing with gradients, must get the same ones.
    repeatable = deterministic or options.dropout_p > 0 or type(named) is PlainKernel
    device, machine = inputs.q.device, None
    if options.chunks == "auto":
        machine = machine_of(group, device, context.dtype, repeatable)
    may_race = is_open and not repeatable and inputs.attn_mask is None
    surroundings = sizes, machine, named is None and sdpa_switches(device), may_race
    if (planned := known.planned) is None or planned[0] != surroundings:
        made = _plan(inputs, checked, context, named, rank, sizes, machine, repeatable, may_race)
        planned = known.planned = surroundings, *made
    _, recipe, default = planned
    if group is not None and recipe.shape:
        winner = contests_of(group).winners.get(recipe.shape, recipe.finalists[0].pipeline)
        if winner is not recipe.plan.pipeline and winner != recipe.plan.pipeline:
            recipe = recipe.following(winner)
            known.planned = surroundings, recipe, default
    number = 0 if group is None else round_number(group)
    return PlannedCall(recipe, cast(Kernel, named or default), group, is_guarded(group), number)


def _check(
    inputs: Inputs[Tensor, Tensor | None],
    options: Options,
    context: Context,
    kernel: Kernel | None,
    group: ProcessGroup | None,
) -> _Checked:
    """All that a rank can tell alone."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    check_tensors(inputs, context.dtype, context.autocast)
    options = options.normalized(ranks)
    if (transform := options.qk_transform) is not None:
        tables_need_grad = context.needs_grad.cos or context.needs_grad.sin
        norm_rope.check(transform, inputs.q, inputs.k, tables_need_grad)
        transform = norm_rope.NormRope(eps=transform.eps, interleaved=bool(transform.interleaved))
    demanded = demands(inputs, options, context.needs_grad)
    if kernel is not None:
        refuse_unsupported(kernel, demanded)
    if isinstance(kernel, Flex) and kernel.table is not None:
        kernel.table.check(inputs.q, options.blocks is not None)
    return _Checked(
        options._replace(kernel=None, qk_transform=transform),
        frozenset(demanded),
        _sharded_lengths(inputs, options, rank),
        _header_fields(inputs, options, context, kernel) if ranks > 1 and options.check else {},
    )


def _plan(
    inputs: Inputs[Tensor, Tensor | None],
    checked: _Checked,
    context: Context,
    named: Kernel | None,
    rank: int,
    sizes: tuple[Counts, ...],
    machine: Machine | None,
    repeatable: bool,
    may_race: bool,
) -> tuple[Recipe, Kernel | None]:
    """The recipe, and the default kernel unless one is `named`."""
    (q, k, v, mask), options, dtype = inputs[:4], checked.options, context.dtype
    shapes = q.shape, v.shape, None if mask is None else mask.shape
    pattern = options.is_causal, options.window, options.cu_seqlens, options.blocks
    placing = *sizes, options.replicated, options.order
    features = sparsity_of(named), inputs.cos is not None, _is_biased(named, mask)
    problem = _problem(*shapes, *placing, *pattern, *features)
    needs = checked.demanded
    if repeatable:
        needs |= {"backward", "mask_grad"} if _is_additive(mask) else {"backward"}
    exact_mask = mask is None or mask.dtype in (torch.bool, dtype) or context.autocast
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    hides_keys = _is_boolean(mask) and not varies_along(mask)[1] and scale >= LEAST_SCALE
    kernel = named or default_kernel(
        q.device, dtype, problem.widths[1:], problem.keys.total, exact_mask, hides_keys, needs
    )
    wire_dtype = options.wire_dtype or dtype
    wire_dtype = wire_dtype if wire_dtype.itemsize < dtype.itemsize else dtype
    training = any(context.needs_grad) and not repeatable
    setting = _setting(inputs, dtype, named, wire_dtype, training, options.softcap is not None)
    setting = setting._replace(keeps=not context.is_recorded)
    finalists = _finalists(options.chunks, problem, setting, machine)
    # A kernel of the caller's may count its calls.
    is_ours = named in (None, *BY_NAME.values()) or isinstance(named, Flex)
    may_time = len(finalists) > 1 and not repeatable and is_ours
    native = _native_for(problem.pattern, kernel, mask, is_learned="mask_grad" in needs)
    kind, pipelines = None, [finalist.pipeline for finalist in finalists]
    if may_race and allows_every_operator():
        kind = kind_of(problem, pipelines, q.device, dtype, options.softcap, training)
    rounds_mask = context.autocast or mask is None or mask.dtype == torch.bool
    transform = options.qk_transform or norm_rope.NormRope()
    recipe = Recipe(
        cached_plan(problem, finalists[0].pipeline, rank, native),
        setting,
        named is not None,
        repeatable,
        dtype if rounds_mask else torch.promote_types(cast(Tensor, mask).dtype, dtype),
        q.device,
        dtype,
        wire_dtype,
        (q.dtype, k.dtype, v.dtype),
        scale,
        options.dropout_p,
        options.softcap,
        context.needs_grad,
        options.check,
        transform.eps,
        transform.interleaved,
        finalists,
        repr((hash(problem), setting, finalists)) if may_time else "",
        kind,
    )
    return recipe, kernel if named is None else None


def _agree(
    group: ProcessGroup,
    operation: str,
    fields: dict[str, object],
    lengths: Counts,
    mask: Tensor | None,
) -> list[Counts]:
    if mask is None or is_capturing():
        return agree(group, operation, fields, lengths)
    read = read_later(checksum(mask))
    if mask.is_cpu:
        return agree(group, operation, fields | {"attn_mask's values (checksum)": read()}, lengths)
    all_lengths = agree(group, operation, fields, lengths)
    agree_later(group, "the values of the last call's attn_mask (checksum)", read)
    return all_lengths


def _is_boolean(mask: Tensor | None) -> TypeGuard[Tensor]:
    return mask is not None and mask.dtype == torch.bool


def _is_additive(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype != torch.bool


def _is_biased(kernel: Kernel | None, mask: Tensor | None) -> bool:
    return _is_additive(mask) or (isinstance(kernel, Flex) and kernel.changes_scores)


def _native_for(
    pattern: Pattern, kernel: Kernel, mask: Tensor | None, is_learned: bool = False
) -> Native:
    native = _native(kernel, mask, is_learned)
    if isinstance(kernel, Mixed) and not pattern.has_window and pattern.stripe_count <= FEW:
        return native._replace(windows=False, bands=False)  # cuDNN's causal calls are square
    return native


def _native(kernel: Kernel, mask: Tensor | None, is_learned: bool = False) -> Native:
    # Where a huge finite bias hides all of a tile's keys, its log-sum-exp cannot be merged: it
    # loses the keys' count.
    _, rows, keys = (False, False, False) if mask is None else varies_along(mask)
    converts_strips = rows and "row_ranges" in kernel.abilities
    packs = packs_with(kernel, mask)
    return Native(
        windows="window" in kernel.abilities,
        documents=packs or mask is None or (keys and not rows and not is_learned),
        merges="row_ranges" in kernel.abilities and not _is_biased(kernel, mask),
        most_rows=MASK_STRIP_ROWS[cast(Tensor, mask).is_cpu] if converts_strips else None,
        bands=packs and {"packed_bands", "window", "row_ranges"} <= kernel.abilities,
        joins=mask is None,
    )


def _setting(
    inputs: Inputs[Tensor, Tensor | None],
    dtype: torch.dtype,
    named: Kernel | None,
    wire_dtype: torch.dtype,
    training: bool,
    is_capped: bool,
) -> cost.Setting:
    """From agreed values only: ranks may run different SDPA operators, so the usual is assumed."""
    mask, item_bytes = inputs.attn_mask, dtype.itemsize
    usual: Kernel = MATH
    may_fuse = inputs.q.is_cuda and item_bytes == 2 and not is_capped
    if may_fuse and mask is None:
        usual = FLASH
    elif may_fuse and _is_boolean(mask):
        usual = MASKED_FLASH if four_dimensional(mask).shape[-2] == 1 else MATH
    kernel = named or usual
    native = _native(kernel, mask)
    return cost.Setting(
        item_bytes,
        wire_dtype.itemsize,
        training,
        may_cut_rows="row_ranges" in kernel.abilities,
        may_cut_keys=native.merges,
        # Without what follows this rank's strides.
        native=Native(native.windows, packs_with(kernel, mask), native.merges, None, native.bands),
        is_default_kernel=named is None and usual is not MATH,
    )


def _finalists(
    chunks: int | str | Pipeline,
    problem: Problem,
    setting: cost.Setting,
    machine: Machine | None,
) -> tuple[search.Finalist, ...]:
    if isinstance(chunks, str):
        assert machine is not None
        return search.finalists(problem, machine, setting)
    fixed = search.fixed_depth(chunks, problem, setting) if isinstance(chunks, int) else chunks
    first, keep = fixed.first * setting.may_cut_keys, fixed.keep and setting.keeps
    return (search.Finalist(replace(fixed, first=first, keep=keep)),)


def _sharded_lengths(inputs: Inputs[Tensor, Tensor | None], options: Options, rank: int) -> Counts:
    lengths = []
    for name, tensor, argument in ("q", inputs.q, "sizes"), ("k", inputs.k, "key_sizes"):
        length, given = tensor.shape[1] - sum(options.replicated), getattr(options, argument)
        if length < 0:
            raise ValueError(
                f"replicated={options.replicated} is more than the {tensor.shape[1]} tokens "
                f"of {name}"
            )
        if given is not None and given[rank] != length:
            raise ValueError(
                f"{argument}[{rank}] is {given[rank]}, but {name} has {length} sharded tokens"
            )
        lengths.append(length)
    return tuple(lengths)


def _assumed_sizes(options: Options, lengths: Counts, ranks: int) -> tuple[Counts, ...]:
    sizes, key_sizes = cast("tuple[Counts | None, ...]", (options.sizes, options.key_sizes))
    if sizes is not None and key_sizes is None and ranks > 1:
        if lengths[0] != lengths[1]:
            raise ValueError("with check=False and sizes, keys of their own length need key_sizes")
        key_sizes = sizes
    return sizes or lengths[:1] * ranks, key_sizes or lengths[1:] * ranks


def _header_fields(
    inputs: Inputs[Tensor, Tensor | None], options: Options, context: Context, kernel: Kernel | None
) -> dict[str, object]:
    q, k, v, mask, sinks = inputs[:5]
    return {
        **options._asdict(),
        "kernel": "sdpa" if kernel is None else (kernel.name, sorted(kernel.abilities)),
        "block_mask": sparsity_of(kernel),
        "qk_transform": norm_rope.describe(options.qk_transform),
        "batch size": q.shape[0],
        "query heads": q.shape[2],
        "key heads": k.shape[2],
        "head width": q.shape[3],
        "value width": v.shape[3],
        "dtype": context.dtype,
        "device": q.device.type,
        "attn_mask": None if mask is None else (mask.dtype, list(mask.shape)),
        "sinks": sinks is not None,
        "which inputs need gradients": [
            name for name, needed in zip(inputs._fields, context.needs_grad, strict=True) if needed
        ],
        "kept by a checkpoint": context.is_recorded,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


@lru_cache(maxsize=16)
def _problem(
    q_shape: torch.Size,
    v_shape: torch.Size,
    mask_shape: torch.Size | None,
    sizes: Counts,
    key_sizes: Counts,
    replicated: Counts,
    order: OrderChoice,
    is_causal: bool,
    window: tuple[int | None, ...] | None,
    documents: Counts | None,
    blocks: tuple[MaskBlock, ...] | None,
    sparsity: SparsePattern | None,
    rotates: bool,
    has_bias: bool,
) -> Problem:
    """Raises only on facts that all ranks share, so that all raise alike."""
    lead, trail = replicated
    if order is not None:
        check_sizes(order, sizes)
        check_sizes(order, key_sizes)
    if isinstance(order, Order) and order.owners == tuple(range(len(sizes))):
        order = None
    queries, keys = Sharding(sizes, lead, trail, order), Sharding(key_sizes, lead, trail, order)
    batch, _, heads, width = q_shape
    if mask_shape is not None:
        whole = batch, heads, queries.total, keys.total
        pairs = zip(reversed(mask_shape), reversed(whole), strict=False)
        if len(mask_shape) > 4 or any(size not in (1, full) for size, full in pairs):
            raise ValueError(
                f"attn_mask covers all ranks' tokens, so it must broadcast to {list(whole)}, "
                f"got {list(mask_shape)}"
            )
    if rotates and sizes != key_sizes:
        raise ValueError(f"{norm_rope.OWN_LENGTH}: sizes are {sizes} and key_sizes {key_sizes}")
    if documents is not None and (batch, queries.total, keys.total) != (
        1,
        documents[-1],
        documents[-1],
    ):
        raise ValueError(
            f"cu_seqlens ends at {documents[-1]}, so it needs a batch of 1 with that many tokens "
            f"over all ranks, got a batch of {batch} with {queries.total} queries and "
            f"{keys.total} keys"
        )
    if documents is not None and len(documents) == 2:
        documents = None
    left, right = window or (None, None)
    low, high = None if left is None else -left, 0 if is_causal else right
    for block in blocks or ():
        if block.row_stop > queries.total or block.key_stop > keys.total:
            raise ValueError(f"{block} lies outside the {queries.total} rows and {keys.total} keys")
    pattern = sparsity or Pattern(queries.total, keys.total, low, high, documents, blocks)
    if (pattern.rows, pattern.keys) != (queries.total, keys.total):
        raise ValueError(
            f"block_mask covers all ranks' tokens, so it needs {queries.total} rows and "
            f"{keys.total} keys, got {pattern.rows} and {pattern.keys}"
        )
    if has_bias and blocks is not None and pattern.has_gaps:
        raise ValueError(
            "an additive attn_mask or a score_mod needs blocks that give each row one run of keys: "
            "pass a boolean mask, or fill the gaps and hide them in the mask"
        )
    return Problem(batch, heads, v_shape[2], (width, width, v_shape[3]), queries, keys, pattern)
