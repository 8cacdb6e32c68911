"""What a specialist needs to copy values: swapped examples, tokens for fixed parts, and words that are cut alike."""

import json

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from parelm.data.chat.chatml import fitted_to_chats
from parelm.data.chat.conversations import conversations_in
from parelm.data.chat.fixed_parts import with_fixed_parts
from parelm.data.chat.quotes import Swapper
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.chat.template_text import LEARNED_TOOLS
from parelm.data.tokenizers.spacing import with_spaces_last

from support import chats, jobs, tiny

COUNTRIES = {"Oslo": "NO", "Bergen": "NO", "Lima": "PE", "Cusco": "PE"}


def conversations(records):
    return [conversations_in(record, "A chat")[0] for record in records]


def all_swaps(records, epochs=5):
    swapper, generator = Swapper(conversations(records)), np.random.default_rng(0)
    found = (swapper.swapped(number, 1.0, generator) for _ in range(epochs) for number in range(len(records)))
    return [
        [message.get("tool_calls") or message["content"] for message in one.messages] for one in found if one
    ]


def test_a_swapped_call_is_what_the_job_gives_for_the_swapped_request():
    """Numbers stay, since other values may be worked out from them."""
    swaps, templates = all_swaps(jobs.call_chats(80)), set()
    for text, (call,) in swaps:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        where = "outdoors" if arguments.get("outside") else "indoors"
        wanted = {
            "weather": "weather in {city} now",
            "book": "book {people} seats " + where + " at {city}",
            "buy": f"buy {' and '.join(arguments.get('items', ()))} please",
        }
        assert text == wanted[name].format(**arguments)
        templates.add(name)
    originals = {text for text, *_ in jobs.requests(80)}
    assert (len(templates), any(text not in originals for text, _ in swaps)) == (3, True)


def test_a_value_gives_way_only_to_one_with_the_same_consequences():
    answers = {city: json.dumps({"city": city, "country": code}) for city, code in COUNTRIES.items()}
    swaps = all_swaps([jobs.chat(f"fly to {city}", answer) for city, answer in answers.items()] * 3)
    assert {tuple(swap) for swap in swaps} == {(f"fly to {city}", answer) for city, answer in answers.items()}


def test_quotes_in_words_are_swapped_and_labels_are_not():
    swaps = all_swaps([jobs.chat(f"I live at {city}", f"Noted: {city}!") for city in COUNTRIES])
    assert {tuple(swap) for swap in swaps} == {(f"I live at {city}", f"Noted: {city}!") for city in COUNTRIES}
    assert all_swaps([jobs.chat(*row.values()) for row in jobs.label_rows(40)]) == []


def test_the_fixed_parts_of_a_call_are_single_tokens_and_its_values_are_not():
    examples = conversations(jobs.call_chats(200))
    plain = fitted_to_chats(chats.tokenizer(), examples, {})
    short = with_fixed_parts(plain, examples)
    (before,), (after,) = (ChatTemplate(one).rows(examples[0]) for one in (plain, short))
    assert short.backend.decode(after.ids, False) == plain.backend.decode(before.ids, False)
    city = jobs.call_chats(1)[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["city"]
    # The opening with the name, the key, the closing, and the end token.
    assert sum(after.trained) == len(plain.encode(city)) + 4 < sum(before.trained) / 4
    assert not any(value in token for token in short.tokens[plain.vocab_size :] for value in jobs.CITIES)


def test_what_few_conversations_hold_is_no_token():
    secret = jobs.chat("save it", json.dumps({"hunter2_of_ada": "x"}))
    examples = conversations([*jobs.call_chats(100), secret])
    assert "hunter2" not in "".join(
        with_fixed_parts(fitted_to_chats(chats.tokenizer(), examples, {}), examples).tokens
    )


@pytest.fixture(scope="module")
def spaced():
    return with_spaces_last(tiny.tokenizer())


@given(
    st.sampled_from(sorted({word for word in tiny.story(40).split() if word.isalpha()})), st.text(max_size=20)
)
def test_a_word_is_cut_alike_after_a_space_and_any_text_is_kept(spaced, word, text):
    def pieces(text):
        return "|".join(spaced.decode([index]) for index in spaced.encode(text)).strip(" |")

    assert pieces(f" {word}") == pieces(word)
    assert spaced.decode(spaced.encode(text)) == text
    assert spaced.tokens[: tiny.tokenizer().vocab_size] == tiny.tokenizer().tokens


def rendered(tokenizer, folder, *arguments, **switches):
    theirs = transformers.AutoTokenizer.from_pretrained(chats.checkpoint(folder))
    theirs.chat_template = tokenizer.settings["chat_template"]
    return theirs.apply_chat_template(*arguments, tokenize=False, **switches)


def test_a_template_with_no_tools_gets_them_and_renders_other_chats_as_before(tmp_path):
    examples, own = conversations(jobs.call_chats(4)), chats.tokenizer()
    fitted, plain = fitted_to_chats(own, examples, {}), chats.messages("a", "b", "c")
    assert rendered(fitted, tmp_path, plain) == rendered(own, tmp_path, plain)
    messages = [*examples[0].messages, {"role": "tool", "content": "rain"}]
    text = rendered(fitted, tmp_path, messages, [{"type": "function", "function": {"name": "weather"}}])
    assert text.count('"name": "weather"') == 2
    assert text.endswith(
        "}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nrain\n</tool_response><|im_end|>\n"
    )


def test_a_switch_is_written_into_the_template_so_that_no_server_changes_it(tmp_path):
    own = chats.tokenizer(chats.PLAIN + "{% if enable_thinking is not false %}<think>{% endif %}")
    fixed = fitted_to_chats(own, [], {"enable_thinking": False})
    texts = [rendered(one, tmp_path, chats.messages("a"), enable_thinking=True) for one in (own, fixed)]
    assert texts[0] == texts[1] + "<think>"


def test_a_specialist_is_asked_without_its_tools_and_its_original_with_them():
    tools = [{"type": "function", "function": {"name": "weather"}}]
    (example,), original = conversations([jobs.call_chats(1)[0] | {"tools": tools}]), chats.tokenizer()
    specialist = fitted_to_chats(original, [example], LEARNED_TOOLS)
    question = example._replace(messages=example.messages[:1])
    prompts = [ChatTemplate(codec, specialist).prompt_text(question) for codec in (specialist, original)]
    assert ["<tools>" in prompt for prompt in prompts] == [False, True]
