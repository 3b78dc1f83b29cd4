"""Tries a model on a few tokens, for what splitting needs and no config tells.

Plain rows are exact if, attention and scans aside, each token's output depends only on that token
and its position id. So both are replaced by functions that mix nothing, and the prover is given the
rest in stages: each layer, and each stretch between foreign code, which itself needs no proof.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqweave.integrations import proof
from seqweave.integrations.patching import package_of
from seqweave.integrations.proof import SHORTEST, Flaw, Trial
from seqweave.integrations.transformers.architecture import Refusal, refuse
from seqweave.integrations.transformers.forms import (
    OUTPUT,
    Forms,
    Path,
    Shapes,
    arguments_of,
    converted,
)
from seqweave.integrations.transformers.head_tiles import for_each_token
from seqweave.integrations.transformers.layout import Layer
from seqweave.integrations.transformers.lone_head import LoneHead
from seqweave.integrations.transformers.origin import Origins
from seqweave.integrations.transformers.patch import Inputs, shadowing
from seqweave.integrations.transformers.positions import NUMBERINGS, Numbering
from seqweave.integrations.transformers.private import accelerate_hooks
from seqweave.integrations.transformers.scans import Scan
from seqweave.integrations.transformers.stage import (
    Kernels,
    intercepting,
    may_differentiate,
    staged,
    undone,
)
from seqweave.integrations.transformers.tokens import Attend
from seqweave.torch_private import uncompiled

_LENGTHS = 7, 11  # for the forms
_LAYERS = nn.Linear, nn.Embedding  # of torch's, which other libraries shard and quantize
_ATTEMPTS = 3  # Rounding may send a token to another expert, but hardly the same one each time.

Finding = TypeVar("Finding")


class Traits(NamedTuple):
    """What a decoder's rehearsal shows."""

    numbering: Numbering | None  # what gives its default positions, if that is known
    layers: tuple[Layer, ...]
    forms: Forms
    foreign: set[nn.Module]  # whose code must have sharded tensors
    plain: set[nn.Module]  # proved on plain rows


class HeadTraits(NamedTuple):
    loss_adds_up: bool = False  # whether it is a sum over `shift_labels`
    has_kernels: bool = False  # in foreign code, which therefore needs plain rows
    is_fused: bool = False  # whether it forms no logits for that loss
    untiled: str | None = None  # why it cannot run without its decoder


class Rehearsal(Generic[Finding]):
    """What `script(batch)` finds out about a model, in evaluation and in training."""

    def __init__(self, model: nn.Module, script: Callable[[int], Finding]) -> None:
        self._model, self._script = model, script
        self._parts: list[object] = []
        self._findings: dict[bool | tuple[bool, ...], Finding | str] = {}

    def is_of(self, parts: list[object]) -> bool:
        return self._parts == parts

    def verdicts(self) -> str:
        """For the ranks to agree on."""
        return ", ".join(
            "fails" if isinstance(x, str) else "passes" for x in self._findings.values()
        )

    def findings(self) -> list[Finding]:
        return [x for x in self._findings.values() if not isinstance(x, str)]

    @uncompiled
    def finding(self, batch: int, parts: list[object]) -> Finding | str:
        """For the mode that the model is in: the script's answer, or why it refused."""
        modes = tuple(module.training for module in self._model.modules())
        if not self.is_of(parts):  # Both modes run now, while the weights are at hand.
            self._findings = {x: self._run((x,) * len(modes), batch) for x in (False, True)}
            self._parts = parts
        if not isinstance(self._findings[any(modes)], str) or len(set(modes)) == 1:
            return self._findings[any(modes)]
        if modes not in self._findings:  # The part at fault may be frozen.
            self._findings[modes] = self._run(modes, batch)
        return self._findings[modes]

    def _run(self, modes: tuple[bool, ...], batch: int) -> Finding | str:
        for samples in dict.fromkeys((1, batch)):  # Adapters may be chosen for each sample.
            try:
                with staged(self._model, modes):
                    return self._script(samples)
            except torch.OutOfMemoryError:
                raise
            except Refusal as refusal:
                reason = refusal.reason
                break
            except Exception as error:
                reason = f"it fails in seqweave's rehearsal ({type(error).__name__}: {error})"
        return "in training mode, " * any(modes) + reason


