"""Parts an answer into its values and the fixed text around them, and swaps those that it quotes from its input.

A model that sees the same request with ever other values can only copy them, and so also copies new ones.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parelm.data.chat.conversations import Conversation, Message

# What stands for a string and for a number in a skeleton. The second keeps JSON valid.
TEXT_MARK, NUMBER_MARK = "\ufdd3", "918273645"
_SCALAR = re.compile(r'"(?P<text>(?:[^"\\]|\\.)*)"(?P<colon>\s*:)?|-?\d[\d.eE+-]*|true|false|null')
_JSON = re.compile(r"\s*(?:```(?:json)?\s*)?(?:\{\s*\"|\[\s*[{\"])")
_WORD = re.compile(r"\w+")
_LONGEST_FORM = 400  # Characters. Longer answers in words have no skeleton in common.


class _Value(NamedTuple):
    slot: Hashable  # Values of one slot are of one kind.
    text: str


def _pattern(texts: Sequence[str]) -> re.Pattern[str]:
    """Scripts without spaces have no bounds between their words."""
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, texts))})(?!\w)", re.ASCII)


def _count(part: str, text: str) -> int:
    """As `_pattern` finds it, without the cost of compiling one for each value."""
    found, at = 0, text.find(part)
    while at >= 0:
        beside = text[max(0, at - 1) : at] + text[at + len(part) : at + len(part) + 1]
        found += re.search(r"\w", beside, re.ASCII) is None
        at = text.find(part, at + 1)
    return found


def _texts_of(message: Message) -> Iterator[tuple[str | None, str]]:
    """Its content, and each call's arguments as JSON, with that tool's name."""
    yield None, message["content"]
    for call in message.get("tool_calls", ()):
        yield call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)


def _changed(message: Message, change: Callable[[str], str]) -> Message:
    content, *arguments = (change(text) for _, text in _texts_of(message))
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(text)}}
        for call, text in zip(message.get("tool_calls", ()), arguments, strict=True)
    ]
    return message | {"content": content} | ({"tool_calls": calls} if calls else {})


def _input_of(conversation: Conversation, turn: int) -> str:
    earlier = conversation.messages[:turn]
    return "\n".join(message["content"] for message in earlier if message["role"] in ("user", "tool"))


def _in_words(text: str, source: str) -> tuple[str, list[str]]:
    """The skeleton of an answer in words, and the longest runs of its words that the source has too."""
    spans: list[list[int]] = []
    for word in _WORD.finditer(text) if len(text) <= _LONGEST_FORM else ():
        if spans and _count(text[spans[-1][0] : word.end()], source):
            spans[-1][1] = word.end()
        elif _count(word[0], source):
            spans.append(list(word.span()))
    bounds = [0, *(bound for span in spans for bound in span), len(text)]
    fixed = (text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
    return TEXT_MARK.join(fixed), [text[start:end] for start, end in spans]


def _marked(scalar: re.Match[str]) -> str:
    if scalar["colon"]:
        return scalar[0]
    return NUMBER_MARK if scalar["text"] is None else f'"{TEXT_MARK}"'


def skeleton_of(conversation: Conversation, turn: int) -> Message:
    """That answer with a mark for each value of its JSON and its calls, or else for each quote."""
    source, message = _input_of(conversation, turn), conversation.messages[turn]
    bare: Message = {key: message[key] for key in ("role", "content", "tool_calls") if key in message}
    return _changed(
        bare, lambda text: _SCALAR.sub(_marked, text) if _JSON.match(text) else _in_words(text, source)[0]
    )


def _values_in(message: Message, source: str) -> Iterator[_Value]:
    for tool, text in _texts_of(message):
        if _JSON.match(text):
            key = ""
            for scalar in _SCALAR.finditer(text):
                if scalar["colon"]:
                    key = scalar["text"]
                else:
                    yield _Value((tool, key), scalar[0] if scalar["text"] is None else scalar["text"])
            continue
        skeleton, quotes = _in_words(text, source)
        # With no words around a quote, nothing says what kind of value it is.
        if _WORD.search(skeleton):
            yield from (_Value((skeleton, place), quote) for place, quote in enumerate(quotes))


class _Answer(NamedTuple):
    quotes: list[_Value]  # Those that can be swapped.
    rest: dict[Hashable, str]  # The values that are not in the input, by their slots.

    @classmethod
    def of(cls, conversation: Conversation, turn: int) -> "_Answer":
        source, message = _input_of(conversation, turn), conversation.messages[turn]
        written, quotes, rest = "\n".join(text for _, text in _texts_of(message)), [], {}
        values = [value for value in _values_in(message, source) if value.text]
        for value in values:
            if not (found := _count(value.text, source)):
                rest[value.slot] = value.text
            # Others may be worked out from a number. A value with an escape is spelled otherwise in JSON.
            elif (
                found == _count(value.text, written) == 1
                and any(map(str.isalpha, value.text))
                and json.dumps(value.text, ensure_ascii=False)[1:-1] == value.text
                and not any(other is not value and _count(other.text, value.text) for other in values)
            ):
                quotes.append(value)
        return cls(quotes, rest)


def _independent(answers: Sequence[_Answer]) -> set[tuple[Hashable, Hashable]]:
    """The pairs of a quote's slot and another, where the same quote mostly comes with differing values."""
    last: dict[tuple[_Value, Hashable], str] = {}
    votes = Counter[tuple[Hashable, Hashable]]()
    for answer in answers:
        for quote in answer.quotes:
            for slot, text in answer.rest.items():
                if (quote, slot) in last:
                    votes[quote.slot, slot] += 1 if last[quote, slot] != text else -1
                last[quote, slot] = text
    return {pair for pair, balance in votes.items() if balance > 0}


