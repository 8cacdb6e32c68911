"""Tiny chat models, conversations, and templates with the habits of real ones."""

import json

import torch

from parelm.data.tokenizers.base import Tokenizer

from support import families, tiny

ANSWERS = {"Who sees the bridge?": "A miller.", "What is carried?": "The bread."}
_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
_OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}" + _TURN + "{% endfor %}" + _OPENING
TEMPLATES = {
    "plain": PLAIN,
    "default system": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    + PLAIN,
    # Only the last answer has a thought, so earlier turns are rewritten as the chat goes on.
    "thinking": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}" + _OPENING,
    # The prompt holds something that no finished turn has.
    "primed": PLAIN + "{% if add_generation_prompt %}<quick>{% endif %}",
    "closed": PLAIN + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "no end token": "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}",
}
QUICK = {
    "data.context": 96,
    "batch_size": 4,
    "precision": "fp32",
    "device": "cpu",
    "checkpoint.keep_finished": True,
    "report.speed": False,
    "report.max_tokens": 64,
    "logging.tensorboard": False,
}


def tokenizer(template=TEMPLATES["default system"]):
    """With no template it is a base model's, which lacks ChatML's tokens too."""
    if template is None:
        return tiny.tokenizer()
    base = tiny.tokenizer().with_tokens(["<|im_start|>", "<|im_end|>"])
    return Tokenizer(base.backend, base.settings | {"chat_template": template, "eos_token": "<|im_end|>"})


def checkpoint(
    folder, model_type="llama", template=TEMPLATES["default system"], dtype=torch.float32, **changes
):
    words = tokenizer(template)
    if model_type == "llama":
        changes = {"num_hidden_layers": 2} | changes
    return families.saved(folder, families.network(model_type, words, **changes).to(dtype), words)


def messages(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def records(count):
    pairs = list(ANSWERS.items())
    return [{"messages": messages(*pairs[number % len(pairs)])} for number in range(count)]


def varied(count):
    sentences = tiny.story(3 * count).split(". ")
    return [{"messages": messages(*sentences[start : start + 2])} for start in range(0, 2 * count, 2)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path
