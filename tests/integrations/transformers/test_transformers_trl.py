"""TRL's trainers on sequence groups, against one process."""

import os
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("trl")

import datasets
import peft
import tokenizers
import transformers
import trl
from trl.trainer.utils import RepeatSampler

import seqweave as sw
from language_models import VOCABULARY, assert_close, assert_same_step, tiny, token_ids
from seqweave.integrations.api import split_of
from seqweave.integrations.transformers import share_samples
from test_transformers_scores import saved_bytes
from test_transformers_trainer import as_torchrun, forget_accelerate

TEXTS = [" ".join(f"w{i}" for i in token_ids(1, 3 + n % 4, seed=n)[0].tolist()) for n in range(16)]
SETTINGS = {
    "max_steps": 3,
    "per_device_eval_batch_size": 2,
    "optim": "sgd",
    "max_grad_norm": 0.0,
    "learning_rate": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w1")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", eos_token="w2"
    )


@contextmanager
def launched(world=None):
    """Gives the trainer's arguments for `world`, or for one process."""
    with mock.patch.dict(os.environ, CI="1"):  # TRL then sends no telemetry.
        if world is None:
            yield SETTINGS
            forget_accelerate()
        else:
            with as_torchrun(world):
                yield SETTINGS | {"ddp_backend": "gloo"}


def pairs(texts):
    rows = {"prompt": texts, "chosen": texts[1:] + texts[:1], "rejected": texts[2:] + texts[:2]}
    for name in "chosen", "rejected":
        rows[name] = [f" {text}" for text in rows[name]]
    return datasets.Dataset.from_dict(rows)


def on_disk(rows, folder):
    """TRL shares precomputed values through a file beside the data. One process gets its own."""
    path = f"{folder}/{len(rows)}-rows-{dist.is_initialized()}"
    if not dist.is_initialized() or dist.get_rank() == 0:
        rows.save_to_disk(path)
    if dist.is_initialized():
        dist.barrier()
    return datasets.load_from_disk(path)


def build(kind, config, rows, batch, model, folder, *, lora=False, samples=12, **settings):
    """Evaluation has three batches, the last one short, so two groups cannot share them evenly."""
    train, evaluation = rows(TEXTS[:samples]), rows(TEXTS[-5:])
    if settings.get("precompute_ref_log_probs"):
        train, evaluation = on_disk(train, folder), on_disk(evaluation, folder)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False) if lora else None
    return kind(
        model,
        args=config(folder, **{"per_device_train_batch_size": batch} | settings),
        train_dataset=train,
        eval_dataset=evaluation,
        processing_class=tokenizer(),
        peft_config=adapter,
    )


def column(name, texts):
    return datasets.Dataset.from_dict({name: texts})


class Grpo(trl.GRPOTrainer):
    """Records the prompts that it rewards."""

    def __init__(self, model, **arguments):
        def reward(prompts, completion_ids, **_):
            self.rewarded.extend(prompts)
            return [sum(ids) / 100 for ids in completion_ids]

        self.rewarded = []
        super().__init__(model, reward, **arguments)


class GrpoSeededByPrompt(Grpo):
    """Its samples do not depend on which group draws them."""

    def _generate_single_turn(self, prompt_ids, *args):
        completions = []
        for start in range(0, len(prompt_ids), 2):
            torch.manual_seed(sum(prompt_ids[start]))
            completions += super()._generate_single_turn(prompt_ids[start : start + 2], *args)[0]
        return completions, None, None


def grpo_config(folder, **settings):
    return trl.GRPOConfig(folder, **{"num_generations": 2, "max_completion_length": 3} | settings)


sft = partial(build, trl.SFTTrainer, trl.SFTConfig, partial(column, "text"))
dpo = partial(build, trl.DPOTrainer, trl.DPOConfig, pairs)
reward = partial(build, trl.RewardTrainer, trl.RewardConfig, pairs)
grpo = partial(build, Grpo, grpo_config, partial(column, "prompt"), samples=6)
seeded_grpo = partial(build, GrpoSeededByPrompt, grpo_config, partial(column, "prompt"), samples=6)


