"""`shrink` meets its budget."""

import re

import pytest
import torch
import yaml
from parelm.planner.shrinking import Request, plan
from parelm.planner.sizing import choose_size
from parelm.planner.throughput import Throughput

import parelm
from parelm.core.errors import RunError, UserError
from parelm.core.units import parse_bytes
from parelm.exporters.gguf.writer import write_gguf
from parelm.exporters.onnx.writer import write_onnx
from parelm.models.weights import count_parameters
from parelm.planner import stages
from parelm.planner.file_size import CHOICES
from parelm.planner.shapes import pruning_plans
from parelm.recipes.loading import load_recipe

from support import families, tiny, training

SHAPE = {"layers": 3, "width": 64, "ffn_width": 192}


@pytest.fixture(scope="module")
def original(text, tmp_path_factory):
    recipe = tiny.recipe(model=tiny.MODEL | SHAPE, steps=60)
    recipe["data"]["context"] = 32
    return parelm.train(recipe, data=text, out=tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def short_text(tmp_path_factory):
    """It lacks some of the original's words."""
    path = tmp_path_factory.mktemp("short") / "story.txt"
    path.write_text(tiny.story(150, seed=3).replace("Our teacher", "Nobody"), encoding="utf-8")
    return path


def shrink(model, text, out, size, **options):
    return parelm.shrink(model, data=text, size=size, out=out, **{"minutes": 1, "device": "cpu"} | options)


def interrupt(*_):
    raise KeyboardInterrupt


def smallest_size(model, text, out, **options):
    with pytest.raises(UserError, match="smallest reachable size") as refusal:
        shrink(model, text, out, 100, **options)
    assert not out.exists()
    return int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])


@pytest.mark.sweep
@pytest.mark.parametrize("file_format", ["gguf", "onnx"])
@pytest.mark.parametrize("family", ["own", "gpt2", "qwen2"])
def test_the_planned_size_is_the_files(family, file_format, tmp_path):
    for budget in (66_000, 78_000, 95_000):
        budget += 40_000 * (family == "gpt2")  # Its position embedding stays a float.
        settings = SHAPE if family == "own" else {}
        sizing = choose_size(tiny.bundle(family, **settings), budget, file_format)
        bundle = tiny.bundle(family, **settings)
        quantization = {"kind": "gptq", "size": budget - sizing.overhead, "choices": CHOICES[file_format]}
        methods = [method | {"tokens": 400} for method in (sizing.cut.method(), quantization)]
        training.compress(bundle.model, *methods[not sizing.cut :], steps=0)
        (write_gguf if file_format == "gguf" else write_onnx)(bundle, tmp_path / "file")
        assert 0.9 * budget < (tmp_path / "file").stat().st_size <= budget


@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_a_deeper_cut_always_has_fewer_parameters(family):
    model = tiny.model(family, **{"layers": 7, "ffn_width": 300} if family == "own" else {})
    sizes = [count_parameters(cut.shape_of(model)) for cut in pruning_plans(model)]
    assert sizes == sorted(set(sizes), reverse=True)
    assert (sizes[0], len(sizes)) == (count_parameters(model), 16 if family == "own" else 9)


def test_a_smaller_budget_never_keeps_more_parameters():
    budgets = range(40_000, 110_000, 7_000)
    sizes = [
        count_parameters(choose_size(tiny.bundle(**SHAPE), budget, "gguf").bundle.model) for budget in budgets
    ]
    assert sizes == sorted(sizes)
    assert len(set(sizes)) > 4


@pytest.mark.slow
@pytest.mark.parametrize("specialize", [False, True])
def test_the_smallest_size_that_is_named_can_be_reached_and_no_less(
    specialize, original, short_text, tmp_path
):
    least = smallest_size(original, short_text, tmp_path / "run", specialize=specialize)
    with pytest.raises(UserError, match="smallest reachable size"):
        shrink(original, short_text, tmp_path / "run", least - 1, specialize=specialize)
    run = shrink(original, short_text, tmp_path / "run", least, specialize=specialize, minutes=0.01)
    assert 0.97 * least < (run.folder / "model.gguf").stat().st_size <= least
    assert (parelm.load(run).tokenizer.vocab_size < 300) == specialize


