"""Runs a model's own head on any hidden states, without its decoder and without gathering weights.

Only the model's forward knows all that it does to its logits. So that forward runs once as usual,
but its head is given only first tokens. FSDP and ZeRO then gather and reduce as in any step, and
meanwhile each module of the head lends its whole weights. Later calls use those, with the decoder
and the gathering hooks taken out, so ranks may make different numbers of them.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqweave.integrations.checkpoints import CHECKPOINTERS
from seqweave.integrations.installed import is_a
from seqweave.integrations.transformers.architecture import has_language_head
from seqweave.integrations.transformers.patch import Inputs, shadowing, unsplit
from seqweave.torch_private import (
    CALL,
    COMPILED_CALL,
    hook_tables,
    own_parameters,
    tree_leaves,
    uncompiled,
)

Forward = Callable[..., ModelOutput]

# Tensor parallelism's hooks stay: its ranks hold the same tokens, and so make the same calls.
_GATHERERS = "torch.distributed.fsdp", "torch.distributed._composable", "deepspeed"


class LoneHead:
    """For one forward. It keeps no tensor after `lent`, so autograd decides how long they live."""

    def __init__(self, model: Any, decoder: Any, forward: Forward, most: int) -> None:
        self.most = most  # tokens in one call, over all samples
        self._model, self._decoder, self._forward = model, decoder, forward
        self._backbone: nn.Module | None = None  # whose output the head reads
        self._output_type: Callable[..., ModelOutput] = ModelOutput
        self._options: Inputs = {}
        self._parts: list[nn.Module] = []
        self._lent: list[Tensor] = []
        self._places: list[tuple[dict[str, Any], str]] = []  # of the lent weights
        self._settings: list[tuple[dict[str, Any], str, object]] = []  # as the forward had them
        self._dtypes: dict[nn.Module, tuple[torch.dtype, torch.dtype]] = {}  # in and out

    def on_first_token(self, inputs: Inputs) -> ModelOutput:
        """The whole forward, for at most `most` samples' logits. They must reach the loss.

        Their gradient is zero, but FSDP and ZeRO wait for it.
        """
        with ExitStack() as hooks:
            self._prepare(inputs, hooks)
            return self._forward(**inputs)

    def lent(self) -> list[Tensor]:
        """All tokens' hidden states, then the head's weights."""
        if not self._lent:
            raise ValueError(
                f"{type(self._model).__name__} has no decoder with a last_hidden_state"
            )
        lent, self._lent = self._lent, []
        return lent

    @contextmanager
    def using(self, weights: Sequence[Tensor]) -> Iterator[Forward]:
        """Gives a forward that takes hidden states, then keywords."""
        with ExitStack() as stack, unsplit():
            for (table, name), weight in zip(self._places, weights, strict=True):
                _put(stack, table, name, weight)
            for table, name, setting in self._settings:
                _put(stack, table, name, setting)
            for part in self._parts:
                for hooks, key in _gathering_hooks(part):
                    _put(stack, hooks, key, lambda *_: None)
            for part, (given, returned) in self._dtypes.items():
                stack.enter_context(part.register_forward_pre_hook(partial(_cast_input, given)))
                stack.enter_context(part.register_forward_hook(partial(_cast_output, returned)))
            yield self._run

    def _run(self, states: Tensor, **inputs: object) -> ModelOutput:
        output = self._output_type(last_hidden_state=states.clone())
        ids = states.new_zeros(states.shape[:2], dtype=torch.long)
        with (
            _answering(self._backbone, lambda: output),
            # A model round a whole language model looks its tokens up itself.
            _answering(self._decoder.get_input_embeddings(), lambda: torch.zeros_like(states)),
        ):
            return self._forward(**self._options | inputs, input_ids=ids)

    @uncompiled
    def _prepare(self, inputs: Inputs, hooks: ExitStack) -> None:
        self._options = {
            name: value
            for name, value in inputs.items()
            if name != "input_ids"
            and not any(isinstance(x, Tensor) and x.dim() for x in tree_leaves(value))
        }
        name = "output_router_logits"
        if inputs.get(name) or getattr(self._decoder.config, name, False):
            self._options[name] = False
        for module in {self._model.base_model, self._decoder}:
            if not has_language_head(module):
                hooks.enter_context(module.register_forward_pre_hook(self._note_backbone))
                hooks.enter_context(module.register_forward_hook(partial(self._hold_back, hooks)))

    @uncompiled
    def _note_backbone(self, module: nn.Module, _: object) -> None:
        if self._backbone is None:
            self._backbone = module

    @uncompiled
    def _hold_back(self, hooks: ExitStack, module: nn.Module, _: object, output: Any) -> None:
        if module is not self._backbone or not hasattr(output, "last_hidden_state"):
            return
        self._output_type, states = type(output), output["last_hidden_state"]
        output["last_hidden_state"], *self._lent = _Lend.apply(
            False, states.detach()[: self.most, :1], states
        )
        self._parts = _parts_beside(self._model, module)
        self._settings = [
            (vars(part), name, copy.copy(x))
            for part in (self._model, *self._parts)
            for name, x in vars(part).items()
            if _is_setting(x)
        ]
        gatherers = [x for x in self._parts if _gathering_hooks(x)]
        gathered = {x for part in gatherers for x in part.modules()}
        for part in self._parts:
            lend = partial(self._lend, part in gathered)
            hooks.enter_context(part.register_forward_hook(lend, prepend=True))
        for part in gatherers:  # FSDP's hooks also cast.
            hooks.enter_context(part.register_forward_hook(self._note_dtypes))

    @uncompiled
    def _lend(self, is_gathered: bool, module: nn.Module, _: object, output: Any) -> Any:
        trains = torch.is_grad_enabled()
        places = [
            (table, name)
            for table in (own_parameters(module), vars(module))  # FSDP1's are plain attributes.
            for name, x in table.items()
            if isinstance(x, Tensor) and not x.is_meta
            if is_gathered or (trains and x.requires_grad)
        ]
        if not places or not isinstance(output, Tensor):
            return None
        output, *weights = _Lend.apply(is_gathered, output, *(x[name] for x, name in places))
        self._places += places
        self._lent += weights
        return output

    @uncompiled
    def _note_dtypes(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            self._dtypes[module] = args[0].dtype, output.dtype


@uncompiled
def obstacle(model: Any, decoder: nn.Module) -> str | None:
    """Why the head cannot run alone, if that shows without a rehearsal."""
    for part in _parts_beside(model, decoder):
        is_fsdp1 = is_a(part, "torch.distributed.fsdp", "FullyShardedDataParallel")
        is_checkpointed = not vars(part).keys().isdisjoint(CHECKPOINTERS)
        if (is_fsdp1 or is_checkpointed) and model.get_output_embeddings() in part.modules():
            return f"it is wrapped in a {type(part).__name__}"
    return None


class _Lend(torch.autograd.Function):
    """Gives `output` and `tensors`, whose gradients then wait for that of `output`.

    So they arrive between the hooks that FSDP and ZeRO put round a module's backward.
    """

    @staticmethod
    def forward(ctx: Any, copies: bool, output: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        lent = [x.clone() if copies else x.detach() for x in tensors]  # FSDP frees the memory.
        frozen = (x for x, its in zip(lent, tensors, strict=True) if not its.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        return output.clone(), *lent

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients


def _parts_beside(model: nn.Module, backbone: nn.Module) -> list[nn.Module]:
    inside = {model, *backbone.modules()}
    return [x for x in model.modules() if x not in inside]


def _is_setting(value: object) -> bool:
    """Such as the mode, or which adapters are active and how strong. A backward may find others."""
    leaves = tree_leaves(value)
    return bool(leaves) and all(isinstance(x, int | float | str) for x in leaves)


def _gathering_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    return [
        (table, key)
        for table in hook_tables(module)
        for key, hook in table.items()
        if str(getattr(hook, "__module__", "")).startswith(_GATHERERS)
    ]


def _put(stack: ExitStack, table: dict[Any, Any], key: object, value: object) -> None:
    stack.callback(table.__setitem__, key, table.get(key))
    table[key] = value


def _answering(module: object, answer: Callable[[], object]) -> Any:
    """A context in which calls of `module` run neither its hooks nor its forward."""
    return shadowing(module, **{CALL: lambda *_, **__: answer(), COMPILED_CALL: None})


def _cast_input(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0].to(dtype), *args[1:]


def _cast_output(dtype: torch.dtype, _: nn.Module, __: object, output: Tensor) -> Tensor:
    return output.to(dtype)
