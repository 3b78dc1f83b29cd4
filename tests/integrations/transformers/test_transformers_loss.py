"""The loss in tiles, against one process that holds all logits."""

import copy
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from transformers.modeling_outputs import CausalLMOutput  # noqa: E402

import seqweave as sw  # noqa: E402
from benchmarks import peers  # noqa: E402
from benchmarks.memory import peak_bytes  # noqa: E402
from language_models import (  # noqa: E402
    VOCABULARY,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    labelled,
    linear_inputs,
    packed,
    padded,
    pair,
    tiny,
)
from seqweave.integrations.installed import split_of  # noqa: E402
from seqweave.integrations.transformers import head_tiles, share_samples, token_scores  # noqa: E402
from test_transformers_tiles import small_tiles  # noqa: E402
from test_transformers_trainer import as_torchrun, make_trainer  # noqa: E402


def tiles_of(tokens, vocabulary=VOCABULARY):
    return mock.patch.object(head_tiles, "TILE_BYTES", tokens * 4 * vocabulary * 8)


@contextmanager
def in_tiles(tokens=4):
    """Fails if the head is given more at once. Gives the counts of tokens that it was given."""
    counts = []
    with tiles_of(tokens), linear_inputs() as seen:
        yield counts
    calls = (x for weight, xs in seen.items() if len(weight) == VOCABULARY for x, _ in xs)
    counts += [x.shape[:2].numel() for x in calls]
    assert counts and max(counts) <= tokens, counts


def _heads_and_batches(group):
    for family, changes in (
        ("gemma2", {}),  # soft-capped and tied
        ("granite", {"logits_scaling": 3.0}),
        ("mixtral", {}),
        ("roberta", {"is_decoder": True, "hidden_dropout_prob": 0.0}),
    ):
        model, reference = (x.eval() for x in pair(group, family, **changes))
        with tiles_of(4):
            assert_same_step(model, reference, group, padded())
        with in_tiles():
            model(**padded())
    model, reference = pair(group)
    batch = labelled(2, 13)
    for inputs in (
        packed([3, 6, 2], [5, 6]),
        labelled(5, 4),  # more samples than a tile has tokens
        batch | {"shift_labels": batch["labels"].flip(1), "num_items_in_batch": torch.tensor(7)},
        batch | {"ignore_index": int(batch["labels"][0, 3])},
    ):
        with tiles_of(4):
            assert_same_step(model, reference, group, inputs)
    with torch.inference_mode():
        with in_tiles():
            loss = model(**batch, return_dict=False)[0]
        assert_close(loss, reference(**batch).loss)
    for frozen in "lm_head", "model":
        model, reference = pair(group)
        for one in model, reference:
            one.get_submodule(frozen).requires_grad_(False)
        with tiles_of(4):
            assert_same_step(model, reference, group, batch)


def test_heads_and_batches(ranks):
    ranks(3).run(_heads_and_batches)


def _one_pass(group):
    model, reference = pair(group)
    with in_tiles(5) as counts:
        loss = model(**labelled(1, 30)).loss
        (3 * loss).backward(retain_graph=True)
        loss.backward()
    assert [n for n in counts if n > 1] == [5] * 3
    (4 * reference(**labelled(1, 30)).loss).backward()
    sw.average_grads(model, group)
    assert_same_gradients(model, reference)
    with in_tiles(15) as counts:
        model(**labelled(1, 30)).loss.backward()
    assert counts == [15]


def test_the_head_runs_once_for_any_backwards_and_one_tile_pays_nothing(ranks):
    ranks(2).run(_one_pass)


