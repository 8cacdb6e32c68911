"""Where llama.cpp will tokenize unlike the source, found from the tokenizer's rules and without running it."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tokenizers

from parelm.data.tokenizers.base import Tokenizer, byte_alphabet
from parelm.data.tokenizers.probes import PROBE_TEXT, UNUSUAL_TEXTS
from parelm.exporters.gguf import sentencepiece
from parelm.exporters.gguf.pre_tokenizers import IGNORING_MERGES, words_without_merges
from parelm.exporters.gguf.sentencepiece import SPACE
from parelm.exporters.gguf.special_tokens import control_names, strips_as_phi3
from parelm.exporters.gguf.task_vocabulary import closing_id

if TYPE_CHECKING:
    from parelm.exporters.gguf.vocabulary import Vocabulary


_MOST_OVERLAPS = 500
_DROPPING_STEPS = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer", "CharDelimiterSplit")


@dataclass(frozen=True)
class Difference:
    cause: str
    example: str | None
    affects: Callable[[str], bool] = lambda _: False
    aborts: bool = False  # llama.cpp ends the process on a text that it affects.

    def __str__(self) -> str:
        # Escaped, because the characters at fault often look like others.
        example = "" if self.example is None else f", as in {self.example!a}"
        return f"llama.cpp will tokenize some text unlike the source{example}: {self.cause}"


def known_differences(tokenizer: Tokenizer, vocabulary: "Vocabulary") -> list[Difference]:
    if tokenizer.definition["model"]["type"] != "BPE":  # llama.cpp normalizes WordPiece and Unigram itself.
        return list(_of_missing_character_map(tokenizer))
    by_family = {"byte_level": _of_byte_level, "sentencepiece": _of_sentencepiece, "char": _of_characters}
    return [
        *_of_normalizers(tokenizer),
        *_of_added_tokens(tokenizer),
        *_of_overlaps(tokenizer),
        *_of_settings(tokenizer),
        *by_family[tokenizer.family](tokenizer, vocabulary),
    ]


def _of_missing_character_map(tokenizer: Tokenizer) -> Iterator[Difference]:
    has_map = any(step.get("precompiled_charsmap") for step in tokenizer.steps("normalizer"))
    if tokenizer.definition["model"]["type"] == "Unigram" and not has_map:
        cause = "with no character map in the tokenizer, llama.cpp takes only the space for white space"
        yield Difference(cause, "one\ntwo", lambda text: any(map(str.isspace, text.replace(" ", ""))))


def _containing(parts: Iterable[str]) -> Callable[[str], bool]:
    wanted = list(parts)
    return lambda text: any(part in text for part in wanted)


def _some(tokens: list[str]) -> str:
    return repr(tokens[0]) + (f" and {len(tokens) - 1} more" if len(tokens) > 1 else "")


def _of_normalizers(tokenizer: Tokenizer) -> Iterator[Difference]:
    for step in tokenizer.steps("normalizer"):
        if tokenizer.family == "sentencepiece" and sentencepiece.writes_spaces(step):
            continue
        changes, pattern = _changed_by(step, tokenizer), list(step.get("pattern", {}).values())
        texts = (PROBE_TEXT, *UNUSUAL_TEXTS)
        examples = [
            *pattern,
            *(word for text in texts for word in text.split(" ")),
            " a",
            "a ",
            "a  b",
            *texts,
        ]
        name = " of ".join([step["type"], *map(repr, pattern)])
        yield Difference(
            f"llama.cpp does not run the tokenizer's normalizer ({name}). Normalize text before you pass it",
            next(filter(changes, examples), None),
            changes,
        )


def _changed_by(step: dict[str, Any], tokenizer: Tokenizer) -> Callable[[str], bool]:
    alone = {"normalizer": step, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    normalizer = tokenizers.Tokenizer.from_str(json.dumps(alone)).normalizer
    added = [token["content"] for token in tokenizer.definition["added_tokens"]]

    def changes(text: str) -> bool:
        # The text between two added tokens is normalized by itself.
        parts = [text, *(part for token in added if token in text for part in text.split(token))]
        return any(normalizer.normalize_str(part) != part for part in parts)

    return changes


def _of_added_tokens(tokenizer: Tokenizer) -> Iterator[Difference]:
    added = tokenizer.definition["added_tokens"]
    flags = {
        "lstrip": ("the source drops spaces before {} (lstrip)", "one {}"),
        "single_word": ("the source finds {} only as a whole word (single_word)", "one{}two"),
    }
    if not strips_as_phi3(tokenizer):
        flags["rstrip"] = ("the source drops spaces after {} (rstrip)", "{} two")
    if sentencepiece.prefix_of(tokenizer) == "unconditional":
        flags["normalized"] = ("the source finds {} only after a space, as it is normalized", "one{}two")
    for flag, (cause, example) in flags.items():
        if tokens := [token["content"] for token in added if token[flag]]:
            yield Difference(
                f"{cause.format(_some(tokens))}, which GGUF cannot express",
                example.format(tokens[0]),
                _containing(token.replace(SPACE, " ") if flag == "normalized" else token for token in tokens),
            )
    ordinary = sorted(control_names(tokenizer) - {token["content"] for token in added})
    if ordinary:
        yield Difference(
            f"llama.cpp takes {_some(ordinary)} for a control token by its name, and the source for plain text",
            f"one{ordinary[0]}two",
            _containing(ordinary),
        )


def _of_overlaps(tokenizer: Tokenizer) -> Iterator[Difference]:
    """The source takes the leftmost added token, normalized ones last. llama.cpp takes the longest first."""
    added = tokenizer.definition["added_tokens"]
    tokens = [token["content"] for token in added]
    raw = {token["content"] for token in added if not token["normalized"]}
    by_start: dict[str, list[str]] = {}
    for token in tokens:
        for cut in range(1, len(token)):
            by_start.setdefault(token[:cut], []).append(token)
    overlaps = (
        left[:cut] + right
        for left in tokens
        for cut in range(1, len(left))
        # One quote cannot both open and close a string of JSON, as the tokens for its fixed parts do.
        for right in (by_start.get(left[cut:], ()) if left[cut:] != '"' else ())
    )
    examples = dict.fromkeys(itertools.islice(overlaps, 100 * _MOST_OVERLAPS))
    differing = []
    for text in [*sorted(set(tokens) - raw)[:_MOST_OVERLAPS], *list(examples)[:_MOST_OVERLAPS]]:
        inside = sorted((token for token in tokens if token in text), key=lambda token: -len(token.encode()))
        stages = [[token for token in inside if (token in raw) == is_raw] for is_raw in (True, False)]
        if _partition(text, stages) != _partition(text, [[token] for token in inside]):
            differing.append(text)
    if differing:
        yield Difference(
            "where added tokens overlap, llama.cpp takes the longest and the source another",
            differing[0],
            _containing(differing),
        )


def _partition(text: str, stages: list[list[str]]) -> list[str]:
    """Cuts out each stage's tokens from left to right, and leaves the text between them to later stages."""
    if not text or not stages:
        return [text] if text else []
    found = [(text.find(token), -len(token), token) for token in stages[0] if token in text]
    if not found:
        return _partition(text, stages[1:])
    at, _, token = min(found)
    return [*_partition(text[:at], stages[1:]), token, *_partition(text[at + len(token) :], stages)]


