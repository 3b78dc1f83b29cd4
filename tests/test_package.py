"""The package as a whole: its version, its extras, and the private names that it relies on."""

import ast
import importlib
import importlib.metadata
import pkgutil
import re
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch

import seqweave as sw
from seqweave.integrations.versions import TESTED, UntestedVersionWarning

ROOT = Path(sw.__file__).parents[2]
SOURCES = [path for folder in ("python", "torch-ext") for path in (ROOT / folder).rglob("*.py")]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_version_is_the_installed_one():
    assert sw.__version__ == importlib.metadata.version("seqweave")


@pytest.mark.parametrize("library", TESTED)
def test_an_extra_names_the_tested_range(library):
    major, minor = TESTED[library].split(".")
    assert (
        f"{library}>={major}.{minor},<{major}.{int(minor) + 1}"
        in PROJECT["optional-dependencies"][library]
    )


def _parallelize_beside(group, version):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "trl", types.SimpleNamespace(__version__=version))
        model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1, 1)))
        with pytest.warns(
            UntestedVersionWarning, match=f"trl {TESTED['trl']}, but this is {version}"
        ):
            sw.parallelize(model, group)


def test_an_untested_version_is_named(ranks):
    ranks(2).run(_parallelize_beside, f"{TESTED['trl']}0.0")


def _nodes(sources=SOURCES):
    return [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _private_torch_names(sources):
    paths = set()
    for node in _nodes(sources):
        if isinstance(node, ast.ImportFrom) and node.module:
            paths |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            paths.add(ast.unparse(node))
    return {p for p in paths if re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*", p)}


def test_private_torch_names_stay_in_their_modules():
    users = {path.stem for path in SOURCES if _private_torch_names([path])}
    assert users == {"torch_private", "sdpa", "compiling", "launcher", "ring"}


def test_thread_locals_have_no_defaults_on_their_class():
    """torch 2.11's compiler would read the default in the place of the thread's own value."""
    classes = [x for x in _nodes() if isinstance(x, ast.ClassDef)]
    local = [x for x in classes if "threading.local" in map(ast.unparse, x.bases)]
    fields = [x for kind in local for x in kind.body if isinstance(x, ast.Assign | ast.AnnAssign)]
    assert local and [ast.unparse(x) for x in fields if x.value] == []


def test_torch_still_has_each_private_name():
    paths = {p for p in _private_torch_names(SOURCES) if torch.version.cuda or "._cuda_" not in p}

    def is_gone(path):
        try:
            pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return True
        return False

    assert len(paths) > 20 and sorted(filter(is_gone, paths)) == []


def test_the_model_libraries_still_have_each_private_attribute():
    """An attribute of an instance cannot be looked up, so it is sought in their source."""
    used, ours = set(), set()
    for node in _nodes():
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (ours if is_own else used).add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_[a-z_]+[a-z]", str(node.value)):
            used.add(node.value)
    missing = {name for name in used - ours if _is_private(name) and "seqweave" not in name}
    assert "_diffusers_hook" in missing
    for library in "trl", "peft", "accelerate", "diffusers", "transformers", "torch":
        for path in Path(pytest.importorskip(library).__file__).parent.rglob("*.py*"):
            if missing and path.suffix != ".pyc":
                text = path.read_text(errors="replace")
                missing = {name for name in missing if name not in text}
    missing -= {"_checkpoint_internal", "_checkpoint_internal_hook"}  # from torch 2.16
    if torch.__version__ < "2.13":
        missing -= {"_fsdp_param_groups", "_stable_hash_for_caching"}
    compiled = torch.distributed.ProcessGroup, torch.distributed.ProcessGroupGloo, sys
    assert missing - {name for holder in compiled for name in dir(holder)} == set()
