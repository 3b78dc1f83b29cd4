"""`python tests/stand_in_gpu/run.py ARGUMENTS` is `python ARGUMENTS` under the stand-in.

It imports no torch, and builds the library on first use.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SONAME = "libcuda.so.1"
# The wheels of CUDA's runtime lack the crt/ headers, which Triton's has.
HEADERS = "nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include"


def build():
    """The directory of the library."""
    includes = [Path(sysconfig.get_path("platlib"), folder) for folder in HEADERS]
    if missing := [str(path) for path in includes if not path.is_dir()]:
        sys.exit(f"the stand-in needs a build of torch for CUDA 13, but there is no {missing[0]}")
    sources = sorted((HERE / "driver").iterdir())
    digest = hashlib.sha256(repr([includes, *map(Path.read_bytes, sources)]).encode()).hexdigest()
    directory = ROOT / "build" / "stand-in" / digest[:16]
    if not (directory / SONAME).exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            binary, link = Path(scratch, SONAME), Path(scratch, "libcuda.so")
            command = [
                *shlex.split(os.environ.get("CXX") or "c++"),
                *("-std=c++17", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden"),
                *(f"-isystem{path}" for path in includes),
                *(path for path in sources if path.suffix == ".cpp"),
                *(f"-Wl,-soname,{SONAME}", "-o", binary),
            ]
            subprocess.run(command, check=True)
            link.symlink_to(SONAME)
            for path in link, binary:
                path.replace(directory / path.name)
    return directory


def main():
    directory = build()
    paths = os.environ.get("PYTHONPATH"), ROOT / "python", ROOT / "torch-ext", HERE.parent
    environment = {
        "LD_PRELOAD": str(directory / SONAME),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TRITON_LIBCUDA_PATH": str(directory),
        # What is compiled or tuned for this device must never be taken up by a real one.
        "TRITON_CACHE_DIR": str(directory.parent / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(directory.parent / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(directory),
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment)


if __name__ == "__main__":
    main()