def _of_settings(tokenizer: Tokenizer) -> Iterator[Difference]:
    if dropout := tokenizer.definition["model"]["dropout"]:
        yield Difference(
            f"the source skips merges at random (dropout {dropout}), and llama.cpp never does", None
        )
    before, after = tokenizer.frame
    if len(before) > 1 or after not in ([], [closing_id(tokenizer)]):
        framed = [
            *(tokenizer.tokens[index] for index in before),
            "text",
            *(tokenizer.tokens[index] for index in after),
        ]
        yield Difference("llama.cpp adds no more than a begin and an end token to a text", "".join(framed))
    if tokenizer.settings.get("split_special_tokens"):
        end = tokenizer.tokens[tokenizer.eos_id]
        yield Difference("the source reads special tokens as plain text (split_special_tokens)", end)


def _of_byte_level(tokenizer: Tokenizer, vocabulary: "Vocabulary") -> Iterator[Difference]:
    model = tokenizer.definition["model"]
    if model["ignore_merges"] != (vocabulary.pre in IGNORING_MERGES) and (
        words := words_without_merges(tokenizer)
    ):
        yield Difference(
            f"the source has ignore_merges {'on' if model['ignore_merges'] else 'off'}, and llama.cpp's rule "
            f"'{vocabulary.pre}' does not. That affects {_some(words)}",
            words[0],
            _containing(words),
        )
    # With no unknown token the source drops such a byte too.
    missing = {byte for byte, token in enumerate(byte_alphabet()) if token not in model["vocab"]}
    if tokenizer.unknown_id is not None:
        yield from _of_missing_bytes(missing, "llama.cpp drops it", aborts=False)


