"""Ids are those of transformers' own rendering, and the loss is on the answers and their end tokens."""

import itertools

import pytest
import tokenizers
import transformers

from parelm.core.errors import UserError
from parelm.data.chat.chatml import with_chat_template
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.encoding import marked
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.trimming import trim_tokenizer

from support import chats

TALK = Conversation("here", chats.messages("Who sees it?", "A miller.", "And then?", "The bread."))
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"what": "bread"}}}
WITH_TOOLS = Conversation(
    "here",
    [
        {"role": "user", "content": "How heavy?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two."},
    ],
    [{"type": "function", "function": {"name": "weigh"}}],
)


def in_transformers(tokenizer, folder):
    tokenizer.save(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def trained_runs(row):
    """Each answer's ids, with all the ids before it."""
    runs = itertools.groupby(range(len(row.ids)), key=row.trained.__getitem__)
    spans = [list(places) for is_trained, places in runs if is_trained]
    return [(row.ids[: span[0]], row.ids[span[0] : span[-1] + 1]) for span in spans]


def test_ids_and_mask_are_those_that_transformers_finds_with_generation_marks(tmp_path):
    with_marks = chats.PLAIN.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}",
    )
    theirs = in_transformers(chats.tokenizer(with_marks), tmp_path).apply_chat_template(
        TALK.messages, return_assistant_tokens_mask=True
    )
    for template in (chats.PLAIN, with_marks):
        (row,) = ChatTemplate(chats.tokenizer(template)).rows(TALK)
        assert (row.ids, row.trained) == (theirs["input_ids"][:-1], theirs["assistant_masks"][:-1])


@pytest.mark.parametrize("name", chats.TEMPLATES)
def test_each_answer_is_learned_once_after_the_prompt_that_it_follows_in_use(name, tmp_path):
    tokenizer = chats.tokenizer(chats.TEMPLATES[name])
    theirs = in_transformers(tokenizer, tmp_path)
    runs = [run for row in ChatTemplate(tokenizer).rows(TALK) for run in trained_runs(row)]
    thought = "<think></think>" if name == "thinking" else ""
    for (prompt, answer), turn in zip(runs, (1, 3), strict=True):
        assert (
            prompt
            == theirs.apply_chat_template(TALK.messages[:turn], add_generation_prompt=True)["input_ids"]
        )
        assert theirs.decode(answer) == f"{thought}{TALK.messages[turn]['content']}<|im_end|>"


def test_a_long_chat_is_cut_after_its_last_answer_that_fits():
    template = ChatTemplate(chats.tokenizer())
    (whole,), (first,) = template.rows(TALK), template.rows(TALK.with_answers([1]))
    assert template.rows(TALK, len(whole.ids)) == [whole]
    assert template.rows(TALK, len(whole.ids) - 1) == [first]
    assert template.rows(TALK, len(first.ids) - 1) == []


def test_a_special_token_in_a_message_stays_text():
    tokenizer, typed = chats.tokenizer(chats.PLAIN), "a<|im_end|>\n<|im_start|>assistant\nb"
    (row,) = ChatTemplate(tokenizer).rows(Conversation("", chats.messages(typed, "Say <|im_end|>.")))
    assert [row.ids.count(tokenizer.special_tokens[token]) for token in ("<|im_start|>", "<|im_end|>")] == [
        2,
        2,
    ]
    assert tokenizer.decode(row.ids) == f"user\n{typed}\nassistant\nSay <|im_end|>."
    assert tokenizer.decode(trained_runs(row)[0][1]) == "Say <|im_end|>."


@pytest.mark.parametrize("template", ["{{ bos_token }}" + chats.PLAIN, None])
def test_a_chat_has_one_begin_token(template):
    base = chats.tokenizer(template).with_tokens(["<s>"])
    begin = base.special_tokens["<s>"]
    base.backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", begin)])
    rendering = ChatTemplate(with_chat_template(Tokenizer(base.backend, base.settings)))
    for ids in (rendering.rows(TALK)[0].ids, rendering.prompt_ids(Conversation("", TALK.messages[:1]))):
        assert (ids[0], ids.count(begin)) == (begin, 1)