def _adapted(**options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(tiny(), config)


ADAPTERS = (
    {"target_modules": ["q_proj", "lm_head"]},
    {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
)


def _adapters(group):
    for options in ADAPTERS:
        model = sw.parallelize(_adapted(**options), group)
        with tiles_of(4), warnings.catch_warnings(action="error"):
            assert_same_step(model, _adapted(**options), group, padded())


def test_adapters_on_the_head(ranks):
    ranks(2).run(_adapters)


def _dropout(group):
    model = tiny()
    model.lm_head = nn.Sequential(nn.Dropout(0.5), model.lm_head)
    weight, ids = sw.parallelize(model, group).lm_head[1].weight, labelled(1, 9)["input_ids"]
    direction = torch.randn_like(weight)
    for loss_of in (
        lambda: model(ids, labels=ids).loss,
        lambda: token_scores(model, ids, input_ids=ids).log_probs.mean(),
    ):
        losses = []
        for step in 1e-3, -2e-3, 1e-3:
            weight.data += step * direction
            torch.manual_seed(0)
            with in_tiles():  # One rank has two tiles, and the other one.
                losses.append(loss_of())
        model.zero_grad()
        losses[-1].backward()
        sw.average_grads(model, group)
        slope = (losses[0] - losses[1]).item() / 2e-3
        assert (weight.grad * direction).sum().item() == pytest.approx(slope, rel=0.01)
        assert torch.equal(*sw.all_gather(torch.get_rng_state()[None], 0, group))


def test_dropout_in_the_head_has_one_mask_for_loss_and_gradient(ranks):
    ranks(2).run(_dropout)


def _errors(group, dtype, autocast, scale=1.0, **inputs):
    """Of the head's gradient and the embedding's, from fp32: without tiles, then with 64."""
    batch = labelled(1, 512) | inputs
    exact = tiny(max_position_embeddings=512).to(dtype).float()
    model = sw.parallelize(copy.deepcopy(exact).to(torch.float32 if autocast else dtype), group)
    (exact(**batch).loss * scale).backward()
    for tokens in 512, 4:
        model.zero_grad()
        with in_tiles(tokens), torch.autocast("cpu", dtype, enabled=autocast):
            loss = model(**batch).loss
        (loss * scale).backward()
        sw.average_grads(model, group)
        names = "lm_head.weight", "model.embed_tokens.weight"
        pairs = [(model.get_parameter(x).grad, exact.get_parameter(x).grad) for x in names]
        yield torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs])


def _precision(group):
    for autocast in False, True:
        plain, tiled = _errors(group, torch.bfloat16, autocast)
        assert (tiled < 1.03 * plain).all(), (plain, tiled)
        # Unscaled, all of these gradients are zero in fp16.
        plain, tiled = _errors(group, torch.float16, autocast, 2.0**30, num_items_in_batch=2**28)
        assert (tiled < 1.03 * plain).all() and (plain < 0.01).all(), (plain, tiled)


def test_half_precision_is_as_close_to_fp32_as_without_tiles(ranks):
    ranks(2).run(_precision)


def _peaks(group):
    def peak(vocabulary, length):
        model = sw.parallelize(tiny(vocab_size=vocabulary, num_hidden_layers=1), group)
        batch = labelled(length // 16, 16)
        with tiles_of(32, 4096):
            return peak_bytes(lambda: model(**batch).loss.backward(), torch.device("cpu"))

    small, large = ((peak(n, 4096) - peak(n, 2048)) / 1024 for n in (512, 4096))
    assert large < small + 24 * 4, (small, large)  # A token's logits would add 14 kB.


def test_the_peak_for_a_token_does_not_grow_with_the_vocabulary(ranks):
    ranks(2).run(_peaks)


def _sequence_group():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("other", "sequence"))
    return mesh, mesh["sequence"].get_group()


def _loss(model, batch):
    return model(**batch).loss


def _scores(model, batch):
    ids = batch["input_ids"]
    if type(model).__name__ == "DeepSpeedEngine":
        model = model.module
    if split_of(model) is None:
        return -F.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), ids.flatten())
    return token_scores(model, ids, input_ids=ids).log_probs.mean()


def _loss_and_scores(model, batch):
    return torch.stack([_loss(model, batch), 2 * _scores(model, batch)])


