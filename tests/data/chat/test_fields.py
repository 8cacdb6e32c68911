"""Whatever a record holds beside its messages is used as it was meant, or refused by its name."""

import json

import pytest

from parelm.core.errors import UserError
from parelm.data.chat.reading import read_conversations, unread_fields
from parelm.data.readers.options import ReadOptions

from support import chats

NAMED = {"source_field": "ask", "target_field": "reply"}
PAIR = {"prompt": "Is it ripe?", "completion": "Not yet."}


@pytest.fixture
def read(tmp_path):
    def conversations(rows, rules=None, **keys):
        options = ReadOptions(layout="chats", **keys)
        path = chats.write(tmp_path / "a.jsonl", rows)
        return list(read_conversations(path, options if rules is None else options.under_rules(rules)))

    return conversations


def answering(**more):
    question, answer = chats.messages("How heavy?", "Two.")
    return {"messages": [question, answer | more]}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (
            {"instruction": "Be a baker.", "question": "Why knead?", "output": "A"},
            "Be a baker.\n\nWhy knead?",
        ),
        (
            {"instruction": "Be a baker.", "prompt": "Why knead?", "completion": "A"},
            "Be a baker.\n\nWhy knead?",
        ),
        (
            {"instruction": "Be a baker.", "prompt": "Why knead?", "response": "A"},
            "Be a baker.\n\nWhy knead?",
        ),
        (
            {"prompt": "Pick.", "passage": "Rye.", "choices": ["x", "y"], "response": "A"},
            "Pick.\n\nRye.\n\nx\ny",
        ),
        ({"prompt": "Translate", "input": "a", "completion": "A"}, "Translate\n\na"),
        ({"prompt": "Q: Why knead?\nA:", "question": "Why knead?", "completion": "A"}, "Q: Why knead?\nA:"),
        ({"instruction": "Why?", "prompt": "### Why?\n### A", "output": "A"}, "Why?"),
        ({"prompt": "Why?", "options": {"temperature": 0}, "response": "A"}, "Why?"),
        ({"instruction": "Why?", "output": None, "response": ["A"]}, "Why?"),
    ],
)
def test_the_fields_of_a_prompt_are_joined_once(record, prompt, read):
    assert read([record])[0].messages == chats.messages(prompt, "A")


def test_two_named_fields_keep_what_stands_beside_them(read):
    record = {
        "ask": "And now?",
        "reply": "Bake.",
        "context": "It has risen.",
        "history": [["First?", "Knead."]],
    }
    (talk,) = read([record | {"tools": '[{"name": "oven", "input_schema": {"type": "object"}}]'}], **NAMED)
    assert talk.messages == chats.messages("First?", "Knead.", "And now?\n\nIt has risen.", "Bake.")
    assert talk.tools == [
        {"type": "function", "function": {"name": "oven", "parameters": {"type": "object"}}}
    ]


def test_reasoning_beside_an_answer_belongs_to_it(read):
    assert read([PAIR | {"reasoning": "It is green."}])[0].messages[1]["reasoning"] == "It is green."


def test_fields_that_are_not_read_are_named(tmp_path, caplog):
    path = chats.write(tmp_path / "a.jsonl", [PAIR | {"id": 7, "note": "from the old orchard", "blank": ""}])
    assert unread_fields(path, ReadOptions()) == ["id", "note"]
    list(read_conversations(path, ReadOptions()))
    assert "'note' is not read" in caplog.text
    named = ReadOptions(source_field="note", target_field="id")
    assert unread_fields(path, named) == ["prompt", "completion"]


def test_a_question_in_an_unknown_field_is_refused_and_a_number_there_is_not(read):
    rows = [{"instruction": "Sum up.", "id": number, "output": f"Tree {number}."} for number in range(12)]
    assert len(read(rows)) == 12
    with pytest.raises(UserError, match=r"field 'story'.*rename it to 'input'"):
        read([row | {"story": f"We planted tree {row['id']}."} for row in rows])


