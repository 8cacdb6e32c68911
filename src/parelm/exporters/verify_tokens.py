"""Compares an export's tokenizer with its source's."""

from parelm.core.errors import RunError, warn_once
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.probes import PLAIN_TEXT, PROBE_TEXT, Encode, shortest_difference, varied_texts
from parelm.exporters.gguf.differences import Difference, known_differences
from parelm.exporters.gguf.sentencepiece import prefix_of
from parelm.exporters.gguf.vocabulary import vocabulary_of
from parelm.models.io.folder import Bundle
from parelm.runtimes.llamacpp import LlamaRuntime

_MOST_EXAMPLES = 3


class MismatchError(RunError):
    pass


def compare_tokens(bundle: Bundle, encode: Encode, runtime: str) -> None:
    """llama.cpp has a tokenizer of its own, so it may differ on unusual text, with a warning."""
    tokenizer = bundle.tokenizer
    if runtime == LlamaRuntime.name:
        _compare_with_llama_cpp(tokenizer, encode)
    elif not tokenizer.definition["model"].get("dropout"):  # Or else no two encodings are alike.
        for text in (PROBE_TEXT, *varied_texts(tokenizer)):
            _require_same(tokenizer, encode, text, runtime)


def _require_same(tokenizer: Tokenizer, encode: Encode, text: str, runtime: str) -> None:
    if tokenizer.encode(text) != encode(text):
        part = shortest_difference(text, tokenizer.encode, encode)
        raise MismatchError(
            f"{runtime} tokenizes differently, at {part!r}: {encode(part)} in place of {tokenizer.encode(part)}. "
            "Nothing was exported."
        )


def _compare_with_llama_cpp(tokenizer: Tokenizer, encode: Encode) -> None:
    vocabulary = vocabulary_of(tokenizer)
    known = known_differences(tokenizer, vocabulary)  # The writer has said those.
    # A file that leaves out the source's first space is compared on texts that bring their own.
    space = " " if prefix_of(tokenizer) == "first" and vocabulary.prefix == "never" else ""
    source, alphabet = tokenizer.without_dropout(), set(tokenizer.tokens)

    def readable(text: str) -> str:
        if tokenizer.family == "char":
            return "".join(character for character in text if character in alphabet)
        fatal = [difference for difference in known if difference.aborts]
        return space + "".join(
            character for character in text if not any(difference.affects(character) for difference in fatal)
        )

    def is_unexplained(text: str) -> bool:
        return not any(difference.affects(text) for difference in known) and source.encode(text) != encode(
            text
        )

    _require_same(source, encode, readable(PLAIN_TEXT), LlamaRuntime.name)
    for text in map(readable, (PROBE_TEXT, *PROBE_TEXT.splitlines(keepends=True))):
        if is_unexplained(text):
            _require_same(source, encode, text, LlamaRuntime.name)
    differing = list(filter(is_unexplained, map(readable, varied_texts(source))))
    for text in differing[:_MOST_EXAMPLES]:
        part = shortest_difference(text, source.encode, encode)
        ours, theirs = (
            [tokenizer.tokens[index] for index in split(part)] for split in (source.encode, encode)
        )
        cause = f"llama.cpp's own rules for words and merges give {theirs} in place of {ours}"
        warn_once(str(Difference(cause, part)))
