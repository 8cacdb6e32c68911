import random
import re

import gguf
import pytest
import transformers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

import parelm
from parelm.core.errors import RunError, UserError
from parelm.data.chat.chatml import with_chat_template
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.trimming import trim_tokenizer
from parelm.exporters import registry
from parelm.exporters.gguf import vocabulary
from parelm.exporters.gguf.vocabulary import add_vocabulary, vocabulary_of
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.runtimes.llamacpp import LlamaRuntime

from support import foreign_tokenizers as foreign
from support import tiny
from support.foreign_tokenizers import (
    WHOLE_WORD,
    byte_level,
    gemma,
    like,
    llama3,
    sentencepiece,
    smollm,
    special,
    split_by,
)

EXACT = {
    "gpt2": (byte_level, "gpt2/gpt-2"),
    "neox": (lambda: byte_level(added=[AddedToken(" " * count) for count in range(24, 1, -1)]), "gpt2/gpt-2"),
    "smollm2, granite 3": (smollm, "gpt2/smollm"),
    "qwen2": (lambda: like(transformers.Qwen2Tokenizer), "gpt2/qwen2"),
    "qwen3.5": (lambda: like(transformers.Qwen3_5Tokenizer), "gpt2/qwen35"),
    "llama 3, lfm2": (lambda: llama3(begin="<|start|>"), "gpt2/llama-bpe"),
    "smollm3": (llama3, "gpt2/llama-bpe"),
    "llama 3, trimmed": (
        lambda: trim_tokenizer(llama3(), ["The zqxj", tiny.story(9)], 300),
        "gpt2/llama-bpe",
    ),
    "olmo 2, granite 4": (
        lambda: byte_level(split_by(foreign.LLAMA3_RULE, "removed"), extra=[WHOLE_WORD]),
        "gpt2/dbrx",
    ),
    "tekken": (
        lambda: byte_level(split_by(foreign.TEKKEN_RULE), extra=[WHOLE_WORD], ignore_merges=True),
        "gpt2/tekken",
    ),
    "phi-4-mini": (
        lambda: byte_level(split_by(foreign.GPT4O_RULE, "removed"), extra=[WHOLE_WORD]),
        "gpt2/gpt-4o",
    ),
    "gpt-4o": (
        lambda: byte_level(split_by(foreign.GPT4O_RULE), extra=[WHOLE_WORD], ignore_merges=True),
        "gpt2/inkling2",
    ),
    "llama 2": (lambda: sentencepiece("legacy", [special("<|turn|>")]), "llama/default"),
    "mistral, a token without a merge": (
        lambda: sentencepiece("first", extra=["z", "q", "zq"]),
        "gpt2/sarvam-moe",
    ),
    "phi-3": (foreign.phi3, "llama/default"),
    "gemma 2": (gemma, "llama/default"),
    "gemma, normalized runs": (lambda: gemma(normalized=True), "llama/default"),
    "gemma 4": (lambda: gemma(extra=["z", "q", "zq"]), "gemma4/gemma4"),
}


def export(tokenizer, path):
    return parelm.export(parelm.Bundle(tiny.model(vocab_size=tokenizer.vocab_size), tokenizer, 64), path).path


def jumbled_texts(tokenizer):
    added = [token["content"].replace("▁", " ") for token in tokenizer.definition["added_tokens"]]
    parts = [*re.findall(r"\S+|\s", foreign.TELLING_TEXT), *added, " zqxj", "zq", "user", "The cat", "é🙂"]
    pick = random.Random(0).choices
    return [foreign.TELLING_TEXT, *("".join(pick(parts, k=12)) for _ in range(150))]


@pytest.mark.parametrize("family", EXACT)
def test_the_rules_choose_llama_cpps_tokenizer(family):
    make, expected = EXACT[family]
    found = vocabulary_of(make())
    assert f"{found.model}/{found.pre}" == expected


@pytest.mark.llama
@pytest.mark.parametrize("family", EXACT)
def test_llama_cpp_reproduces_a_familys_tokenizer_and_nothing_is_said(family, tmp_path, caplog):
    tokenizer = EXACT[family][0]()
    export(tokenizer, tmp_path / "a.gguf")
    codec = LlamaRuntime(tmp_path / "a.gguf").codec
    for text in jumbled_texts(tokenizer):
        assert codec.encode(text) == tokenizer.backend.encode(text, add_special_tokens=False).ids, text
    ids = tokenizer.encode(foreign.TELLING_TEXT)
    assert (
        codec.decode(ids).removeprefix(" ") == tokenizer.decode(ids).removeprefix(" ") == foreign.TELLING_TEXT
    )
    assert codec.bos_id == tokenizer.bos_id
    assert not caplog.messages