class Run(Protocol):
    def __call__(
        self, inputs: Inputs, attend: Attend, scan: Scan, *, rehearsed: Tensor
    ) -> ModelOutput: ...


def rehearse_decoder(decoder: Any, run: Run, found: Origins, batch: int) -> Traits:
    """Refuse a decoder whose stock code cannot run on plain rows."""
    script = _Script(decoder, run, batch)
    kernels, shapes = Kernels(), [Shapes(batch, length) for length in _LENGTHS]
    for each in shapes:
        by_default = script.record(each, kernels, found)
    forms, layers = Forms(decoder, *shapes), tuple(script.layers)
    with_kernels = {found.foreign.get(module) for module in kernels.callers}
    with_kernels -= {found.foreign.get(module) for module in kernels.mixers}
    foreign = {module for module, code in found.foreign.items() if code not in with_kernels}
    if not by_default[:-1] and not decoder.training:
        refuse(decoder, "none of its layers uses transformers' AttentionInterface")

    stages = _Stages(script, forms, forms.opened(foreign, ()))
    with torch.set_grad_enabled(bool(kernels.callers) and may_differentiate(decoder)):
        flaw = _lasting_flaw(stages.run)
    if flaw is not None:
        again = partial(script.trace, script.padded(SHORTEST))
        if flaw.reason == proof.COUNTS and decoder.training and not _agree(again(1), again(2)):
            # Draws that cannot be stilled, such as sampled experts, leave nothing to compare.
            with staged(decoder, [False for _ in decoder.modules()]):
                return rehearse_decoder(decoder, run, found, batch)
        refuse(decoder, f"in {flaw.part}, outside attention and known scans, {flaw.reason}")

    def fits(numbering: Numbering) -> bool:
        inputs = script.padded(_LENGTHS[-1])
        given = inputs | {"position_ids": numbering(decoder, inputs)}
        return _agree(script.trace(given), by_default)

    return Traits(next(filter(fits, NUMBERINGS), None), layers, forms, foreign, stages.plain)


class _Script:
    """Runs a decoder with attention and scans that mix nothing."""

    def __init__(self, decoder: Any, run: Run, batch: int) -> None:
        self.decoder, self._run, self.batch = decoder, run, batch
        self.layers: list[Layer] = []

    def padded(self, length: int) -> Inputs:
        ids = _some_ids(self.decoder, self.batch, torch.arange(length, device="cpu"))
        real = (torch.arange(length, device=ids.device) > 1).long().expand(self.batch, -1)
        return {"input_ids": ids, "attention_mask": real}

    def trace(self, inputs: Inputs, seed: int = 0) -> list[Tensor]:
        """The inputs of every attention and scan, then the output."""
        seen: list[Tensor] = []
        self.run(inputs, seen.append, seed)
        return seen

    def run(
        self,
        inputs: Inputs,
        see: Callable[[Tensor], None],
        seed: int = 0,
        see_buffer: Callable[[nn.Module, Tensor], None] = lambda *_: None,
    ) -> None:
        self.layers.clear()

        def attend(
            q: Tensor, k: Tensor, v: Tensor, window: Any, is_causal: bool, **_: object
        ) -> Tensor:
            for x in q, k, v:
                see(x)
            left, right = window or (None, 0 if is_causal else None)
            low = None if left is None else -left
            self.layers.append(Layer(q.shape[2], k.shape[2], q.shape[3] + v.shape[3], low, right))
            return v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)

        def scan(recurrence: object, tokens: list[Tensor], **_: object) -> Tensor:
            for x in tokens:
                see(x)
            return tokens[0].contiguous()

        positions = torch.arange(SHORTEST, device=inputs["input_ids"].device)[None]
        with undone(self.decoder, seed) as changed_buffers:
            see(self._run(inputs, attend, scan, rehearsed=positions)["last_hidden_state"])
            for module, buffer in changed_buffers():
                see_buffer(module, buffer)

    def record(self, shapes: Shapes, kernels: Kernels, found: Origins) -> list[Tensor]:
        running = [self.decoder]

        def note(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Inputs) -> Any:
            shapes.callers[module].add(running[-1])
            named = arguments_of(module).named(args, kwargs)
            shapes.note(module, named)
            running.append(module)
            with kernels.watching(module if module in found.foreign else None):
                output = call(*args, **kwargs)
            running.pop()
            shapes.note(module, named)
            shapes.note(module, output, OUTPUT)
            return output

        with intercepting(self.decoder, note):
            return self.trace(self.padded(shapes.length))


