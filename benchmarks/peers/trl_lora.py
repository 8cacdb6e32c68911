"""LoRA with TRL's SFTTrainer and peft. Prints its training time as JSON, and saves its adapter."""

import json
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer


def main(settings: dict) -> None:
    with open(settings["train"], encoding="utf-8") as file:  # noqa: PTH123
        chats = [json.loads(line)["messages"] for line in file]
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32),
        SFTConfig(
            settings["out"],
            max_steps=settings["steps"],
            per_device_train_batch_size=settings["batch_size"],
            learning_rate=settings["lr"],
            warmup_steps=round(0.05 * settings["steps"]),
            weight_decay=0.01,
            adam_beta2=0.95,
            max_length=settings["context"],
            gradient_checkpointing=settings["checkpointing"],
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        ),
        # With a prompt and a completion, its loss is on the answer.
        train_dataset=Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]),
        peft_config=LoraConfig(
            r=settings["rank"], lora_alpha=2 * settings["rank"], target_modules="all-linear"
        ),
    )
    seconds = trainer.train().metrics["train_runtime"]
    trainer.model.save_pretrained(settings["out"])
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