def _assert_same_on_other_lengths(model, reference, index, tolerance=1e-4):
    """One group's tokens fit a tile, and the other's take three."""
    batches = labelled(1, 7), labelled(1, 23, seed=1)
    with tiles_of(4), warnings.catch_warnings():
        warnings.filterwarnings("error", "seqweave")
        ours = _loss_and_scores(model, batches[index])
        ours.sum().backward()
    theirs = torch.stack([_loss_and_scores(reference, batch) for batch in batches])
    assert_close(ours, theirs[index], tolerance)
    theirs.mean(0).sum().backward()
    assert_same_gradients(model, reference, tolerance)


def _data_parallel(world):
    (mesh, group), everyone = _sequence_group(), DeviceMesh.from_group(world, "cpu")
    index = mesh["other"].get_local_rank()
    for tied in False, True:
        model, reference = pair(group, tie_word_embeddings=tied)
        _assert_same_on_other_lengths(DistributedDataParallel(model), reference, index)
    for tied, units in (
        (False, lambda x: []),
        (False, lambda x: [x.lm_head]),
        (False, lambda x: [[x.model.norm, x.lm_head]]),
        (False, lambda x: [x.model, x.lm_head]),
        (True, lambda x: []),
        (True, lambda x: [[x.model.embed_tokens, x.lm_head]]),
        (True, lambda x: [[x.model.embed_tokens, x.model.norm, x.lm_head]]),
    ):
        for reshards in True, False:
            model, reference = pair(group, tie_word_embeddings=tied, num_hidden_layers=1)
            for unit in *model.model.layers, *units(model), model:
                fully_shard(unit, mesh=everyone, reshard_after_forward=reshards)
            _assert_same_on_other_lengths(model, reference, index)

    model, reference = sw.parallelize(_adapted(**ADAPTERS[0]), group), _adapted(**ADAPTERS[0])
    for unit in model.lm_head, model:
        fully_shard(unit, mesh=everyone)
    _assert_same_on_other_lengths(model, reference, index)

    model, reference = pair(group)  # Its hooks must cast the states for the head.
    fully_shard(model.lm_head, mesh=everyone, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    _assert_same_on_other_lengths(fully_shard(model, mesh=everyone), reference, index, 0.03)


def test_ddp_and_fsdp2_where_groups_have_other_counts_of_tiles(ranks):
    ranks(4).run(_data_parallel)


def _tensor_parallel(_):
    mesh, group = _sequence_group()
    for is_own_unit in True, False:
        model, reference = pair(group)
        style = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(model.lm_head, mesh["other"], style)
        for unit in model.lm_head if is_own_unit else model.model, model:
            fully_shard(unit, mesh=mesh["sequence"])
        with tiles_of(4), warnings.catch_warnings():
            warnings.filterwarnings("error", "seqweave")
            ours, theirs = (sum(_loss_and_scores(x, labelled(2, 11))) for x in (model, reference))
        assert_close(ours, theirs)
        (ours + theirs).backward()
        assert_same_gradients(model, reference)


def test_a_tensor_parallel_head(ranks):
    ranks(4).run(_tensor_parallel)


def _zero3(group):
    peers.versions()
    with mock.patch.dict("os.environ", DS_ACCELERATOR="cpu", LOCAL_RANK=str(group.rank())):
        import deepspeed
        from deepspeed.utils import safe_get_full_grad

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
        mesh, own = _sequence_group()
        batches = labelled(1, 7), labelled(1, 23, seed=1)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
                "reduce_bucket_size": 10_000,
            },
        }
        for make in tiny, lambda: tiny(tie_word_embeddings=True), lambda: _adapted(**ADAPTERS[0]):
            model, reference = sw.parallelize(make(), own), make()
            if make is tiny:
                model.activation_checkpointing_enable()
            optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.0)
            engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
            batch = batches[mesh["other"].get_local_rank()]
            for loss in _loss, _loss, _scores:  # The second prefetches in the first one's order.
                with tiles_of(4), small_tiles(strict=False):
                    engine.backward(loss(engine, batch))
                reference.zero_grad()
                sum(loss(reference, x) / 2 for x in batches).backward()
                for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                    if theirs.requires_grad:
                        assert_close(safe_get_full_grad(ours), theirs.grad)
                engine.step()
            engine.destroy()


