"""Files of tools' schemas, and the order in which a schema has a call's arguments.

llama-server holds a call to its schema with a grammar, which allows no other order. A model that learned another
would lose arguments there, or put their values under other names.
"""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation, Message
from parelm.data.chat.tools import tools_from
from parelm.data.chat.values import BadRecord
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import read_rows

TOOLS_FILE = "tools.json"  # Beside conversations, it has the schemas of those that list no tools.


def read_tools(path: Path) -> list[dict[str, Any]]:
    """The file has a list of them, a request with one under `tools`, or a tool on each line."""
    try:
        whole = json.loads(path.read_bytes())
        rows = whole if isinstance(whole, list) else [whole]
    except (ValueError, RecursionError):
        rows = [row.content for row in read_rows(path, ReadOptions(), ())]
    try:
        tools = tools_from(
            [one for row in rows for one in (isinstance(row, dict) and row.get("tools")) or [row]]
        )
    except BadRecord as fault:
        raise UserError(f"{path} {fault}. Correct it.") from None
    if tools is None:
        raise UserError(f"{path} holds no tool. Give a JSON list of their schemas.")
    return tools


def in_schema_order(conversation: Conversation, tools: Sequence[dict[str, Any]]) -> Conversation:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def ordered(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = _ordered(function["arguments"], schemas.get(function["name"]))
        return call | {"function": function | {"arguments": arguments}}

    messages: list[Message] = [
        message | {"tool_calls": list(map(ordered, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages)


def _ordered(value: Any, schema: Any) -> Any:
    """The required properties, then the optional ones, and then any that the schema lacks."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_ordered(item, schema.get("items")) for item in value]
    properties, required = schema.get("properties"), schema.get("required")
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return value
    first = [name for name in properties if isinstance(required, list) and name in required]
    names = dict.fromkeys([*first, *properties, *value])
    return {name: _ordered(value[name], properties.get(name)) for name in names if name in value}


def tool_of_no_fixed_order(conversations: Iterable[Conversation]) -> str | None:
    """One whose schema is unknown, and whose calls have two arguments in both orders."""
    seen = set[tuple[str, str, str]]()
    for conversation in conversations:
        calls = (call for message in conversation.messages for call in message.get("tool_calls", ()))
        for function in (call["function"] for call in calls if not conversation.tools):
            names = function["arguments"] if isinstance(function["arguments"], dict) else ()
            for earlier, later in itertools.pairwise(names):
                if (function["name"], later, earlier) in seen:
                    return str(function["name"])
                seen.add((function["name"], earlier, later))
    return None
