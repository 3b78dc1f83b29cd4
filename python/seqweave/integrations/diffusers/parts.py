"""Which of a pipeline's components are split, as components come and go."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn
from torch.distributed import ProcessGroup

from seqweave.integrations.common import Split
from seqweave.integrations.installed import Install, apply, split_of, unwrap

# From a part, and whether it is a denoiser, to what splits it. None leaves it whole.
Choose = Callable[[nn.Module, bool], Install | None]


def is_denoiser(name: str) -> bool:
    return "transformer" in name or "unet" in name


def parts_of(pipeline: Any) -> dict[str, nn.Module]:
    """The denoisers, ControlNets and VAEs, in any wrappers. The rest run whole on every rank."""
    parts: dict[str, nn.Module] = {}
    for name, part in sorted(vars(pipeline).items()):
        if not isinstance(part, nn.Module):
            continue
        nets = getattr(part, "nets", None) if "controlnet" in name else None
        if isinstance(nets, nn.ModuleList):
            parts |= {f"{name}.{index}": net for index, net in enumerate(nets)}
        elif is_denoiser(name) or "controlnet" in name or "vae" in name:
            parts[name] = part
    return parts


class _Held(NamedTuple):
    part: nn.Module
    split: Split


class Parts:
    """Splits denoisers over the `lane`, if there is one, and all else over the pipeline's group."""

    def __init__(self, split: Split, lane: ProcessGroup | None, choose: Choose) -> None:
        self._whole, self._choose = split, choose
        self._lane = split if lane is None else split.like(lane)
        if lane is not None:
            split.on_undo(self._lane.undo)
        self._held: list[_Held] = []

    def refresh(self, pipeline: Any, replace: bool = False) -> None:
        """Release the parts that have gone, and split the new ones, all or none.

        Unless told to `replace` it, this keeps a split over the right ranks that a part came with.
        """
        parts = {name: unwrap(part) for name, part in parts_of(pipeline).items()}
        for held in [held for held in self._held if held.part not in parts.values()]:
            held.split.undo()
            self._held.remove(held)
            self._whole.forget_models()
        added: list[_Held] = []
        with ExitStack() as on_failure:
            for name, part in parts.items():
                trunk = self._lane if is_denoiser(name) else self._whole
                if not (replace or self._needs_split(part, trunk)):
                    continue
                # A lane of one rank has no sequence to split, so it takes any model.
                is_alone = trunk is not self._whole and trunk.size == 1
                if install := _leave_whole if is_alone else self._choose(part, is_denoiser(name)):
                    added.append(_Held(part, trunk.branch()))
                    on_failure.callback(apply(part, added[-1].split, install))
            on_failure.pop_all()
        self._held += added

    def _needs_split(self, part: nn.Module, trunk: Split) -> bool:
        if current := split_of(part):
            return current.group is not trunk.group
        return all(held.part is not part for held in self._held)  # or the user has undone it


def describe_components(pipeline: Any) -> dict[str, Any]:
    """What the ranks must have in common: the parts, and how schedulers and guiders are set."""
    described: dict[str, Any] = {
        name: type(unwrap(part)).__name__ + (", split" if split_of(part) else "")
        for name, part in parts_of(pipeline).items()
    }
    for name, component in vars(pipeline).items():
        config = None if isinstance(component, nn.Module) else getattr(component, "config", None)
        if isinstance(config, Mapping):
            public = {key: value for key, value in config.items() if not key.startswith("_")}
            described[name] = {"class": type(component).__name__, **public}
    return described


def _leave_whole(part: nn.Module, split: Split) -> None:
    pass
