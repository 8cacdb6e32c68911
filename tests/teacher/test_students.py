"""`distill --teacher`, from the job to the student's report."""

import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

import parelm
from parelm.api.arguments import tools_of
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.labeled.prompts import Prompt
from parelm.report.headlines import headlines
from parelm.report.summary import findings_of, table_of
from parelm.teacher.job import Job
from parelm.teacher.local import LocalTeacher

from support import chats, encoders, jobs, servers
from support.mock_teacher import LABELS, TOOLS, serving


@pytest.fixture(scope="module")
def body(tmp_path_factory):
    return encoders.checkpoint(tmp_path_factory.mktemp("body") / "model", None, "bert", "AutoModel")


@pytest.fixture
def inputs(tmp_path):
    return jobs.write(tmp_path / "inputs.txt", "".join(f"{text}\n" for text, *_ in jobs.requests(320)))


def all_that_it_says(run):
    card = (run.folder / "dist/README.md").read_text("utf-8")
    return "\n".join([*headlines(run.report), *findings_of(run.report), *table_of(run.report), card]).lower()


def test_with_no_examples_the_figure_is_agreement_and_corrected_answers_train_again(body, inputs, tmp_path):
    options = {"model": body, "size": 80_000}
    with serving() as mock:
        job = {"teacher": mock.url, "labels": ",".join(LABELS), "unlabeled": inputs, "out": tmp_path / "run"}
        run = parelm.distill(**job, **options)
    assert parelm.distill(**job, **options).report == run.report  # The server is gone.
    assert run.report["exports"][0]["valid"]["accuracy"] > 0.8
    assert "agreement with the teacher" in all_that_it_says(run)
    assert [line for line in all_that_it_says(run).splitlines() if "accura" in line or "127.0" in line] == []

    answers = run.folder / "teacher/answers.jsonl"
    answers.write_text(answers.read_text("utf-8").replace('"label": "buy"', '"label": "shop"'), "utf-8")
    with pytest.raises(UserError, match=r"parelm distill --data .*answers.jsonl"):
        parelm.distill(**job, **options)
    again = parelm.distill(answers, out=tmp_path / "again", **options)
    assert (
        next(parelm.predict(again.folder / "model.onnx", ["buy rice please"])).examples[0]["label"] == "shop"
    )
    assert "accura" not in all_that_it_says(again)


def test_only_a_models_labels_are_learned_beside_the_class_means(body, tmp_path):
    def stages(labeler):
        data = jobs.write(
            tmp_path / "rows.jsonl", [row | {"model_labeled_by": labeler} for row in jobs.label_rows(60)]
        )
        found = parelm.distill(data, model=body, size=80_000, dry_run=True).recipe["stages"][:-1]
        return [
            (stage["name"], stage["objective"].get("teacher"), stage["objective"].get("weight"))
            for stage in found
        ]

    assert stages("mock") == [("means", None, None), ("tune", "means", 0.4), ("prune", "tune", 1)]
    assert stages(None) == [("tune", None, None), ("prune", "tune", 0.5)]


def test_a_teacher_of_calls_and_its_extractor_are_scored_on_the_users_examples(body, inputs, tmp_path):
    # The other two tools have so few requests that holding these out would leave none to learn from.
    test = jobs.write(tmp_path / "fresh.jsonl", jobs.call_chats(60, seed=1)[1::2])
    with serving() as mock:
        run = parelm.distill(
            teacher=mock.url,
            tools=TOOLS,
            unlabeled=inputs,
            test=test,
            model=body,
            size=80_000,
            out=tmp_path / "run",
        )
    assert (run.report["exports"][0]["task"], run.report["teacher"]["test"]["score"]) == ("calls", 1)
    assert run.report["exports"][0]["test"]["exact"] > 0.5
    assert "the teacher has 100.0%" in headlines(run.report)[0]
    assert "agreement" not in headlines(run.report)[0]


