"""Times a repeated call's finalists on the real links, and keeps the fastest."""

from contextlib import suppress
from functools import partial
from operator import mul

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from seqweave.attention.call import Context, PlannedCall, prepare
from seqweave.attention.contests import contests_of
from seqweave.attention.options import Inputs, Options
from seqweave.attention.passes import run_backward, run_forward
from seqweave.attention.probe import seconds_of
from seqweave.attention.races import on_fastest_kernel
from seqweave.plan.problem import Pipeline
from seqweave.plan.search import TIE
from seqweave.ranks.agreement import confirm
from seqweave.ranks.failures import guard
from seqweave.ranks.peers import peers_of

Tensors = Inputs[Tensor, Tensor | None]


def prepare_to_run(
    inputs: Tensors, options: Options, context: Context, group: ProcessGroup | None
) -> PlannedCall:
    call, _ = on_fastest_kernel(prepare(inputs, options, context, group))
    recipe, group = call.recipe, call.group
    if group is None or not recipe.shape:
        return call
    contests = contests_of(group)
    if not contests.is_due(recipe.shape, group, recipe.setting.training):
        return call
    (pipelines, prices), peers = zip(*recipe.finalists, strict=True), peers_of(group)
    recoveries = peers.recoveries
    try:
        # The call itself may fit where a rival does not.
        with suppress(torch.OutOfMemoryError), guard(group, "timing plans"), torch.no_grad():
            confirm(group, "timing plans")
            runs = [partial(_run, call, pipeline, inputs) for pipeline in pipelines]
            scores = list(map(mul, seconds_of(runs, group, recipe.device), prices))
            best = 0 if scores[0] <= TIE * min(scores) else scores.index(min(scores))
            contests.winners[recipe.shape] = pipelines[best]  # before the guard's last round
    finally:
        if peers.recoveries != recoveries:  # Some ranks may have got that far, and others not.
            contests.winners.pop(recipe.shape, None)
    return call._replace(recipe=recipe.following(contests.winners.get(recipe.shape, pipelines[0])))


def _run(call: PlannedCall, pipeline: Pipeline, inputs: Tensors) -> None:
    recipe = call.recipe.following(pipeline)._replace(checks=False, shape="")
    call = call._replace(recipe=recipe)
    output, saved = run_forward(call, inputs, None)
    if recipe.setting.training:
        run_backward(call, saved, output, inputs)
