"""What `shrink` may be asked for in place of a size and data, and what it leaves."""

import json
import math
import subprocess
from pathlib import Path

import gguf
import pytest
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.models.io.loading import load_lazily
from parelm.planner import max_loss
from parelm.planner.file_size import Sizes, fast_choices
from parelm.planner.max_loss import smallest_size
from parelm.report.gains import loss_between
from parelm.report.summary import last_scored

from support import chats, families, tiny

QUICK = {"minutes": 0.01, "device": "cpu"}


@pytest.fixture(scope="module")
def original(text, tmp_path_factory):
    recipe = tiny.recipe(model=tiny.MODEL | {"width": 64, "ffn_width": 128}, steps=60)
    return parelm.train(recipe, data=text, out=tmp_path_factory.mktemp("original"))


def printed(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--minutes", "0.01"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.llama
def test_a_model_alone_is_enough_and_leaves_a_folder_to_ship(tmp_path, monkeypatch):
    source = chats.checkpoint(tmp_path / "Tiny-Chat", max_position_embeddings=256)
    monkeypatch.chdir(tmp_path)
    lines, run = printed("shrink", source).splitlines(), tmp_path / "runs/Tiny-Chat"
    leads = [line for line in lines if not line.startswith(" ")][:4]
    assert [line.partition(":")[0] for line in leads] == ["Quality", "Size", "Speed", "Verdict"]
    assert run.joinpath("dist/README.md").read_text("utf-8").count("in llama.cpp too") == 1
    assert "--private" not in lines[-1]
    assert "ollama create tiny-chat -f runs/Tiny-Chat/dist/Modelfile" in lines[-3]
    assert (run / "dist/model.gguf").samefile(run / "model.gguf")
    assert (run / "model/model.safetensors").samefile(run / "stages/quantize/model.safetensors")
    assert leads[1] in (run / "dist/README.md").read_text("utf-8")
    assert str(tmp_path) not in (run / "dist/README.md").read_text("utf-8")
    assert "<|im_start|>user" in (run / "written.jsonl").read_text("utf-8")
    matrices = [tensor for tensor in gguf.GGUFReader(run / "model.gguf").tensors if len(tensor.shape) > 1]
    assert 4.5 <= 8 * sum(one.n_bytes for one in matrices) / sum(one.n_elements for one in matrices) <= 4.6
    (run / "report.json").unlink()
    assert printed("shrink", source).splitlines()[0] == lines[0]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "weights"), [("llama", "model.onnx"), ("gpt2", "model.onnx_data")])
@pytest.mark.parametrize("in_node", [False, pytest.param(True, marks=pytest.mark.node)])
def test_a_causal_onnx_folder_runs_under_the_hubs_names(
    family, weights, in_node, text, tmp_path, monkeypatch
):
    if weights == "model.onnx_data":
        monkeypatch.setattr("parelm.exporters.onnx.writer._MOST_IN_GRAPH", 0)
    source, _ = families.checkpoint(tmp_path / "source", family)
    recipe = tiny.recipe(model=str(source), steps=0, methods=[{"kind": "gptq", "tokens": 64}]) | {
        "export": ["onnx"]
    }
    run = parelm.train(recipe, data=text, out=tmp_path / "run").folder
    assert (run / "dist/onnx/model.onnx_data").samefile(run / weights)
    wanted = parelm.generate(run / "model.onnx", "The cat", temperature=0, max_tokens=8)
    if in_node:
        command = [
            "node",
            Path(__file__).parents[1] / "node/run.js",
            run / "dist",
            "text-generation",
            '"The cat"',
        ]
        ids = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        assert tiny.tokenizer().decode(ids) == f"The cat{wanted}"
    else:
        assert parelm.generate(run / "dist/onnx/model.onnx", "The cat", temperature=0, max_tokens=8) == wanted


def test_a_large_models_weights_lie_beside_its_graph_and_count_toward_its_size(text, tmp_path, monkeypatch):
    monkeypatch.setattr("parelm.exporters.onnx.writer._MOST_IN_GRAPH", 0)
    monkeypatch.setattr("parelm.runner.finalize._STREAMING_ROOM", 0)
    source, _ = families.checkpoint(tmp_path / "source")
    run = parelm.shrink(source, data=text, format="onnx", size="220kB", out=tmp_path / "run", **QUICK)
    files = {file.name: file.stat().st_size for file in run.folder.glob("*onnx*")}
    assert files.keys() == {"model.onnx", "model.onnx_data"}
    assert sum(files.values()) == run.report["exports"][0]["bytes"] <= 220_000
    assert run.report["overall"]["runtime"] == "ONNX Runtime"
    (tmp_path / "other.onnx_data").touch()
    with pytest.raises(UserError, match=r"other\.onnx_data already exists"):
        parelm.export(source, tmp_path / "other.onnx", format="onnx")


