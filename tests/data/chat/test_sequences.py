"""A long conversation is rendered in excerpts, and still gives each answer after its real prompt."""

import itertools

import pytest
import transformers

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate

from support import chats

TEMPLATES = chats.TEMPLATES | {
    "numbered": chats.PLAIN.replace(
        "{{ m.role }}\n", "{{ m.role }}\n{{ loop.index * ' ' if m.role == 'user' }}"
    )
}


def talk(exchanges):
    texts = [text for number in range(exchanges) for text in (f"Who has {number}?", f"Miller {number}.")]
    return Conversation("here", chats.messages(*texts))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_of_a_long_chat_follows_the_prompt_that_transformers_gives_it(name, tmp_path):
    tokenizer, conversation = chats.tokenizer(TEMPLATES[name]), talk(20)
    conversation.messages[17]["weight"] = 0
    tokenizer.save(tmp_path)
    theirs, prompts = transformers.AutoTokenizer.from_pretrained(tmp_path), []
    for row in ChatTemplate(tokenizer).rows(conversation):
        starts = [at + 1 for at, pair in enumerate(itertools.pairwise(row.trained)) if pair == (0, 1)]
        for turn, start in zip(row.conversation.answers, starts, strict=True):
            answer = row.ids[start : start + [*row.trained, 0][start:].index(0)]
            assert theirs.decode(answer).endswith(f"{conversation.messages[turn]['content']}<|im_end|>")
            prompts.append(row.ids[:start])
    assert prompts == [
        theirs.apply_chat_template(conversation.messages[:turn], add_generation_prompt=True)["input_ids"]
        for turn in conversation.answers
    ]


def characters_handled(conversation, context, template=chats.PLAIN):
    """By the template and the tokenizer, which is where the time goes."""
    counts = []

    class Counting(ChatTemplate):
        def _text(self, *arguments):
            counts.append(len(text := super()._text(*arguments)))
            return text

        def _encode(self, text):
            counts.append(len(text))
            return super()._encode(text)

    Counting(chats.tokenizer(template)).rows(conversation, context)
    return sum(counts)


def test_the_work_grows_with_the_turns_that_fit_and_no_faster():
    assert characters_handled(talk(400), None) < 4.5 * characters_handled(talk(100), None)
    assert characters_handled(talk(400), 128) == characters_handled(talk(100), 128)


def test_many_answers_that_each_need_their_own_sequence_are_refused(monkeypatch):
    monkeypatch.setattr("parelm.data.chat.sequences.MOST_APART", 12)
    template = ChatTemplate(chats.tokenizer(chats.TEMPLATES["thinking"]))
    assert len(template.rows(talk(12))) == 12
    with pytest.raises(UserError, match=r"here has over 12 answers.*Split it"):
        template.rows(talk(5000))
