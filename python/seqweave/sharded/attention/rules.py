"""Rules for torch's own attention functions."""

from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqweave.attention.flex.traced import Template
from seqweave.sharded import recipes
from seqweave.sharded.attention.documents import attend_documents
from seqweave.sharded.attention.exchange import attend
from seqweave.sharded.attention.log_sums import on_demand
from seqweave.sharded.fallback import gathering
from seqweave.sharded.history import local
from seqweave.sharded.names import caller_named
from seqweave.sharded.proxy import Sharded
from seqweave.sharded.tensor import rule, whole
from seqweave.torch_private import is_tracing, schemas_of


def _body_of(function: Any) -> Any:
    """One of torch's Python functions, less its call of `__torch_function__`."""
    names = {**function.__globals__, "has_torch_function": lambda _: False, "__name__": __name__}
    return FunctionType(function.__code__.replace(), names, None, function.__defaults__)


_heads_body = _body_of(F.multi_head_attention_forward)


@rule("multi_head_attention_forward")
def _heads(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _heads_body(*args, **kwargs)


@rule("scaled_dot_product_attention")
def _sdpa(func: Any, *args: Any, **kwargs: Any) -> Any:
    return attend(*args, **kwargs)


@rule("flex_attention")
def _flex(
    func: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    of_score: Any = (),
    of_mask: Any = (),
) -> Any:
    """The operator under `flex_attention`, whose functions the compiler has made into graphs."""
    recipes.discard()
    captured = [whole(x) for x in (*of_mask, *of_score)]
    of_mask, of_score = tuple(captured[: len(of_mask)]), tuple(captured[len(of_mask) :])
    mask = tuple(map(whole, mask))

    def on_whole(*qkv: Tensor) -> Any:
        return func(*qkv, score_mod, mask, scale, options, of_score, of_mask)

    unsplit = partial(gathering, caller_named("torch", "flex_attention"), on_whole, q, k, v)
    trains = torch.is_grad_enabled()
    is_learned = trains and any(getattr(x, "requires_grad", False) for x in captured)
    is_known = all(isinstance(x, Tensor | int | torch.SymInt) for x in captured)
    # With gradients on, a GPU writes the log-sum-exp whether it is asked for or not.
    wants_more = options.get("OUTPUT_MAX") or (options.get("OUTPUT_LOGSUMEXP") and not trains)
    if is_learned or wants_more or not is_known or not isinstance(q, Sharded):
        return unsplit()
    block, are_tensors = (int(mask[-3]), int(mask[-2])), [isinstance(x, Tensor) for x in captured]
    template = Template(mask[-1], score_mod, block, q.dtype, len(of_mask), are_tensors)
    if is_tracing():
        q.cut.ranks.held_by_graphs.append(template)
    kernel = (template.handle if is_tracing() else template.kernel)(mask[:2], mask[2:6], captured)
    out = attend(q, k, v, scale=scale, enable_gqa=True, knows_places=True, kernel=kernel)
    if out is NotImplemented:
        return unsplit()
    return out, on_demand(out[..., 0], lambda: unsplit()[1]), local(q).new_empty(0)


@rule("torch._ops.torch_attn._varlen_attn torch._ops.torch_attn._varlen_attn.default")
def _variable_lengths(func: Any, *args: Any, **kwargs: Any) -> Any:
    recipes.discard()
    names = [x.name for x in schemas_of(func)[0].arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    q, k, v, rows, keys = map(given.get, names[:5])
    is_paged = any(given.get(name) is not None for name in ("seqused_k", "block_table"))
    if is_paged or keys is None or given.get("return_lse") or not isinstance(q, Sharded):
        return NotImplemented
    window = given.get("window_size") or (-1, -1)
    options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale")}
    out = attend_documents(q, k, v, rows, keys, window=window, **options)  # type: ignore[arg-type]
    if not isinstance(out, Sharded):
        return NotImplemented
    lse = on_demand(out[..., 0].mT.detach(), lambda: gathering(func, *args, **kwargs)[1])
    return out, lse, torch.zeros(2, dtype=torch.uint64, device=q.device)
