"""TRL's trainers on sequence groups, against one process."""

import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("trl")

import datasets
import tokenizers
import transformers
import trl
from trl.trainer.utils import RepeatSampler

import seqweave as sw
from language_models import VOCABULARY, assert_close, tiny, token_ids
from seqweave.integrations.transformers import share_samples
from test_transformers_trainer import as_torchrun, forget_accelerate

TEXTS = [" ".join(f"w{i}" for i in token_ids(1, 3 + n % 4, seed=n)[0].tolist()) for n in range(16)]
SETTINGS = {
    "num_train_epochs": 1,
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


def sft(model, folder, **settings):
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, per_device_train_batch_size=2, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": TEXTS[:5]}),  # The last batch is short.
        processing_class=tokenizer(),
    )


def grpo(model, folder, **settings):
    def reward(prompts, completion_ids, **_):
        trainer.rewarded.extend(prompts)
        return [sum(ids) / 100 for ids in completion_ids]

    settings = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_generations": 2,
        "max_completion_length": 2,
        "generation_kwargs": {"use_cache": False},
    } | settings
    trainer = trl.GRPOTrainer(
        model,
        reward,
        trl.GRPOConfig(folder, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": TEXTS}),
        processing_class=tokenizer(),
    )
    trainer.rewarded = []
    return trainer


def outcome(trainer):
    trainer.train()
    tokens = [entry["num_tokens"] for entry in trainer.state.log_history if "loss" in entry]
    weights = torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
    return list(getattr(trainer, "rewarded", ())), tokens, weights


def _train(group, make, folder):
    with launched(group) as settings:
        trainer = share_samples(make(sw.parallelize(tiny(), group), folder, **settings))
        transformers.set_seed(trainer.args.seed)  # Agreeing ranks could still skip prompts.
        return outcome(trainer)


@pytest.mark.parametrize("make", [sft, grpo])
def test_trainer_follows_one_process(ranks, tmp_path, make):
    results = ranks(2).run(_train, make, tmp_path)
    with launched() as settings:
        prompts, tokens, weights = outcome(make(tiny(), tmp_path, **settings))
    start = torch.cat([weight.detach().flatten() for weight in tiny().parameters()])
    assert len(tokens) > 2 and (weights - start).abs().max() > 1e-2
    for result in results:
        assert result[:2] == (prompts, tokens)
        assert_close(result[2], weights)


def _two_groups(world, folder):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    try:
        with launched(world) as settings:
            trainer = share_samples(grpo(sw.parallelize(tiny(), group), folder, **settings))
            seed, trained = torch.initial_seed(), outcome(trainer)[0]
            trainer.rewarded.clear()
            trainer.evaluate(datasets.Dataset.from_dict({"prompt": TEXTS[:4]}))
            return seed, trained, trainer.rewarded
    finally:
        dist.destroy_process_group(group)


def test_groups_divide_the_prompts(ranks, tmp_path):
    results = ranks(4).run(_two_groups, tmp_path)
    assert results[:2] == results[2:]
    seeds, trained, evaluated = zip(*results[:2], strict=True)
    assert seeds[0] != seeds[1]
    assert Counter(trained[0] + trained[1]) == Counter(TEXTS * 2)
    assert Counter(evaluated[0] + evaluated[1]) == Counter(TEXTS[:4] * 2)


def _refusals(group, folder):
    def model():
        return sw.parallelize(tiny(), group)

    with launched(group) as settings:
        for make in sft, grpo:
            trainer = make(model(), folder, **settings)
            transformers.set_seed(0)
            with pytest.raises(ValueError, match=r"call share_samples\(trainer\)"):
                trainer.train()
        for change, reason in (
            ({"num_generations": 16}, "multiple of the 16 generations"),
            ({"scale_rewards": "batch"}, "standard deviation"),
        ):
            with pytest.raises(ValueError, match=reason):
                share_samples(grpo(model(), folder, **settings | change))
        trainer = share_samples(grpo(model(), folder, per_device_eval_batch_size=1, **settings))
        with pytest.raises(ValueError, match="per_device_eval_batch_size is 1"):
            trainer.evaluate(trainer.train_dataset)

        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(model(), arguments, train_dataset=TEXTS)
        trainer._get_train_sampler = lambda dataset: RepeatSampler(dataset, 2)
        with pytest.raises(ValueError, match="skip some prompts"):
            share_samples(trainer).train()


def test_what_would_lose_samples_is_refused(ranks, tmp_path):
    ranks(2).run(_refusals, tmp_path)
