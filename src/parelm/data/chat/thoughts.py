"""An answer's reasoning, which is under a key of its message or between <think> and </think> in its text."""

import re

from parelm.data.chat.conversations import REASONING_KEYS, Message

OPENS, CLOSES = "<think>", "</think>"
_OPENED_BY_PROMPT = re.compile(rf"{OPENS}\s*({CLOSES}\s*)?\Z")
_EMPTY_AT_END = re.compile(rf"({OPENS}\s*)?{CLOSES}\s*\Z")
_EMPTY_AT_START = re.compile(rf"\A\s*({OPENS}\s*)?{CLOSES}")


def thought_and_text(message: Message) -> tuple[str, str]:
    inline, _, text = message["content"].rpartition(CLOSES)
    keyed = (message.get(key, "").strip() for key in REASONING_KEYS)
    thoughts = dict.fromkeys([*keyed, inline.strip().removeprefix(OPENS).strip()])
    return "\n\n".join(filter(None, thoughts)), text


def under_every_key(message: Message, thought: str) -> Message:
    """Each template reads one of them."""
    return message | dict.fromkeys(REASONING_KEYS, thought)


def opens_twice(prompt: str, written: str, message: Message) -> bool:
    """As where the prompt or the template opens a thought, and the answer's own text does too."""
    opened = bool(_OPENED_BY_PROMPT.search(prompt)) + written.count(OPENS)
    return opened > max(1, message["content"].count(OPENS))


def with_thought(prompt: str, written: str, thought: str) -> tuple[str, str]:
    """The prompt and the answer, with the thought in place of any empty one."""
    prompt, written = _EMPTY_AT_END.sub("", prompt), _EMPTY_AT_START.sub("", written).lstrip()
    opening = "" if prompt.rstrip().endswith(OPENS) else f"{OPENS}\n"
    return prompt, f"{opening}{thought}\n{CLOSES}\n\n{written}"