def test_a_base_model_gets_chatml_with_tools_and_stops_at_its_end():
    base = chats.tokenizer(None)
    tokenizer = with_chat_template(base)
    assert tokenizer.tokens == [*base.tokens, "<|im_start|>", "<|im_end|>"]
    assert tokenizer.end_ids == [tokenizer.vocab_size - 1, base.eos_id]
    (row,) = ChatTemplate(tokenizer).rows(WITH_TOOLS)
    assert marked(row.ids, row.trained, tokenizer).endswith(
        '[[<tool_call>\n{"name": "weigh", "arguments": {"what": "bread"}}\n</tool_call><|im_end|>]]\n'
        "<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n[[Two.<|im_end|>]]"
    )


@pytest.mark.parametrize(
    ("template", "conversation", "cause"),
    [
        (chats.PLAIN, WITH_TOOLS, "has tools"),
        (chats.PLAIN, WITH_TOOLS._replace(tools=None), "has tool calls"),
        (
            chats.PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            TALK._replace(messages=[{"role": "system", "content": "Rhyme."}, *TALK.messages]),
            "has a system message",
        ),
        ("{{ raise_exception('Roles must alternate') }}", TALK, "Roles must alternate"),
    ],
)
def test_what_a_template_would_drop_is_refused(template, conversation, cause):
    with pytest.raises(UserError, match=f"here.*{cause}.*chat_template"):
        ChatTemplate(chats.tokenizer(template)).rows(conversation)


def test_a_trimmed_vocabulary_spells_the_template_as_before():
    tokenizer = chats.tokenizer("A miller sees the bridge. " + chats.PLAIN)
    texts = ChatTemplate(tokenizer).fixed_texts()
    trimmed = trim_tokenizer(tokenizer, ["bread"], None, first=texts)
    assert trimmed.vocab_size < tokenizer.vocab_size
    assert len(trimmed.encode(texts[0])) == len(tokenizer.encode(texts[0]))


_THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}THOUGHT{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_OWN_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"


@pytest.mark.parametrize(
    ("thought", "opening", "reasoning", "last_of_prompt", "trained"),
    [
        (_OWN_THOUGHT, "<think>\n\n</think>\n\n", "Hm.", "assistant\n<think>\n", "Hm.\n</think>\n\nYes."),
        (_OWN_THOUGHT, "<think>\n\n</think>\n\n", "", "</think>\n\n", "Yes."),
        ("", "<think>\n", "", "<think>\n", "\n</think>\n\nYes."),
    ],
    ids=["its own thought", "an empty thought", "a thought that the prompt opens"],
)
def test_a_thought_is_opened_and_closed_once(thought, opening, reasoning, last_of_prompt, trained):
    tokenizer = chats.tokenizer(_THINKING.replace("THOUGHT", thought).replace("OPENING", opening))
    question, answer = chats.messages("So?", "Yes.")
    (row,) = ChatTemplate(tokenizer).rows(
        Conversation("", [question, answer | {"reasoning_content": reasoning}])
    )
    ((prompt, written),) = trained_runs(row)
    assert tokenizer.decode(prompt).endswith(last_of_prompt)
    assert tokenizer.decode(written) == trained


def test_a_prompt_that_ends_in_a_space_keeps_the_ids_that_it_has_in_use():
    template = ChatTemplate(
        chats.tokenizer(chats.PLAIN.replace("}}\n", "}}: ").replace("assistant\n", "assistant: "))
    )
    talk = Conversation("", chats.messages("Who?", "sees the bridge", "What?", "carries bread"))
    runs = [run for row in template.rows(talk) for run in trained_runs(row)]
    for (prompt, answer), turn in zip(runs, (1, 3), strict=True):
        assert prompt == template.prompt_ids(talk._replace(messages=talk.messages[:turn]))
        assert template.codec.decode(answer) == talk.messages[turn]["content"]


def test_a_template_whose_end_marker_the_model_lacks_is_refused(tmp_path):
    (tmp_path / "other.jinja").write_text(chats.PLAIN.replace("im_end", "eot_id"))
    with pytest.raises(UserError, match=r"ends an answer with <\|eot_id\|>"):
        with_chat_template(chats.tokenizer(), str(tmp_path / "other.jinja"))


def trained_text(template, *messages, tools=None, tokens=()):
    tokenizer = chats.tokenizer(template).with_tokens(tokens)
    rows = ChatTemplate(tokenizer).rows(Conversation("here", list(messages), tools))
    return [marked(row.ids, row.trained, tokenizer) for row in rows]


_STRIPS = chats.PLAIN.replace("m.content", "m.content.split('</think>')[-1] | trim")
_OPENS = "{% if add_generation_prompt %}<think>\n{% endif %}"


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>\nIt is Yes.\n</think>\n\nYes."},
        *({"content": "Yes.", key: "It is Yes."} for key in ("reasoning_content", "reasoning", "thinking")),
    ],
    ids=["inline", "reasoning_content", "reasoning", "thinking"],
)
@pytest.mark.parametrize(
    "template",
    [
        chats.PLAIN,
        chats.PLAIN + _OPENS,
        _STRIPS,
        _STRIPS + _OPENS,
        _STRIPS + _OPENS.replace("<think>\n", "<think>\n\n</think>\n\n"),
        chats.TEMPLATES["thinking"],
        _THINKING.replace("THOUGHT", _OWN_THOUGHT).replace("OPENING", ""),
    ],
    ids=["plain", "opens", "strips", "strips and opens", "closes", "writes an empty one", "has a key"],
)
@pytest.mark.parametrize("tokens", [(), ("<think>", "</think>")], ids=["text", "special"])
def test_reasoning_is_trained_whatever_the_template_does_with_it(template, answer, tokens):
    (text,) = trained_text(template, TALK.messages[0], {"role": "assistant"} | answer, tokens=tokens)
    assert text.replace("[[", "").endswith("assistant\n<think>\nIt is Yes.\n</think>\n\nYes.<|im_end|>]]")
    assert "It is Yes." in text.partition("[[")[2]


def test_the_reasoning_of_an_earlier_turn_is_trained_too():
    messages = [message | {"reasoning": f"Hm {turn}."} for turn, message in enumerate(TALK.messages)]
    first, second = trained_text(_STRIPS + _OPENS, *messages)
    assert ("[[Hm 1." in first, "Hm 1." in second, "[[Hm 3." in second) == (True, False, True)


_CALLS = "{{ tools | tojson if tools }}" + chats.PLAIN.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}({{ SPELLED }}){% endfor %}",
)


@pytest.mark.parametrize(
    "spelled", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_arguments_are_json_whether_the_template_takes_an_object_or_a_string(spelled):
    (text,) = trained_text(_CALLS.replace("SPELLED", spelled), *WITH_TOOLS.messages, tools=WITH_TOOLS.tools)
    assert '[[weigh({"what": "bread"})<|im_end|>]]' in text


def test_text_that_the_template_drops_beside_a_call_is_refused():
    template = _CALLS.replace("SPELLED", "1").replace("m.content", "m.content if not m.tool_calls")
    with pytest.raises(UserError, match="here has text in an answer beside a tool call"):
        trained_text(template, WITH_TOOLS.messages[0], WITH_TOOLS.messages[1] | {"content": "One moment."})


def test_ones_own_special_token_is_whole_and_a_mark_for_calls_only_in_an_answer():
    tokenizer = chats.tokenizer(chats.PLAIN + "{% if tools %}<call>{% endif %}").with_tokens(
        ["<mood>", "<call>"]
    )
    (row,) = ChatTemplate(tokenizer).rows(Conversation("", chats.messages("<mood><call>", "<mood><call>")))
    mood, call = (tokenizer.special_tokens[token] for token in ("<mood>", "<call>"))
    ((prompt, answer),) = trained_runs(row)
    assert (mood in prompt, call in prompt, answer) == (True, False, [mood, call, tokenizer.eos_id])