class Swapper:
    """A quote is swapped only for one of the same slot, whose answer agrees in all that may follow from it.

    So a city that comes with its country's code gives way only to a city of that country.
    """

    def __init__(self, conversations: Sequence[Conversation]) -> None:
        self._conversations = conversations
        found = [[_Answer.of(chat, turn) for turn in chat.answers] for chat in conversations]
        independent = _independent([answer for answers in found for answer in answers])
        pools: dict[Hashable, list[str]] = defaultdict(list)
        self._choices: list[dict[str, list[str]]] = []
        for answers in found:
            self._choices.append({})
            for answer in answers:
                for slot, text in answer.quotes:
                    tied = frozenset(one for one in answer.rest.items() if (slot, one[0]) not in independent)
                    pools[slot, tied].append(text)
                    self._choices[-1][text] = pools[slot, tied]
        self._swappable = {id(pool) for pool in pools.values() if len(set(pool)) > 1}

    def swappable_share(self) -> float:
        """Of the conversations."""
        able = (any(id(pool) in self._swappable for pool in own.values()) for own in self._choices)
        return sum(able) / max(1, len(self._choices))

    def swapped(self, number: int, share: float, generator: np.random.Generator) -> Conversation | None:
        """That conversation with about this share of its quotes swapped, or None if none was."""
        conversation, swaps = self._conversations[number], dict[str, str]()
        whole = "\n".join(text for message in conversation.messages for _, text in _texts_of(message))
        for old, pool in self._choices[number].items():
            new = pool[generator.integers(len(pool))]
            # One that is there already may be another of the choices that the prompt lists.
            if generator.random() < share and not _count(new, whole) and new not in swaps.values():
                swaps[old] = new
        if not swaps:
            return None
        pattern = _pattern(sorted(swaps, key=len, reverse=True))

        def swap(text: str) -> str:
            if not _JSON.match(text):
                return pattern.sub(lambda found: swaps[found[0]], text)
            return _SCALAR.sub(swap_scalar, text)

        def swap_scalar(scalar: re.Match[str]) -> str:
            return scalar[0] if scalar["colon"] else pattern.sub(lambda found: swaps[found[0]], scalar[0])

        messages = [one if one["role"] == "system" else _changed(one, swap) for one in conversation.messages]
        return conversation._replace(messages=messages)
