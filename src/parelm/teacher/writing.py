"""Has a teacher write inputs, where the user has none or too few of some kind."""

import math
import random
import re
from collections.abc import Sequence
from contextlib import suppress

from parelm.teacher.base import Question
from parelm.teacher.job import BadAnswer, Job, json_in, quoted

AT_A_TIME = 10
_FEWEST_IN_GROUP = 20
_FEWEST_GIVEN = 100  # Inputs. With fewer, the teacher makes them up to `_WANTED`.
_WANTED = 400
_OFF_TOPIC_SHARE = 1 / 8
_SHOWN = 4
_LONGEST_SHOWN = 500  # Characters.
_TOKENS = 1536
# A model that is asked the same thing again gives much the same inputs, even if it samples.
_MANNERS = (
    "as people usually put them",
    "as short as people would make them",
    "with names, places, numbers or other specifics",
    "in casual words, some with typos",
    "long, with some background",
    "about less common cases",
    "in polite or formal words",
)
_LIST_MARK = re.compile(r"\s*(?:\d+[.)]|[-*•])\s+")
_SCHEMA = {
    "type": "object",
    "properties": {"inputs": {"type": "array", "items": {"type": "string"}, "maxItems": AT_A_TIME}},
    "required": ["inputs"],
    "additionalProperties": False,
}


def quotas(job: Job, given: int) -> dict[str | None, int]:
    """The fewest examples of each of the job's groups, where the user has `given` so many inputs."""
    on_topic = [group for group in job.groups if not job.is_off_topic(group)] or job.groups
    each = max(_FEWEST_IN_GROUP, math.ceil(_WANTED / len(on_topic)) if given < _FEWEST_GIVEN else 0)
    off_topic = each * len(on_topic) * _OFF_TOPIC_SHARE / (1 - _OFF_TOPIC_SHARE)
    each_other = max(_FEWEST_IN_GROUP, round(off_topic / max(1, len(job.groups) - len(on_topic))))
    return {group: each if group in on_topic else each_other for group in job.groups}


def question_for(job: Job, group: str | None, number: int, known: Sequence[str], seed: int) -> Question:
    """The group's request of that number. `known` are its inputs so far."""
    if job.is_off_topic(group):
        subject = "that are off the topic, so that none of the above fits them"
    elif group is None:
        subject = "that users would give it"
    else:
        subject = f"{'that have the label' if job.labels else 'that need the tool'} {quoted(group)}"
    chooser = random.Random(repr((seed, group, number)))
    shown = [text[:_LONGEST_SHOWN] for text in chooser.sample(known, min(_SHOWN, len(known)))]
    lines = [
        f"Write {AT_A_TIME} varied, realistic inputs {subject}. Write them {_MANNERS[number % len(_MANNERS)]}.",
        f"Use the language and form of these, but repeat none of them: {quoted(shown)}" if shown else "",
        'Give only the inputs, and not their answers. Answer with JSON only: {"inputs": ["...", "..."]}',
    ]
    system = "You write example inputs for a program." + (
        job.description and f" Its job:\n\n{job.description}"
    )
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": "\n".join(filter(None, lines))},
    ]
    return Question(messages, _TOKENS, _SCHEMA, seed=chooser.randrange(1 << 31))


def inputs_in(reply: str) -> list[str]:
    """Asked for plain text, a model may give a numbered list."""
    text = reply.rpartition("</think>")[2]
    found = [line[mark.end() :].strip('" ') for line in text.splitlines() if (mark := _LIST_MARK.match(line))]
    with suppress(BadAnswer):
        listed = json_in(text).get("inputs")
        found = listed if isinstance(listed, list) else found
    texts = (one.strip() for one in found if isinstance(one, str))
    return [one for one in texts if any(map(str.isalnum, one)) and one.replace("\n", "").isprintable()]
