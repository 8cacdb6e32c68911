"""Every tokenizer, ours or a pretrained model's, behind one class."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from parelm.core.errors import UserError
from parelm.core.files import read_json
from parelm.data.readers.documents import in_pieces
from parelm.data.tokenizers.generation import GENERATION, listed, translated

LONGEST_AT_ONCE = 1 << 21  # Characters. The library takes a hundred times their memory.
MASK = "[MASK]"
WORD_END = "</w>"
# A setting: for each of the pipeline's last ids, which the model does not have, the ids that it gets instead.
RESPELLINGS = "respellings"
# A setting: the source's tokenizer.json rules and tokenizer class, where transformers does not apply the former.
SOURCE_RULES = "source_rules"

_ANCHOR = "\ufdd2"  # A noncharacter.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def numbered(entries: Iterable[str]) -> dict[str, int]:
    return {entry: index for index, entry in enumerate(dict.fromkeys(entries))}


def byte_alphabet() -> list[str]:
    """The visible character that byte-level BPE writes for each byte."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def _flattened(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    parts = next(value for value in part.values() if isinstance(value, list))
    return [step for inner in parts for step in _flattened(inner)]


def whole_or_in_pieces(text: str) -> Iterable[str]:
    return in_pieces(text) if len(text) > LONGEST_AT_ONCE else [text]


