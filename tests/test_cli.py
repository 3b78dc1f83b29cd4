import pytest
import torch

import seqweave
from commands import TORCHRUN, python
from seqweave import check, cli, launch
from seqweave_ops import extension

CHECK = ("-m", "seqweave", "check", "--device=cpu")


def test_check_passes_on_its_own_ranks():
    result = python(*CHECK, "--ranks=3", SEQWEAVE_BACKEND="native")
    assert (result.returncode, result.stderr) == (0, "")
    assert "rank 2: cpu over gloo, native backend, torch pack kernels" in result.stdout
    assert result.stdout.endswith("PASSED\n")


def test_check_joins_torchrun_and_prints_once():
    result = python(*TORCHRUN, *CHECK, SEQWEAVE_BACKEND="python")
    assert result.returncode == 0, result.stderr
    assert "rank 1: cpu over gloo, python backend" in result.stdout
    assert result.stdout.count("PASSED") == 1


def test_check_without_a_compiler_warns_once_and_passes(tmp_path):
    result = python(*CHECK, CXX=tmp_path / "absent", SEQWEAVE_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("FallbackWarning") == 1
    assert "python backend" in result.stdout


def _measure_with_a_fault(group, fault):
    attention = seqweave.attention

    def faulty(q, k, v, *args, **options):
        if fault == "gradient" and group.rank() == 1:
            k.register_hook(lambda grad: grad * 1.1)
        out = attention(q, k, v, *args, **options)
        if fault == "nan" and group.rank() == 1:
            return out + torch.nan
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seqweave, "attention", faulty)
        return check.measure(group, torch.device("cpu"))


@pytest.mark.parametrize("fault", ["gradient", "nan"])
def test_check_fails_when_one_rank_is_wrong(ranks, monkeypatch, capsys, fault):
    monkeypatch.setattr(launch, "run", lambda *_, **__: ranks(2).run(_measure_with_a_fault, fault))
    assert cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "MISMATCH" in printed and "FAILED" in printed


def test_check_refuses_zero_ranks(capsys):
    assert cli.main(["check", "--ranks=0"]) == 1
    assert "at least 1" in capsys.readouterr().err


def test_build_prints_the_binary(capsys):
    assert cli.main(["build"]) == 0
    assert capsys.readouterr().out.strip() == extension.load().__file__


@pytest.mark.parametrize("command", ["build", "check"])
def test_native_without_a_compiler_fails_loudly(tmp_path, command):
    settings = {"CXX": tmp_path / "absent", "SEQWEAVE_CACHE_DIR": tmp_path}
    result = python("-m", "seqweave", command, SEQWEAVE_BACKEND="native", **settings)
    assert result.returncode == 1
    assert "install g++ or set CXX" in result.stderr and "Traceback" not in result.stderr
