"""Compile Triton kernels for GPUs that are not there, from a launcher's real arguments."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Launch(NamedTuple):
    kernel: JITFunction
    args: tuple
    options: dict[str, Any]

    def _bind(self, target):
        backend = make_backend(TARGETS[target])
        binder = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        return backend, *binder(*self.args, **self.options)

    def cache_key(self, target="sm_90"):
        """Triton's own specialisation: launches with equal keys share one compiled kernel."""
        _, _, specialization, options = self._bind(target)
        return repr((self.kernel, specialization, options))

    def compile(self, target):
        backend, *bound = self._bind(target)
        options, *source = self.kernel._pack_args(backend, self.options, *bound)
        return triton.compile(ASTSource(self.kernel, *source), TARGETS[target], vars(options))


def record_launches(launcher, *args):
    """The launches that `launcher(*args)` makes. None of them runs."""
    launches = []

    def record(kernel, *args, grid, warmup, **options):
        launches.append(Launch(kernel, args, options))

    with mock.patch.object(JITFunction, "run", record):
        launcher(*args)
    return launches


def access_bits(compiled, operation):
    """The width of each global load ("ld") or store ("st") in an NVIDIA kernel."""
    pattern = rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s"
    return [int(n or 1) * int(bits) for n, bits in re.findall(pattern, compiled.asm["ptx"])]


def spills(compiled):
    """Bytes of stack and local memory a thread on NVIDIA, or spilled vector registers on AMD."""
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return sum(int(re.search(rf"\b{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
