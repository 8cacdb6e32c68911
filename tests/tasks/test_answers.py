"""`predict` with a chat model."""

import json

import pytest
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.inference.answering import calls_in

from support import chats, jobs, tiny

PROMPTS = [text for text, *_ in jobs.requests(5)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    return chats.checkpoint(folder, max_position_embeddings=256, initializer_range=0.3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "\n".join(PROMPTS)),
        ("prompts.csv", "\n".join(["id,prompt", *(f"{at},{text}" for at, text in enumerate(PROMPTS))])),
        ("open.jsonl", [{"messages": chats.messages(text)} for text in PROMPTS]),
        ("answered.jsonl", [jobs.chat(text, "Yes.") for text in PROMPTS]),
    ],
)
def test_each_prompt_gets_the_answer_that_it_gets_alone(name, content, model, tmp_path):
    options = {"system": "Be brief.", "max_tokens": 6}
    found = [
        one.examples[0] for one in parelm.predict(model, jobs.write(tmp_path / name, content), **options)
    ]
    alone = [parelm.chat(model, text, temperature=0, **options).strip() for text in PROMPTS]
    assert [(one["prompt"], one["text"]) for one in found] == list(zip(PROMPTS, alone, strict=True))
    assert len(set(alone)) > 1


def test_the_command_gives_the_rows_back_with_their_answers(model, tmp_path):
    data = jobs.write(tmp_path / "rows.jsonl", [{"id": at, "text": text} for at, text in enumerate(PROMPTS)])
    result = CliRunner().invoke(app, ["predict", str(model), "--data", str(data), "--max-tokens", "4"])
    rows = [json.loads(line) for line in result.stdout.split("\n") if line]
    assert [(row["id"], row["text"], "answer" in row) for row in rows] == [
        (*one, True) for one in enumerate(PROMPTS)
    ]


def test_the_fields_beside_a_question_are_in_its_prompt_as_in_training(model):
    rows = [{"question": "Who?", "context": "A miller.", "answer": "He."}]
    assert next(parelm.predict(model, rows, max_tokens=1)).examples[0]["prompt"] == "Who?\n\nA miller."


def test_a_misspelled_switch_is_refused(model):
    for ask in (parelm.predict, parelm.chat):
        with pytest.raises(UserError, match="no switch 'thinkin'"):
            ask(model, [{"role": "user", "content": "Why?"}], chat_template_kwargs={"thinkin": False})


def test_a_base_model_and_a_prompt_past_the_context_are_refused(model):
    with pytest.raises(UserError, match="no chat model"):
        list(parelm.predict(tiny.bundle(), PROMPTS))
    with pytest.raises(UserError, match="the model reads 256"):
        list(parelm.predict(model, [tiny.story(80).replace("\n", " ")]))


CALL = '{"name": "buy", "arguments": {"n": 1}}'


@pytest.mark.parametrize(
    ("text", "has_tools", "said", "count"),
    [
        (f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", False, "Sure.", 2),
        (f"[TOOL_CALLS][{CALL}]", True, "", 1),
        (CALL, True, "", 1),
        (CALL, False, CALL, 0),
        (f"<tool_call>{CALL[:-1]}", True, f"<tool_call>{CALL[:-1]}", 0),
    ],
)
def test_calls_are_read_only_where_they_are_whole_and_meant(text, has_tools, said, count):
    content, calls = calls_in(text, has_tools)
    assert (content, [call["function"] for call in calls]) == (said, [json.loads(CALL)] * count)