def test_zero3_where_groups_have_other_counts_of_tiles(throwaway_ranks):
    """Trainer cannot be imported where DeepSpeed has turned up after accelerate."""
    if not (peers.FOLDER / "deepspeed").is_dir():
        pytest.skip("python -m benchmarks.peers installs DeepSpeed")
    throwaway_ranks(4).run(_zero3)


def _untiled(group):
    def hook(model):
        model.lm_head.register_forward_hook(lambda _, args, x: x + x.mean(1, keepdim=True))

    def wrap(model):
        model.lm_head = checkpoint_wrapper(model.lm_head)

    for change, reason in (hook, "hooks"), (wrap, "CheckpointWrapper"):
        model, reference = pair(group)
        change(model), change(reference)
        with warnings.catch_warnings(record=True, action="always") as said:
            model(**padded())
            assert not said
            with tiles_of(4):
                for _ in range(2):
                    assert_same_step(model, reference, group, padded())
        (text,) = (str(x.message) for x in said)
        assert "head of LlamaForCausalLM on all" in text and reason in text

    model, reference = pair(group)
    for one in model, reference:  # the remedy
        one.model.norm.register_forward_hook(lambda _, args, x: x + x.mean(1, keepdim=True))
    with tiles_of(4), warnings.catch_warnings(action="error"):
        assert_same_step(model, reference, group, padded())


def test_a_head_that_cannot_be_tiled_is_exact_and_says_so_once(ranks):
    ranks(2).run(_untiled)


def _with_forward(model, function, package):
    """As if `package` had defined it."""
    twin = FunctionType(function.__code__, globals() | {"__name__": package})
    model.forward = MethodType(twin, model)
    return model


def _reads_weights(self, **inputs):
    labels = inputs.pop("labels", None)
    states = self.model(**inputs).last_hidden_state
    logits = F.linear(states * self.gain, self.model.embed_tokens.weight) + self.lm_head(states)
    loss = None if labels is None else self.loss_function(logits, labels, VOCABULARY, **inputs)
    return CausalLMOutput(loss=loss, logits=logits)


def _checkpoints_own_code(group):
    model, reference = (_with_forward(tiny(), _reads_weights, "transformers_modules") for _ in "12")
    for one in model, reference:
        one.gain = nn.Parameter(torch.linspace(0, 1, 24))
    sw.parallelize(model, group)
    with in_tiles():
        ours = _loss_and_scores(model, labelled(2, 11))
    (ours + _loss_and_scores(reference, labelled(2, 11))).sum().backward()
    sw.average_grads(model, group)
    assert_same_gradients(model, reference)


def test_weights_that_are_read_outside_their_modules(ranks):
    ranks(2).run(_checkpoints_own_code)


@dataclass
class FusedOutput(CausalLMOutput):
    token_accuracy: torch.Tensor | None = None
    predicted_tokens: torch.Tensor | None = None


def _fused(self, **inputs):
    """Behaves as Liger's forward: in training, a kernel reads the head's weight by address."""
    labels, targets = inputs.pop("labels", None), inputs.pop("shift_labels", None)
    fuses = inputs.pop("skip_logits", self.training and labels is not None)
    states = self.model(**inputs).last_hidden_state
    assert not fuses or states.data_ptr()
    logits = F.linear(states, self.lm_head.weight)
    if labels is None:
        return FusedOutput(logits=logits)
    if targets is None:
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
    loss = self.loss_function(logits, labels, VOCABULARY, shift_labels=targets, **inputs)
    if not fuses:
        return FusedOutput(loss=loss, logits=logits)
    tokens = logits.argmax(-1).masked_fill(targets == -100, -1)
    accuracy = (tokens == targets).sum() / (targets != -100).sum()
    return FusedOutput(loss=loss, token_accuracy=accuracy, predicted_tokens=tokens.flatten())


def fuse(model):
    return _with_forward(model, _fused, "liger_kernel")


