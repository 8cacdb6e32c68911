"""From messages to ids and a loss mask, through the model's own chat template.

An answer is found by rendering the conversation twice: up to its generation prompt, and up to its end. What the
second adds is what the model must write. That needs no `{% generation %}` mark, and where a template rewrites
earlier turns, each answer is still learned after the very prompt that it would follow in use.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import tokenizers

from parelm.core.errors import UserError, warn_once
from parelm.data.chat import thoughts
from parelm.data.chat.conversations import REASONING_KEYS, Conversation, Message, map_strings
from parelm.data.chat.sequences import Answer, Row, Sequencer
from parelm.data.chat.sequences import shared_length as shared_length
from parelm.data.chat.template_text import fixed_switches, with_tools_listed
from parelm.data.tokenizers.base import Codec

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Tools are written as Hermes and Qwen write them, which llama.cpp's server can parse.
_CHATML = r"""{%- set has_system = messages[0]['role'] == 'system' -%}
{%- if tools -%}
  {{- '<|im_start|>system\n' -}}
  {%- if has_system -%}{{- messages[0]['content'] + '\n\n' -}}{%- endif -%}
  {{- 'You can call these tools:\n<tools>\n' -}}
  {%- for tool in tools -%}{{- tool | tojson -}}{{- '\n' -}}{%- endfor -%}
  {{- '</tools><|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if not (loop.first and has_system and tools) -%}
    {{- '<|im_start|>' + message['role'] + '\n' + (message['content'] or '') -}}
    {%- for call in message['tool_calls'] or [] -%}
      {%- if message['content'] or not loop.first -%}{{- '\n' -}}{%- endif -%}
      {{- '<tool_call>\n{"name": "' + call['function']['name'] + '", "arguments": ' -}}
      {{- call['function']['arguments'] | tojson -}}{{- '}\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""
# A noncharacter. Put inside a special token that was typed in a message, it keeps that apart from the template's.
_TYPED = "\ufdd0"
_HEADER_TAIL = 4  # Characters.
_PROBE = "\ufdd1probe\ufdd1"
_NUMBERED_PROBE = "parelmprobe{}x"  # No template respells these letters.
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
_PLAIN_PROBES = [
    Conversation("", [_USER, _ANSWER, _USER]),
    Conversation("", [{"role": "system", "content": "."}, _USER]),
]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_TOOL_PROBE = Conversation(
    "",
    [_USER, _ANSWER | {"content": "", "tool_calls": [_CALL]}, {"role": "tool", "content": "."}],
    [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}],
)
_OTHER_TEMPLATE = (
    "To train with another, give chatml or a Jinja file as --chat-template, or data.chat_template."
)


def chatml(codec: Codec) -> str:
    begins = codec.bos_id is not None and codec.bos_id != codec.special_tokens.get(CHATML_TOKENS[0])
    return "{{- bos_token -}}\n" + _CHATML if begins else _CHATML


class ChatTemplate:
    """`owner` is the tokenizer whose template is used, if that is not the codec's own."""

    def __init__(self, codec: Codec, owner: Codec | None = None) -> None:
        self.codec, self._special = codec, codec.special_tokens
        owner = owner or codec
        settings = owner.chat_settings
        self._templates = settings.get("chat_template")
        if not self._templates:
            warn_once("The model has no chat template, so ChatML is used, which it may never have seen")
            self._templates = chatml(codec)
        # The original of a model that has learned its tools still has to be told them.
        if owner is not codec and "tools" not in fixed_switches(
            codec.chat_settings.get("chat_template") or ""
        ):
            self._templates = with_tools_listed(self._templates)
        self._fixed = fixed_switches(self._templates)
        self._named = {
            key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)
        }
        self._special_pattern = re.compile(f"({_any_of(self._special)})")
        self._owners_ends = [token for token, index in owner.special_tokens.items() if index in owner.end_ids]
        self._eos = next((token for token, index in self._special.items() if index == codec.eos_id), "")

    @cached_property
    def _renderer(self) -> Any:
        """It only renders, so it needs no vocabulary."""
        from transformers import PreTrainedTokenizerFast

        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        return PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=self._templates)

    def _text(self, conversation: Conversation, messages: Sequence[Message], prompting: bool) -> str:
        switches = conversation.switches or {}
        if other := [name for name, value in switches.items() if self._fixed.get(name, value) != value]:
            raise UserError(
                f"{conversation.place} sets '{other[0]}', which this model's chat template has fixed as "
                f"{json.dumps(self._fixed[other[0]])}. Remove that."
            )
        try:
            text: str = self._renderer.apply_chat_template(
                list(messages),
                conversation.tools,
                add_generation_prompt=prompting,
                tokenize=False,
                **self._named,
                **{name: value for name, value in switches.items() if name not in self._fixed},
            )
        except Exception as error:  # A template may raise anything.
            raise UserError(
                f"{conversation.place}: the model's chat template cannot render this: {error}. Change the "
                f"conversation. {_OTHER_TEMPLATE}"
            ) from None
        return text

    @cached_property
    def after_answer(self) -> str:
        """What the template writes there."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        text = self._text(Conversation("A question with its answer", messages), messages, False)
        if _PROBE not in text:
            raise UserError(f"The model's chat template leaves the assistant's text out. {_OTHER_TEMPLATE}")
        return text.rpartition(_PROBE)[2]

    @cached_property
    def turn_end(self) -> str | None:
        """The special token that the template writes after an answer, if any."""
        after = self.after_answer
        following = self._special_pattern.findall(after)
        if following and self._special_pattern.match(after.lstrip()):
            return str(following[0])
        return next((token for token in following if token in self._owners_ends), None)

    @cached_property
    def _ends(self) -> list[str]:
        ends = [*self._owners_ends, self.turn_end, self._eos]
        return [token for token in dict.fromkeys(ends) if token and token in self._special]

    @cached_property
    def end_ids(self) -> list[int]:
        return list(dict.fromkeys([*self.codec.end_ids, *(self._special[token] for token in self._ends)]))

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """All its messages, and the opening of the next answer."""
        return self._encode(self.prompt_text(conversation))

    def prompt_text(self, conversation: Conversation) -> str:
        """The same as text, in which any special token that a message spells is marked."""
        prepared = self._prepared(conversation)
        return self._prompt(prepared, prepared.messages)

    def texts(self, conversation: Conversation) -> list[str]:
        """What a tokenizer has to spell, as one text. A template may keep only the last answer's reasoning."""
        prepared, (*earlier, last) = self._prepared(conversation), conversation.answers
        text = self._answer(prepared, prepared.messages[: last + 1]).text
        reasoning = (thoughts.thought_and_text(prepared.messages[turn])[0] for turn in earlier)
        return ["\n".join([text, *filter(None, reasoning)]).replace(_TYPED, "")]

    def answer_text(self, answer: Message) -> str:
        """What the model writes for that message, without the token that ends it."""
        conversation = self._prepared(Conversation("An answer", [_USER, answer]))
        _, written, end = self._answer(conversation, conversation.messages)
        return written.removesuffix(end).replace(_TYPED, "")

    @cached_property
    def writes_calls(self) -> bool:
        called = _CALL | {"function": {"name": _NUMBERED_PROBE.format(0), "arguments": {"a": 1}}}
        question, answer, result = _TOOL_PROBE.messages
        probe = _TOOL_PROBE._replace(messages=[question, answer | {"tool_calls": [called]}, result])
        return _NUMBERED_PROBE.format(0) in self._probed(self._prepared(probe))

    @property
    def has_learned_tools(self) -> bool:
        """If so it lists none, whichever a request brings."""
        return "tools" in self._fixed

    def fixed_texts(self) -> list[str]:
        """The template's own words, in as many of its branches as it accepts."""
        calling = _with_arguments_as_text(_TOOL_PROBE) if self._takes_arguments_as_text else _TOOL_PROBE
        return list(filter(None, map(self._probed, [*_PLAIN_PROBES, calling])))

    def _probed(self, probe: Conversation) -> str:
        with suppress(UserError):
            return self._text(probe, probe.messages, True)
        return ""

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most templates write an object as JSON. Some paste a string in, and fail on an object or print Python."""
        as_object, arguments = self._probed(_TOOL_PROBE), {"a": 1}
        if as_object and repr(arguments) not in as_object:
            return False
        return json.dumps(arguments) in self._probed(_with_arguments_as_text(_TOOL_PROBE))

    @cached_property
    def _turn_tokens(self) -> set[str]:
        """Those that open or end a turn, and those with a name such as `pad_token`."""
        written = self._special_pattern.findall("".join(map(self._probed, _PLAIN_PROBES)))
        tokens = {*written, *self._named.values(), *self._owners_ends, self._eos}
        return (tokens & self._special.keys()) - {thoughts.OPENS, thoughts.CLOSES}

    @cached_property
    def own_tokens(self) -> set[str]:
        """The special tokens to which the template gives a meaning. Any other is the user's, for use in messages."""
        texts = "\n".join([str(self._templates), *self.fixed_texts()])
        return self._turn_tokens | set(self._special_pattern.findall(texts))

    @cached_property
    def silent_ids(self) -> set[int]:
        """The special tokens that are no part of an answer's text."""
        return {self._special[token] for token in self._turn_tokens}

    def rows(self, conversation: Conversation, context: int | None = None) -> list[Row]:
        """One, unless the template rewrites earlier turns. It ends before an answer that passes `context`."""
        prepared = self._prepared(conversation)
        render = partial(self._answer, prepared)
        return Sequencer(
            conversation, prepared.messages, render, self._encode, self.codec.decode, context or math.inf
        ).rows()

    def _answer(self, conversation: Conversation, messages: list[Message]) -> Answer:
        """The last of these messages, with its reasoning, whatever the template does with that."""
        *before, message = messages
        prompt, written = self._prompt_and_written(conversation, before, message)
        thought, text = thoughts.thought_and_text(message)
        kept, said = _squeezed(written), _squeezed(text)
        # The answer's own words do not count for a thought that happens to be among them.
        has_thought = _squeezed(thought) in (kept.rpartition(said)[0] if said and said in kept else kept)
        if text != message["content"] and (not has_thought or thoughts.opens_twice(prompt, written, message)):
            apart = thoughts.under_every_key(message | {"content": text.lstrip()}, thought)
            return self._answer(conversation, [*before, apart])
        if not has_thought:
            prompt, written = thoughts.with_thought(prompt, written, thought)
        elif prompt.rstrip().endswith(thoughts.OPENS) and thoughts.CLOSES not in written:
            # Or else the answer would be taken for the thought.
            written = f"\n{thoughts.CLOSES}\n\n{written}"
        stops = [(written.find(end), end) for end in self._ends if end in written]
        at, end = min(stops) if stops else (len(written.rstrip()), self._eos)
        if not end:
            raise UserError(f"The model has no special token with which to end an answer. {_OTHER_TEMPLATE}")
        if any(call["function"]["name"] not in written[:at] for call in message.get("tool_calls", ())):
            raise self._left_out(conversation, "tool calls")
        spellings = (text, json.dumps(text.strip(), ensure_ascii=False)[1:-1])
        if not any(_squeezed(spelling) in _squeezed(prompt[-16:] + written[:at]) for spelling in spellings):
            beside = " beside a tool call" if "tool_calls" in message else ""
            raise self._left_out(conversation, f"text in an answer{beside}")
        return Answer(prompt, written[:at] + end, end)

    def _prompt_and_written(
        self, conversation: Conversation, before: list[Message], message: Message
    ) -> tuple[str, str]:
        prompt, whole = (
            self._prompt(conversation, before),
            self._text(conversation, [*before, message], False),
        )
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The prompt has more than a finished turn keeps, such as an opened thought.
        probed = self._text(conversation, [*before, {"role": "assistant", "content": _PROBE}], False)
        before_answer = probed.partition(_PROBE)[0]
        header = whole[: shared_length(before_answer, whole)]
        if len(header) < len(before_answer) and thoughts.CLOSES in whole[len(header) :]:
            prompt = header  # It has a thought of its own, where the usual prompt has an empty one.
        # A space between the header and the answer is the model's to write, if the prompt stops before it.
        owes_space = prompt.endswith(header.rstrip()[-_HEADER_TAIL:]) and prompt != header
        return prompt, whole[len(header.rstrip() if owes_space else header) :]

    def _prompt(self, conversation: Conversation, messages: list[Message]) -> str:
        """It is refused if the template drops anything of it."""
        prompt = self._text(conversation, messages, True)
        tools = () if self.has_learned_tools else conversation.tools or ()
        if any(tool["function"]["name"] not in prompt for tool in tools):
            raise self._left_out(conversation, "tools")
        probes, place = {}, 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                continue
            if (found := prompt.find(message["content"].strip(), place)) < 0:
                probes[index] = message | {"content": _NUMBERED_PROBE.format(index)}
            place = max(place, found)
        if probes:  # They may only be spelled another way, as in JSON.
            changed = [probes.get(index, message) for index, message in enumerate(messages)]
            shown = re.findall(_NUMBERED_PROBE.format(r"(\d+)"), self._text(conversation, changed, True))
            if dropped := probes.keys() - set(map(int, shown)):
                raise self._left_out(conversation, f"a {messages[min(dropped)]['role']} message")
        return prompt

    @staticmethod
    def _left_out(conversation: Conversation, what: str) -> UserError:
        return UserError(
            f"{conversation.place} has {what}, which the model's chat template leaves out. Remove that. "
            f"{_OTHER_TEMPLATE}"
        )

    @cached_property
    def _typed_patterns(self) -> list[re.Pattern[str]]:
        """For any text, and for an answer, which may well hold the template's marks for a thought or a call."""
        return [
            re.compile(f"(?=(?:{_any_of(tokens)}))(.)", re.DOTALL)
            for tokens in (self.own_tokens, self._turn_tokens)
        ]

    def _prepared(self, conversation: Conversation) -> Conversation:
        """As the template takes it. Where a message spells one of the template's tokens, that stays text."""
        if (
            any("tool_calls" in message for message in conversation.messages)
            and self._takes_arguments_as_text
        ):
            conversation = _with_arguments_as_text(conversation)
        in_any, in_answer = (partial(pattern.sub, rf"\1{_TYPED}") for pattern in self._typed_patterns)
        messages = []
        for message in conversation.messages:
            if any(message.get(key) for key in REASONING_KEYS):
                message = thoughts.under_every_key(
                    message, thoughts.thought_and_text(message | {"content": ""})[0]
                )
            messages.append(map_strings(in_answer if message["role"] == "assistant" else in_any, message))
        tools, switches = map_strings(in_any, [conversation.tools, conversation.switches])
        return Conversation(conversation.place, messages, tools, switches)

    def _encode(self, text: str) -> list[int]:
        """No begin token is added: a template writes its own."""
        if _TYPED not in text:
            return self.codec.encode(text)
        ids: list[int] = []
        pending, parts = "", self._special_pattern.split(text)
        for index, part in enumerate(parts):
            if _TYPED not in part:
                pending += part
                continue
            if index and len(self.codec.encode(f"{parts[index - 1]}\n")) == 1:
                # It swallows space, as Phi-3's do.
                part = part.lstrip()
            ids += self.codec.encode(pending)
            ids += self.codec.encode_plain(part.replace(_TYPED, ""), opens=index == 0)
            pending = ""
        return ids + self.codec.encode(pending)


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern that tries the longest first, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _with_arguments_as_text(conversation: Conversation) -> Conversation:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    messages = [
        message | {"tool_calls": list(map(changed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages)
