"""Real ranks for tests, started once for each world size and reused."""

import multiprocessing

import late_transport
import stand_in_gpu
from seqweave import launch
from seqweave_ops import backend as backends
from seqweave_ops import extension

BACKENDS = ("native", "python", "mixed", "triton", "late")

multiprocessing.set_forkserver_preload(
    ["torch", "torch.distributed.device_mesh", "pytest", "hypothesis"]
)


class Pool:
    """`size` ranks, started when first needed and again after a failure."""

    def __init__(self, size, device="cpu", group_timeout=60.0):
        self.size = size
        self._options = {"device": device, "group_timeout": group_timeout}
        # Triton reads TRITON_INTERPRET as it defines a kernel, so those ranks are kept apart.
        self._ranks = {}

    def run(self, function, *args, backend="native", timeout=120.0, keep_failures=False):
        """Give each rank's `function(group, *args)`. `function` is defined at module level."""
        assert backend in BACKENDS, backend
        if backend not in ("python", "late"):
            extension.build()
        interpret = backend == "triton" and self._options["device"] == "cpu"
        if interpret not in self._ranks or self._ranks[interpret].closed:
            self._ranks[interpret] = launch.Ranks(
                self.size,
                share_gpu=True,
                threads=1,
                start_method="forkserver",
                environment={"TRITON_INTERPRET": str(int(interpret))},
                **self._options,
            )
        return self._ranks[interpret].run(
            _call, backend, function, args, timeout=timeout, keep_failures=keep_failures
        )

    def close(self):
        for ranks in self._ranks.values():
            ranks.close()


def _call(group, device, backend, function, args):
    stand_in_gpu.install()
    setting = {
        "mixed": ("native", "python")[group.rank() % 2],
        "triton": "native",
        "late": "auto",
    }.get(backend, backend)
    with backends.use(setting, late_transport if backend == "late" else None):
        return function(group, *args)