@pytest.mark.llama
def test_a_space_only_at_the_start_is_exact_in_chats_or_else_in_plain_text(tmp_path, caplog):
    plain = sentencepiece("first")
    chatting = with_chat_template(plain)
    cases = {"plain": (plain, "The cat"), "chat": (chatting, "<|im_start|>The cat<|im_end|> sees")}
    for name, (tokenizer, text) in cases.items():
        assert vocabulary_of(tokenizer).model == "llama"  # Which every release of llama.cpp reads.
        export(tokenizer, tmp_path / f"{name}.gguf")
        assert LlamaRuntime(tmp_path / f"{name}.gguf").codec.encode(text) == tokenizer.encode(text)
    assert "own rules" not in caplog.text


def framed(template):
    tokenizer = byte_level()
    known = [(token, tokenizer.backend.token_to_id(token)) for token in ("<|start|>", "<|endoftext|>")]
    tokenizer.backend.post_processor = processors.TemplateProcessing(template, special_tokens=known)
    return Tokenizer(tokenizer.backend, tokenizer.settings)


def with_single_digits():
    tokenizer = sentencepiece("legacy")
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Digits(individual_digits=True)
    return Tokenizer(tokenizer.backend, tokenizer.settings)


def nested(step):
    return byte_level(normalizer=normalizers.Sequence([normalizers.Sequence([step])]))


# Each with words that the warning must have, and a text that llama.cpp really tokenizes differently.
INEXACT = {
    "replace": (lambda: nested(normalizers.Replace("’", "'")), "normalizer (Replace of '’')", "it’s"),
    "rare replace": (lambda: nested(normalizers.Replace(Regex("[☂☃]"), "")), "normalizer (Replace", "a☃"),
    "nfc": (lambda: nested(normalizers.NFC()), "normalizer (NFC)", "e\u0301"),
    "nfkc": (lambda: nested(normalizers.NFKC()), "normalizer (NFKC)", "m²"),
    "strip": (lambda: nested(normalizers.Strip()), "normalizer (Strip)", " a"),
    "lstrip": (lambda: byte_level(added=[special("<m>", lstrip=True)]), "lstrip", "a <m>"),
    "rstrip": (lambda: byte_level(added=[special("<m>", rstrip=True)]), "rstrip", "<m> a"),
    "single word": (lambda: byte_level(added=[AddedToken("zq", single_word=True)]), "single_word", "azqb"),
    "normalized": (lambda: sentencepiece("legacy", [AddedToken("<m>")]), "normalized", "a<m>"),
    "overlap": (lambda: byte_level(added=[AddedToken("zq"), AddedToken("qxj")]), "overlap", "zqxj"),
    "control name": (lambda: byte_level(extra=["</s>"]), "control token", "a</s>"),
    "merges ignored": (
        lambda: byte_level(extra=[WHOLE_WORD], ignore_merges=True),
        "ignore_merges on",
        " zqxj",
    ),
    "merges heeded": (
        lambda: byte_level(split_by(foreign.TEKKEN_RULE), extra=[WHOLE_WORD]),
        "ignore_merges off",
        " zqxj",
    ),
    "unknown byte": (lambda: byte_level(without=["~"], extra=["<u>"], unk_token="<u>"), "byte tokens", "~"),
    "no fallback byte": (lambda: sentencepiece("first", without=["<0xD7>"]), "byte tokens", "ע"),
    "aborting byte": (lambda: sentencepiece("legacy", without=["<0xD7>"]), "aborts", None),
    "space twice": (lambda: sentencepiece("always"), "even if there is one", "<s> a"),
    "space after special": (lambda: sentencepiece("first"), "after each special token", "<s>a"),
    "no first space": (lambda: with_chat_template(sentencepiece("first")), "no space at the start", "a"),
    "no merge": (lambda: sentencepiece("legacy", extra=["z", "q", "zq"]), "no merge", "zq"),
    "cut by words": (with_single_digits, "cuts in two", "1234567"),
    "dropout": (lambda: byte_level(dropout=0.5), "dropout", tiny.story(20)),
    "two begin tokens": (lambda: framed("<|start|> <|start|> $A"), "no more than a begin", None),
    "characters": (lambda: tiny.tokenizer("char"), "unknown characters", "עע"),
}


