"""TRL's DPO on a pretrained language model, with each sequence split over two ranks.

    python examples/smollm2_dpo.py [hub name or folder]

Needs transformers, trl and peft. It also runs under torchrun.
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import DPOConfig, DPOTrainer

import seqweave as sw
from seqweave import launch
from seqweave.integrations.transformers import share_samples

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def preference(country: str, city: str) -> dict[str, list[dict[str, str]]]:
    """Short answers are better."""
    return {
        "prompt": question(country),
        "chosen": [{"role": "assistant", "content": f"{city}."}],
        "rejected": [{"role": "assistant", "content": f"The capital of {country} is {city}."}],
    }


def on_rank(
    group: dist.ProcessGroup, device: torch.device, name: str, folder: str
) -> tuple[list[float], list[str]]:
    if not launch.under_torchrun():  # Trainer learns of the other ranks from torchrun's variables.
        rank, size = str(group.rank()), str(group.size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS=str(torch.get_num_threads()))
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    config = DPOConfig(
        folder,
        max_steps=6,
        per_device_train_batch_size=len(CAPITALS),
        loss_type=["sigmoid", "sft"],
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=False,
        use_cpu=device.type == "cpu",
        ddp_backend=dist.get_backend(group),
    )
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        args=config,
        train_dataset=Dataset.from_list([preference(*pair) for pair in CAPITALS.items()]),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    model = sw.parallelize(trainer.model, group)
    share_samples(trainer)

    def answer() -> str:
        prompt = tokenizer.apply_chat_template(
            question("Italy"), add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        tokens = model.eval().generate(**prompt, max_new_tokens=10)
        return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)

    before = answer()
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, [before, answer()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a model to be brief, on two ranks.")
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder"
    )
    with tempfile.TemporaryDirectory() as folder:
        results = launch.run(on_rank, 2, parser.parse_args().model, folder)
    losses, (before, after) = results[0]
    if launch.is_leader():
        print("losses:", *(f"{loss:.4f}" for loss in losses))
        print(f"the capital of Italy, before: {before!r}, after: {after!r}")
    if not losses[-1] < losses[0] or any(result != results[0] for result in results):
        sys.exit("the loss did not fall, or the ranks differ")


if __name__ == "__main__":
    main()
