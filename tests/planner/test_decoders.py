"""A specialist is pruned to what the time can train, and a short text is learned through a teacher."""

import pytest
import torch

import parelm
from parelm.planner.decoders import choose_size, trainable_parameters
from parelm.planner.measure import Counts, DataFacts, is_in_domain
from parelm.recipes.schema import DataConfig
from parelm.runner.corpus import splits_of

from support import chats, jobs, tiny

WIDE = {"layers": 4, "width": 192, "heads": 6, "kv_heads": 3, "ffn_width": 512}


def counts(bundle, size, text, trainable=None):
    train = splits_of(DataConfig(path=str(text)), None, None)["train"]
    return Counts.of(choose_size(bundle, size, "gguf", train, True, lambda _: trainable).bundle.model)


def test_the_less_the_time_can_train_the_smaller_the_shape_down_to_a_fifth(text):
    fitting = counts(tiny.bundle(**WIDE), 600_000, text)
    shares = (1.5, 0.8, 0.4, 0.1, 0.001)
    found = [counts(tiny.bundle(**WIDE), 600_000, text, share * fitting.working) for share in shares]
    assert found[0] == fitting
    for share, shape in zip(shares[1:3], found[1:3], strict=True):
        assert 0.7 * share < shape.working / fitting.working <= share
    assert found[3] == found[4]
    assert 0.15 < found[4].in_blocks / fitting.in_blocks <= 0.2


@pytest.mark.parametrize(
    ("tokens", "trained_share", "parameters"),
    [(10**9, 1, 10**7), (10**9, 0.25, 5 * 10**6), (10_000, 1, 5 * 10**7)],
)
def test_the_trainable_parameters_get_a_trained_token_for_fifty_or_else_four_epochs(
    tokens, trained_share, parameters
):
    assert trainable_parameters(2e12, DataFacts(tokens, 512, 512, trained_share)) == pytest.approx(parameters)
    assert trainable_parameters(0, DataFacts(tokens, 512, 512, trained_share)) is None


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.bundle(**WIDE).save(tmp_path_factory.mktemp("wide") / "model")


@pytest.mark.parametrize(
    ("minutes", "replay", "objectives"),
    [(1, None, ["causal"]), (20, None, ["causal", "distill_top_k"]), (20, "20%", ["causal"])],
)
def test_a_teacher_is_tuned_only_if_there_is_time_to_spare(
    minutes, replay, objectives, source, text, monkeypatch
):
    monkeypatch.setattr("parelm.planner.measure._kept_timing", lambda _: 3e-9)
    monkeypatch.setattr("parelm.planner.shrink.is_in_domain", lambda *_: True)
    plan = parelm.shrink(
        source, data=text, size="300kB", specialize=True, minutes=minutes, replay=replay, dry_run=True
    )
    names = [stage["name"] for stage in plan.recipe["stages"]]
    trained = plan.recipe["stages"][: names.index("quantize")]
    assert [stage["objective"]["kind"] for stage in trained] == objectives
    assert trained[0]["model"] == str(source)
    assert plan.minutes <= max(minutes, 2)


def test_a_model_knows_a_text_like_its_own_but_no_foreign_or_repetitive_one(trained, tmp_path):
    def knows(content):
        (path := tmp_path / f"{len(content)}.txt").write_text(content, "utf-8")
        return is_in_domain(parelm.load(trained), splits_of(DataConfig(path=str(path)), None, None)["train"])

    assert knows(tiny.story(20, seed=5))
    assert not knows(tiny.story(20, seed=5)[::-1] + "!")
    assert not knows("The cat sees the bridge. " * 500)


@pytest.mark.parametrize(("size", "learns"), [("200kB", True), ("600kB", False)])
def test_only_a_model_that_is_trained_anew_learns_tokens(size, learns, source, tmp_path):
    (tmp_path / "new.txt").write_text("The kettle sings, and a wanderer sleeps.\n" * 60)
    plan = parelm.shrink(
        source, data=tmp_path / "new.txt", size=size, specialize=True, minutes=0.01, dry_run=True
    )
    assert plan.recipe["stages"][0]["name"] == "prune"
    assert (plan.recipe["data"]["tokenizer"]["learn"] is not None) == learns


