from unittest import mock

import pytest
import torch

import seqweave
from benchmarks.timing import fresh_group
from commands import TORCHRUN, python
from seqweave import check, cli, launch
from seqweave.check import speed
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
        return check.values.report(group, torch.device("cpu"))


@pytest.mark.parametrize("fault", ["gradient", "nan"])
def test_check_fails_when_one_rank_is_wrong(ranks, monkeypatch, capsys, fault):
    monkeypatch.setattr(launch, "run", lambda *_, **__: ranks(2).run(_measure_with_a_fault, fault))
    assert cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "MISMATCH" in printed and "FAILED" in printed


def _speed(group, ring):
    patches = {"LONGEST_CALL": 0.004} | ({} if ring is None else {"_ring": ring})
    with mock.patch.multiple(speed, **patches), fresh_group() as own:
        return speed.report(own, torch.device("cpu"))


def _wrong_ring(group, causal):
    return lambda q, k, v: q * (k.sum() + v.sum())


@pytest.mark.parametrize("ring", [None, _wrong_ring])
def test_speed_times_only_rivals_that_give_the_same_answer(ranks, ring):
    lines = ranks(2).run(_speed, ring)[0]
    assert "MB/s" in lines[1]
    rows = [line[28:].split()[:3] for line in lines[-len(speed.SHAPES) :]]
    assert all(float(ours) > 0 and float(ulysses) > 0 for ours, ulysses, _ in rows)
    *rings, of_documents = (row[2] for row in rows)
    assert of_documents == "-"
    assert all(cell == "differs" if ring else float(cell) > 0 for cell in rings)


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


@pytest.fixture
def llama(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    return str(tmp_path)


def _lengths(capsys, *arguments):
    assert cli.main(["length", *arguments]) == 0
    rows = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[2:]]
    return [int(row[2]) for row in rows], [int(row[3]) for row in rows]


def test_length_grows_with_each_saving_and_stops_at_the_hosts_memory(llama, capsys):
    tokens, on_host = _lengths(capsys, llama, "--memory=80")
    assert tokens[0] < tokens[1] < tokens[2] == tokens[3] and on_host[:2] == [0, 0]
    assert on_host[3] == pytest.approx(tokens[3] / 8 * 32 * 8192 / 2**30, abs=1)
    assert _lengths(capsys, llama, "--memory=80", "--bytes-per-weight=0")[0][0] > tokens[0]
    assert _lengths(capsys, llama, "--memory=80", "--ranks=16")[0][0] > 2 * tokens[0]
    capped, on_host = _lengths(capsys, llama, "--memory=80", "--host-memory=100")
    assert capped[:2] == tokens[:2] and on_host[2:] == [100, 100]


@pytest.mark.parametrize("family", ["falcon_h1", "gemma4_text", "qwen3_vl", "gpt2", "qwen3_next"])
def test_length_counts_the_attention_of_other_families(tmp_path, capsys, family):
    pytest.importorskip("transformers").AutoConfig.for_model(family).save_pretrained(tmp_path)
    tokens, _ = _lengths(capsys, str(tmp_path), "--memory=80", "--bytes-per-weight=0")
    assert 0 < tokens[0] < tokens[1]


def test_length_says_why_it_has_no_answer(llama, tmp_path, capsys):
    assert cli.main(["length", llama, "--memory=16"]) == 1
    assert "state alone take" in capsys.readouterr().err
    (tmp_path / "config.json").write_text("{}", encoding="utf-8-sig")
    assert cli.main(["length", llama, "--memory=80"]) == 1
    assert "BOM" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["length", llama, "--memory=nan"])