def rows_of(model, run):
    with linear_inputs() as seen:
        run()
    return seen[model.lm_head.weight][-1][0].shape[1]


def _liger(group):
    batch, reference = padded(12), fuse(tiny())
    batch["labels"][1, 1:5] = reference(input_ids=batch["input_ids"]).logits.argmax(-1)[1, :4]
    for model in sw.parallelize(fuse(tiny()), group), fuse(sw.parallelize(tiny(), group)):
        with tiles_of(4):  # It has tiles of its own.
            assert rows_of(model, partial(model, **batch)) == 7  # of 14 real tokens
        assert_same_step(model, reference.train(), group, batch)
        asked = batch | {"skip_logits": True, "return_token_accuracy": True}
        ours, theirs = (x.eval()(**asked) for x in (model, reference))
        assert theirs.token_accuracy > 0
        torch.testing.assert_close(dict(ours), dict(theirs))
        with in_tiles():
            loss = model(**batch).loss
        assert_close(loss, theirs.loss)
        sw.unparallelize(model)
        assert model.forward.__func__.__code__ is _fused.__code__

    # PEFT calls the forward past the model's hooks.
    model = sw.parallelize(_adapted(target_modules=["q_proj"]), group)
    fuse(model.get_base_model())
    model(**batch)
    assert rows_of(model, partial(model, **batch)) == 7


def test_a_fused_loss_before_or_after_runs_on_own_tokens(ranks):
    ranks(2).run(_liger)


def _liger_in_trainer(group, folder):
    model = sw.parallelize(_adapted(target_modules=["q_proj"], task_type="CAUSAL_LM"), group)
    samples = [{"input_ids": labelled(1, 6)["input_ids"][0].tolist()}] * 2
    apply = mock.patch(
        "transformers.trainer.apply_liger_kernel", lambda x, _: fuse(x.get_base_model())
    )
    with as_torchrun(group), apply:
        trainer = make_trainer(model, folder, samples, 1, ddp_backend="gloo", use_liger_kernel=True)
        trainer.args.max_steps, trainer.args.remove_unused_columns = 1, False
        assert rows_of(model, share_samples(trainer).train) == 6


def test_trainers_first_step_runs_a_fused_loss_on_own_tokens(ranks, tmp_path):
    ranks(2).run(_liger_in_trainer, tmp_path)


def _z_loss(group):
    changes = {"z_loss_coefficient": 2e-4, "attn_layer_indices": [0, 1], "mamba_n_heads": 4}
    model, reference = pair(group, "bamba", **changes)
    with tiles_of(1), pytest.warns(match="seqweave"):
        assert_same_step(model, reference, group, labelled(1, 31))


def test_a_small_term_that_ignores_labels_counts_once(ranks):
    ranks(2).run(_z_loss)


def _compiled(group):
    model, reference = pair(group, num_hidden_layers=1)
    compiled = torch.compile(model, backend="aot_eager")
    with tiles_of(4):
        for length in 7, 21, 7:
            assert_same_step(compiled, reference, group, labelled(1, length))
    torch.compiler.reset()


def test_compiled_with_and_without_tiles(ranks):
    ranks(2).run(_compiled)


def _changed_before_backward(group):
    def gradient(flips):
        model = sw.parallelize(_adapted(target_modules=["lm_head"], lora_dropout=0.5), group)
        ids = labelled(1, 23)["input_ids"]
        torch.manual_seed(0)
        scores = token_scores(model.train(), ids, input_ids=ids).log_probs
        model.train(not flips)
        return torch.autograd.grad(scores.sum(), [x for x in model.parameters() if x.requires_grad])

    with tiles_of(4):
        torch.testing.assert_close(gradient(True), gradient(False))
        model = pair(group)[0]
        with pytest.raises(RuntimeError, match="no second derivative"), sw.fail_together(group):
            loss = model(**labelled(1, 23)).loss
            torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)


def test_backward_reruns_the_forwards_head_and_builds_no_graph(ranks):
    ranks(2).run(_changed_before_backward)
