"""What a SentencePiece BPE does with spaces and bytes, which decides its form in GGUF."""

from typing import Any, Literal

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.tokenizers.base import Tokenizer

SPACE = "▁"
# A space goes before: no text; the first, or each one between added tokens, unless it has one; or each one.
Prefix = Literal["never", "first", "always", "unconditional"]

_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))


def writes_spaces(step: dict[str, Any]) -> bool:
    """Whether a normalizer is one of the two that llama.cpp has built in."""
    if step["type"] == "Prepend":
        return step["prepend"] in (SPACE, " ")
    return step["type"] == "Replace" and (step["pattern"], step["content"]) == ({"String": " "}, SPACE)


def prefix_of(tokenizer: Tokenizer) -> Prefix:
    if any(step["type"] == "Prepend" and writes_spaces(step) for step in tokenizer.steps("normalizer")):
        return "unconditional"
    schemes = (
        step["prepend_scheme"] for step in tokenizer.steps("pre_tokenizer") if step["type"] == "Metaspace"
    )
    return next(schemes, "never")


def chats_open_with_a_token(tokenizer: Tokenizer) -> bool:
    """Whether a prompt in the chat template begins with an added token, so that none of its text comes first."""
    if not tokenizer.chat_settings.get("chat_template"):
        return False
    question = Conversation("A question", [{"role": "user", "content": "Why?"}])
    try:
        prompt = ChatTemplate(tokenizer).prompt_text(question)
    except UserError:  # Its template needs more than a question.
        return False
    return prompt.startswith(tuple(token["content"] for token in tokenizer.definition["added_tokens"]))


def byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


def missing_bytes(tokenizer: Tokenizer) -> set[int]:
    known = set(tokenizer.tokens)
    return {
        byte
        for byte in _UTF8_BYTES
        if byte_token(byte) not in known and not (byte < 0x80 and chr(byte).replace(" ", SPACE) in known)
    }


def joined_without_a_merge(tokenizer: Tokenizer) -> list[str]:
    """Tokens that llama.cpp's SentencePiece would wrongly build, as it joins any two pieces that make a token."""
    return [
        token for token, pieces in tokenizer.unbuilt_tokens.items() if len(pieces) == 2 or len(token) == 2
    ]


def merges_across_lines(tokenizer: Tokenizer) -> bool:
    """llama.cpp's BPE for such vocabularies parts line breaks from all else."""
    return any("\n" in token and token.strip("\n") for token in map("".join, tokenizer.merges))
