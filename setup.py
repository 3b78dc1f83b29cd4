"""Ships the C++ sources inside the package, and a compiled extension where torch is importable.

pip's isolated build cannot see the user's torch, so there the first use compiles instead.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
CAN_COMPILE = all(importlib.util.find_spec(name) for name in ("torch", "ninja", "pybind11"))


class BuildWithExtension(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        native = Path(self.build_lib, "seqweave_ops", "native")
        shutil.rmtree(native, ignore_errors=True)
        shutil.copytree(ROOT / "csrc", native / "csrc")
        (native / "torch-ext").mkdir()
        shutil.copy(ROOT / "torch-ext" / "torch_binding.cpp", native / "torch-ext")
        if CAN_COMPILE:
            sys.path.insert(0, str(ROOT / "torch-ext"))
            from seqweave_ops import extension

            try:
                extension.compile_to(native / extension.binary_name())
            except extension.BuildError as error:
                self.warn(f"shipping the extension as sources only: {error}")


class MaybeBinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return CAN_COMPILE


setup(
    packages=find_packages("python") + find_packages("torch-ext"),
    package_dir={"seqweave": "python/seqweave", "seqweave_ops": "torch-ext/seqweave_ops"},
    package_data={"": ["py.typed"]},
    cmdclass={"build_py": BuildWithExtension},
    distclass=MaybeBinaryDistribution,
)
