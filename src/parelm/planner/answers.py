"""Reads a job's answers, and chooses the cheapest kind of student that can give them."""

import itertools
import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.reading import read_conversations
from parelm.data.collate import evenly
from parelm.data.labeled.prompts import AnyAnswers
from parelm.data.labeled.row_fields import fields_in
from parelm.data.labeled.scheme import Example
from parelm.data.readers.decoding import content_suffix
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import SENTENCE_SUFFIXES
from parelm.data.readers.rows import holds_rows
from parelm.data.sources.finding import files_by_split
from parelm.data.task_spec import layout_for
from parelm.tasks.headed.extraction import Calls, call_in, inexpressible

_MOST_MISSED = 0.05  # Of the answers, that a student may be unable to give.
_MOST_UNIQUE_IN_TABLE = 0.5  # A column of labels is one even if many of its classes have one example.
_MOST_EXAMPLES = 20_000  # That are looked at.
# Fewer leave nothing to hold out.
_FEWEST_EXAMPLES = 8
_SAMPLE_SENTENCES = 20
_NAMED_FAULTS = 5
_MOST_FRACTIONS = 20  # Among the labels. More are scores.


class Student(NamedTuple):
    task: str  # `causal` for a generative one.
    reason: str
    fields: dict[str, str]  # The keys of `data` by which its files are read.


def choose_student(path: str, options: ReadOptions, generative: bool = False) -> Student:
    """With `generative`, it only finds out how the files are to be read."""
    if (tagged := tagged_file(path, options)) is not None:
        if generative:
            raise UserError(
                f"{tagged} has a tag for each word, which only a tagger gives. Leave out --format."
            )
        return Student("tags", "Each word has a tag, so the student is a tagger.", {})
    rows = options.for_task("classes")
    files = _training_files(path, rows)
    if plain := [file for file in files if not holds_rows(file)]:
        raise UserError(
            f"{plain[0]} is plain text, which has no answers. Give a table or JSON lines with a text and its answer, "
            "conversations, or a word and its tag on each line. To specialize a model on text, use "
            "`parelm shrink MODEL --specialize`."
        )
    fields = fields_in(files[0], rows, AnyAnswers())
    is_chats = "text_field" not in fields
    if generative:
        return _generative("A generative student was asked for.", fields)
    if is_chats and (obstacle := _beyond_one_exchange(files, rows)):
        return _generative(f"{obstacle}, so the student is generative.", fields)
    found = [one for file in files for item in AnyAnswers().read(file, rows, True) for one in item.examples]
    if len(found) < _FEWEST_EXAMPLES:
        raise UserError(
            f"{path} holds {len(found)} example(s). Give at least {_FEWEST_EXAMPLES}, and better hundreds."
        )
    task, reason = _for_answers([found[at] for at in evenly(range(len(found)), _MOST_EXAMPLES)], is_chats)
    if task == "causal":
        return _generative(reason, fields)
    # Fields that are named must be in every file, and those that are found may differ between files.
    with suppress(UserError):
        fields = {} if fields_in(files[0], options.for_task(task)) == fields else fields
    return Student(task, reason, fields)


def _generative(reason: str, fields: dict[str, str]) -> Student:
    if "pair_field" in fields:
        raise UserError(
            f"{reason} It reads one text, and each row has '{fields['text_field']}' and '{fields['pair_field']}'. "
            "Join them into one field."
        )
    named = (
        {"source_field": fields["text_field"], "target_field": fields["label_field"]}
        if "text_field" in fields
        else {}
    )
    return Student("causal", reason, {"layout": "chats"} | named)


def _training_files(path: str, options: ReadOptions) -> list[Path]:
    by_split = files_by_split(path, options)
    return next(by_split[name] for name in ("train", "valid", "test") if name in by_split)


