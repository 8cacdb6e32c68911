"""From messages to ids and a loss mask, through the model's own chat template.

An answer is found by rendering the conversation twice: up to its generation prompt, and up to its end. What the
second adds is what the model must write. That needs no `{% generation %}` mark, and where a template rewrites
earlier turns, each answer is still learned after the very prompt that it would follow in use.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.conversations import Conversation, Message, map_strings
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
_OPENS_THOUGHT, _CLOSES_THOUGHT = "<think>", "</think>"
_HEADER_TAIL = 4  # Characters.
_PROBE = "\ufdd1probe\ufdd1"
_OTHER_TEMPLATE = "To train with another template, set data.chat_template to chatml or a Jinja file."


def chatml(codec: Codec) -> str:
    begins = codec.bos_id is not None and codec.bos_id != codec.special_tokens.get(CHATML_TOKENS[0])
    return "{{- bos_token -}}\n" + _CHATML if begins else _CHATML


class Row(NamedTuple):
    ids: list[int]
    trained: list[int]  # 1 for each id of an answer, with the token that ends it.
    conversation: Conversation  # Its `answers` are those that this row trains.


class Answer(NamedTuple):
    turn: int
    prompt: str
    text: str  # The prompt, and then the answer with its end token.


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
        self._named = {
            key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)
        }
        # The longest first, as a tokenizer matches them.
        anyone = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._special_pattern = re.compile(f"({anyone})")
        self._special_start = re.compile(f"(?=(?:{anyone}))(.)", re.DOTALL)
        self._owners_ends = [token for token, index in owner.special_tokens.items() if index in owner.end_ids]
        self._eos = next((token for token, index in self._special.items() if index == codec.eos_id), "")

    @cached_property
    def _renderer(self) -> Any:
        """It only renders, so it needs no vocabulary."""
        from transformers import PreTrainedTokenizerFast

        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        return PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=self._templates)

    def _text(self, conversation: Conversation, messages: Sequence[Message], prompting: bool) -> str:
        try:
            text: str = self._renderer.apply_chat_template(
                list(messages),
                conversation.tools,
                add_generation_prompt=prompting,
                tokenize=False,
                **self._named,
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
        escaped = self._escaped(conversation)
        prompt = self._text(escaped, escaped.messages, True)
        self._check_nothing_is_dropped(escaped, prompt)
        return prompt

    def texts(self, conversation: Conversation) -> list[str]:
        """What a tokenizer has to spell."""
        return [answers[0].text.replace(_TYPED, "") for answers in self._grouped(self._answers(conversation))]

    def fixed_texts(self) -> list[str]:
        """The template's own words, in as many of its branches as it accepts."""
        user, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
        probes = [
            Conversation("", [user, answer, user]),
            Conversation("", [{"role": "system", "content": "."}, user]),
            Conversation(
                "", [user, answer | {"tool_calls": [call]}, {"role": "tool", "content": "."}], [tool]
            ),
        ]
        texts = []
        for probe in probes:
            try:
                texts.append(self._text(probe, probe.messages, True))
            except UserError:
                continue
        return texts

    def rows(self, conversation: Conversation, context: int | None = None) -> list[Row]:
        """One, unless the template rewrites earlier turns. It ends before an answer that passes `context`."""
        fitting, ids = [], {}
        for answer in self._answers(conversation):
            ids[answer.turn] = self._encode(answer.text)
            if context is not None and len(ids[answer.turn]) > context:
                break
            fitting.append(answer)
        rows, joined = [], []
        for answer in fitting:
            if (apart := self._row_apart(answer, ids[answer.turn], conversation, context)) is None:
                joined.append(answer)
            else:
                rows.append(apart)
        for answers in reversed(self._grouped(joined)):
            whole = ids[answers[0].turn]
            trained = [0] * len(whole)
            for answer in answers:
                # A token that still straddles the prompt's end counts as the answer's.
                start = max(1, shared_length(self._encode(answer.prompt), whole))
                trained[start : len(ids[answer.turn])] = [1] * (len(ids[answer.turn]) - start)
            rows.append(Row(whole, trained, conversation.with_answers([answer.turn for answer in answers])))
        return sorted(rows, key=lambda row: row.conversation.answers[-1])

    def _row_apart(
        self, answer: Answer, ids: list[int], conversation: Conversation, context: int | None
    ) -> Row | None:
        """Where a token would straddle the prompt's end, the prompt keeps the ids that it has in use."""
        prompt = self._encode(answer.prompt)
        if ids[: len(prompt)] == prompt:
            return None
        written = self._encode(answer.text[len(answer.prompt) :])
        apart = prompt + written
        if self.codec.decode(apart) != self.codec.decode(ids) or len(apart) > (context or len(apart)):
            return None
        return Row(apart, [0] * len(prompt) + [1] * len(written), conversation.with_answers([answer.turn]))

    @staticmethod
    def _grouped(answers: list[Answer]) -> list[list[Answer]]:
        """Each group's first text begins with all the others."""
        groups: list[list[Answer]] = []
        for answer in reversed(answers):
            group = next((group for group in groups if group[0].text.startswith(answer.text)), None)
            if group is None:
                groups.append([answer])
            else:
                group.append(answer)
        return groups

    def _answers(self, conversation: Conversation) -> list[Answer]:
        escaped = self._escaped(conversation)
        return [self._answer(escaped, turn) for turn in conversation.answers]

    def _answer(self, conversation: Conversation, turn: int) -> Answer:
        before, message = conversation.messages[:turn], conversation.messages[turn]
        prompt, whole = (
            self._text(conversation, before, True),
            self._text(conversation, [*before, message], False),
        )
        self._check_nothing_is_dropped(conversation._replace(messages=before), prompt)
        if whole.startswith(prompt):
            written = whole[len(prompt) :]
        else:  # The prompt has more than a finished turn keeps, such as an opened thought.
            probed = self._text(conversation, [*before, {"role": "assistant", "content": _PROBE}], False)
            before_answer = probed.partition(_PROBE)[0]
            header = whole[: shared_length(before_answer, whole)]
            if len(header) < len(before_answer) and _CLOSES_THOUGHT in whole[len(header) :]:
                prompt = header  # It has a thought of its own, where the usual prompt has an empty one.
            # A space between the header and the answer is the model's to write, if the prompt stops before it.
            owes_space = prompt.endswith(header.rstrip()[-_HEADER_TAIL:]) and prompt != header
            written = whole[len(header.rstrip() if owes_space else header) :]
        if prompt.rstrip().endswith(_OPENS_THOUGHT) and _CLOSES_THOUGHT not in written:
            # Or else the answer would be taken for the thought.
            written = f"\n{_CLOSES_THOUGHT}\n\n{written}"
        stops = [(written.find(end), end) for end in self._ends if end in written]
        at, end = min(stops) if stops else (len(written.rstrip()), self._eos)
        if not end:
            raise UserError(f"The model has no special token with which to end an answer. {_OTHER_TEMPLATE}")
        if any(call["function"]["name"] not in written[:at] for call in message.get("tool_calls", ())):
            raise self._left_out(conversation, "tool calls")
        thoughts = [message.get(key, "").strip() for key in ("reasoning_content", "reasoning", "thinking")]
        kept, said = ("".join(text.split()) for text in (prompt[-16:] + written[:at], message["content"]))
        if said not in kept or any(thought not in written for thought in thoughts):
            warn_once(
                "The chat template changes some answers, or drops their reasoning. They count as it writes them"
            )
        return Answer(turn, prompt, prompt + written[:at] + end)

    def _check_nothing_is_dropped(self, conversation: Conversation, prompt: str) -> None:
        if any(tool["function"]["name"] not in prompt for tool in conversation.tools or ()):
            raise self._left_out(conversation, "tools")
        for index, message in enumerate(conversation.messages):
            if message["role"] != "assistant" and message["content"].strip() not in prompt:
                # It may only be spelled another way, as in JSON.
                changed = [*conversation.messages[:index], message | {"content": _PROBE}]
                if self._text(conversation, [*changed, *conversation.messages[index + 1 :]], True) == prompt:
                    raise self._left_out(conversation, f"a {message['role']} message")

    @staticmethod
    def _left_out(conversation: Conversation, what: str) -> UserError:
        return UserError(
            f"{conversation.place} has {what}, which the model's chat template leaves out. Remove that. "
            f"{_OTHER_TEMPLATE}"
        )

    def _escaped(self, conversation: Conversation) -> Conversation:
        def escape(text: str) -> str:
            return self._special_start.sub(rf"\1{_TYPED}", text)

        return Conversation(
            conversation.place, *map_strings(escape, [conversation.messages, conversation.tools])
        )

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


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
