"""Every layout and file type gives the same conversation, and bad records are accounted for."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

from parelm.core.errors import UserError
from parelm.data.chat.conversations import conversations_in
from parelm.data.chat.reading import read_conversations, with_detected_layout
from parelm.data.readers.options import ReadOptions

from support import chats

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION, ANSWER = 'Translate.\n\nZoë, "yes"', "Ja"
WANTED = [SYSTEM, *chats.messages(QUESTION, ANSWER)]
PARTS = [{"type": "text", "text": QUESTION[:4]}, {"type": "text", "text": QUESTION[4:]}]
LAYOUTS = {
    "messages": {"messages": WANTED},
    "parts": {
        "messages": [
            {"role": role, "content": parts}
            for role, parts in (
                ("developer", [{"type": "text", "text": "Be brief."}]),
                ("User", PARTS),
                ("assistant", [{"type": "text", "text": ANSWER}]),
            )
        ]
    },
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}],
    },
    "alpaca": {"system": "Be brief.", "instruction": "Translate.", "input": 'Zoë, "yes"', "output": ANSWER},
    "no input": {"System": "Be brief.", "Instruction": QUESTION, "Input": None, "Output": ANSWER},
    "instances": {
        "system": "Be brief.",
        "instruction": "Translate.",
        "instances": [{"input": 'Zoë, "yes"', "output": ANSWER}],
    },
    "completion": {"system": "Be brief.", "prompt": QUESTION, "completion": ANSWER},
    "lists": {"prompt": WANTED[:2], "completion": WANTED[2:]},
}


def saved(folder, rows, kind):
    path = folder / f"a.{kind.partition('-')[0]}"
    if kind == "jsonl":
        return chats.write(path, rows)
    if kind == "json":
        path.write_text(json.dumps(rows, indent=2), "utf-8-sig")
    elif kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        spell = repr if kind == "csv-pandas" else json.dumps
        with path.open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file, delimiter="," if kind == "csv-pandas" else ";")
            table.writerow(rows[0])
            table.writerows(
                [spell(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows
            )
    return path


def read(path, **options):
    return list(read_conversations(path, ReadOptions(layout="chats", **options)))


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "csv", "csv-pandas"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_in_each_file_type_gives_the_same_messages(layout, kind, tmp_path):
    assert [chat.messages for chat in read(saved(tmp_path, [LAYOUTS[layout]] * 2, kind))] == [WANTED] * 2


def test_two_named_columns_are_a_question_and_its_answer(tmp_path):
    path = saved(tmp_path, [{"text": "Lost card", "category": 7}], "jsonl")
    assert read(path, source_field="text", target_field="category")[0].messages == chats.messages(
        "Lost card", "7"
    )
    with pytest.raises(UserError, match=r"\['text', 'category'\].*source_field"):
        read(path)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_tool_calls_of_openai_and_sharegpt_become_those_that_templates_take(kind, tmp_path):
    tool = {"name": "weigh", "parameters": {"type": "object"}}
    call = {"name": "weigh", "arguments": '{"what": "bread"}'}
    openai = {
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "user", "content": "How heavy?", "tool_calls": None},
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "2"},
            {"role": "assistant", "content": "Two."},
        ],
    }
    turns = {"human": "How heavy?", "function_call": json.dumps(call), "observation": "2", "gpt": "Two."}
    sharegpt = {
        "tools": json.dumps([tool]),
        "conversations": [{"from": k, "value": v} for k, v in turns.items()],
    }
    (first,), (second,) = (read(saved(tmp_path, [record], kind)) for record in (openai, sharegpt))
    assert first[1:] == second[1:]
    assert first.messages[1]["tool_calls"][0]["function"]["arguments"] == {"what": "bread"}
    assert (first.answers, first.tools) == ([1, 3], openai["tools"])


def test_answers_of_weight_zero_and_those_in_a_prompt_are_context(tmp_path):
    talk = chats.messages("a", "b", "c", "d")
    rows = [
        {"prompt": talk[:3], "completion": talk[3:]},
        {"messages": [talk[0], talk[1] | {"weight": 0}, *talk[2:]]},
    ]
    assert [chat.answers for chat in read(saved(tmp_path, rows, "jsonl"))] == [[3], [3]]


BAD = {
    "unknown role 'narrator'": {
        "messages": [{"role": "narrator", "content": "x"}, *chats.messages("a", "b")]
    },
    "no answer": {"messages": chats.messages("a")},
    "empty answer": {"instruction": "a", "output": " "},
    "'image_url'": {"messages": chats.messages([{"type": "image_url", "image_url": "a.png"}], "b")},
    "an image": {"image": "a.png", "messages": chats.messages("<image>", "b")},
    "no question": {"prompt": "", "completion": "b"},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_rare_bad_record_is_skipped_and_counted_and_many_are_refused(cause, tmp_path, caplog):
    assert len(read(saved(tmp_path, [*chats.records(20), BAD[cause]], "jsonl"))) == 20
    assert all(part in caplog.text for part in ("Skipped 1 of 21", "line 21", cause))
    with pytest.raises(UserError, match=f"line 3 .*{cause}.*1 of 3"):
        read(saved(tmp_path, [*chats.records(2), BAD[cause]], "jsonl"))


@pytest.mark.parametrize(
    ("record", "has_template", "layout"),
    [
        (LAYOUTS["messages"], True, "chats"),
        (LAYOUTS["alpaca"], False, "chats"),
        (LAYOUTS["messages"] | {"loss_weight": 0.5}, True, "chats"),
        (BAD["unknown role 'narrator'"], True, "text"),
        (LAYOUTS["messages"], False, "text"),
        (LAYOUTS["alpaca"] | {"text": "Already rendered"}, True, "text"),
    ],
)
def test_what_was_running_text_stays_so_with_a_warning(record, has_template, layout, tmp_path, caplog):
    path = saved(tmp_path, [record], "jsonl")
    assert with_detected_layout([path], ReadOptions(layout="text"), lambda: has_template).layout == layout
    assert ("is read as running text" in caplog.text) == (layout == "text")


def test_no_field_that_belongs_to_a_conversation_is_dropped():
    (summary,) = conversations_in(
        {"prompt": "Sum up", "input": "TEXT", "context": "MORE", "response": "R"}, ""
    )
    assert summary.messages[0]["content"] == "Sum up\n\nTEXT\n\nMORE"
    messages = [SYSTEM | {"tools": '[{"name": "weigh"}]'}, *chats.messages("a", "b", "c", "d")]
    messages[2] |= {"train": False}
    (talk,) = conversations_in({"messages": messages}, "")
    assert (talk.tools[0]["function"]["name"], talk.answers) == ("weigh", [4])
