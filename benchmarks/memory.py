"""Peak tensor memory of a step."""

import gc
from itertools import accumulate

import torch

from benchmarks.timing import Step


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that `step` holds at once beyond what was there before, its result included."""
    if device.type == "cuda":
        gc.collect()  # What is freed meanwhile would hide as much of the step's own.
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))
