"""A chat model's score is that of its own answers, to all held-out questions."""

import pytest

import parelm
from parelm.evaluation.chat_scores import Attempt, answer_scores
from parelm.report.headlines import headlines

from support import chats

CALL = '<tool_call>\n{"name": "pay", "arguments": {"sum": 5, "now": true}}\n</tool_call>'


@pytest.mark.parametrize(
    ("reference", "text", "is_exact", "parses"),
    [
        ('{"a": 1, "b": [2.5, "é"]}', '{"b":[2.50,"\\u00e9"],\n"a":1.0}', True, True),
        ('{"a": true}', '{"a": 1}', False, True),
        ('{"a": "1"}', '{"a": 1}', False, True),
        ('{"a": 0.10000000000000000001}', '{"a": 0.1}', False, True),
        ("[1, 2]", "[2, 1]", False, True),
        ('{"a": 1}', '{"a": 1', False, False),
        ('{"a": 1}', 'Here it is: {"a": 1}', False, False),
        ('{"a": 1}', '```json\n{"a": 1}\n```', False, False),
        pytest.param('{"a": 1}', "[" * 100_000, False, False, id="deep"),
        (CALL, '<tool_call>{"arguments":{"now":true,"sum":5},"name":"pay"}</tool_call>', True, True),
        (CALL, CALL + CALL, False, True),
        ("<think>Hm.</think> Yes", "<think>Well.</think>\nYes", True, None),
        ("Yes", "yes", False, None),
    ],
)
def test_json_counts_by_its_values(reference, text, is_exact, parses):
    scores = answer_scores([Attempt(reference, text, stopped=True)])
    assert (scores["exact_match"], scores["parsed"]) == (is_exact, parses)
    assert answer_scores([Attempt(reference, text, stopped=False)])["exact_match"] == 0


@pytest.mark.llama
def test_the_shipped_file_answers_every_question_and_that_is_the_headline(tmp_path):
    def records(count, answer):
        return [{"messages": chats.messages(f"Who is {number}?", answer(number))} for number in range(count)]

    data = chats.write(tmp_path / "train.jsonl", records(40, lambda _: '{"a": 1}'))
    # The model learns one answer, which a third of these have, in another spelling.
    valid = chats.write(tmp_path / "valid.jsonl", records(150, lambda number: f'{{ "a":{number % 3} }}'))
    settings = chats.QUICK | {"export": "gguf", "optimizer.lr": 0.01, "report.other_text": False}
    settings |= {"validation.keep_best": False}
    model = chats.checkpoint(tmp_path / "model")
    report = parelm.train(
        "chat", settings, model=model, data=data, valid=valid, out=tmp_path / "run", steps=60
    ).report
    scores = report["exports"][0]["valid"]
    assert (scores["answers"], scores["exact_match"], scores["parsed"]) == (150, pytest.approx(1 / 3), 1)
    assert headlines(report)[0].startswith(
        "Quality: exact answers 33.3% (95% interval 26.3% to 41.2%) on 150 validation answers; 100.0% parse as JSON"
    )
    assert report["verdict"]["outcome"] == "better"
