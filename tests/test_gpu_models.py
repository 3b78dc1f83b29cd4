"""Parallelized models on NCCL ranks, against one process on the same GPU."""

import copy
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import seqweave as sw
from stand_in_gpu import is_loaded, trusting_rehearsals
from values import expect

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
in_each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def assert_same_step(group, model, reference, inputs, output):
    """`output` and the averaged gradients of a weighted sum of it, each by its norm."""
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(model.device), inputs)
    results = []
    for module in model, reference:
        module.zero_grad()
        # On cuDNN, stock Flux's own gradients were seen to be garbage under torch 2.11.
        kernels = nullcontext() if module is model else sdpa_kernel(SDPBackend.MATH)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), kernels:
            out = module(**inputs)[output].float()
            weights = torch.linspace(-1, 2, out.numel(), device=out.device)
            (out.flatten() * weights).sum().backward()
        if module is model:
            sw.average_grads(model, group)
        results.append((out, torch.cat([p.grad.float().flatten() for p in module.parameters()])))
    for name, ours, theirs in zip((output, "gradients"), *results, strict=True):
        assert (ours.shape, ours.device) == (theirs.shape, theirs.device)
        error = (ours - theirs).norm() / theirs.norm()
        expect(error < TOLERANCES[model.dtype], f"{name}: off by {error:.3g}")


def llama(group, dtype, device="cuda"):
    from language_models import labelled, packed, padded, tiny, token_ids

    with trusting_rehearsals():
        model = sw.parallelize(tiny().to(device, dtype), group)
    reference = tiny().to(device, dtype)
    assert_same_step(group, model, reference, {"input_ids": token_ids(2, 9)}, "logits")
    for inputs in labelled(2, 15), padded(), packed([3, 3, 2]):
        assert_same_step(group, model, reference, inputs, "loss")
    model.gradient_checkpointing_enable()
    assert_same_step(group, model, reference, labelled(1, 15), "loss")


@in_each_dtype
def test_llama(cuda_ranks, dtype):
    pytest.importorskip("transformers")
    cuda_ranks(2).run(llama, dtype)


def llama_in_tiles(group, dtype, offload):
    from language_models import labelled, packed, tiny
    from seqweave.integrations import row_tiles
    from seqweave.integrations.transformers import head_tiles

    with (
        trusting_rehearsals(),
        mock.patch.object(row_tiles, "most_rows", lambda *_: 8),
        mock.patch.object(head_tiles, "TILE_BYTES", 2048),
    ):
        model, reference = (tiny(num_hidden_layers=3).to("cuda", dtype) for _ in range(2))
        sw.parallelize(model, group).gradient_checkpointing_enable()
        if offload:
            model.activation_checkpointing_enable(offload=True)
        for inputs in labelled(1, 41), packed([4, 30, 7]):
            assert_same_step(group, model, reference, inputs, "loss")


@in_each_dtype
@pytest.mark.parametrize("offload", [False, True])
def test_llama_in_tiles(cuda_ranks, dtype, offload):
    base = pytest.importorskip("transformers").PreTrainedModel
    if offload and not hasattr(base, "activation_checkpointing_enable"):
        pytest.skip("this transformers has no offloading")
    cuda_ranks(2).run(llama_in_tiles, dtype, offload)


def offloaded_llama(group, way):
    from accelerate import cpu_offload
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    from language_models import tiny, token_ids

    model, ids = tiny(), token_ids(2, 9).cuda()
    with trusting_rehearsals(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if way == "accelerate":
            cpu_offload(model, ids.device)
        else:
            for part in model.model.embed_tokens, *model.model.layers, model:
                fully_shard(part, offload_policy=CPUOffloadPolicy())
        logits = sw.parallelize(model, group)(ids).logits
        torch.testing.assert_close(logits, tiny().cuda()(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("way", ["accelerate", "FSDP2"])
def test_llama_with_its_weights_on_the_host(cuda_ranks, way):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    cuda_ranks(2).run(offloaded_llama, way)


def wan(group, dtype, device="cuda"):
    import diffusers_models

    reference, inputs = diffusers_models.build(diffusers_models.wan)
    reference.to(device, dtype)
    inputs |= {name: x.to(dtype) for name, x in inputs.items() if name != "timestep"}
    model = sw.parallelize(copy.deepcopy(reference), group)
    assert_same_step(group, model, reference, inputs, "sample")
    model.enable_gradient_checkpointing()
    assert_same_step(group, model, reference, inputs, "sample")


@in_each_dtype
def test_wan(cuda_ranks, dtype):
    pytest.importorskip("diffusers")
    cuda_ranks(2).run(wan, dtype)


def with_no_plan(group, name, dtype, compiles):
    from benchmarks.census.tiny_transformers import TRANSFORMERS
    from benchmarks.census.tiny_vaes import VAES

    tiny = TRANSFORMERS.get(name) or VAES[name]
    reference = tiny.build().to("cuda", dtype)
    model = sw.parallelize(copy.deepcopy(reference), group)
    inputs = {"sample": next(iter(tiny.inputs().values()))} if name in VAES else tiny.inputs()
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs
    )
    if compiles:
        model.compile_repeated_blocks(fullgraph=True)
    assert_same_step(group, model, reference, inputs, "sample")


@in_each_dtype
@pytest.mark.parametrize(
    "name",
    [
        "CogVideoXTransformer3DModel",
        "ChromaTransformer2DModel",
        "AutoencoderKL",
        "AutoencoderKLWan",
    ],
)
def test_a_model_with_no_plan(cuda_ranks, name, dtype):
    pytest.importorskip("diffusers")
    cuda_ranks(2).run(with_no_plan, name, dtype, False)


@pytest.mark.skipif(is_loaded(), reason="the stand-in compiles no kernels of Inductor's")
def test_compiled_blocks_with_no_plan(cuda_ranks):
    pytest.importorskip("diffusers")
    cuda_ranks(2).run(with_no_plan, "FluxTransformer2DModel", torch.bfloat16, True, timeout=300)
