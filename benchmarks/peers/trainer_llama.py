"""transformers' Trainer, on prepared shards, with a Llama of the `lm` recipe's size. Prints its loss and pace."""

import json
import sys
import tempfile

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

shards, shape, lr, steps = sys.argv[1], json.loads(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
ROWS, CONTEXT = 8, 256


def windows(split: str) -> list[dict[str, torch.Tensor]]:
    """Each begins with the last token of the one before, so that every token is predicted once."""
    ids = torch.from_numpy(np.fromfile(f"{shards}/{split}/tokens.bin", "<u2").astype(np.int64))
    return [{"input_ids": window, "labels": window} for window in ids.unfold(0, CONTEXT + 1, CONTEXT)]


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as scratch:
    settings = TrainingArguments(
        scratch,
        max_steps=steps,
        learning_rate=lr,
        warmup_steps=steps // 20,
        weight_decay=0.1,
        adam_beta2=0.95,
        per_device_train_batch_size=ROWS,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        bf16=bool(torch.cpu.get_capabilities().get("avx512_bf16")),
    )
    trainer = Trainer(LlamaForCausalLM(LlamaConfig(**shape)), settings, train_dataset=windows("train"))
    seconds = trainer.train().metrics["train_runtime"]
    print(
        json.dumps({"loss": trainer.evaluate(windows("valid"))["eval_loss"], "step_seconds": seconds / steps})
    )