@pytest.mark.slow
def test_a_faithful_run_learns_from_the_original_alone_and_its_recipe_runs_again(
    original, text, short_text, tmp_path
):
    run = shrink(original, short_text, tmp_path / "first", "12%", format="onnx")
    (exported,), recipe = run.report["exports"], load_recipe(run.folder / "recipe.yaml")
    assert exported["bytes"] <= 0.12 * (original.folder / "model/model.safetensors").stat().st_size
    assert recipe.stage_names == ["cut", "round", "recover"]
    assert all(stage.steps == 0 or stage.objective.weight == 1 for stage in recipe.stages)
    assert exported["valid"]["loss"] < 1.05 * run.report["originals"][0]["valid"]["loss"]
    assert parelm.load(run).tokenizer.tokens == parelm.load(original).tokenizer.tokens
    again = parelm.train(run.folder / "recipe.yaml", {"report.speed": False}, out=tmp_path / "again", steps=2)
    assert again.report["exports"][0]["bytes"] <= recipe.budget.size

    tight = {"report.speed": False, "budget.size": 1000, "export": ["onnx", "gguf"]}
    with pytest.raises(RunError, match=r"budget\.size is 1,000"):
        parelm.train(run.folder / "recipe.yaml", tight, out=tmp_path / "again", steps=2)


@pytest.mark.slow
def test_specializing_learns_the_text_and_still_round_trips_any_other(original, tmp_path):
    (tmp_path / "new.txt").write_text("The cat sings. A miller sleeps. " * 150)
    run = shrink(original, tmp_path / "new.txt", tmp_path / "run", "60kB", specialize=True)
    before, after = run.report["originals"][0], run.report["stages"][-1]
    assert after["valid"]["bits_per_byte"] < 0.7 * before["valid"]["bits_per_byte"]
    tokenizer = parelm.load(run).tokenizer
    assert tokenizer.vocab_size < parelm.load(original).tokenizer.vocab_size
    assert tokenizer.decode(tokenizer.encode("Zoë forgets 世界")) == "Zoë forgets 世界"


def test_the_same_command_resumes_its_plan_and_another_is_refused(
    original, short_text, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("parelm.runner.run.finish_run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            shrink(original, short_text, tmp_path, "130kB", minutes=0.01)
    planned = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    monkeypatch.setattr("parelm.planner.shrinking.plan", interrupt)
    with pytest.raises(UserError, match="another model, budget"):
        shrink(original, short_text, tmp_path, "120kB", minutes=0.01)
    assert shrink(original, short_text, tmp_path, 130_000, minutes=0.01).report["budget"] == planned["budget"]


@pytest.mark.slow
@pytest.mark.parametrize("idle_channels", [False, True])
def test_a_trial_chooses_between_two_bits_and_a_cut(idle_channels, text, tmp_path, caplog):
    """Random weights all matter, so that a cut loses most. Channels that do nothing can go for nothing."""
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 1024, "num_hidden_layers": 1}
    bundle = parelm.load(families.checkpoint(tmp_path / "source", **shape)[0])
    with torch.no_grad():
        for name, parameter in bundle.model.named_parameters():
            parameter *= 0.3 if parameter.ndim > 1 else 1
            if idle_channels and "down_proj" in name:
                parameter[:, 256:] *= 1e-3
    caplog.set_level("INFO", "parelm")
    size = int(count_parameters(bundle.model) * 3.1 / 8)
    recipe = plan(
        Request(
            model=str(bundle.save(tmp_path / "model")),
            data={"path": str(text)},
            size=size,
            specialize=False,
            minutes=30,
            format="gguf",
            seed=0,
            device="cpu",
        )
    )
    assert caplog.text.count("gives a KL divergence") == 2
    assert (recipe.stage_names[0] == "cut") == idle_channels


def test_with_no_time_for_a_trial_two_bits_fit_the_size_without_a_cut(short_text, tmp_path):
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 1}
    source, network = families.checkpoint(tmp_path / "source", **shape)
    size = int(count_parameters(network) * 2.8 / 8)
    run = shrink(source, short_text, tmp_path / "run", size, minutes=0.001)
    assert [stage["name"] for stage in run.report["stages"]] == ["round"]
    assert 0.97 * size < (run.folder / "model.gguf").stat().st_size <= size


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sru", "transformer_xl"])
def test_a_model_that_gguf_cannot_hold_is_quantized_to_onnx(family, tmp_path):
    (tmp_path / "few.txt").write_text(tiny.story(81), "utf-8")
    folder = tiny.bundle(family, width=32, cluster_widths=[32, 8, 4]).save(tmp_path / "model")
    run = shrink(folder, tmp_path / "few.txt", tmp_path / "run", "120kB", minutes=0.01)
    assert (run.folder / "model.onnx").stat().st_size <= 120_000
    assert {"q8_0", "float32"} <= {tensor["format"] for tensor in run.report["tensors"]}


