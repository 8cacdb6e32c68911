"""Changes to a chat template's own text, so that every program that runs the model renders as training did."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from parelm.core.errors import UserError

Templates = str | list[dict[str, str]] | dict[str, str]  # One, or several with names.

LEARNED_TOOLS: dict[str, Any] = {"tools": []}  # The switch of a model that knows its tools by heart.
_FIXED = re.compile(r"\{% set (\w+) = (.*?) %\}\{# fixed #\}", re.DOTALL)
# The arguments of transformers' `apply_chat_template`, which would take them for its own.
_RESERVED = frozenset(
    "self messages conversation conversations documents chat_template add_generation_prompt "  # noqa: SIM905
    "continue_final_message tokenize padding truncation max_length return_tensors return_dict "
    "return_assistant_tokens_mask tokenizer_kwargs".split()
)
# Tools and calls become part of the messages' text, in the form that llama-server and Ollama parse.
_TOOLS_AS_TEXT = r"""{%- set plain = namespace(messages=[], text='', role='') -%}
{%- if tools -%}
  {%- set plain.text = 'You can call these tools:\n<tools>\n' -%}
  {%- for tool in tools -%}{%- set plain.text = plain.text ~ (tool | tojson) ~ '\n' -%}{%- endfor -%}
  {%- set plain.text = plain.text ~ '</tools>\n\n' -%}
{%- endif -%}
{%- for message in messages -%}
  {%- if message['role'] == 'tool' -%}
    {%- set plain.text = plain.text ~ '<tool_response>\n' ~ message['content'] ~ '\n</tool_response>' -%}
  {%- elif message['content'] -%}
    {%- set plain.text = plain.text ~ message['content'] -%}
  {%- endif -%}
  {%- for call in message['tool_calls'] or [] -%}
    {%- set plain.text = plain.text ~ ('\n' if plain.text else '') ~ '<tool_call>\n{"name": "' -%}
    {%- set plain.text = plain.text ~ call['function']['name'] ~ '", "arguments": ' -%}
    {%- set plain.text = plain.text ~ (call['function']['arguments'] | tojson) ~ '}\n</tool_call>' -%}
  {%- endfor -%}
  {%- if message['role'] == 'tool' and not loop.last and messages[loop.index]['role'] == 'tool' -%}
    {%- set plain.text = plain.text ~ '\n' -%}
  {%- elif plain.text == message['content'] -%}
    {%- set plain.messages = plain.messages + [message] -%}
    {%- set plain.text = '' -%}
  {%- else -%}
    {%- set plain.role = 'user' if message['role'] == 'tool' else message['role'] -%}
    {%- set plain.messages = plain.messages + [{'role': plain.role, 'content': plain.text}] -%}
    {%- set plain.text = '' -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
{%- set tools = none %}"""


def check_switches(switches: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ValueError. Those without a value are left out, as a table gives each row the columns of all."""
    given = {name: value for name, value in switches.items() if value is not None}
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in _RESERVED or name.endswith("_token"):
            raise ValueError(f"'{name}' is no switch of a chat template, as enable_thinking is")
        if name == "tools" and value != []:
            raise ValueError("'tools' can only be [], which leaves them out of the prompt")
    return given


def require_switches(templates: Templates | None, switches: Mapping[str, Any] | None) -> None:
    """A template would ignore a misspelled one."""
    if unknown := [name for name in switches or () if name != "tools" and name not in str(templates)]:
        raise UserError(f"The chat template has no switch '{unknown[0]}'. Check its name, or leave it out.")


def _each(templates: Templates, change: Callable[[str], str]) -> Templates:
    if isinstance(templates, list):
        return [entry | {"template": change(entry["template"])} for entry in templates]
    if isinstance(templates, dict):
        return {name: change(text) for name, text in templates.items()}
    return change(templates)


def _parted(template: str) -> tuple[dict[str, Any], str]:
    """The switches that are fixed at its start, and the rest."""
    switches, at = {}, 0
    while found := _FIXED.match(template, at):
        switches[found[1]], at = json.loads(found[2]), found.end()
    return switches, template[at:]


def _joined(switches: Mapping[str, Any], rest: str) -> str:
    spelled = ((name, json.dumps(value, ensure_ascii=False)) for name, value in switches.items())
    return "".join(f"{{% set {name} = {value} %}}{{# fixed #}}" for name, value in spelled) + rest


def fixed_switches(templates: Templates) -> dict[str, Any]:
    if isinstance(templates, str):
        return _parted(templates)[0]
    first = templates[0]["template"] if isinstance(templates, list) else next(iter(templates.values()))
    return _parted(first or "")[0]


def with_switches(templates: Templates, switches: Mapping[str, Any]) -> Templates:
    """No request can change them then. llama-server, for one, turns thinking on unless it is told otherwise."""
    return _each(templates, lambda text: _joined(_parted(text)[0] | dict(switches), _parted(text)[1]))


def with_tools_listed(templates: Templates) -> Templates:
    def listing(text: str) -> str:
        switches, rest = _parted(text)
        return _joined({name: value for name, value in switches.items() if name not in LEARNED_TOOLS}, rest)

    return _each(templates, listing)


def with_tools_as_text(templates: Templates) -> Templates:
    """A conversation with neither tools nor calls renders as before."""
    return _each(templates, lambda text: _joined(_parted(text)[0], _TOOLS_AS_TEXT + _parted(text)[1]))