def _of_missing_bytes(
    missing: set[int], result: str, aborts: bool, whole: frozenset[str] = frozenset()
) -> Iterator[Difference]:
    def affects(text: str) -> bool:
        return any(not missing.isdisjoint(character.encode()) for character in set(text) - whole)

    points = itertools.chain(range(0x20, 0xD800), range(0x20), range(0xE000, 0x110000, 0x40))
    if missing and (example := next(filter(affects, map(chr, points)), None)) is not None:
        yield Difference(
            f"the vocabulary lacks byte tokens. Where a character needs one, {result}",
            example,
            affects,
            aborts,
        )


def _of_sentencepiece(tokenizer: Tokenizer, vocabulary: "Vocabulary") -> Iterator[Difference]:
    prefix, scored = sentencepiece.prefix_of(tokenizer), vocabulary.model == "llama"
    added = [token["content"] for token in tokenizer.definition["added_tokens"]]
    end, spaced = tokenizer.tokens[tokenizer.eos_id], _containing(f"{token} " for token in added)
    if prefix != vocabulary.prefix == "never":
        yield Difference(
            "llama.cpp adds no space at the start, which keeps chats exact. Begin a plain prompt with one",
            "one",
            lambda text: not text.startswith((" ", *added)),
        )
    elif prefix != vocabulary.prefix:
        yield Difference(
            "llama.cpp adds a space at the start and after a special token even if there is one already",
            " one",
            lambda text: text.startswith(" ") or spaced(text),
        )
        if prefix == "first":
            yield Difference(
                "llama.cpp adds a space after each special token, and the source does not",
                f"{end}user",
                _containing(added),
            )
    if scored and (joined := sentencepiece.joined_without_a_merge(tokenizer)):
        yield _of_tokens(joined, "llama.cpp builds {}, for which the source has no merge")
    if tokenizer.definition["model"]["ignore_merges"] and tokenizer.unbuilt_tokens:
        yield _of_tokens(list(tokenizer.unbuilt_tokens), "the source finds {} without merges (ignore_merges)")
    yield from _of_missing_bytes(
        sentencepiece.missing_bytes(tokenizer),
        "llama.cpp aborts" if scored else "llama.cpp drops it",
        scored,
        frozenset(token for token in tokenizer.tokens if len(token) == 1),
    )
    yield from _of_word_splitting(tokenizer)


def _of_tokens(tokens: list[str], cause: str) -> Difference:
    texts = [token.replace(SPACE, " ") for token in tokens]
    return Difference(
        cause.format(_some(tokens)), texts[0], _containing(text.strip() or text for text in texts)
    )


def _of_word_splitting(tokenizer: Tokenizer) -> Iterator[Difference]:
    """llama.cpp does not split a SentencePiece text into words, which shows if a merge spans two."""
    steps = [
        step for step in tokenizer.steps("pre_tokenizer") if step["type"] != "Metaspace" or step["split"]
    ]
    if any(step["type"] in _DROPPING_STEPS or step.get("behavior") == "Removed" for step in steps):
        yield Difference(
            "the source's pre-tokenizer drops characters between words, and llama.cpp keeps them",
            "one \n two",
            lambda _: True,
        )
    elif steps:
        split = tokenizer.backend.pre_tokenizer.pre_tokenize_str
        merged = dict.fromkeys(map("".join, tokenizer.merges))
        # A prefix may be split off as a word of its own.
        if cut := [token for token in merged if not any(token in word for word, _ in split(token))]:
            yield _of_tokens(cut, "llama.cpp builds {}, which the source's pre-tokenizer cuts in two")


def _of_characters(tokenizer: Tokenizer, _: "Vocabulary") -> Iterator[Difference]:
    known = set(tokenizer.tokens)
    if not tokenizer.definition["model"]["fuse_unk"]:
        unknown = next(character for character in map(chr, itertools.count(0x21)) if character not in known)
        yield Difference("llama.cpp reads a run of unknown characters as one unknown token", unknown * 2)
