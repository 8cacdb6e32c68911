"""Tools and their calls, from the forms that people store to the one that chat templates take."""

from typing import Any

from parelm.data.chat.values import BadRecord, Fields, is_blank, parsed, require_shallow

# OpenAI's, LangChain's, Llama 3's and Anthropic's, and then those of agents' logs.
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input", "params", "kwargs", "tool_input")
_CALL_KEYS = ("name", "function", "id", "call_id", "tool_call_id", "type", "index")
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`.


def _function(entry: Any, what: str) -> dict[str, Any]:
    """With or without the wrapper {"type": "function", "function": ...}."""
    function = (entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"has {what} with no name")
    return function


def tool_call(written: Any) -> dict[str, Any]:
    """Its arguments become an object, where OpenAI's files have them as a string."""
    call = parsed(written, "a tool call")
    require_shallow(call)
    function = _function(call, "a tool call")
    fields = Fields({key: value for key, value in (call | function).items() if value != {}})
    arguments = fields.get(*_ARGUMENT_KEYS)
    others = [key for key in fields.unread if key not in _CALL_KEYS]
    if doubtful := [key for key in others if is_blank(arguments) or key in _ARGUMENT_KEYS]:
        raise BadRecord(
            f"has a tool call with '{doubtful[0]}', where only 'arguments' can hold its arguments"
        )
    arguments = None if is_blank(arguments) else parsed(arguments, "a tool call with arguments")
    called = {"name": function["name"], "arguments": arguments or {}}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": called}


def tools_from(tools: list[Any]) -> list[dict[str, Any]] | None:
    require_shallow(tools)
    functions = (_function(parsed(tool, "a tool"), "a tool") for tool in tools)
    return [{"type": "function", "function": _with_parameters(function)} for function in functions] or None


def check_tools(tools: list[Any]) -> list[dict[str, Any]] | None:
    """For a setting."""
    try:
        return tools_from(tools)
    except BadRecord as fault:
        raise ValueError(f"it {fault}") from None


def _with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    return {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}
