"""The Wan examples, on 4 ranks and as commands with weights in a folder, and the benchmark."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

diffusers = pytest.importorskip("diffusers")
EXAMPLES = Path(__file__).parents[3] / "examples"


def _example(name):
    sys.path.append(str(EXAMPLES))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop()


def _default_run(group, name):
    example = _example(name)
    return example.on_rank(group, torch.device("cpu"), example.parse([]))


@pytest.mark.parametrize("name", ["wan_video", "wan_lora"])
def test_example_matches_one_process_on_4_ranks(ranks, name):
    assert all(0 < error < 1e-4 for error in ranks(4).run(_default_run, name))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("wan")
    _example("tiny_wan").pipeline().save_pretrained(path)
    return path


def _command(name, *arguments):
    command = [sys.executable, EXAMPLES / name, "--ranks", "2", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_video_from_a_folder(folder, tmp_path):
    sizes = "--height=32", "--width=48", "--num-frames=5", "--num-inference-steps=2"
    output = _command("wan_video.py", folder, *sizes, "--output", tmp_path / "cat.gif")
    assert "on 2 ranks" in output
    frames = diffusers.utils.load_video(str(tmp_path / "cat.gif"))
    assert [frame.size for frame in frames] == [(48, 32)] * 5


def test_lora_from_a_folder_loads_into_the_pipeline(folder, tmp_path):
    from safetensors.torch import save_file

    samples = {"latents": torch.randn(2, 16, 1, 6, 6), "prompt_embeds": torch.randn(2, 3, 16)}
    save_file(samples, tmp_path / "samples.safetensors")
    files = "--samples", tmp_path / "samples.safetensors", "--output", tmp_path / "lora"
    output = _command("wan_lora.py", folder, *files)
    assert re.findall(r"step (\d): loss \d", output) == ["0", "1"]
    pipe = diffusers.WanPipeline.from_pretrained(folder)
    pipe.load_lora_weights(tmp_path / "lora")
    assert pipe.transformer.blocks[1].attn1.to_q.lora_B["default_0"].weight.abs().max() > 0


def _benchmark(group):
    from benchmarks import wan

    shape = wan.Shape(frames=1, height=2, width=4, heads=2, head_dim=12, ffn_dim=8, layers=1)
    results = wan.measure(group, torch.device("cpu"), shape, None, 1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="differ by"):
        # Its gradients are not partial.
        patch.setattr(wan, "under_diffusers", lambda model, ranks: model)
        wan.measure(group, torch.device("cpu"), shape, None, 1)
    return [(result.name, list(result.contenders)) for result in results]


def test_benchmark_checks_the_peer_against_seqweave(ranks):
    both = ["seqweave", "diffusers"]
    assert ranks(2).run(_benchmark)[0] == [("forward", both), ("training", both)]
