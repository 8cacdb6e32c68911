"""Ollama has tokenizers and graphs of its own, and an older llama.cpp for the families that it has none for."""

import functools

import pytest
import transformers

import parelm
from parelm.data.chat.chatml import with_chat_template

from support import families, servers
from support import foreign_tokenizers as foreign
from support.foreign_tokenizers import byte_level, sentencepiece, split_by

pytestmark = pytest.mark.ollama

TEXT = "We'll say it's 1234567 or 89, in 2019.\nThe cat sees a café, DON'T a/b;  far off (word) 🙂"
_QWEN = functools.partial(foreign.like, transformers.Qwen2Tokenizer)
_QWEN3_5 = functools.partial(foreign.like, transformers.Qwen3_5Tokenizer)
_LLAMA3 = functools.partial(foreign.llama3, begin="<|start|>")
_OLMO = functools.partial(byte_level, split_by(foreign.LLAMA3_RULE, "removed"))
# Of the kind that the family is published with.
TOKENIZERS = {
    "gemma2": foreign.gemma,
    "gemma3_text": foreign.gemma,
    "gemma4_text": lambda: sentencepiece("gemma"),
    "granite": foreign.smollm,
    "granitemoehybrid": _OLMO,
    "lfm2": _LLAMA3,
    "llama": _LLAMA3,
    "ministral": lambda: byte_level(split_by(foreign.TEKKEN_RULE), ignore_merges=True),
    "mistral": lambda: sentencepiece("first"),
    "olmo2": _OLMO,
    "phi3": foreign.phi3,
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "smollm3": foreign.llama3,
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def tokens_read(ollama, folder, model_type, tokenizer, text):
    """With any begin token."""
    window = {"sliding_window": 192} if model_type in ("mistral", "ministral", "phi3") else {}
    network = families.network(model_type, tokenizer, max_position_embeddings=256, **window)
    export = parelm.export(families.saved(folder / "source", network, tokenizer), folder / "a.gguf")
    ollama.create("tiny", export.modelfile)
    request = {"model": "tiny", "prompt": text, "raw": True, "stream": False, "keep_alive": 0}
    options = {"num_predict": 1, "num_thread": 1}
    return servers.post(f"{ollama.url}/api/generate", request | {"options": options})["prompt_eval_count"]


@pytest.mark.parametrize("model_type", families.DECODERS)
def test_ollama_runs_a_family_and_reads_as_many_tokens_as_its_tokenizer(model_type, ollama, tmp_path):
    tokenizer = TOKENIZERS.get(model_type, byte_level)()
    assert tokens_read(ollama, tmp_path, model_type, tokenizer, TEXT) == len(tokenizer.backend.encode(TEXT))


def test_ollama_puts_no_space_into_a_chat_whose_tokenizer_adds_one_only_at_the_start(ollama, tmp_path):
    tokenizer, chat = with_chat_template(sentencepiece("first")), f"<|im_start|>user\n{TEXT}<|im_end|>\n"
    assert tokens_read(ollama, tmp_path, "mistral", tokenizer, chat) == len(tokenizer.backend.encode(chat))