class _Stages:
    """Hands the prover what enters and leaves each stretch of code that will see plain rows."""

    def __init__(self, script: _Script, forms: Forms, opened: set[nn.Module]) -> None:
        self._script, self._forms, self._opened = script, forms, opened
        self._names = {module: name for name, module in script.decoder.named_modules()}
        self._names[script.decoder] = "its own forward"
        self._embedding = script.decoder.get_input_embeddings()
        self._running = [(script.decoder, True)]  # with whether each is on plain rows
        self.plain = {script.decoder}

    def run(self, attempt: int, trial: Trial) -> None:
        def see(x: Tensor) -> None:
            module, is_on_rows = self._running[-1]
            if is_on_rows:
                trial.found(x, 1, self._names[module])

        def see_buffer(module: nn.Module, x: Tensor) -> None:
            if module in self.plain:  # Its statistics would be of one rank's tokens.
                trial.found(x, None, self._names[module])

        decoder, batch = self._script.decoder, self._script.batch
        ids = _some_ids(decoder, batch, trial.rows + attempt * SHORTEST)
        inputs = {"input_ids": ids, "position_ids": trial.rows.to(ids.device)[None]}
        # A gap in the positions must not start a document.
        inputs["cu_seq_lens_q"] = torch.arange(batch + 1, device="cpu") * len(trial.rows)
        with intercepting(decoder, partial(self._call, trial)):
            self._script.run(inputs, see, see_buffer=see_buffer)

    def _call(
        self, trial: Trial, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Inputs
    ) -> Any:
        (caller, outside), forms = self._running[-1], self._forms
        # Sharded tensors serve torch's other layers, which foreign code may use across tokens.
        is_known = package_of(type(module)) != "torch" or isinstance(module, _LAYERS)
        inside = module not in self._opened and (outside or (is_known and forms.has_tokens(module)))
        if inside:
            self.plain.add(module)
        arguments = arguments_of(module)
        named = arguments.named(args, kwargs)
        if inside != outside:
            converted(named, partial(self._handed, trial, module, caller, outside, inside))
            args, kwargs = arguments.passed(named, len(args))
        self._running.append((module, inside))
        output = call(*args, **kwargs)
        self._running.pop()
        if inside != outside or (inside and (forms.is_item(module) or module is self._embedding)):
            out = partial(self._handed, trial, module, module, inside, outside)
            output = converted(output, out, OUTPUT)
        return output

    def _handed(
        self,
        trial: Trial,
        module: nn.Module,
        source: nn.Module,
        from_rows: bool,
        to_rows: bool,
        path: Path,
        x: Tensor,
    ) -> Tensor:
        dim = self._forms.of.get(module, {}).get((path, x.dim()))
        # An indexer's choice of keys is handed from layer to layer, and is part of attention.
        if dim is None or type(x) is not Tensor or (from_rows and not x.is_floating_point()):
            return x
        rows = x.unflatten(0, (self._script.batch, -1)) if dim == 0 else x
        if from_rows:
            trial.found(rows, dim or 1, self._names[source])
        if not to_rows:  # Foreign code may not expect a NaN.
            return x.nan_to_num(0.5)
        return trial.given(rows, dim or 1, self._names[module]).reshape(x.shape).contiguous()