@pytest.mark.parametrize("fault", INEXACT)
def test_a_difference_is_said_without_llama_cpp(fault, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(registry, "llama_cpp_installed", lambda: False)
    make, cause, _ = INEXACT[fault]
    export(make(), tmp_path / "a.gguf")
    assert cause in caplog.text


@pytest.mark.llama
@pytest.mark.parametrize("fault", INEXACT)
def test_a_difference_is_real_and_is_said_once(fault, tmp_path, caplog):
    make, cause, text = INEXACT[fault]
    export(tokenizer := make(), tmp_path / "a.gguf")
    assert sum(cause in message for message in caplog.messages) == 1
    assert "own rules" not in caplog.text
    assert text is None or LlamaRuntime(tmp_path / "a.gguf").codec.encode(text) != tokenizer.encode(text)


@pytest.mark.llama
def test_a_difference_that_only_running_shows_is_said(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(vocabulary, "pre_tokenizer_of", lambda _: "qwen2")
    export(like(transformers.Qwen3_5Tokenizer), tmp_path / "a.gguf")
    assert "own rules" in caplog.text


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested(normalizers.Replace("river", "brook")), "reads 'The river"),
        (lambda: nested(normalizers.Lowercase()), "lower-cases"),
        (lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), "add_prefix_space"),
        (lambda: byte_level(split_by(r"\w+|\W")), "splits words"),
        (lambda: byte_level(split_by(foreign.LLAMA3_RULE, "contiguous")), "splits words"),
    ],
)
def test_a_tokenizer_whose_ordinary_text_would_be_misread_is_refused(make, cause):
    with pytest.raises(UserError, match=cause):
        vocabulary_of(make())


@pytest.mark.llama
def test_a_known_difference_that_reaches_plain_prose_fails_the_export(tmp_path):
    with pytest.raises(RunError, match="tokenizes differently"):
        export(sentencepiece("first", split=True), tmp_path / "a.gguf")


def written_keys(tokenizer, name=None):
    writer = gguf.GGUFWriter(None, "llama")
    if name:
        writer.add_name(name)
    add_vocabulary(writer, tokenizer)
    return {key.removeprefix("tokenizer.ggml."): field.value for key, field in writer.kv_data[0].items()}


@pytest.mark.parametrize(
    ("make", "name", "expected"),
    [
        (foreign.phi3, "Phi-3-mini", "Phi-3-mini"),
        (foreign.phi3, "mine", "mine (Phi-3 tokenizer)"),
        (byte_level, "from-Phi3", "from-Phi 3"),
        (byte_level, "mine", "mine"),
    ],
)
def test_the_name_has_phi3_in_it_only_if_the_tokenizer_strips_as_phi3_does(make, name, expected):
    assert written_keys(make(), name)["general.name"] == expected


@pytest.mark.parametrize(
    ("template", "added"),
    [("$A", (False, False)), ("$A <|endoftext|>", (False, True)), ("<|start|> $A", (True, False))],
)
def test_the_begin_token_is_the_true_one_whether_or_not_it_is_added(template, added):
    backend = framed(template).backend
    named = {"eos_token": "<|endoftext|>", "bos_token": "<|start|>", "pad_token": "!", "unk_token": "?"}
    keys = written_keys(Tokenizer(backend, named))
    assert (keys["add_bos_token"], keys["add_eos_token"]) == added
    assert [keys[f"{key}_token_id"] for key in ("eos", "bos", "padding", "unknown")] == [
        backend.token_to_id(token) for token in named.values()
    ]


@pytest.mark.hub
@pytest.mark.data
@pytest.mark.llama
@pytest.mark.parametrize("name", ["EleutherAI/pythia-160m", "ibm-granite/granite-4.0-350m"])
def test_a_published_tokenizer_agrees_with_llama_cpp_on_real_text(name, real_data, tmp_path):
    export(pretrained_tokenizer(name), tmp_path / "a.gguf")
    codec, source = LlamaRuntime(tmp_path / "a.gguf").codec, transformers.AutoTokenizer.from_pretrained(name)
    for path in ("wikitext-2-raw/valid.txt", "xquad/xquad.en.json"):
        text = (real_data / path).read_text("utf-8")[:50_000]
        assert codec.encode(text) == source.encode(text, add_special_tokens=False)
