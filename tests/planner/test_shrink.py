"""`shrink` meets its budget."""

import re
from dataclasses import asdict

import pytest
import yaml

import parelm
from parelm.core.errors import RunError, UserError
from parelm.core.units import parse_bytes
from parelm.data.stores.examples import open_store
from parelm.evaluation.perplexity import score
from parelm.exporters.gguf.writer import write_gguf
from parelm.exporters.onnx.writer import write_onnx
from parelm.models.io import loading
from parelm.models.weights import count_parameters
from parelm.planner import measure
from parelm.planner.decoders import choose_size
from parelm.planner.file_size import CHOICES, overhead_bytes
from parelm.planner.shapes import pruning_plans
from parelm.recipes.loading import load_recipe
from parelm.runtimes.opening import open_runtime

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
        methods = [method | {"tokens": 400} for method in (sizing.pruning.method(), quantization)]
        training.compress(bundle.model, *methods[not sizing.pruning :], steps=0)
        (write_gguf if file_format == "gguf" else write_onnx)(bundle, tmp_path / "file")
        assert 0.9 * budget < (tmp_path / "file").stat().st_size <= budget


@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_each_shape_of_the_ladder_has_fewer_parameters(family):
    model = tiny.model(family, **{"layers": 7, "ffn_width": 300} if family == "own" else {})
    sizes = [count_parameters(plan.shape_of(model)) for plan in pruning_plans(model)]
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
    assert recipe.stage_names == ["prune", "quantize"]
    assert all(stage.steps == 0 or stage.objective.weight == 1 for stage in recipe.stages)
    assert exported["valid"]["loss"] < 1.05 * run.report["originals"][0]["valid"]["loss"]
    assert parelm.load(run).tokenizer.tokens == parelm.load(original).tokenizer.tokens
    again = parelm.train(run.folder / "recipe.yaml", {"report.speed": False}, out=tmp_path / "again", steps=2)
    assert again.report["exports"][0]["bytes"] <= recipe.budget.size

    tight = {"report.speed": False, "budget.size": 1000, "export": ["onnx", "gguf"]}
    with pytest.raises(RunError, match="the limit is 1,000"):
        parelm.train(run.folder / "recipe.yaml", tight, out=tmp_path / "again", steps=2)


@pytest.mark.slow
def test_specializing_learns_the_text_and_still_round_trips_any_other(original, tmp_path):
    (tmp_path / "new.txt").write_text("The cat sings. A miller sleeps. " * 300)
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
    monkeypatch.setattr("parelm.planner.recipe.schedule", interrupt)
    with pytest.raises(UserError, match="--size was 130000 and is now 120000"):
        shrink(original, short_text, tmp_path, "120kB", minutes=0.01)
    assert shrink(original, short_text, tmp_path, 130_000, minutes=0.01).report["budget"] == planned["budget"]


def test_a_model_that_fits_in_two_bits_is_not_pruned(short_text, tmp_path):
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 1}
    source, network = families.checkpoint(tmp_path / "source", **shape)
    size = int(count_parameters(network) * 2.8 / 8)
    run = shrink(source, short_text, tmp_path / "run", size, minutes=0.001)
    assert [stage["name"] for stage in run.report["stages"]] == ["quantize"]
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


def test_without_minutes_nothing_is_timed_and_the_file_is_the_same(original, text, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_kept_timing", interrupt)
    first, second = (parelm.shrink(original, data=text, quick=True, out=tmp_path / name) for name in "ab")
    assert (first.folder / "model.gguf").read_bytes() == (second.folder / "model.gguf").read_bytes()
    with pytest.raises(UserError, match="--quick was given and is now not given"):
        parelm.shrink(original, data=text, out=first.folder)


def test_a_run_makes_the_plan_that_its_dry_run_showed(original, short_text, tmp_path, monkeypatch):
    timings = iter([1e-9, 1e-11])
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(measure, "time_a_step", lambda _: next(timings))
    monkeypatch.setattr("parelm.runner.run.train_stages", interrupt)
    plan = shrink(original, short_text, None, "60kB", specialize=True, dry_run=True)
    with pytest.raises(KeyboardInterrupt):
        shrink(original, short_text, tmp_path / "run", "60kB", specialize=True)
    assert load_recipe(tmp_path / "run/recipe.yaml").model_dump(mode="json") == plan.recipe
    (kept,) = (tmp_path / "cache").iterdir()
    kept.write_text("{")
    assert shrink(original, short_text, None, "60kB", specialize=True, dry_run=True).recipe != plan.recipe


@pytest.mark.llama
def test_the_original_is_opened_once_and_only_it_and_the_file_are_scored(text, tmp_path, monkeypatch):
    source, opened, real = families.checkpoint(tmp_path / "source")[0], [], loading.load_pretrained
    monkeypatch.setattr(loading, "load_pretrained", lambda *arguments: opened.append(1) or real(*arguments))
    run = parelm.shrink(source, data=text, quick=True, out=tmp_path / "run")
    (before,), (stage,), (file,) = (run.report[key] for key in ("originals", "stages", "exports"))
    assert len(opened) == 1
    assert (stage["scored_as"], stage["valid"]) == ("model.gguf", file["valid"])
    for model, row in ((source, before), (run.folder / "model.gguf", file)):
        scores, tokens = row["valid"], load_recipe(run.folder / "recipe.yaml").report.max_tokens
        wanted = score(
            open_runtime(model), open_store(run.folder / "data/valid"), scores["context"], None, tokens
        )
        assert scores == pytest.approx(asdict(wanted), rel=1e-3)
    assert file["divergence"]["tokens"] == file["valid"]["tokens"]
    assert not list(run.folder.glob(".original*"))


@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_sizing_an_onnx_file_changes_no_weight(family):
    bundle = tiny.bundle(family)
    before = {name: tensor.clone() for name, tensor in bundle.model.state_dict().items()}
    assert overhead_bytes(bundle, "onnx") > 0
    assert tiny.same_tensors(bundle.model.state_dict(), before)


def test_a_short_text_does_not_shorten_the_context(tmp_path):
    (tmp_path / "few.txt").write_text(tiny.story(20), "utf-8")
    run = shrink(
        tiny.bundle().save(tmp_path / "model"), tmp_path / "few.txt", tmp_path / "run", "1MB", specialize=True
    )
    assert run.report["stages"][0]["training"]["steps"] > 0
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
    (tmp_path / "new.txt").write_text("The kettle sings, and a wanderer sleeps.\n" * 200)
    run = shrink(source, tmp_path / "new.txt", tmp_path / "run", "200kB", specialize=True)
    model, tokenizer = parelm.load(run).model, parelm.load(run).tokenizer
    assert (model.width < 192, model.config.heads < 6) == (True, True)
    assert len(tokenizer.encode("The kettle sings, and a wanderer sleeps.\n")) == 9
    assert load_recipe(run.folder / "recipe.yaml").stages[0].precondition
    assert run.report["exports"][0]["bytes"] <= 200_000
    assert (
        run.report["exports"][0]["valid"]["bits_per_byte"]
        < 0.5 * run.report["originals"][0]["valid"]["bits_per_byte"]
    )
