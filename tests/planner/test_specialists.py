"""A specialist's shape is measured, and a short text is learned through a teacher."""

import pytest
import torch
from parelm.planner.model_profile import ModelProfile
from parelm.planner.shape_search import search_shape
from parelm.planner.sizing import choose_size
from parelm.planner.stages import TimeBudget, trainable_parameters
from parelm.planner.teacher import knows_text
from parelm.planner.throughput import TRAINING_PASSES, Throughput

import parelm
from parelm.compression.calibration.generated_text import generate_rows
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import count_parameters
from parelm.planner.shapes import Shape, fewer_heads, other_depths, other_widths, pruning_plans, token_weights
from parelm.recipes.budget import BudgetConfig
from parelm.recipes.schema import DataConfig
from parelm.runner.corpus import splits_of

from support import chats, tiny

WIDE = {"layers": 4, "width": 192, "heads": 6, "kv_heads": 3, "ffn_width": 512}


def matrix_weights(model):
    return sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)


@pytest.mark.parametrize("family", ["own", "llama", "qwen2", "gpt2"])
def test_each_neighbour_is_the_shape_that_its_cut_leaves_and_has_the_weights_counted(family):
    settings = {
        "hidden_size": 192,
        "num_attention_heads": 6,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
    }
    model = tiny.model(family, **{"own": WIDE, "gpt2": {"n_layer": 4}}.get(family, settings))
    backbone, cuts = Backbone(model), pruning_plans(model, may_narrow=True)
    positions = (
        matrix_weights(model) - Shape.of(backbone).weights(backbone) - token_weights(backbone, model.width)
    )
    seen = set()
    for cut in cuts[1 :: len(cuts) // 4]:
        shaped = cut.shape_of(model)
        start, weights = Shape.of(Backbone(shaped)), matrix_weights(shaped) - positions
        for neighbours in (other_widths, other_depths, fewer_heads):
            for shape in neighbours(backbone, start, weights):
                found = shape.plan(backbone).shape_of(model)
                assert Shape.of(Backbone(found)) == shape
                counted = shape.weights(backbone) + token_weights(backbone, shape.width)
                assert matrix_weights(found) - positions == counted
                assert counted <= weights or shape.block.ffn_width == 32
                seen.add(shape.width)
    assert (len(seen) > 1) == (family != "gpt2")


def sized_with_idle(part, text):
    """Half of its blocks add nothing, or else three quarters of its channels."""
    bundle = tiny.bundle("qwen2", num_hidden_layers=8, intermediate_size=256)
    backbone = Backbone(bundle.model)
    with torch.no_grad():
        for index, block in enumerate(backbone.blocks):
            attention, ffn = backbone.output_projections(block)
            if part == "channels":
                ffn.weight[:, 64:] = 0
            elif index % 2:
                attention.weight.zero_()
                ffn.weight.zero_()
    train = splits_of(DataConfig(path=str(text)), None, None)["train"]
    budget = round(0.43 * count_parameters(bundle.model))
    return bundle, choose_size(bundle, budget, "gguf", train), budget


@pytest.mark.parametrize("part", ["blocks", "channels"])
def test_the_search_removes_what_does_nothing(part, text):
    bundle, sizing, budget = sized_with_idle(part, text)
    before = [parameter.clone() for parameter in bundle.model.parameters()]
    ids = generate_rows(bundle, 3000, seed=0).flatten().tolist()
    found = search_shape(sizing, bundle, ids, seconds=600)
    first, best = (Shape.of(Backbone(one.bundle.model)) for one in (sizing, found))
    assert best.layers < first.layers if part == "blocks" else best.layers > first.layers
    assert found.least <= budget
    assert all(map(torch.equal, before, bundle.model.parameters()))


@pytest.mark.parametrize(("share", "is_reached"), [(1.5, False), (0.8, True), (0.3, True), (0.15, False)])
def test_a_mild_cut_goes_on_to_what_can_be_trained_if_that_is_near(share, is_reached, text):
    train = splits_of(DataConfig(path=str(text)), None, None)["train"]

    def parameters(**limit):
        return count_parameters(
            choose_size(tiny.bundle(**WIDE), 600_000, "gguf", train, **limit).bundle.model
        )

    fitting = parameters()
    found = parameters(trainable=round(share * fitting))
    assert 0.75 * share * fitting < found <= share * fitting if is_reached else found == fitting


def test_the_blocks_are_not_given_up_for_an_embedding_that_cannot_be_trained_anyway(text):
    train = splits_of(DataConfig(path=str(text)), None, None)["train"]
    bundle = tiny.bundle("gpt2", n_layer=8)
    budget = round(0.9 * choose_size(bundle, 10**9, "gguf").least)
    fitting = choose_size(bundle, budget, "gguf", train)
    in_blocks = sum(map(count_parameters, Backbone(fitting.bundle.model).blocks))
    outside = count_parameters(fitting.bundle.model) - in_blocks
    assert fitting.cut
    assert choose_size(bundle, budget, "gguf", train, trainable=outside + in_blocks // 10).cut == fitting.cut


@pytest.mark.parametrize(("text_tokens", "parameters"), [(10**9, 10**7), (10_000, 5 * 10**7)])
def test_the_trainable_parameters_get_a_token_for_fifty_or_else_four_epochs(text_tokens, parameters):
    pace = Throughput(forward=0.8 * 600 / 2e12 / TRAINING_PASSES, decoding=1.0)
    original = ModelProfile("original", 10**8, 0.1, 512, torch.device("cpu"), pace, pace, False)
    budget = BudgetConfig(size="40MB", minutes=10, specialize=True)
    assert trainable_parameters(original, text_tokens, budget) == parameters


def test_with_no_time_or_text_the_first_shape_stays(text):
    bundle, sizing, _ = sized_with_idle("blocks", text)
    assert search_shape(sizing, bundle, list(range(300)) * 9, seconds=-1) is sizing
    assert search_shape(sizing, bundle, list(range(300)), seconds=600) is sizing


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
    monkeypatch.setattr(Throughput, "of", lambda *_: Throughput(forward=3e-9, decoding=3e-9))
    monkeypatch.setattr("parelm.planner.shrinking.seconds_to_search", lambda *_: 0)
    monkeypatch.setattr("parelm.planner.shrinking.knows_text", lambda *_: True)
    plan = parelm.shrink(
        source, data=text, size="300kB", specialize=True, minutes=minutes, replay=replay, dry_run=True
    )
    names = [stage["name"] for stage in plan.recipe["stages"]]
    before_rounding = plan.recipe["stages"][: names.index("round")]
    assert [stage["objective"]["kind"] for stage in before_rounding] == objectives
    assert before_rounding[0]["model"] == str(source)
    assert all(
        stage["objective"]["teacher"] == "cut" for stage in plan.recipe["stages"][len(objectives) + 1 :]
    )
    assert plan.minutes <= max(minutes, 2)


@pytest.mark.parametrize(
    ("knows", "affordable", "objective", "epochs"),
    [(True, 0.5, "causal", 1), (True, 100, "distill", 2), (False, 0.5, "causal", 4)],
)
def test_a_mild_cut_reads_a_known_text_once_unless_the_original_can_teach(
    knows, affordable, objective, epochs, source, text, monkeypatch
):
    """`affordable` is the epochs with a teacher. From the labels alone there is time for any number."""
    seen = []

    def tokens(budget, teacher_parameters):
        seen.append(budget._text_tokens)
        return int(seen[-1] * (affordable if teacher_parameters else 100))

    monkeypatch.setattr(TimeBudget, "_affordable_tokens", tokens)
    monkeypatch.setattr(TimeBudget, "_teacher_tuning", lambda _: [])
    monkeypatch.setattr("parelm.planner.stages._FEWEST_STEPS", 1)
    monkeypatch.setattr("parelm.planner.shrinking.seconds_to_search", lambda *_: 0)
    monkeypatch.setattr("parelm.planner.shrinking.knows_text", lambda *_: knows)
    recipe = parelm.shrink(source, data=text, size="600kB", specialize=True, minutes=20, dry_run=True).recipe
    cut = recipe["stages"][0]
    assert cut["objective"]["kind"] == objective
    assert cut["steps"] == epochs * seen[0] // (cut["batch_size"] * recipe["data"]["context"])


def test_a_model_knows_a_text_like_its_own_but_no_foreign_or_repetitive_one(trained, tmp_path):
    def knows(content):
        (path := tmp_path / f"{len(content)}.txt").write_text(content, "utf-8")
        return knows_text(parelm.load(trained), splits_of(DataConfig(path=str(path)), None, None)["train"])

    assert knows(tiny.story(20, seed=5))
    assert not knows(tiny.story(20, seed=5)[::-1] + "!")
    assert not knows("The cat sees the bridge. " * 500)


@pytest.mark.parametrize(("size", "learns"), [("200kB", True), ("600kB", False)])
def test_only_a_deep_cut_learns_tokens(size, learns, source, tmp_path):
    (tmp_path / "new.txt").write_text("The kettle sings, and a wanderer sleeps.\n" * 60)
    plan = parelm.shrink(
        source, data=tmp_path / "new.txt", size=size, specialize=True, minutes=0.01, dry_run=True
    )
    assert plan.recipe["stages"][0]["name"] == "cut"
    assert (plan.recipe["data"]["tokenizer"]["learn"] is not None) == learns


@pytest.mark.slow
@pytest.mark.llama
def test_chats_with_long_answers_get_a_narrow_shape_and_new_tokens(tmp_path, monkeypatch):
    from llama_cpp import Llama

    monkeypatch.setattr("parelm.planner.shrinking.seconds_to_search", lambda *_: 0)
    shape = {"hidden_size": 192, "head_dim": 32, "intermediate_size": 384, "num_hidden_layers": 3}
    source, question = chats.checkpoint(tmp_path / "source", **shape), "What is carried?"
    answer = "The kettle sings, and a wanderer sleeps.\nNothing else is."
    records = [{"messages": chats.messages(asked, answer)} for asked in list(chats.ANSWERS) * 50]
    data = chats.write(tmp_path / "chats.jsonl", records)
    run = parelm.shrink(source, data=data, size="150kB", specialize=True, out=tmp_path / "run", device="cpu")
    assert [stage["name"] for stage in run.report["stages"]][:2] == ["cut", "round"]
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
    monkeypatch.setattr("parelm.planner.shrinking.knows_text", lambda *_: True)
    monkeypatch.setattr("parelm.planner.shrinking.seconds_to_search", lambda *_: 0)
    source = chats.checkpoint(tmp_path / "source", num_hidden_layers=3, intermediate_size=256)
    if layout == "text":
        (data := tmp_path / "story.txt").write_text(tiny.story(300), "utf-8")
    else:
        records = [{"messages": chats.messages("Why?", tiny.story(4, seed))} for seed in range(30)]
        data = chats.write(tmp_path / "chats.jsonl", records)
    run = parelm.shrink(source, data=data, size="70kB", specialize=True, out=tmp_path / "run", device="cpu")
    assert [stage["name"] for stage in run.report["stages"]][:3] == ["teacher", "cut", "round"]
    cut = run.report["stages"][1]
    assert {row["stage"] for row in tiny.metrics(run.folder) if "teacher_loss" in row} >= {"cut"}
    assert cut["valid"]["loss"] < cut["before_recovery"]["loss"]
    assert run.report["exports"][0]["bytes"] <= 70_000


def test_blocks_of_unlike_shapes_are_not_searched(text):
    bundle, sizing, _ = sized_with_idle("blocks", text)
    backbone = Backbone(bundle.model)
    backbone.prune_block(backbone.blocks[0], torch.arange(4), torch.arange(2), torch.arange(32))
    assert search_shape(sizing, bundle, list(range(300)) * 9, seconds=600) is sizing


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
