"""transformers' GPT-2 in a plain AdamW loop, at the setting that nanoGPT publishes for a CPU. Prints its loss."""

import math
import sys
from pathlib import Path

import torch
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, WARMUP, ROWS, CONTEXT, LR, LAST_LR = 2000, 100, 12, 64, 1e-3, 1e-4

text = Path(sys.argv[1]).read_text("utf-8")
numbers = {character: number for number, character in enumerate(sorted(set(text)))}
ids = torch.tensor([numbers[character] for character in text])
train, valid = ids[: int(0.9 * len(ids))], ids[int(0.9 * len(ids)) :]

torch.manual_seed(int(sys.argv[2]))
quiet = {
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "attn_pdrop": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "use_cache": False,
}
shape = {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": CONTEXT, "activation_function": "gelu"}
model = GPT2LMHeadModel(GPT2Config(vocab_size=len(numbers), **shape, **quiet))
groups = [
    {
        "params": [parameter for parameter in model.parameters() if (parameter.ndim > 1) == decays],
        "weight_decay": 0.1 * decays,
    }
    for decays in (True, False)
]
optimizer = torch.optim.AdamW(groups, LR, (0.9, 0.99))


def summed_loss(windows: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(
        model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="sum"
    )


for step in range(STEPS):
    decayed = LAST_LR + (LR - LAST_LR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
    for group in optimizer.param_groups:
        group["lr"] = LR * (step + 1) / WARMUP if step < WARMUP else decayed
    starts = torch.randint(len(train) - CONTEXT, (ROWS, 1))
    (summed_loss(train[starts + torch.arange(CONTEXT + 1)]) / (ROWS * CONTEXT)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

with torch.no_grad():
    windows = valid.unfold(0, CONTEXT + 1, CONTEXT)
    print(float(sum(map(summed_loss, windows.split(64)))) / (len(windows) * CONTEXT))