def tagged_file(path: str, options: ReadOptions) -> Path | None:
    if options.text_field or options.label_field or options.pair_field:
        return None
    tags = options.for_task("tags")
    with suppress(UserError):
        if content_suffix(file := _training_files(path, tags)[0]) in SENTENCE_SUFFIXES:
            return file
        may_be_columns = content_suffix(file) == ".tsv" or not holds_rows(file)
        sentences = layout_for("tags").read(file, tags, True) if may_be_columns else iter(())
        if any(item.examples for item in list(itertools.islice(sentences, _SAMPLE_SENTENCES))):
            return file
    return None


def _beyond_one_exchange(files: list[Path], options: ReadOptions) -> str | None:
    """An encoder reads one message of the user's, and would miss all else that an answer depends on."""
    chats = options.model_copy(update={"layout": "chats"})
    if options.label_field is not None:
        return None
    found = itertools.chain.from_iterable(read_conversations(file, chats) for file in files)
    conversations: list[Conversation] = list(itertools.islice(found, _MOST_EXAMPLES))
    longer, systems = 0, Counter[str]()
    for messages in (conversation.messages for conversation in conversations):
        longer += sum(message["role"] != "system" for message in messages) > 2
        systems["".join(message["content"] for message in messages if message["role"] == "system")] += 1
    if longer > _MOST_MISSED * len(conversations):
        return f"{longer / len(conversations):.0%} of the conversations have several turns"
    if len(conversations) - max(systems.values(), default=0) > _MOST_MISSED * len(conversations):
        return "The conversations have different system prompts"
    return None


def _for_answers(examples: list[Example], is_chats: bool) -> tuple[str, str]:
    answers = [json.loads(example.labels[0]) for example in examples]
    calls = [call_in(answer) for answer in answers]
    counts = Counter(example.labels[0] for example in examples)
    others = [example.labels[0] for example, call in zip(examples, calls, strict=True) if call is None]
    if any(call is not None and call["name"] is not None for call in calls):
        # An answer in words is no call. If most are, and they differ, then giving those words is the job.
        if 2 * len(others) <= len(calls) or sum(counts[one] == 1 for one in others) <= _MOST_MISSED * len(
            calls
        ):
            or_none = f", or in {len(others) / len(calls):.0%} none" if others else ""
            return _for_calls(examples, calls, f"a tool call{or_none}")
    elif len(others) <= _MOST_MISSED * len(calls):
        return _for_calls(examples, calls, "a JSON object")
    if not is_chats:
        _refuse_other_tasks(answers, examples[0].place)
    unique = sum(count == 1 for count in counts.values()) / len(examples)
    if unique <= (_MOST_MISSED if is_chats else _MOST_UNIQUE_IN_TABLE):
        return "classes", f"The answers are {len(counts):,} labels, so the student is a classifier."
    return "causal", f"{unique:.0%} of the answers occur only once, so the student is generative."


def _refuse_other_tasks(answers: list[Any], place: str) -> None:
    """Each of their values would be taken for a class of its own."""
    spelled = [str(answer).strip() for answer in answers]
    then = "and then `parelm shrink` the model."
    if 2 * sum(text.startswith("[") and text.endswith("]") for text in spelled) > len(spelled):
        raise UserError(
            f"{place} has a list of labels. Train on those with `parelm train multi-label`, {then}"
        )
    fractions = {text for text in spelled if re.fullmatch(r"-?\d*\.\d*[1-9]\d*", text)}
    if len(fractions) > _MOST_FRACTIONS:
        raise UserError(
            f"{place} has a score as its answer. Train on those with `parelm train regress`, {then}"
        )


def _for_calls(examples: list[Example], calls: list[Any], kind: str) -> tuple[str, str]:
    labels = (Calls().parse_labels(call or {}, "") for call in calls)
    missed, faults = inexpressible(
        [one._replace(labels=own) for one, own in zip(examples, labels, strict=True)]
    )
    share = f"an extractor can express {1 - missed:.1%} of them"
    if missed <= _MOST_MISSED:
        return "calls", f"Each answer is {kind}, and {share}, so that is the student."
    named = ", ".join(name for name, _ in faults.most_common(_NAMED_FAULTS))
    return "causal", (
        f"Each answer is {kind}, but {share}, so the student is generative. These are neither spans of the input "
        f"nor from a small set: {named}."
    )
