import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from commands import python
from seqweave_ops import backend, extension, fallback


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, under a name that needs quoting, and no extension loaded."""
    directory = tmp_path / "a $cache: it's"
    monkeypatch.setenv("SEQWEAVE_CACHE_DIR", str(directory))
    monkeypatch.setattr(extension, "load", extension.load.__wrapped__)
    return directory


@pytest.fixture
def compiler_calls(tmp_path, monkeypatch):
    """The log of a stand-in compiler, which writes junk wherever it is told to."""
    script, log = tmp_path / "my $compiler.sh", tmp_path / "calls"
    script.write_text(
        f'for last; do :; done; echo junk > "$last"; echo "$last" >> {shlex.quote(str(log))}'
    )
    monkeypatch.setenv("CXX", shlex.join(["sh", str(script)]))
    return log


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "2.99.0"),
        (torch.version, "git_version", "0" * 40),
        (torch, "compiled_with_cxx11_abi", lambda: None),
        (extension.sysconfig, "get_config_var", lambda _: "cpython-399"),
    ],
    ids=["version", "commit", "abi", "python"],
)
def test_the_fingerprint_follows_torch_and_python(monkeypatch, owner, name, value):
    before = extension.binary_name()
    monkeypatch.setattr(owner, name, value)
    assert extension.binary_name() != before


def test_the_fingerprint_follows_each_source_but_not_its_place(monkeypatch, tmp_path):
    names = [extension.binary_name()]
    for folder in ("csrc", "torch-ext"):
        shutil.copytree(extension._ROOT / folder, tmp_path / folder)
    monkeypatch.setattr(extension, "_ROOT", tmp_path)
    assert extension.binary_name() == names[0]
    for source in [*(tmp_path / "csrc").iterdir(), *(tmp_path / "torch-ext").glob("*.cpp")]:
        source.write_text(source.read_text() + "\n")
        names.append(extension.binary_name())
    assert len(set(names)) == len(names) > 2


def test_racing_builds_compile_once_and_another_torch_again(cache, compiler_calls, monkeypatch):
    with ThreadPoolExecutor(4) as threads:
        (binary,) = set(threads.map(lambda _: extension.build(), range(4)))
    assert compiler_calls.read_text().count("native.so") == 1
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == [binary]

    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert extension.build() != binary
    assert compiler_calls.read_text().count("native.so") == 2


def _falls_back(reason):
    with backend.use("auto"), pytest.warns(backend.FallbackWarning, match=reason) as warned:
        assert backend.transport() is backend.transport() is fallback
        assert backend.transport_name() == "python"
    assert len(warned) == 1
    with backend.use("native"), pytest.raises(extension.BuildError, match=reason):
        backend.transport()


def test_no_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    _falls_back("'no-such-compiler' was not found")


def test_a_failing_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-c", "exit('no ' + 'headers')"]))
    _falls_back("no headers")
    assert not list(cache.glob("*.so"))


def test_a_binary_that_does_not_load(cache, compiler_calls):
    _falls_back("delete it to rebuild")


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file in the way")
    _falls_back("SEQWEAVE_CACHE_DIR")


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SEQWEAVE_BACKEND", "fast")
    monkeypatch.setattr(backend, "_setting", None)
    monkeypatch.setattr(backend, "_transport", None)
    with pytest.raises(ValueError, match="one of auto, native, python, not 'fast'"):
        backend.transport()


@pytest.mark.parametrize(
    ("setting", "device", "interpret", "expected"),
    [
        ("auto", "cuda", "0", True),
        ("auto", "cpu", "0", False),
        ("native", "cpu", "1", True),
        ("python", "cuda", "0", False),
        ("python", "cpu", "1", False),
    ],
)
def test_where_triton_runs(monkeypatch, setting, device, interpret, expected):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with backend.use(setting):
        assert backend.use_triton(torch.device(device)) is expected


def test_importing_neither_builds_nor_imports_triton(cache):
    result = python("-c", "import sys, seqweave, seqweave.cli; print('triton' in sys.modules)")
    assert result.stdout == "False\n", result.stderr
    assert not cache.exists()