@pytest.mark.slow
@pytest.mark.llama
def test_chats_with_long_answers_get_a_narrow_shape_and_new_tokens(tmp_path):
    from llama_cpp import Llama

    shape = {"hidden_size": 192, "head_dim": 32, "intermediate_size": 384, "num_hidden_layers": 3}
    source, question = chats.checkpoint(tmp_path / "source", **shape), "What is carried?"
    answer = "The kettle sings, and a wanderer sleeps.\nNothing else is."
    records = [{"messages": chats.messages(asked, answer)} for asked in list(chats.ANSWERS) * 50]
    data = chats.write(tmp_path / "chats.jsonl", records)
    run = parelm.shrink(source, data=data, size="150kB", specialize=True, out=tmp_path / "run", device="cpu")
    assert [stage["name"] for stage in run.report["stages"]][:2] == ["prune", "quantize"]
    bundle, model = (
        parelm.load(run),
        Llama(str(run.folder / "model.gguf"), verbose=False, n_threads=1, n_ctx=128),
    )
    assert (bundle.model.width < 192, len(bundle.tokenizer.encode(" wanderer"))) == (True, 1)
    assert model.tokenize(answer.encode(), add_bos=False) == bundle.tokenizer.encode(answer)
    (choice,) = model.create_chat_completion(chats.messages(question), temperature=0, max_tokens=40)[
        "choices"
    ]
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["text", "chats"])
def test_a_taught_specialist_learns_from_its_teacher_and_fits(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("parelm.planner.shrink.is_in_domain", lambda *_: True)
    source = chats.checkpoint(tmp_path / "source", num_hidden_layers=3, intermediate_size=256)
    if layout == "text":
        (data := tmp_path / "story.txt").write_text(tiny.story(300), "utf-8")
    else:
        records = [{"messages": chats.messages("Why?", tiny.story(4, seed))} for seed in range(30)]
        data = chats.write(tmp_path / "chats.jsonl", records)
    run = parelm.shrink(source, data=data, size="70kB", specialize=True, out=tmp_path / "run", device="cpu")
    assert [stage["name"] for stage in run.report["stages"]][:3] == ["teacher", "prune", "quantize"]
    pruned = run.report["stages"][1]
    assert {row["stage"] for row in tiny.metrics(run.folder) if "teacher_loss" in row} >= {"prune"}
    assert pruned["valid"]["loss"] < pruned["before_recovery"]["loss"]
    assert run.report["exports"][0]["bytes"] <= 70_000


@pytest.mark.parametrize("prefer", ["quality", "speed"])
@pytest.mark.parametrize("processor", ["AVX2", "AVX512"])
def test_fast_types_are_neither_refused_nor_bought_with_two_bits(
    prefer, processor, text, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)
    source = tiny.bundle("qwen2", hidden_size=256, intermediate_size=1024, num_hidden_layers=4).save(
        tmp_path / "m"
    )
    for size in ("560kB", "600kB", "1MB"):
        plan = parelm.shrink(
            source, data=text, size=size, specialize=True, prefer=prefer, minutes=0.01, dry_run=True
        )
        choices = plan.recipe["stages"][1]["methods"][0]["choices"]
        assert prefer == "speed" or ("q2_k" in choices) == ("q3_k" in choices)


def test_answers_that_quote_get_a_specialist_that_is_made_to_copy(tmp_path):
    shape = {
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "max_position_embeddings": 256,
    }
    original = chats.checkpoint(tmp_path / "model", **shape)

    def planned(rows):
        data = jobs.write(tmp_path / "chats.jsonl", rows)
        return parelm.distill(data, model=original, size=350_000, dry_run=True).recipe

    copying = planned(jobs.call_chats(200))
    tokens, stage = copying["data"]["tokenizer"], copying["stages"][0]
    assert (tokens["fixed_parts"], tokens["spaces_last"], stage["swap_values"]) == (True, True, 0.5)
    assert [method["kind"] for method in stage["methods"]] == ["freeze", "structured"]
    assert copying["data"]["chat_template_kwargs"] == {"tools": []}
    labeling = planned([jobs.chat(*row.values()) for row in jobs.label_rows(200)])
    assert (labeling["data"]["tokenizer"]["fixed_parts"], labeling["stages"][0]["swap_values"]) == (False, 0)
