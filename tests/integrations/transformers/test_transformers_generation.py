"""generate() on a parallelized model, against one process."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import seqweave as sw  # noqa: E402
from language_models import assert_same_step, labelled, pair, tiny, token_ids  # noqa: E402
from seqweave.sharded.tensor import local  # noqa: E402

PROMPTS = {
    "input_ids": token_ids(2, 7),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7]),
    "max_new_tokens": 6,
}


def _same_tokens(group):
    for family in "llama", "gemma3_text":
        model, reference = pair(group, family, use_cache=True)
        for options in (
            {},
            {"num_beams": 2},
            {"do_sample": True},
            {"do_sample": True, "use_cache": False},
        ):
            torch.manual_seed(0)
            expected, after = reference.generate(**PROMPTS, **options), torch.get_rng_state()
            for seed in 0, group.rank():
                own = torch.manual_seed(seed).get_state()
                output = model.generate(**PROMPTS, **options, return_dict_in_generate=True)
                assert torch.equal(output.sequences, expected)
                assert (output.past_key_values is None) == ("use_cache" in options)
                assert torch.equal(torch.get_rng_state(), own if seed else after)

    with pytest.raises(ValueError, match="ranks disagree on max_new_tokens"):
        model.generate(**PROMPTS | {"max_new_tokens": 2 + group.rank()})
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(**PROMPTS, misspelt=1)
    lengths = []
    model.model.norm.register_forward_hook(lambda _, args, out: lengths.append(local(out).shape[1]))
    assert_same_step(model, reference, group, labelled(1, 8))
    assert lengths == [4]  # split again


def test_tokens_are_one_processs_whatever_the_other_ranks_seeds(ranks):
    ranks(2).run(_same_tokens)


def _wrapped(group):
    for config in (
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ):
        model, reference = (peft.get_peft_model(tiny(use_cache=True), config) for _ in range(2))
        model = sw.parallelize(DistributedDataParallel(model, process_group=group), group).module
        expected = reference.generate(**PROMPTS)
        assert torch.equal(model.generate(**PROMPTS), expected)

    model, reference = pair(group, use_cache=True)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert torch.equal(twin.generate(**PROMPTS), reference.generate(**PROMPTS))
    assert "generate" not in vars(sw.unparallelize(twin))


def test_wrappers_copies_and_undo(ranks):
    ranks(2).run(_wrapped)
