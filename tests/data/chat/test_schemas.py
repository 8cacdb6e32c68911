"""Calls are learned with their arguments in the order that llama-server's grammar allows."""

import json
import random

import pytest

import parelm
from parelm.core.errors import UserError
from parelm.data.chat.reading import read_conversations
from parelm.data.chat.schemas import tool_of_no_fixed_order
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import list_files

from support import chats, jobs

CHATS = ReadOptions(layout="chats")
STOP = {"properties": {"town": {}, "hour": {}}}
TRIP = {
    "properties": {"to": {}, "stops": {"items": STOP}, "day": {}, "seats": {}},
    "required": ["seats", "stops"],
}
TOOLS = [{"name": "trip", "parameters": TRIP}]
ORDERED = {"stops": [{"town": "Ys", "hour": 3}], "seats": 2, "to": "Ur", "day": "now", "unlisted": 1}


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(item, chance) for item in value] if isinstance(value, list) else value


def rows(count=20):
    chance = random.Random(0)
    return [jobs.chat(f"go {at}", [jobs.call("trip", shuffled(ORDERED, chance))]) for at in range(count)]


def spellings(path, options=CHATS):
    calls = (chat.messages[-1]["tool_calls"][0] for chat in read_conversations(path, options))
    return {json.dumps(call["function"]["arguments"]) for call in calls}


@pytest.mark.parametrize("holder", ["rows", "folder", "setting"])
def test_arguments_take_their_schemas_order(holder, tmp_path):
    listed = {"tools": TOOLS} if holder == "rows" else {}
    path = jobs.write(tmp_path / "train.jsonl", [row | listed for row in rows()])
    if holder == "folder":
        jobs.write(tmp_path / "tools.json", json.dumps(TOOLS, indent=1))
    options = ReadOptions(layout="chats", tools=TOOLS if holder == "setting" else None)
    assert spellings(path, options) == {json.dumps(ORDERED)}
    assert tool_of_no_fixed_order(read_conversations(path, options)) is None
    assert len(spellings(path, options.under_rules(2))) > 10, "a run from before goes on as it began"


def test_a_file_of_tools_is_no_data(tmp_path, caplog):
    train = jobs.write(tmp_path / "calls.json", json.dumps(rows()))
    jobs.write(tmp_path / "tools.json", json.dumps(TOOLS))
    assert list_files(str(tmp_path), CHATS) == [train]
    assert "Not reading" not in caplog.text


def test_a_broken_file_of_tools_matters_only_to_calls(tmp_path):
    jobs.write(tmp_path / "tools.json", '[{"weight": 3}]')
    assert len(list(read_conversations(jobs.write(tmp_path / "a.jsonl", [jobs.chat("a", "b")]), CHATS))) == 1
    with pytest.raises(UserError, match=r"tools\.json has a tool with no name"):
        spellings(jobs.write(tmp_path / "b.jsonl", rows()))


def test_calls_of_no_fixed_order_are_warned_of_if_no_schema_is_known(tmp_path, caplog):
    model, data = chats.checkpoint(tmp_path / "model", max_position_embeddings=512), tmp_path / "calls.jsonl"
    keys = chats.QUICK | {"steps": 0, "data.context": 512}
    parelm.train("chat", keys, model=model, data=jobs.write(data, rows()), out=tmp_path / "run")
    assert "The calls of 'trip' differ in the order" in caplog.text
