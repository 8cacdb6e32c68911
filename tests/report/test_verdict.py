"""A run says whether its model is any good."""

import json
import math
import random
import re

import pytest
from scipy.stats import binomtest
from typer.main import get_command
from typer.testing import CliRunner

import parelm
from parelm.cli.main import _memory_remedy, app
from parelm.exporters import registry
from parelm.report.headlines import headlines
from parelm.report.metric import wilson_interval
from parelm.report.result_table import result_table
from parelm.report.verdict import judge

from support import labelled, tiny


def text_scores(perplexity, tokens_in_byte=0.25):
    loss = math.log(perplexity)
    bits = loss * tokens_in_byte / math.log(2)
    return {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits, "tokens": 8000}


def class_scores(accuracy):
    return {"loss": 1.0, "accuracy": accuracy, "examples": 400}


def chat_scores(perplexity, exact, answers=300):
    return text_scores(perplexity) | {"exact_match": exact, "answers": answers}


def report_of(before, after, smaller=4, **more):
    def row(name, scores, size):
        task = "classes" if "accuracy" in scores else "causal"
        return {"name": name, "task": task, "valid": scores, "bytes": size, "parameters": 9, "sparsity": 0}

    stage = row("last", after, 4000 // smaller) | {"training": {"steps": 5}}
    rows = {
        "originals": [row("/home/me/base", before, 4000)] if before else [],
        "stages": [stage],
        "exports": [],
    }
    overall = before and {"from": "/home/me/base", "to": "last"}
    return rows | {"overall": overall, "checks_answers": "answers" in after} | more


@pytest.mark.parametrize(
    ("before", "after", "options", "outcome"),
    [
        (text_scores(10), text_scores(10.5), {}, "close"),
        (text_scores(10), text_scores(19.9), {}, "degraded"),
        (text_scores(10), text_scores(20.1), {}, "ruined"),
        (text_scores(10), text_scores(math.nan), {}, "ruined"),
        (text_scores(10), text_scores(36.5), {"budget": {"max_loss": 3.0}}, "allowed"),
        (text_scores(10), text_scores(36.5), {"budget": {"max_loss": 2.0}}, "ruined"),
        # Half as many tokens spell the same text, so their perplexity is the square.
        (text_scores(10), text_scores(100, tokens_in_byte=0.125), {}, "close"),
        (text_scores(10), text_scores(10.2), {"smaller": 1}, "worse"),
        (text_scores(10), text_scores(10), {"smaller": 1}, "unproven"),
        (text_scores(10), text_scores(7), {"smaller": 1}, "better"),
        (text_scores(10), text_scores(7), {"smaller": 1, "valid_is_training_data": True}, "unproven"),
        (class_scores(0.9), class_scores(0.73), {}, "degraded"),
        (class_scores(0.9), class_scores(0.72), {}, "ruined"),
        (class_scores(0.9), class_scores(0.6), {"budget": {"max_loss": 0.4}}, "allowed"),
        (chat_scores(9, 0.0, 32), chat_scores(1.1, 0.37), {}, "better"),
        (chat_scores(9, 0.0, 32), chat_scores(1.1, 0.0), {}, "unproven"),
        (chat_scores(1.1, 0.8), chat_scores(1.3, 0.5), {}, "ruined"),
        (chat_scores(9, 1 / 300), chat_scores(9.1, 0.0), {}, "unproven"),
        (
            class_scores(0.1),
            class_scores(0.3),
            {"baselines": [{"name": "fixed", "valid": class_scores(0.5)}]},
            "worse",
        ),
        (None, class_scores(0.9), {}, "unproven"),
        (None, class_scores(0.9), {"baselines": [{"name": "TF-IDF", "valid": class_scores(0.8)}]}, "better"),
        (
            None,
            class_scores(0.9),
            {"baselines": [{"name": "TF-IDF", "valid": class_scores(0.89)}]},
            "unproven",
        ),
        (None, class_scores(0.7), {"baselines": [{"name": "TF-IDF", "valid": class_scores(0.8)}]}, "worse"),
    ],
)
def test_the_outcome(before, after, options, outcome):
    report = report_of(before, after, **options)
    report["verdict"] = judge(report)
    lines = headlines(report)
    assert report["verdict"]["outcome"] == outcome
    assert lines[-1].startswith(f"Verdict: {outcome}. ")
    assert "/home" not in str([lines, result_table(report), report["verdict"]])
    assert ("valid" in lines[0]) != ("valid_is_training_data" in options)


def test_a_new_model_that_gets_few_answers_right_says_so():
    assert judge(report_of(None, chat_scores(1.7, 0.01)))["text"] == "Only 1.0% of its answers are exact."


def test_a_specialist_is_not_judged_on_other_text():
    report = report_of(text_scores(10), text_scores(6))
    report["originals"][0]["other"], report["stages"][0]["other"] = text_scores(10), text_scores(9000)
    assert judge(report)["outcome"] == "better"


@pytest.mark.parametrize(("right", "count"), [(0, 32), (111, 300), (16, 16), (1, 1)])
def test_the_interval_of_a_share_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(expected), abs=1e-4)


