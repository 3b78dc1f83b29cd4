"""Installs the committed tree outside the checkout, as users do. Run by `make test-install`.

Each installation borrows torch from a Python at hand. To try a change of torch too, set
SEQWEAVE_TEST_OTHER_PYTHON to the same version of Python with another torch, ninja and pybind11.
"""

import os
import subprocess
from pathlib import Path

import pytest

from commands import python

pytestmark = pytest.mark.install

ROOT = Path(__file__).parent.parent


def _pip(*args):
    result = python("-m", "pip", *args, "--no-deps", PYTHONPATH="", timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


def _check(site, **settings):
    """Run the installed command, and give its output and the binaries that it compiled."""
    cache = site.parent / "cache"
    settings = {"SEQWEAVE_BACKEND": "native", "SEQWEAVE_CACHE_DIR": cache} | settings
    command = site / "bin" / "seqweave", "check", "--device=cpu"
    result = python(*command, cwd=site.parent, PYTHONPATH=site, timeout=900, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr, list(cache.glob("*.so"))


@pytest.fixture(scope="module")
def compiled_wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "clone", "--quiet", ROOT, directory / "clone"], check=True)
    _pip("wheel", "--no-build-isolation", "--wheel-dir", directory, directory / "clone")
    (wheel,) = directory.glob("*.whl")
    return wheel


def test_a_wheel_built_beside_torch_needs_no_compiler(compiled_wheel, tmp_path):
    assert "none-any" not in compiled_wheel.name
    _pip("install", "--target", tmp_path / "site", compiled_wheel)
    printed, compiled = _check(tmp_path / "site", CXX="no-such-compiler")
    assert "native backend" in printed and not compiled


def test_another_torch_rebuilds(compiled_wheel, tmp_path):
    other = os.environ.get("SEQWEAVE_TEST_OTHER_PYTHON")
    if not other:
        pytest.skip("SEQWEAVE_TEST_OTHER_PYTHON is not set")
    _pip("install", "--target", tmp_path / "site", compiled_wheel)
    printed, compiled = _check(tmp_path / "site", executable=other)
    assert "native backend" in printed and len(compiled) == 1


def test_a_git_url_falls_back_without_a_compiler_and_builds_with_one(tmp_path):
    _pip("install", "--target", tmp_path / "site", f"git+{ROOT.as_uri()}")
    printed, compiled = _check(tmp_path / "site", SEQWEAVE_BACKEND="auto", CXX="no-such-compiler")
    assert "python backend" in printed and printed.count("FallbackWarning") == 1 and not compiled
    printed, compiled = _check(tmp_path / "site")
    assert "native backend" in printed and len(compiled) == 1