ARGUMENTS = {"what": "bread"}


@pytest.mark.parametrize(
    "call",
    [
        *({"name": "weigh", key: ARGUMENTS} for key in ("args", "parameters", "input")),
        {"function": {"name": "weigh", "arguments": json.dumps(json.dumps(ARGUMENTS))}, "index": 0},
        {"function": {"name": "weigh"}, "arguments": ARGUMENTS},
        {"name": "weigh", "arguments": {}, "args": ARGUMENTS, "status": "done"},
    ],
)
def test_a_calls_arguments_are_found_wherever_they_are(call, read):
    (found,) = read([answering(tool_calls=[call])])[0].messages[1]["tool_calls"]
    assert found["function"] == {"name": "weigh", "arguments": ARGUMENTS}


@pytest.mark.parametrize("key", ["loss_weight", "weight", "train"])
@pytest.mark.parametrize("off", [0, 0.0, False, "false"])
def test_an_answer_without_weight_is_only_context(key, off, read):
    talk = chats.messages("a", "b", "c", [{"type": "text", "value": "d"}])
    talk[0][key], talk[1][key], talk[3][key] = off, off, 1.0
    (found,) = read([{"messages": talk}])
    assert (found.answers, found.messages[3]["content"]) == ([3], "d")


DEEP = '{"a":' * 400 + "1" + "}" * 400
REFUSED = {
    "list as its 'output'": {"instruction": "Name grains.", "output": ["rye", "oats"]},
    "list as its 'content'": answering(content=["rye", "oats"]),
    "'loss_weight' 0.5": answering(loss_weight=0.5),
    "'loss_weight' 2": PAIR | {"loss_weight": 2},
    "'loss_weight' of 0": PAIR | {"loss_weight": 0},
    "user message a 'loss_weight'": {"messages": [m | {"loss_weight": 1} for m in chats.messages("a", "b")]},
    "'train_detail'": answering(train_detail=[{"begin_offset": 0, "train": False}]),
    "'payload'": answering(tool_calls=[{"name": "weigh", "payload": ARGUMENTS}]),
    "'args'": answering(tool_calls=[{"name": "weigh", "arguments": {"a": 1}, "args": ARGUMENTS}]),
    "arguments.* nested over 100": answering(tool_calls=[{"name": "weigh", "arguments": DEEP}]),
    "'documents'": answering() | {"documents": [{"text": "It weighs two."}]},
    "'context'": answering() | {"context": "It weighs two."},
    "'chat_template_kwargs'": answering() | {"chat_template_kwargs": {"messages": 1}},
    "'label' False": PAIR | {"label": False},
    "'label' 0": PAIR | {"label": 0},
    "'kto_tag' FALSE": answering() | {"kto_tag": "FALSE"},
    "'is_bad' True": PAIR | {"is_bad": True},
    "'feedback' thumbs_down": answering(feedback="thumbs_down"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_used_as_meant_is_refused_by_name(cause, read):
    with pytest.raises(UserError, match=f"line 1.*{cause}"):
        read([REFUSED[cause]])


def test_one_bad_answer_among_many_is_never_trained_and_a_class_is_no_mark(read):
    with pytest.raises(UserError, match=r"line 4 .*marks its answer as bad"):
        read([PAIR | {"label": number != 3} for number in range(50)])
    assert len(read([PAIR | {"label": True}] * 50)) == 50
    assert len(read([PAIR | {"label": number % 3} for number in range(50)])) == 50
    assert len(read([{"ask": "a", "reply": "b", "label": number % 2} for number in range(50)], **NAMED)) == 50


def test_a_run_of_an_earlier_release_finds_as_many_conversations_as_it_did(read):
    was_read = [record for cause, record in REFUSED.items() if "nested" not in cause]
    was_skipped = answering(content=[{"type": "text", "value": "Two."}])
    assert len(read([*was_read, was_skipped], rules=1)) == len(was_read)
