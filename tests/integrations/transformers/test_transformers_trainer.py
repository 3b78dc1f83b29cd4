"""The stock Trainer on 2 data x 2 sequence ranks, against one process."""

import os
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

import seqweave as sw  # noqa: E402
from language_models import assert_close, tiny, token_ids  # noqa: E402
from seqweave.integrations.transformers import share_samples  # noqa: E402

DOCUMENTS = [{"input_ids": token_ids(1, 2 + n % 7, seed=n)[0].tolist()} for n in range(24)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DOCUMENTS)


def make_trainer(model, folder, dataset, accumulation, **arguments):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=5,  # The documents last for three.
        per_device_train_batch_size=2,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=accumulation,
        optim="sgd",  # Adam would hide gradients that are off by a factor, and so would clipping.
        max_grad_norm=0.0,
        learning_rate=0.1,
        logging_steps=1,
        include_num_input_tokens_seen="all",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **arguments,
    )
    return transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorWithFlattening(),
        train_dataset=dataset,
    )


def outcome(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    weights = torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
    equal_lengths = [{"input_ids": ids.tolist()} for ids in token_ids(7, 5)]  # one group gets more
    predictions = trainer.predict(equal_lengths)
    return {
        "losses": torch.tensor(losses),
        "weights": weights,
        "tokens": torch.tensor(float(trainer.state.num_input_tokens_seen)),
        "logits": torch.tensor(predictions.predictions),
        "evaluation": torch.tensor(trainer.evaluate(equal_lengths)["eval_loss"]),
    }


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def as_torchrun(world):
    rank, size = str(world.rank()), str(world.size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, names, OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1"):
        try:
            yield
        finally:
            forget_accelerate()


def _train(world, folder, dataset, members):
    group, _ = dist.new_subgroups_by_enumeration(members)
    with as_torchrun(world):
        try:
            trainer = make_trainer(tiny(), folder, dataset, 2, ddp_backend="gloo")
            with pytest.raises(ValueError, match="parallelize"):
                share_samples(trainer)
            sw.parallelize(trainer.model, group)
            share_samples(share_samples(trainer))
            assert trainer.get_total_train_batch_size(trainer.args) == 8
            return outcome(trainer)
        finally:
            dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("dataset", "members"),
    [(DOCUMENTS, [[0, 1], [2, 3]]), (Stream(), [[0, 2], [1, 3]])],
    ids=["shuffled list", "stream"],
)
def test_trainer_follows_one_process(ranks, tmp_path, dataset, members):
    results = ranks(4).run(_train, tmp_path, dataset, members)
    with mock.patch.dict(os.environ):
        expected = outcome(make_trainer(tiny(), tmp_path, dataset, 4))
    forget_accelerate()
    assert len(expected["losses"]) == 5
    for result in results:
        for name, value in expected.items():
            assert_close(result[name], value)


def _whole_terms(group, folder):
    ids = token_ids(1, 11)[0]
    classifier = {"auto": transformers.AutoModelForSequenceClassification}
    for kind, labels, options in (
        ({"family": "mixtral"}, ids, {}),
        ({"family": "mixtral"}, ids, {"average_tokens_across_devices": False}),
        (classifier, torch.tensor(1), {}),
        ({}, ids, {"bf16": True}),
    ):
        expected = tiny(**kind)(input_ids=ids[None], labels=labels[None]).loss.item()
        model, data = (
            sw.parallelize(tiny(**kind), group),
            [{"input_ids": ids, "labels": labels}] * 2,
        )
        with as_torchrun(group):
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=1,
                learning_rate=0.0,
                per_device_train_batch_size=1,
                per_device_eval_batch_size=1,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=True,
                ddp_backend="gloo",
                **options,
            )
            trainer = share_samples(transformers.Trainer(model, arguments, train_dataset=data))
            losses = trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]
            assert losses == pytest.approx([expected] * 2, rel=2e-2 if arguments.bf16 else 1e-4)
            trainer.accelerator.unwrap_model(sw.unparallelize(model), keep_fp32_wrapper=False)
    # Mixed precision had wrapped the last model's forward.
    copied = pickle.loads(pickle.dumps(model))
    loss = copied(input_ids=ids[None], labels=labels[None]).loss
    assert loss.item() == pytest.approx(expected)


def test_losses_that_ignore_the_label_count_and_pickling_afterwards(ranks, tmp_path):
    ranks(2).run(_whole_terms, tmp_path)
