"""Models of real shapes with random weights, and data for them, made with no network."""

import json
import random
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import tokenizers
import torch
import transformers

from parelm.data.chat.chatml import with_chat_template
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.training import TokenizerConfig, train_tokenizer

TEXT = "\n".join(topics.values())
_LEARNED_TOKENS = 4096
_SUBJECTS = {
    "weather": ["rain", "cold", "wind"],
    "food": ["bread", "rice", "tea"],
    "travel": ["train", "road", "map"],
}


class Shape(NamedTuple):
    layers: int
    width: int
    ffn_width: int
    heads: int
    key_heads: int
    vocabulary: int
    is_tied: bool = True

    def config(self) -> dict[str, int]:
        """The keys that Llama and BERT share."""
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.ffn_width,
            "num_attention_heads": self.heads,
            "vocab_size": self.vocabulary,
        }


def _chat_tokenizer(size: int) -> Tokenizer:
    """The text is too short to learn a real vocabulary from, so tokens that no merge gives fill it up."""
    learned = train_tokenizer(TokenizerConfig(kind="bpe", vocab_size=min(_LEARNED_TOKENS, size - 2)), [TEXT])
    stored = json.loads(learned.backend.to_str())
    stored["model"]["vocab"] |= {f"unused{index}": index for index in range(learned.vocab_size, size - 2)}
    filled = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(stored)), learned.settings)
    return with_chat_template(filled, "chatml")  # It adds the last two.


def write_llama(folder: Path, shape: Shape, device: str) -> None:
    """A CPU would take minutes to draw billions of weights, so the device does."""
    tokenizer = _chat_tokenizer(shape.vocabulary)
    config = transformers.LlamaConfig(
        **shape.config(),
        num_key_value_heads=shape.key_heads,
        tie_word_embeddings=shape.is_tied,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_id,
    )
    torch.manual_seed(0)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.cpu().save_pretrained(folder)
    tokenizer.save(folder)


def _common_words() -> list[str]:
    return [word for word, _ in Counter(re.findall("[a-z]{3,}", TEXT)).most_common(200)]


def write_bert(folder: Path, shape: Shape) -> None:
    words = [word for own in _SUBJECTS.values() for word in own]
    entries = list(dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *_common_words()]))
    entries += [f"[unused{index}]" for index in range(len(entries), shape.vocabulary)]
    torch.manual_seed(0)
    transformers.BertForMaskedLM(transformers.BertConfig(**shape.config())).save_pretrained(folder)
    transformers.BertTokenizer(vocab={entry: index for index, entry in enumerate(entries)}).save_pretrained(
        folder
    )


def write_examples(folder: Path, count: int) -> tuple[Path, Path]:
    """A file of labeled texts, and one of chats that answer them. One word of each text gives its label."""
    draw, common, rows = random.Random(0), _common_words(), []
    for _ in range(count):
        label, words = draw.choice(list(_SUBJECTS)), draw.sample(common, draw.randint(4, 12))
        words.insert(draw.randrange(len(words)), draw.choice(_SUBJECTS[label]))
        rows.append({"text": " ".join(words), "label": label})
    chats = [
        {
            "messages": [
                {"role": "user", "content": row["text"]},
                {"role": "assistant", "content": row["label"]},
            ]
        }
        for row in rows
    ]
    paths = folder / "labeled.jsonl", folder / "chats.jsonl"
    for path, lines in zip(paths, (rows, chats), strict=True):
        path.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")
    return paths