@pytest.mark.parametrize("content", [TOOLS, {"model": "any", "tools": TOOLS}, TOOLS[0]])
def test_a_file_of_tools_is_a_list_a_request_or_one_tool(content, tmp_path):
    (path := tmp_path / "tools.json").write_text(json.dumps(content, indent=2), "utf-8-sig")
    assert [tool["function"] for tool in tools_of(path)] == (TOOLS[:1] if content == TOOLS[0] else TOOLS)


def test_a_dry_run_counts_the_requests_and_sends_none(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving() as mock:
        flags = ["--teacher", mock.url, "--labels", "weather, book", "--unlabeled", inputs.name, "--dry-run"]
        result = CliRunner().invoke(app, ["distill", *flags])
    said = " ".join(result.stdout.split())
    assert (result.exit_code, mock.requests, list(tmp_path.iterdir())) == (0, [], [inputs])
    assert f"about {len(set(inputs.read_text().splitlines()))} requests" in said
    assert f"Your text goes to {mock.url}" in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": "two"}, "two"),
        ({"labels": "one"}, "1 label"),
        ({"tools": TOOLS}, "not both"),
        ({"labels": None, "unlabeled": None}, "no job"),
        ({"teacher": "./no.gguf"}, "no model at"),
        ({"data": [{"text": "Where is it?", "team": "cards"}]}, "--label-field"),
        ({"model": "/no/such/model"}, "/no/such/model"),
    ],
)
def test_what_else_is_wrong_is_refused_before_anything_is_sent(options, cause, inputs, tmp_path):
    job = {"labels": LABELS, "unlabeled": inputs, "out": tmp_path / "run"}
    with serving() as mock, pytest.raises(UserError, match=cause):
        parelm.distill(**{"teacher": mock.url} | job | options)
    assert mock.requests == []


def labeled_by(teacher, inputs, body, out):
    """Any model keeps to the labels. The student is beside the point, so it gets no time."""
    options = {"labels": LABELS[:2], "unlabeled": inputs, "model": body, "size": 80_000, "minutes": 0.1}
    parelm.distill(teacher=teacher, out=out, **options)
    rows = map(json.loads, (out / "teacher/answers.jsonl").read_text("utf-8").splitlines())
    return {row["text"]: row["label"] for row in rows}


@pytest.mark.hub
@pytest.mark.llama
@pytest.mark.server
def test_a_real_model_teaches_from_its_file_and_in_llama_server(body, tmp_path):
    starts = "what is the weather in", "book a table in"
    texts = [f"{start} {city} at {hour}" for start in starts for city in jobs.CITIES for hour in range(9)]
    inputs = jobs.write(tmp_path / "inputs.txt", "\n".join(texts))
    parelm.export("HuggingFaceTB/SmolLM2-135M-Instruct", gguf := tmp_path / "teacher.gguf", weights="q8_0")
    here = labeled_by(gguf, inputs, body, tmp_path / "here")
    with servers.llama_server(gguf, "-c", "8192") as url:
        served = labeled_by(url, inputs, body, tmp_path / "served")
    assert set(texts) <= here.keys() & served.keys()
    assert sum(here[text] == served[text] for text in texts) >= 0.8 * len(texts)


def test_a_local_teacher_gives_the_label_that_its_logits_prefer(tmp_path):
    folder = chats.checkpoint(tmp_path / "model", max_position_embeddings=512, initializer_range=0.5)
    job, replies = Job("labels", None, ["x", "y", "z"]), {}
    asked = [[{"role": "user", "content": text}] for text, *_ in jobs.requests(12)]
    questions = [job.question(Prompt(Conversation("", messages))) for messages in asked]
    LocalTeacher(str(folder), "cpu").ask(questions, replies.__setitem__)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for number, question in enumerate(questions):
        text = words.apply_chat_template(question.messages, add_generation_prompt=True, tokenize=False)
        logits = model(torch.tensor([words.encode(text + '{"label": "', add_special_tokens=False)])).logits
        best = job.labels[logits[0, -1, words.convert_tokens_to_ids(job.labels)].argmax()]
        assert (job.answer_in(replies[number].text), replies[number].fault) == (best, None)