def test_an_embedding_matrix_that_no_format_fits_is_still_trimmed(short_text, tmp_path, caplog):
    folder = tiny.bundle(width=48, ffn_width=192, layers=3).save(tmp_path / "model")
    run = shrink(folder, short_text, tmp_path / "run", "75kB", specialize=True, minutes=0.01)
    assert run.report["exports"][0]["bytes"] <= 75_000
    assert set(parelm.load(folder).tokenizer.tokens) - set(parelm.load(run).tokenizer.tokens)
    assert "No time is left to train" in caplog.text


def test_more_minutes_buy_more_tokens_and_the_model_writes_what_the_text_lacks(text, tmp_path, monkeypatch):
    source = tiny.bundle(**SHAPE).save(tmp_path / "model")
    monkeypatch.setattr(Throughput, "of", lambda *_: Throughput(forward=3e-8, decoding=3e-8))

    def planned(minutes):
        settings = {"size": "1MB", "specialize": False, "format": None, "seed": 0, "device": "cpu"}
        recipe = plan(Request(model=str(source), data={"path": str(text)}, minutes=minutes, **settings))
        return recipe.stages[0].methods[0]

    short, long, longest = map(planned, (0.1, 5, 500))
    assert (short.tokens, short.written_tokens) == (2048, 0)
    assert 2048 < long.tokens + long.written_tokens < longest.tokens + longest.written_tokens <= 100 * 192
    assert longest.written_tokens > longest.tokens == long.tokens


@pytest.mark.parametrize(
    ("memory", "reason"), [(10**10, "would not help"), (3 * 10**7, "would not fit in memory")]
)
def test_a_plan_takes_its_minutes_or_says_why_not(memory, reason, text, tmp_path, monkeypatch, caplog):
    source = tiny.bundle(**SHAPE).save(tmp_path / "model")
    monkeypatch.setattr(Throughput, "of", lambda *_: Throughput(forward=3e-8, decoding=3e-8))
    monkeypatch.setattr(stages, "memory_bytes", lambda _: memory)
    monkeypatch.setattr(stages.TimeBudget, "_recovery_is_worthwhile", lambda _: False)
    caplog.set_level("INFO", "parelm")

    def planned_minutes(minutes):
        settings = {"size": "1MB", "specialize": False, "format": None, "seed": 0, "device": "cpu"}
        request = Request(model=str(source), data={"path": str(text)}, minutes=minutes, **settings)
        return plan(request).budget.estimate.minutes

    assert planned_minutes(4) == pytest.approx(4, rel=0.1)
    assert "early" not in caplog.text
    assert planned_minutes(500) < 450
    assert f"More tokens {reason}, so the run will end about" in caplog.text


def test_a_short_text_does_not_shorten_the_context(tmp_path):
    (tmp_path / "few.txt").write_text(tiny.story(20), "utf-8")
    run = shrink(tiny.bundle().save(tmp_path / "model"), tmp_path / "few.txt", tmp_path / "run", "1MB")
    assert run.report["stages"][-1]["training"]["steps"] > 0
    assert parelm.load(run).context == 128


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "80 furlongs"}, "is no size"),
        ({"size": "much%"}, "is no size"),
        ({"size": "0MB"}, "greater than 0"),
        ({"size": "1MB", "minutes": 0}, "minutes"),
        ({"size": "1MB", "format": "hf"}, "'gguf' or 'onnx'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, original, text, tmp_path):
    with pytest.raises(UserError, match=message):
        shrink(original, text, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_sizes_are_read_as_people_write_them():
    sizes = ["80MB", "80 mb", "80M", "0.08 GB", "80000kB", "80000000"]
    assert {parse_bytes(size) for size in sizes} == {80_000_000}
    assert parse_bytes("80 MiB") == 80 << 20


@pytest.mark.slow
def test_a_small_specialist_is_narrower_has_tokens_of_its_own_and_fits(tmp_path):
    source = tiny.bundle(layers=4, width=192, heads=6, kv_heads=3, ffn_width=512).save(tmp_path / "model")
    (tmp_path / "new.txt").write_text("The kettle sings, and a wanderer sleeps.\n" * 60)
    run = shrink(source, tmp_path / "new.txt", tmp_path / "run", "200kB", specialize=True, minutes=0.3)
    model, tokenizer = parelm.load(run).model, parelm.load(run).tokenizer
    assert (model.width < 192, model.config.heads < 6) == (True, True)
    assert len(tokenizer.encode("The kettle sings, and a wanderer sleeps.\n")) == 9
    assert load_recipe(run.folder / "recipe.yaml").stages[0].precondition
    assert run.report["exports"][0]["bytes"] <= 200_000
    assert (
        run.report["exports"][0]["valid"]["bits_per_byte"]
        < 0.5 * run.report["originals"][0]["valid"]["bits_per_byte"]
    )
