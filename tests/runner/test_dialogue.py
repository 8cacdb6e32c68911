"""Dialogue models, retrieval, and MetaLWOz's episodes."""

import json

import pytest
import sacrebleu
import torch

import parelm
from parelm.core.errors import UserError
from parelm.data.labeled.scheme import Dialogue
from parelm.inference.reply import Retriever

from support import labelled, tiny

DOMAINS = ("mill", "river", "town")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return labelled.write_tasks("dialogues", tmp_path_factory.mktemp("domains"), 60, DOMAINS)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    meta = {"kind": "first_order_maml", "inner": {"lr": 3e-3}, "adaptation_steps": 12}
    recipe = labelled.recipe(
        "dialogues", {"name": "episodes", "meta": meta, "steps": 3}, steps=120, batch_size=8
    )
    recipe["data"] |= {"tasks": True, "held_out_tasks": ["river"], "support": 40, "context": 96}
    return parelm.train(recipe, data=data, out=tmp_path_factory.mktemp("run"))


def specification(folder, *episodes):
    rows = ({"target_dlg": a, "support_dlgs": b, "predict_turn": c} for a, b, c in episodes)
    (folder / "spec.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "spec.jsonl"


@pytest.mark.slow
def test_adaptation_to_a_held_out_domain_lowers_the_perplexity_and_is_shown_beside_the_baselines(run, data):
    scores = run.report["stages"][-1]["held_out_tasks"]["river"]
    assert scores["after"]["perplexity"] < scores["before"]["perplexity"]
    # Every other dialogue is scored, unless it is a copy of one that was adapted on.
    (file,) = data.glob("river*")
    turns = [json.loads(line)["turns"] for line in file.read_text("utf-8").splitlines()]
    unseen = [sum(one not in turns[first::2] for one in turns[1 - first :: 2]) for first in (0, 1)]
    assert scores["after"]["replies"] / 3 in unseen
    assert scores["retrieval"]["bleu"] > scores["random"]["bleu"]
    assert "by retrieval" in (run.folder / "report.html").read_text("utf-8")


def test_eval_scores_each_domain_and_generate_replies_to_a_history(run, data):
    scores = parelm.evaluate(run, data, max_tokens=2000)
    assert tuple(scores.domains) == DOMAINS
    assert scores.bleu == pytest.approx(sum(domain["bleu"] for domain in scores.domains.values()) / 3)
    assert scores.domains["town"]["choice_accuracy"] > 0.6
    assert parelm.generate(run, "Hello\nWho carries bread?", temperature=0).endswith(" it.")


def test_the_model_is_reset_before_each_episode(run, data, tmp_path):
    river, mill = ([f"{name}-{number}" for number in range(1, 20)] for name in ("river", "mill"))
    path = specification(
        tmp_path, ("river-0", mill, 3), ("river-0", river, 3), ("river-0", mill, 3), ("town-0", mill, 4)
    )
    found = [json.loads(prediction.text) for prediction in parelm.predict(run, data, episodes=path)]
    assert [list(row.values())[:2] for row in found] == [["river-0", 3]] * 3 + [["town-0", 4]]
    assert found[0] == found[2] != found[1]
    assert "the mill" in found[0]["response"]
    with pytest.raises(UserError, match="has no turn 4"):
        parelm.evaluate(run, data, episodes=path)


def test_episodes_are_scored_as_sacrebleu_scores_their_predictions(trained, data, tmp_path):
    support = [f"town-{number}" for number in range(10, 40)]
    path = specification(tmp_path, *((f"town-{number}", support, 3) for number in range(10)))
    replies = [
        prediction.examples[0]["response"]
        for prediction in parelm.predict(trained, data, episodes=path, retrieval=True)
    ]
    references = [
        json.loads(line)["turns"][3] for line in (data / "town.jsonl").read_text().splitlines()[:10]
    ]
    expected = sacrebleu.corpus_bleu(replies, [references], lowercase=True).score
    assert parelm.evaluate(trained, data, episodes=path, retrieval=True).bleu == pytest.approx(expected)
    with pytest.raises(UserError, match="cannot reply"):
        list(parelm.predict(trained, data, episodes=path))


def test_options_that_episodes_have_no_use_for_are_named(trained, data, tmp_path, caplog):
    episodes = {"episodes": specification(tmp_path, ("town-0", ["town-1"], 3)), "retrieval": True}
    parelm.evaluate(trained, data, **episodes)
    assert "ignored" not in caplog.text
    parelm.evaluate(trained, data, stride=4, cache=10, **episodes)
    list(parelm.predict(trained, data, text_field="words", **episodes))
    assert "ignored: stride, cache" in caplog.text
    assert "ignored: text_field" in caplog.text


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (("town-0", ["nobody"], 1), "does not hold"),
        (("town-0", ["town-0"], 1), "its own support"),
        (("town-0", ["town-1"], 9), "from 1 to 4"),
    ],
)
def test_a_broken_specification_is_refused_with_its_line(episode, message, run, data, tmp_path):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        parelm.predict(run, data, episodes=specification(tmp_path, episode))


@pytest.mark.parametrize("family", ["own", "bert"])
def test_retrieval_finds_a_copied_context_whatever_the_scale_and_the_padding(family):
    bundle, sentences = tiny.bundle(family), list(dict.fromkeys(tiny.story().split(". ")))
    support = [Dialogue("", "", "", sentences[at : at + 2 + at % 4], [0, 1] * 3) for at in range(0, 70, 7)]

    def replies(dialogues):
        retriever = Retriever(bundle, dialogues)
        return [
            retriever.reply_to(dialogue, turn)
            for dialogue in support
            for turn in range(1, len(dialogue.turns))
        ]

    expected = [turn for dialogue in support for turn in dialogue.turns[1:]]
    assert replies(support) == expected
    assert (
        replies([dialogue._replace(turns=[*dialogue.turns, "long " * 20]) for dialogue in support])
        == expected
    )
    with torch.no_grad():
        bundle.model.input_table().weight.mul_(7)
    assert replies(support) == expected


def test_gpt2_takes_the_two_heads_and_can_be_distilled_and_quantized(data, tmp_path):
    tiny.bundle("gpt2").save(tmp_path / "gpt2")
    student = {
        "name": "small",
        "objective": {"kind": "distill", "teacher": "base"},
        "methods": ["qat"],
        "steps": 2,
    }
    recipe = labelled.recipe("dialogues", student, steps=2) | {"report": {"max_tokens": 100}}
    run = parelm.train(recipe, model=tmp_path / "gpt2", data=data / "town.jsonl", out=tmp_path / "run")
    assert run.report["stages"][1]["gain"]["size_ratio"] > 2
    assert {"teacher_loss", "choice_loss"} < tiny.metrics(run.folder)[-1].keys()