def test_a_dry_run_prints_the_plan_and_writes_nothing(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "first generates" in printed("shrink", original.folder, "--dry-run")
    plan = json.loads(
        printed("shrink", original.folder, "--size", "Q4_K_M", "--prefer", "speed", "--dry-run", "--json")
    )
    assert plan["recipe"]["stages"][0]["methods"][0]["choices"] == fast_choices()
    assert (
        plan["size"]
        == plan["recipe"]["budget"]["size"]
        > parelm.shrink(original, size="q4_0", dry_run=True).size
    )
    assert parelm.shrink(original, max_loss="2%", size=plan["size"] - 999, dry_run=True).size < plan["size"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "keeps"), [({}, False), ({"keep_finished": True}, True), ({"every": 1}, True)]
)
def test_a_finished_run_drops_its_checkpoints_unless_it_is_to_keep_them(settings, keeps, text, tmp_path):
    parelm.train(tiny.recipe(steps=2) | {"checkpoint": settings}, data=text, out=tmp_path)
    assert (tmp_path / "checkpoints").exists() == keeps


@pytest.mark.slow
def test_the_file_keeps_to_the_loss_and_the_run_resumes(original, text, tmp_path):
    run = parelm.shrink(original, data=text, max_loss="3%", out=tmp_path, **QUICK)
    before, after = (parelm.evaluate(model, text, max_tokens=3000).perplexity for model in (original, run))
    assert after / before < 1.03
    assert run.report["exports"][0]["bytes"] < parelm.shrink(original, size="q8_0", dry_run=True).size
    assert not (tmp_path / "trials").exists()
    assert parelm.shrink(original, data=text, max_loss=0.03, out=tmp_path, **QUICK).report == run.report
    with pytest.raises(UserError, match=r"--max-loss was 0\.03 and is now 0\.02"):
        parelm.shrink(original, data=text, max_loss="2%", out=tmp_path, **QUICK)


def test_a_size_that_needs_pruning_is_checked_by_trials(original, text):
    size = int(0.95 * Sizes.of(load_lazily(original.folder), "gguf").least)
    stages = parelm.shrink(original, data=text, max_loss="50%", size=size, dry_run=True).recipe["stages"]
    assert [stage["name"] for stage in stages] == ["prune", "quantize"]
    assert stages[-1]["methods"][0]["divergence"] is None


SIZES = Sizes(least=300, overhead=50, weights=1000)


@pytest.mark.parametrize("limit", [0.003, 0.02, 0.1, 0.5])
@pytest.mark.parametrize("slope", [1.0, 1.4])
def test_the_search_ends_near_the_smallest_size_that_keeps_to_the_limit(limit, slope):
    def loss(size):
        return 0.06 * math.exp(-slope * (SIZES.bits(size) - 4.5))

    tried = []
    found = smallest_size(lambda size: tried.append(size) or loss(size), SIZES, limit, None)
    assert found in tried
    assert loss(found) <= limit < loss(found * 0.93)
    assert len(tried) <= 4


def test_the_search_says_which_cannot_hold_and_what_can():
    with pytest.raises(
        UserError, match=r"cannot both hold. A file of 600 B loses up to 9.00%, and .* takes [789]\d\d B"
    ):
        smallest_size(lambda size: 0.09 if size < 700 else 0.018, SIZES, 0.02, 600)
    with pytest.raises(UserError, match=r"Even at 1.11 kB the loss is up to 5.00%"):
        smallest_size(lambda _: 0.05, SIZES, 0.02, None)
    assert (
        smallest_size(lambda size: 0.001 if size > 150 else math.inf, Sizes(612, 50, 1000), 0.02, None) < 300
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "q4_k_x"}, "none of llama.cpp's sizes"),
        ({"max_loss": "2"}, "Write one such as 2%"),
        ({"max_loss": "-1%"}, "greater than 0"),
        ({"specialize": True}, "Give --data"),
        ({"text_field": "body"}, "Give --data"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_anything_is_written(options, message, original, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.shrink(original, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_file_that_loses_too_much_is_made_again_with_more_bits(
    original, text, short_text, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(max_loss, "_ESTIMATE_MARGIN", 0.2)
    caplog.set_level("INFO", "parelm")
    run = parelm.shrink(original, data=text, test=short_text, max_loss="0.3%", out=tmp_path, **QUICK)
    assert caplog.text.count("and 0.3% is allowed") > 1
    assert caplog.text.count("on the test data") == 1
    assert loss_between(run.report["originals"][0], last_scored(run.report))[0] < 0.003


def test_a_size_that_cannot_keep_to_the_loss_is_refused_and_leaves_the_folder_free(original, text, tmp_path):
    size = parelm.shrink(original, dry_run=True).size
    with pytest.raises(UserError, match="cannot both hold"):
        parelm.shrink(original, data=text, max_loss="0.1%", size=size, out=tmp_path, **QUICK)
    assert not list(tmp_path.glob("model*"))
    assert parelm.shrink(original, data=text, size=size, out=tmp_path, **QUICK).report["exports"]


def test_a_plan_of_an_earlier_release_resumes_under_the_command_that_made_it(original, text, tmp_path):
    recipe = parelm.shrink(original, data=text, size="1MB", quick=True, dry_run=True).recipe
    recipe["stages"][0] |= {"name": "round", "keep_context": False}
    recipe["budget"] |= {"minutes": 25.0, "quick": False, "estimate": {"size": 1, "minutes": 1, "memory": 1}}
    del recipe["report"]["each_stage"]
    report = parelm.train(recipe, out=tmp_path).report
    assert parelm.shrink(original, data=text, size="1MB", out=tmp_path).report == report
    with pytest.raises(UserError, match=r"--minutes was 25\.0 and is now 3"):
        parelm.shrink(original, data=text, size="1MB", minutes=3, out=tmp_path)