def stored(make, folder, **changes):
    """Reference models are loaded from where the model came from."""
    auto = transformers.AutoModelForCausalLM
    if make is reward:
        auto, changes = transformers.AutoModelForSequenceClassification, {"num_labels": 1}
    tiny(auto=auto, use_cache=True, **changes).save_pretrained(folder)
    return partial(auto.from_pretrained, folder)


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def outcome(trainer):
    start = weights_of(trainer.model)
    trainer.train()
    prompts = list(getattr(trainer, "rewarded", ()))
    table = list(getattr(trainer, "_logs", {}).get("completion", ()))
    trainer.evaluate()
    if getattr(trainer.args, "precompute_ref_log_probs", False):  # now through the groups
        trainer.evaluate(on_disk(pairs(TEXTS[:3]), trainer.args.output_dir))
    timings = "time", "second", "flos"
    logs = [
        {name: x for name, x in entry.items() if not any(word in name for word in timings)}
        for entry in trainer.state.log_history
    ]
    change = weights_of(trainer.model) - start
    return {"logs": logs, "change": change, "prompts": prompts, "table": table}


def _train(world, members, make, load, folder, first, options):
    group, _ = dist.new_subgroups_by_enumeration(members)
    try:
        # TRL checkpoints by default, so every batch of more than 5 tokens runs in tiles.
        tiles = mock.patch("seqweave.integrations.row_tiles.most_rows", lambda *_: 4)
        with launched(world) as settings, tiles:
            model = sw.parallelize(load(), group) if first else load()
            trainer = make(4 // len(members), model, folder, **settings | options)
            if not first:
                sw.parallelize(trainer.model, group)
            share_samples(trainer)
            if getattr(trainer, "ref_model", None) is not None:
                assert split_of(trainer.ref_model).group is group
            return {"seed": torch.initial_seed()} | outcome(trainer)
    finally:
        dist.destroy_process_group(group)


def compare(ranks, folder, members, make, first, tolerance=1e-3, model=None, **options):
    load = stored(make, folder / "model", **model or {})
    world = ranks(sum(map(len, members)))
    results = world.run(_train, members, make, load, folder, first, options)
    with launched() as settings:
        expected = outcome(make(4, load(), folder, **settings | options))
    assert len(expected["logs"]) >= 5 and expected["change"].abs().max() > 5e-4
    for result in results:
        assert_close(result["change"], expected["change"], tolerance)
        assert result["table"] == expected["table"]
        for ours, theirs in zip(result["logs"], expected["logs"], strict=True):
            if theirs.get("rewards/margins") == 0:  # Rounding decides which of a tie is ahead.
                theirs = theirs | {"rewards/accuracies": ours["rewards/accuracies"]}
            assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10)
    return results, expected


