"""flash-linear-attention's and Mamba 2's own Triton kernels under `sw.scan`.

They run in Triton's interpreter. `make test-scan-kernels` installs them.
"""

import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import seqweave as sw
from test_scan import delta_kernel, mamba2_kernel

LENGTH = 150
DOCUMENTS = [0, 3, 4, 70, 100, 101, 135, LENGTH]  # The third crosses from one rank to the next.


@contextmanager
def without_a_gpu():
    """Tuning would time the kernels, and Mamba's launchers ask about their device."""
    from triton.runtime.autotuner import Autotuner

    properties = mock.Mock(return_value=SimpleNamespace(multi_processor_count=1))
    with (
        mock.patch.object(Autotuner, "_bench", return_value=[1.0] * 3),
        mock.patch.multiple(torch.cuda, device=mock.MagicMock(), get_device_properties=properties),
    ):
        yield


class Counter(int):
    """A loop's counter, which a compiled kernel can cast and the interpreter's cannot."""

    def to(self, dtype):
        return int(self)


def delta_rule(draw):
    kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *ends: map(Counter, range(*ends))

    def by_token(q, k, v, g, beta, **states):
        return delta_kernel(q, k, v, g.exp()[..., None], beta, **states)

    v, q, k = (F.normalize(draw(1, 16), dim=-1) for _ in range(3))
    inputs = [v, q, k, -draw(1).abs() / 20, draw(1).sigmoid()]
    return sw.recurrent.delta_rule, partial(kernel, scale=1.0), by_token, [], inputs


def mamba2(draw):
    # The package's own module imports its CUDA extension, which these kernels do not use.
    package = sys.modules.setdefault("mamba_ssm", ModuleType("mamba_ssm"))
    package.__path__ = vars(package).get("__path__") or PLACES["mamba_ssm"]
    kernel = import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    inputs = [draw(2, 16), draw(2).abs() / 10, draw(1, 16), draw(1, 16)]
    A = -torch.tensor([0.1, 1.0], device=inputs[0].device)
    return sw.recurrent.mamba2, partial(kernel, chunk_size=32), mamba2_kernel, [A], inputs


PLACES = {
    name: list(spec.submodule_search_locations)
    for name in ("fla", "mamba_ssm")
    if (spec := find_spec(name))
}


def against_a_loop(group, library, documents):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(1, LENGTH, *shape, generator=generator)

    with without_a_gpu():
        recurrence, kernel, by_token, bound, inputs = library(draw)
        leaves = [x.requires_grad_() for x in (*inputs, *bound)]
        counted = mock.create_autospec(lambda *_, cu_seqlens=None, seq_idx=None, **__: None)
        counted.side_effect = kernel
        own = [sw.shard(x, 1, group) for x in inputs]
        out = sw.scan(partial(recurrence, counted, *bound), own, group, cu_seqlens=documents)
        grads = [sw.all_reduce(x, group) for x in torch.autograd.grad(out.square().sum(), leaves)]
    expected = sw.scan(partial(recurrence, by_token, *bound), inputs, None, cu_seqlens=documents)
    found = sw.all_gather(out, 1, group), *grads
    wanted = expected, *torch.autograd.grad(expected.square().sum(), leaves)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    return counted.call_count


@pytest.mark.parametrize(
    ("package", "library", "documents", "calls"),
    [
        ("fla", delta_rule, None, [1, 1, 1]),
        ("fla", delta_rule, DOCUMENTS, [1, 2, 1]),  # one more for a state that comes in
        ("mamba_ssm", mamba2, None, [1, 1, 1]),
        ("mamba_ssm", mamba2, DOCUMENTS, [1, 1, 1]),
    ],
)
def test_outputs_and_gradients(ranks, package, library, documents, calls):
    if package not in PLACES:
        pytest.skip("run `make test-scan-kernels`")
    assert ranks(3).run(against_a_loop, library, documents, backend="triton") == calls