class Codec(ABC):
    """Text to ids and back, in whichever runtime."""

    eos_id: int
    bos_id: int | None  # Set only if the model expects it at the start of each document.
    pad_id = 0
    unknown_id: int | None = None
    spaces_follow_words = False  # Most tokenizers put a space into the token after it.

    @property
    @abstractmethod
    def token_bytes(self) -> list[bytes]:
        """The text of each id. Control tokens have none."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @property
    @abstractmethod
    def generation(self) -> dict[str, Any]:
        """The model's generation settings, with the keys and ids of a generation_config.json."""

    @abstractmethod
    def encode_plain(self, text: str, opens: bool) -> list[int]:
        """With special tokens read as text. Unless the text `opens` a sequence, it follows a special token."""

    @property
    @abstractmethod
    def special_tokens(self) -> dict[str, int]: ...

    @property
    @abstractmethod
    def chat_settings(self) -> dict[str, Any]:
        """`chat_template` and named tokens such as `bos_token`, as in a tokenizer_config.json."""

    @cached_property
    def end_ids(self) -> list[int]:
        """Every token at which generation stops."""
        own = [] if self.token_bytes[self.eos_id] == b"\n" else [self.eos_id]  # A word model's ends a line.
        return list(dict.fromkeys([*listed(self.generation.get("eos_token_id")), *own]))

    @property
    def start_id(self) -> int:
        """The token that opens a text: the end of the one before, where there is none for the purpose."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def vocab_size(self) -> int:
        return len(self.token_bytes)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes[index] for index in ids).decode(errors="replace")

    @cached_property
    def adds_leading_space(self) -> bool:
        """Whether a space is put before every text, as older SentencePiece models do."""
        return self.decode(self.encode(" a")) == "  a"


class Tokenizer(Codec):
    """A `tokenizers` pipeline, with the settings that Hugging Face keeps in `tokenizer_config.json`."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.settings = settings
        self._cutting: tokenizers.Tokenizer | None = None
        eos_id = backend.token_to_id(settings.get("eos_token", ""))
        if eos_id is None:
            raise UserError("The tokenizer has no end-of-text token. Set eos_token in tokenizer_config.json.")
        self.eos_id = eos_id
        unknown = getattr(backend.model, "unk_token", None)
        self.unknown_id = backend.token_to_id(unknown) if unknown else None
        self.bos_id = next(iter(self.frame[0]), None)
        self.mask_id = self._first_known(settings.get("mask_token"), MASK)
        self.pad_id = self._first_known(settings.get("pad_token"), settings["eos_token"]) or 0
        self.spaces_follow_words = isinstance(backend.decoder, tokenizers.decoders.BPEDecoder)

    def _first_known(self, *tokens: str | None) -> int | None:
        ids = (self.backend.token_to_id(token) for token in tokens if token is not None)
        return next((index for index in ids if index is not None), None)

    def named_id(self, key: str) -> int | None:
        """Of a setting such as `pad_token`."""
        return self._first_known(self.settings.get(key))

    @property
    def named_bos_id(self) -> int:
        """The begin token, even if it is not added: chat templates may write it."""
        choices = (self.bos_id, self.named_id("bos_token"), self.generation.get("bos_token_id"), self.eos_id)
        return next(index for index in choices if index is not None)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the source puts before and after each text."""
        encoding = self.backend.encode(self.settings["eos_token"], add_special_tokens=True)
        text = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]) if text else ([], [])

    @cached_property
    def generation(self) -> dict[str, Any]:
        return translated(self.settings.get(GENERATION, {}), self.backend.token_to_id)

    @property
    def sequence_start_id(self) -> int:
        """What a line begins with: [CLS] if there is one."""
        found = self._first_known("[CLS]")
        return self.start_id if found is None else found

    @cached_property
    def special_ids(self) -> set[int]:
        added = {entry["id"] for entry in self.definition["added_tokens"] if entry["special"]}
        named = {self.eos_id, self.pad_id, self.mask_id, self.bos_id}
        return {index for index in added | named if index is not None and index < self.vocab_size}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Without a named token that is an ordinary entry, or that stands for text."""
        added = (entry for entry in self.definition["added_tokens"] if entry["id"] in self.special_ids)
        return {entry["content"]: entry["id"] for entry in added}

    @property
    def chat_settings(self) -> dict[str, Any]:
        begin = {} if self.bos_id is None else {"bos_token": self.tokens[self.bos_id]}
        return begin | self.settings

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """It knows no special token but `_ANCHOR`."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(list(self.special_tokens))
        backend.add_tokens([tokenizers.AddedToken(_ANCHOR, normalized=False)])
        backend.encode_special_tokens = True
        return backend

    def _plain_ids(self, text: str, opens: bool = False) -> list[int]:
        # SentencePiece may put a space before a sequence's first text only.
        ids = self._plain.encode(text if opens else _ANCHOR + text, add_special_tokens=False).ids
        return self._respelled(ids if opens else ids[1:])

    def encode_plain(self, text: str, opens: bool) -> list[int]:
        # A vocabulary of pieces or words can also hold a special token as an ordinary entry.
        spelled = {index: token for token, index in self.special_tokens.items() if index != self.unknown_id}
        return [
            part
            for index in self._plain_ids(text, opens)
            for part in (self._spelled_out(spelled[index]) if index in spelled else [index])
        ]

    def _spelled_out(self, token: str) -> list[int]:
        return [index for character in token for index in self._plain_ids(character)]

    @property
    def lowercases(self) -> bool:
        return any(step["type"] == "Lowercase" or step.get("lowercase") for step in self.steps("normalizer"))

    def with_tokens(self, tokens: Iterable[str]) -> "Tokenizer":
        """With these as special tokens. Any that are new come last, so that no id changes."""
        if not (
            new := [token for token in tokens if self.backend.token_to_id(token) not in self.special_ids]
        ):
            return self
        if RESPELLINGS in self.settings:
            raise UserError(
                f"This tokenizer has no special token {new[0]}, and can gain none. Make it with extra_tokens."
            )
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(new)
        return Tokenizer(backend, self.settings)

    def with_rules(self, rules: dict[str, Any]) -> "Tokenizer":
        """With these parts of tokenizer.json replaced. Those of its `model` are replaced one by one."""
        changed = self.definition | rules | {"model": self.definition["model"] | rules["model"]}
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(changed)), self.settings)

    def without_dropout(self) -> "Tokenizer":
        has_dropout = getattr(self.backend.model, "dropout", None)
        return self.with_rules({"model": {"dropout": None}}) if has_dropout else self

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"Cannot read {path}: {error}. Restore it from a copy.") from None
        try:
            return cls(backend, read_json(path := folder / "tokenizer_config.json"))
        except TypeError as error:
            raise UserError(f"{path} is damaged: {error}. Restore it from a copy.") from None

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self.settings}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if any(len(text) > LONGEST_AT_ONCE for text in texts):
            return list(map(self._encode_in_pieces, texts))
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._respelled(found.ids) for found in encodings]

    def _encode_in_pieces(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in whole_or_in_pieces(text):
            ids += self.encode(piece.removeprefix(" ") if ids and self.adds_leading_space else piece)
        return ids

    def cutting_at(self, length: int) -> tokenizers.Tokenizer:
        """The pipeline, set to cut a text or a pair to so many tokens as transformers does."""
        if self._cutting is None or (self._cutting.truncation or {})["max_length"] != length:
            self._cutting = tokenizers.Tokenizer.from_str(self.backend.to_str())
            self._cutting.enable_truncation(length, direction=self.settings.get("truncation_side", "right"))
        return self._cutting

    def _respelled(self, ids: list[int]) -> list[int]:
        if not (respellings := self.settings.get(RESPELLINGS)):
            return ids
        size = len(self.tokens)
        return [part for index in ids for part in (respellings[index - size] if index >= size else (index,))]

    @cached_property
    def definition(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    @cached_property
    def tokens(self) -> list[str]:
        """Each id's entry in the vocabulary."""
        by_id = {index: token for token, index in self.backend.get_vocab().items()}
        size = max(by_id) + 1 - len(self.settings.get(RESPELLINGS, ()))
        return [by_id.get(index, f"<unused{index}>") for index in range(size)]

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @cached_property
    def merges(self) -> list[list[str]]:
        """A BPE's pairs, in order of rank."""
        return [
            pair.split(" ") if isinstance(pair, str) else pair for pair in self.definition["model"]["merges"]
        ]

    @cached_property
    def unbuilt_tokens(self) -> dict[str, list[str]]:
        """A BPE's entries that its merges do not build from their own text, with what they build instead."""
        vocabulary = self.definition["model"]["vocab"]
        merging = tokenizers.models.BPE(vocabulary, [(left, right) for left, right in self.merges])
        # An added token is found before any merge, unless it stands for text with spaces.
        added = {entry["content"] for entry in self.definition["added_tokens"] if "▁" not in entry["content"]}
        found = {
            token: [piece.value for piece in merging.tokenize(token)]
            for token in vocabulary
            if token not in added and not _BYTE_TOKEN.fullmatch(token)
        }
        return {token: pieces for token, pieces in found.items() if pieces != [token]}

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """The steps of the `normalizer`, `pre_tokenizer` or `decoder`, as a flat list."""
        return _flattened(self.definition[stage])

    @cached_property
    def family(self) -> str:
        """How entries stand for text: `byte_level`, `sentencepiece`, `wordpiece`, `fastbpe`, `word` or `char`."""
        decoders = {step["type"] for step in self.steps("decoder")}
        if "ByteLevel" in decoders:
            return "byte_level"
        if decoders & {"Metaspace", "ByteFallback"}:
            return "sentencepiece"
        if decoders & {"WordPiece", "BPEDecoder"}:
            return "wordpiece" if "WordPiece" in decoders else "fastbpe"
        return "word" if self.definition["model"]["type"] == "WordLevel" else "char"

    @cached_property
    def token_bytes(self) -> list[bytes]:
        byte_of = {character: byte for byte, character in enumerate(byte_alphabet())}
        added, alphabet = {entry["id"]: entry for entry in self.definition["added_tokens"]}, set(byte_of)

        def detokenize(index: int, token: str) -> bytes:
            if self.family == "word":
                if index in added and added[index]["special"]:
                    return b""
                return b"\n" if index == self.eos_id else f" {token}".encode()
            if index == self.unknown_id:
                return "\N{REPLACEMENT CHARACTER}".encode()
            if self.family == "fastbpe" and index == self.eos_id:
                return b"\n"
            if index in added and added[index]["special"]:
                return b""
            if index in added and self.family != "sentencepiece":
                return token.encode()
            if self.family == "byte_level" and alphabet.issuperset(token):
                return bytes(map(byte_of.__getitem__, token))
            if self.family == "sentencepiece":
                is_byte = _BYTE_TOKEN.fullmatch(token)
                return bytes.fromhex(is_byte[1]) if is_byte else token.replace("▁", " ").encode()
            if self.family == "wordpiece":
                return (token[2:] if token.startswith("##") else f" {token}").encode()
            return (token.replace(WORD_END, " ") if self.family == "fastbpe" else token).encode()

        return [detokenize(index, token) for index, token in enumerate(self.tokens)]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers in which every id means the same."""
        return hashlib.sha256(json.dumps(self.tokens).encode()).hexdigest()


def require_same_ids(ours: Tokenizer, theirs: Tokenizer, owner: str, remedy: str) -> None:
    if ours.fingerprint == theirs.fingerprint:
        return
    difference = f"it has {theirs.vocab_size:,} tokens and this run has {ours.vocab_size:,}"
    for index, (our_token, their_token) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
        if our_token != their_token:
            difference = f"id {index} is {their_token!r} there and {our_token!r} here"
            break
    raise UserError(f"{owner} uses another tokenizer than this run: {difference}. {remedy}")
