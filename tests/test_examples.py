import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def errors(output):
    return [float(error) for error in re.findall(r"relative error.*? (\d\.\de[-+]\d+)", output)]


def test_demo_matches_one_process():
    output = run_example("demo.py")
    assert "[1024, 1023]" in output
    assert "ms on 2 ranks" in output
    assert len(errors(output)) == 3
    assert max(errors(output)) < 1e-4


def test_pretrained_smollm2_matches_one_process(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.delenv("SEQWEAVE_BACKEND", raising=False)
    output = run_example("smollm2.py")
    assert output.count("native backend") == 2
    assert len(errors(output)) == 6
    assert max(errors(output)) < 1e-4


def test_the_long_sequence_has_one_process_loss_and_trains():
    transformers = pytest.importorskip("transformers")
    output = run_example("long_sequence.py", "--layers=1")
    first, second = map(float, re.findall(r"loss (\S+) on 4200 tokens", output))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    model.model.layers, ids = model.model.layers[:1], torch.arange(4200)[None] % 1000
    with torch.no_grad():
        assert first == pytest.approx(float(model(ids, labels=ids).loss), rel=1e-4)
    assert second < first