def rehearse_head(
    model: Any, decoder: nn.Module, run: Callable[[Inputs], ModelOutput], batch: int
) -> HeadTraits:
    """Refuse a head that cannot run on plain rows."""
    ids = _some_ids(decoder, batch, torch.arange(SHORTEST, device="cpu"))
    kernels, outputs = Kernels(), []
    with decoder.register_forward_hook(lambda *call: outputs.append(call[-1])), undone(model):
        output = run({"input_ids": ids})
    if any("loss" in name and "aux" not in name for name in output):
        refuse(model, "it has a loss that needs no labels")
    states, quiet = outputs[-1]["last_hidden_state"], {}
    if getattr(decoder.config, "output_router_logits", False):
        quiet["output_router_logits"] = False

    def forward(**inputs: object) -> ModelOutput:
        with undone(model):
            return run(inputs | quiet)

    def on(states: Tensor, call: Callable[..., Any] = forward, **inputs: object) -> Any:
        given = type(outputs[-1])(last_hidden_state=states)
        with shadowing(decoder, forward=lambda *_, **__: given):
            return call(**inputs)

    def in_tiles(**inputs: object) -> Tensor:
        head = LoneHead(model, decoder, forward, ids.numel())
        head.on_first_token(inputs)
        return for_each_token(head, lambda run, x, _: run(x)["logits"], ids)

    def attempt(number: int, trial: Trial) -> None:
        given = trial.given(states.roll(number, 1)[:, trial.rows], 1)
        logits = on(given.contiguous(), input_ids=ids[:, trial.rows])["logits"]
        if given.isnan().any() and not logits.isnan().any():
            refuse(model, "its logits do not come from its decoder's output")
        trial.found(logits, 1)

    if (flaw := _lasting_flaw(attempt)) is not None:
        refuse(model, flaw.reason)
    targets, count = ids.flip(1), 3.0
    labelled = partial(on, states, input_ids=ids, labels=ids, num_items_in_batch=count)
    with kernels.watching(model):
        logits = on(states, input_ids=ids)["logits"].float()
        output = labelled(shift_labels=targets)
    expected = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten().to(logits.device), reduction="sum"
    )
    adds_up = _agree([output["loss"].float().view(1, 1) * count], [expected.view(1, 1)])
    # A small term that ignores the labels, such as a z-loss, would count once for each tile.
    adds_up = adds_up and not labelled(shift_labels=torch.full_like(ids, -100))["loss"]
    try:
        is_same = _agree([on(states, in_tiles, input_ids=ids).float()], [logits])
        untiled = None if is_same else "its head reads more than the last hidden state"
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        untiled = f"its head fails without its decoder ({type(error).__name__}: {error})"
    has_kernels = bool(kernels.callers - kernels.mixers)
    return HeadTraits(adds_up, has_kernels, output.get("logits") is None, untiled)


def _lasting_flaw(run: Callable[[int, Trial], None]) -> Flaw | None:
    """One that shows with each set of tokens."""
    lasting = proof.flaws(partial(run, 0), SHORTEST)
    for attempt in range(1, _ATTEMPTS):
        if lasting and all(flaw.reason == proof.COUNTS for flaw in lasting):
            lasting &= proof.flaws(partial(run, attempt), SHORTEST)
    return min(lasting, key=lambda flaw: (flaw.reason == proof.COUNTS, flaw), default=None)


def _some_ids(decoder: Any, batch: int, numbers: Tensor) -> Tensor:
    """Ordinary tokens: the special ones lie at either end of a vocabulary."""
    size = decoder.config.vocab_size
    device = _working_device(decoder.get_input_embeddings())
    return (numbers % max(size // 3, 1) + size // 3).to(device).repeat(batch, 1)


def _working_device(module: nn.Module) -> torch.device:
    """Offloaded weights rest on another."""
    for hook in (hook for part in module.modules() for hook in accelerate_hooks(part)):
        if (device := getattr(hook, "execution_device", None)) is not None:
            return torch.device(device)
    weight = next(module.parameters())
    mesh = getattr(weight, "device_mesh", None)
    return weight.device if mesh is None else torch.device(mesh.device_type)


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    return len(these) == len(those) and not any(
        a.shape != b.shape or proof.rows_apart(a.transpose(0, 1), b.transpose(0, 1)).any()
        for a, b in zip(these, those, strict=True)
    )
