"""Small tokenizers that are built as those of pretrained models are."""

import functools
import json

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from parelm.data.tokenizers.base import Tokenizer, byte_alphabet
from parelm.data.tokenizers.probes import PROBE_TEXT

from support import tiny

# With these in the vocabulary, no two of the rules below give the same tokens.
TELLING_TEXT = (
    "We'll say it's 1234567 or 89, in 2019.\n\n  12 camelCase iPhone DON'T a/b;\n/c\n\n\n"
    "हिन्दी भाषा     far\t\toff (word) "
)
_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
)
LLAMA3_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL
)
TEKKEN_RULE = _CASED.replace("SUFFIX", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
GPT4O_RULE = (
    _CASED.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _TAIL
)
SPACE_RUNS = ["▁" * count for count in (2, 3, 4)]
WHOLE_WORD = "Ġzqxj"  # No merge builds it.


def sentencepiece_style():
    """A BPE with byte fallback and a begin token, as Llama 2 and its descendants have."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=380, special_tokens=specials, show_progress=False)
    trained.train_from_iterator(tiny.story().splitlines(), trainer)
    model = Tokenizer(trained, {"eos_token": "</s>"}).definition["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
    )
    backend.add_special_tokens(specials[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(backend, {"eos_token": "</s>", "bos_token": "<s>"})


def qwen_style():
    backend = tiny.tokenizer(text=tiny.story() + PROBE_TEXT * 99, vocab_size=500).backend
    backend.pre_tokenizer = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    return Tokenizer(backend, {"eos_token": "<|endoftext|>"})


def split_by(rule, behavior="isolated"):
    split = pre_tokenizers.Split(Regex(rule), behavior, invert=behavior == "removed")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@functools.cache
def _trained(byte_level):
    """The vocabulary and merges of a BPE that knew no words, so that its merges cross every rule's borders."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    text = tiny.story(60) + TELLING_TEXT * 9 + PROBE_TEXT * 3
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = [text[start : start + 11] for start in range(0, len(text), 5)]
    else:
        pieces = [
            piece
            for line in text.replace(" ", "▁").splitlines()
            for piece in line.replace("e▁", "e ▁").split()
        ]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=byte_alphabet() if byte_level else [], show_progress=False
    )
    backend.train_from_iterator(pieces, trainer)
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def _finished(backend, added, end, begin):
    backend.add_tokens(added)
    if begin:
        known = [(begin, backend.token_to_id(begin))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{begin} $A", special_tokens=known)
    return Tokenizer(backend, {"eos_token": end} | ({"bos_token": begin} if begin else {}))


def special(token, **flags):
    return AddedToken(token, special=True, **{"normalized": False} | flags)


def byte_level(pre_tokenizer=None, normalizer=None, added=(), begin=None, extra=(), without=(), **options):
    tokens, merges = _trained(True)
    ids = {
        token: index
        for index, token in enumerate(token for token in [*tokens, *extra] if token not in without)
    }
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    return _finished(
        backend, [special("<|endoftext|>"), special("<|start|>"), *added], "<|endoftext|>", begin
    )


def sentencepiece(prefix, added=(), begin="<s>", extra=(), merges=(), without=(), split=False):
    """`prefix` is a Metaspace's scheme, `legacy` for Llama 2's normalizers, or `gemma`."""
    tokens, trained = _trained(False)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens, *extra]
    ids = {
        token: index
        for index, token in enumerate(dict.fromkeys(token for token in tokens if token not in without))
    }
    model = tokenizers.models.BPE(
        ids, [*merges, *trained], unk_token="<unk>", byte_fallback=True, fuse_unk=True
    )
    backend, spaces = tokenizers.Tokenizer(model), normalizers.Replace(" ", "▁")
    if prefix == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    elif prefix == "gemma":
        backend.normalizer, backend.pre_tokenizer = spaces, pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=split)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return _finished(backend, [*map(special, ("<unk>", "<s>", "</s>")), *added], "</s>", begin)


def phi3():
    turns = [special(token, rstrip=True) for token in ("<|user|>", "<|assistant|>", "<|end|>")]
    return sentencepiece(
        "legacy", [AddedToken("</s>", rstrip=True, normalized=False), special("<|endoftext|>"), *turns]
    )


def like(tokenizer_class, **options):
    """With the pre-tokenizer that transformers gives the family."""
    return byte_level(tokenizer_class().backend_tokenizer.pre_tokenizer, **options)


def gemma(normalized=False, **options):
    added = [AddedToken(token, normalized=normalized) for token in (*SPACE_RUNS, "\n", "\n\n", "<b>")]
    merges = [("▁▁▁", "▁"), ("▁▁", "▁"), ("▁", "▁")]
    extra = [*SPACE_RUNS, *options.pop("extra", ())]
    return sentencepiece("gemma", added, extra=extra, merges=merges, **options)


def smollm():
    digits = pre_tokenizers.Digits(individual_digits=True)
    return byte_level(pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]))


def llama3(**options):
    return byte_level(split_by(LLAMA3_RULE), extra=[WHOLE_WORD], ignore_merges=True, **options)


def checkpoint(folder, tokenizer, kind="llama", files=None, **config):
    """A Hugging Face folder with a tiny model. `files` are written last, and merged into any JSON of that name."""
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}
    shape = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "max_position_embeddings": 128,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": tokenizer.vocab_size}
    settings = transformers.AutoConfig.for_model(kind, **ids | shape | heads | config)
    tiny.scramble(transformers.AutoModelForCausalLM.from_config(settings)).save_pretrained(folder)
    tokenizer.save(folder)
    for name, content in (files or {}).items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
        path.write_text(content, encoding="utf-8")
    return folder