def flags_of(command):
    return {flag for parameter in get_command(app).commands[command].params for flag in parameter.opts}


def test_a_ruined_model_is_kept_but_fails_shrink_and_the_size_that_it_names_does(tmp_path):
    (text := tmp_path / "by-heart.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=700)) * 30)
    recipe = tiny.recipe(model=tiny.MODEL | {"width": 64, "ffn_width": 256}, steps=80, batch_size=16)
    original = parelm.train(recipe, data=text, out=tmp_path / "original").folder

    def shrink(size, out):
        """That leaves no time to retrain what is pruned."""
        arguments = ["shrink", original, "--data", text, "--minutes", 0.01, "--size", size, "--out", out]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    ruined = shrink("32kB", tmp_path / "ruined")
    verdict = parelm.shrink(original, data=text, size="32kB", minutes=0.01, out=tmp_path / "ruined").report[
        "verdict"
    ]
    assert (ruined.exit_code, verdict["outcome"]) == (1, "ruined")
    assert "upload" not in ruined.output
    assert (tmp_path / "ruined/model.gguf").is_file()
    assert "Verdict: ruined" in (tmp_path / "ruined/dist/README.md").read_text("utf-8")
    assert set(re.findall(r"--[a-z-]+", verdict["remedy"])) <= flags_of("shrink")
    larger = shrink(re.search(r"--size (\S+) should do", verdict["remedy"])[1], tmp_path / "larger")
    assert larger.exit_code == 0
    assert json.loads((tmp_path / "larger/report.json").read_text())["verdict"]["loss"] < 1
    assert max(len(line) for line in larger.stdout.splitlines() if str(tmp_path) not in line) <= 100


def test_a_fine_tune_that_ends_worse_says_so(trained, text, tmp_path):
    recipe = tiny.recipe(model=str(trained.folder), steps=2, optimizer={"lr": 0.05}, schedule={"warmup": 0})
    verdict = parelm.train(recipe, data=text, out=tmp_path).report["verdict"]
    assert "worse than it began" in verdict["text"]
    assert "optimizer.lr" in verdict["remedy"]
    assert "worse than it began" in (tmp_path / "report.html").read_text("utf-8")


def test_a_new_model_is_judged_against_what_needs_no_model(trained, tmp_path):
    assert trained.report["verdict"]["outcome"] == "better"
    assert 1 < trained.report["baselines"][0]["valid"]["perplexity"] < 320
    valid = labelled.write("classes", tmp_path, 700, seed=1, name="held")
    settings = {"report.max_tokens": 50}
    data = labelled.write("classes", tmp_path)
    report = parelm.train(
        labelled.recipe("classes", steps=0), settings, data=data, valid=valid, out=tmp_path / "run"
    ).report
    (bag,) = report["baselines"]
    assert (bag["valid"]["accuracy"], bag["valid"]["examples"]) == (1, 700)  # Each text holds its label.
    assert report["verdict"]["count"] == 700
    assert report["verdict"]["outcome"] != "better"


def test_without_llama_cpp_the_headline_and_the_card_give_the_files_own_size(
    trained, text, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "llama_cpp_installed", lambda: False)
    recipe = tiny.recipe(model=str(trained.folder), steps=0) | {"export": "gguf"}
    report = parelm.train(recipe, data=text, out=tmp_path).report
    size = (tmp_path / "model.gguf").stat().st_size
    line = headlines(report)[1]
    assert line.startswith(f"Size: {size / 1000:.1f} kB, from ")
    assert "model.gguf was not run" in line
    assert line in (tmp_path / "dist/README.md").read_text("utf-8")
    assert report["overall"]["size_ratio"] == report["originals"][0]["bytes"] / size


@pytest.mark.parametrize("command", ["shrink", "eval", "generate", "prepare"])
def test_the_remedy_for_too_little_memory_names_only_the_commands_own_flags(command):
    remedy = _memory_remedy(
        dict.fromkeys(parameter.name for parameter in get_command(app).commands[command].params)
    )
    assert set(re.findall(r"--[a-z-]+", remedy)) <= flags_of(command)
    assert "accumulation" not in remedy