ONE_GROUP, MESH = [[0, 1]], [[0, 2], [1, 3]]
CASES = {
    "sft": (sft, True, {"samples": 5}),  # The last batch is short.
    "sft packed": (sft, False, {"packing": True, "max_length": 12, "loss_type": "dft"}),
    "sft experts": (
        sft,
        True,
        {"padding_free": True, "max_length": None, "model": {"family": "mixtral"}},
    ),
    "dpo": (dpo, False, {}),
    "dpo precomputed": (dpo, True, {"precompute_ref_log_probs": True, "lora": True}),
    "dpo weighted": (
        dpo,
        True,
        {"loss_type": ["ipo", "sft"], "use_weighting": True, "ld_alpha": 0.5},
    ),
    "reward": (reward, True, {}),
    "grpo": (grpo, True, {}),
    "grpo reference": (
        grpo,
        False,
        {"beta": 0.1, "num_iterations": 2, "temperature": 0.7, "top_entropy_quantile": 0.5},
    ),
    "grpo uncached": (grpo, True, {"generation_kwargs": {"use_cache": False}, "lora": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_group_follows_one_process(ranks, tmp_path, case):
    make, first, options = CASES[case]
    results, expected = compare(ranks, tmp_path, ONE_GROUP, make, first, **options)
    assert all(result["prompts"] == expected["prompts"] for result in results)


@pytest.mark.parametrize(
    ("make", "first"), [(sft, False), (dpo, True), (reward, False)], ids=["sft", "dpo", "reward"]
)
def test_two_groups_follow_one_process(ranks, tmp_path, make, first):
    compare(ranks, tmp_path, MESH, make, first)


def test_two_groups_see_each_prompt_once_and_scale_rewards_together(ranks, tmp_path):
    # Each group holds half of a prompt's completions.
    options = {"num_generations": 4, "num_generations_eval": 2, "samples": 3, "beta": 0.1}
    results, _ = compare(ranks, tmp_path, MESH, seeded_grpo, True, scale_rewards="batch", **options)
    assert Counter(results[0]["prompts"] + results[1]["prompts"]) == Counter(TEXTS[:3] * 4)
    assert [result["seed"] for result in results] == [42, 43, 42, 43]


def _dpo_step(group, load, folder):
    """The bytes saved for backward, weights aside, and the tokens that each head scores."""
    words = partial(" ".join, [f"w{3 + n % 50}" for n in range(170)])
    rows = datasets.Dataset.from_dict(
        {"prompt": [words()], "chosen": [f" {words()}"], "rejected": [f" w5 {words()}"]}
    )
    with launched(group) as settings:
        config = trl.DPOConfig(folder, gradient_checkpointing=False, **settings)
        trainer = trl.DPOTrainer(
            load(), args=config, train_dataset=rows, processing_class=tokenizer()
        )
        if group is not None:
            sw.parallelize(trainer.model, group)
            share_samples(trainer)
        batch = trainer.data_collator([trainer.train_dataset[0]])
        kernel = trl.trainer.utils._ChunkedLogProbFunction
        with (
            mock.patch.object(kernel, "apply", wraps=kernel.apply) as head,
            saved_bytes(trainer.model) as saved,
        ):
            trainer.compute_loss(trainer.model.train(), batch)
    return [sum(saved.values()), *(len(call.args[0]) for call in head.call_args_list)]


def test_a_dpo_step_keeps_a_ranks_share_of_activations(ranks, tmp_path):
    load = stored(
        dpo,
        tmp_path / "model",
        vocab_size=8192,
        hidden_size=96,
        intermediate_size=256,
        max_position_embeddings=512,
    )
    whole = _dpo_step(None, load, tmp_path)
    for own in ranks(2).run(_dpo_step, load, tmp_path):
        shares = [ours / theirs for ours, theirs in zip(own, whole, strict=True)]
        assert len(shares) == 3 and max(shares) <= 1.15 / 2


def _candidates(group):
    model, reference = tiny(), tiny()
    for each in model, reference:
        trl.trainer.utils.add_fused_lm_head(each)
    sw.parallelize(model, group)
    ids = token_ids(2, 9)
    support = torch.stack([ids, ids + 1, ids - 1], -1)
    inputs = {
        "input_ids": ids,
        "labels": ids,
        "support_ids": support,
        "score_ids": support[..., 1:],
    }
    for output in "loss", "score_log_probs":
        assert_same_step(model, reference, group, inputs | {"fused_lm_head": True}, output=output)


def test_the_fused_heads_candidates_follow_their_labels(ranks):
    ranks(2).run(_candidates)


def _refusals(group, folder):
    def model():
        return sw.parallelize(tiny(), group)

    with launched(group) as settings:
        for make in sft, grpo:
            trainer = make(2, model(), folder, **settings)
            transformers.set_seed(0)
            with pytest.raises(ValueError, match=r"call share_samples\(trainer\)"):
                trainer.train()
        with pytest.raises(ValueError, match="multiple of the 4 generations"):
            share_samples(grpo(2, model(), folder, num_generations=4, **settings))
        for name in "use_vllm", "use_transformers_continuous_batching":
            trainer = grpo(2, model(), folder, **settings)
            assert getattr(trainer.args, name) is False
            setattr(trainer.args, name, True)
            with pytest.raises(ValueError, match=f"{name}=True generates outside"):
                share_samples(trainer)
        trainer = grpo(2, model(), folder, **settings | {"per_device_eval_batch_size": 1})
        with pytest.raises(ValueError, match="per_device_eval_batch_size is 1"):
            share_samples(trainer).evaluate()

        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(model(), arguments, train_dataset=TEXTS)
        trainer._get_train_sampler = lambda dataset: RepeatSampler(dataset, 2)
        with pytest.raises(ValueError, match="skip some prompts"):
            share_samples(trainer).train()


def test_what_would_lose_samples_is_refused(ranks, tmp_path):
    ranks(2).run(_refusals, tmp_path)
