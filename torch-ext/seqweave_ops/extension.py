"""Finds, or compiles, the C++ extension for the torch that is running.

A binary built for another torch imports cleanly and then crashes, so each is named by a fingerprint
of everything that it depends on, and only an exact match is ever loaded.
"""

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

MODULE = "seqweave_ops._native"

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries csrc/ and torch-ext/ under native/; an editable install runs from the checkout.
_ROOT = _PACKAGE / "native" if (_PACKAGE / "native").is_dir() else _PACKAGE.parent.parent
_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall")


class BuildError(RuntimeError):
    """The extension cannot be compiled or loaded."""


def sources() -> list[Path]:
    csrc = _ROOT / "csrc"
    binding = _ROOT / "torch-ext" / "torch_binding.cpp"
    return [binding, *sorted(csrc.glob("*.cpp")), *sorted(csrc.glob("*.h"))]


def binary_name() -> str:
    facts = (
        str(torch.__version__),
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        sysconfig.get_config_var("SOABI"),
        _FLAGS,
        [path.read_bytes() for path in sources()],
    )
    return f"native-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}.so"


def cache_directory() -> Path:
    if chosen := os.environ.get("SEQWEAVE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "seqweave")


def build() -> Path:
    """Give the binary for this torch, compiling it unless the wheel or the cache has it."""
    from filelock import FileLock

    try:
        name = binary_name()
        if (_ROOT / name).exists():
            return _ROOT / name
        binary = cache_directory() / name
        if not binary.exists():
            binary.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(binary.with_suffix(".lock")):
                if not binary.exists():
                    compile_to(binary)
    except OSError as error:
        raise BuildError(
            f"the extension cannot be built (SEQWEAVE_CACHE_DIR sets where): {error}"
        ) from error
    return binary


@functools.cache
def load() -> ModuleType:
    binary = build()
    spec = importlib.util.spec_from_file_location(MODULE, binary)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"{binary} does not load (delete it to rebuild): {error}") from error
    return module


def compile_to(binary: Path) -> None:
    """Compile beside `binary` and rename, so that no process sees half a file."""
    import ninja

    compiler = shlex.split(os.environ.get("CXX", "").strip() or "c++")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"the C++ compiler {compiler[0]!r} was not found: install g++ or set CXX")
    with tempfile.TemporaryDirectory(prefix="build-", dir=binary.parent) as directory:
        Path(directory, "build.ninja").write_text(_ninja_file(compiler), encoding="utf-8")
        result = subprocess.run(
            [Path(ninja.BIN_DIR, "ninja"), "--quiet"],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode != 0:
            raise BuildError(f"the extension did not compile:\n{result.stdout[-4000:]}")
        os.replace(Path(directory, "native.so"), binary)


def _ninja_file(compiler: list[str]) -> str:
    import pybind11

    def command(*words: object) -> str:
        return shlex.join([*compiler, *map(str, words)]).replace("$", "$$")

    torch_root = Path(torch.__file__).parent
    # torch's own copy of pybind11 comes first: process groups only cross between matching versions.
    includes = [
        torch_root / "include",
        torch_root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
        pybind11.get_include(),
    ]
    flags = [
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{_ROOT / 'csrc'}",
        *(f"-isystem{path}" for path in includes),
    ]
    libraries = [f"-L{torch_root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]
    objects = {f"{path.stem}.o": path for path in sources() if path.suffix == ".cpp"}
    steps = {name: command(*flags, "-c", path, "-o", name) for name, path in objects.items()}
    link = command("-shared", *objects, *libraries, "-o", "native.so")
    return (
        "rule run\n  command = $line\n"
        + "".join(f"build {name}: run\n  line = {line}\n" for name, line in steps.items())
        + f"build native.so: run {' '.join(objects)}\n  line = {link}\n"
    )
