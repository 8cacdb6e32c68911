"""The student that each kind of answer gets."""

import csv
import json

import pytest

from parelm.core.errors import UserError
from parelm.data.chat.reading import read_conversations
from parelm.data.readers.options import ReadOptions
from parelm.planner.answers import choose_student

from support import jobs

REQUESTS = list(jobs.requests(200))


def student_for(rows, tmp_path, name="data.jsonl", **options):
    return choose_student(str(jobs.write(tmp_path / name, rows)), ReadOptions(), **options)


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        (jobs.label_rows(200), "classes"),
        ([jobs.chat(text, name or "other") for text, name, _ in REQUESTS], "classes"),
        ([{"prompt": text, "completion": name or "other"} for text, name, _ in REQUESTS], "classes"),
        (jobs.call_chats(200), "calls"),
        (
            [jobs.chat(text, [jobs.call(f"tool{at % 5}", {})]) for at, (text, *_) in enumerate(REQUESTS)],
            "calls",
        ),
        (
            [
                {"text": text, "call": name and {"name": name, "arguments": given}}
                for text, name, given in REQUESTS
            ],
            "calls",
        ),
        (
            [*jobs.call_chats(3), *(jobs.chat(text, f"No. {at}") for at, (text, *_) in enumerate(REQUESTS))],
            "causal",
        ),
        ([jobs.chat(text, f"```json\n{json.dumps(given)}\n```") for text, _, given in REQUESTS], "calls"),
        ([{"text": text, "output": given} for text, _, given in REQUESTS], "calls"),
        ([jobs.chat(text, f"Answer {number}") for number, (text, *_) in enumerate(REQUESTS)], "causal"),
        ([{"messages": chat["messages"] * 2} for chat in jobs.call_chats(200)], "causal"),
        (
            [chat | {"system": f"Today is day {day}."} for day, chat in enumerate(jobs.call_chats(200))],
            "causal",
        ),
        ([jobs.chat(text, [jobs.call("one", given)] * 2) for text, _, given in REQUESTS], "causal"),
    ],
)
def test_the_answers_choose_the_student(rows, task, tmp_path):
    assert student_for(rows, tmp_path).task == task


@pytest.mark.parametrize("name", ["words.conll", "words.txt", "words.tsv"])
def test_tagged_words_get_a_tagger_whatever_the_file_is_called(name, tmp_path):
    assert student_for(jobs.tagged(50), tmp_path, name).task == "tags"
    assert choose_student(str(tmp_path), ReadOptions()).task == "tags"


def test_a_table_with_free_answers_is_read_as_conversations(tmp_path):
    with (path := tmp_path / "data.tsv").open("w", newline="") as file:
        rows = [(text, f"Reply {number}") for number, (text, *_) in enumerate(REQUESTS)]
        csv.writer(file, delimiter="\t").writerows([("Question", "Answer"), *rows])
    task, _, fields = choose_student(str(path), ReadOptions())
    assert (task, fields) == (
        "causal",
        {"layout": "chats", "source_field": "Question", "target_field": "Answer"},
    )


def test_arguments_that_cannot_be_extracted_are_named(tmp_path):
    rows = [
        jobs.chat(text, [jobs.call("go", given | {"date": f"2027-{number}"})])
        for number, (text, _, given) in enumerate(REQUESTS)
    ]
    task, reason, _ = student_for(rows, tmp_path)
    assert (task, reason.endswith("a small set: date."), "0.0%" in reason) == ("causal", True, True)


def test_a_generative_student_can_be_asked_for(tmp_path):
    assert student_for(jobs.call_chats(50), tmp_path, generative=True).task == "causal"


@pytest.mark.parametrize(
    ("rows", "name", "message"),
    [
        ("Once upon a time there was a miller.\n" * 50, "story.txt", "plain text, which has no answers"),
        (
            [{"text": text, "label": at / 100} for at, (text, *_) in enumerate(REQUESTS)],
            "scores.jsonl",
            "regress",
        ),
        ("text,label\n" + 'hello,"[""a"", ""b""]"\n' * 20, "sets.csv", "multi-label"),
        (
            [{"premise": "a", "hypothesis": "b", "label": f"No. {at}"} for at in range(20)],
            "pairs.jsonl",
            "Join them",
        ),
        (jobs.label_rows(3), "few.jsonl", "holds 3 example"),
        (
            [{"text": text, "labels": [name or "x", "y"]} for text, name, _ in REQUESTS],
            "sets.jsonl",
            "multi-label",
        ),
    ],
)
def test_data_without_usable_answers_is_refused(rows, name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        student_for(rows, tmp_path, name)


def test_objects_that_cannot_be_extracted_are_generated_as_json(tmp_path):
    rows = [{"text": text, "output": {"date": f"2027-{at}"}} for at, (text, *_) in enumerate(REQUESTS)]
    options = ReadOptions(**student_for(rows, tmp_path).fields)
    assert (
        next(read_conversations(tmp_path / "data.jsonl", options)).messages[1]["content"]
        == '{"date": "2027-0"}'
    )
