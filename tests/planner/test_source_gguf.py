"""`--source-gguf`, on a family with no file. The source is our own F16 file, rearranged as converters do."""

import re
import shutil

import pytest
import torch
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import RunError, UserError
from parelm.exporters.gguf import source as source_module
from parelm.models.io.loading import load_lazily
from parelm.models.io.weight_store import reads_on_demand

from support import chats, families, gguf_files, tiny, unlisted

SIZE = 85_000


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tokenizer = tiny.tokenizer()
    network = families.network("llama", tokenizer, num_hidden_layers=2).bfloat16()
    return families.saved(tmp_path_factory.mktemp("llama"), network, tokenizer)


@pytest.fixture(scope="module")
def source(llama, tmp_path_factory):
    parelm.export(llama, path := tmp_path_factory.mktemp("source") / "source.gguf")
    return path


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return unlisted.disguised(shutil.copytree(llama, tmp_path_factory.mktemp("unlisted") / "model"))


@pytest.fixture
def shrink(model, source, text, tmp_path):
    def run(file=source, model=model, **options):
        usual = {"data": text, "size": SIZE, "quick": True, "device": "cpu", "out": tmp_path / "run"}
        return parelm.shrink(model, source_gguf=file, **usual | options)

    return run


@pytest.fixture
def without_llama_cpp(monkeypatch):
    """For a source in a layout that llama.cpp has no graph for."""
    for module in ("runtimes.llamacpp", "exporters.registry"):
        monkeypatch.setattr(f"parelm.{module}.llama_cpp_installed", lambda: False)


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def assert_is_the_source_quantized(file, source, size=SIZE):
    assert 0.95 * size < file.stat().st_size <= size
    assert gguf_files.metadata(file) == gguf_files.metadata(source)
    found, wanted, types = gguf_files.values(file), gguf_files.values(source), gguf_files.types(file)
    assert list(found) == list(wanted)
    for name, values in wanted.items():
        if values.ndim == 1:
            assert torch.equal(found[name], values)
        else:  # The head has lost its mean row, and rows in the wrong places would be off by 1.4.
            assert types[name].startswith(("Q", "IQ"))
            assert distance(found[name], values) < 0.25, name


def test_the_command_writes_the_source_again_with_its_matrices_quantized(model, source, text, tmp_path):
    flags = ["--source-gguf", source, "--data", text, "--size", SIZE, "--quick", "--out", tmp_path]
    result = CliRunner().invoke(app, list(map(str, ["shrink", model, *flags])), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert_is_the_source_quantized(tmp_path / "dist/model.gguf", source)
    assert "num_ctx 128" in (tmp_path / "dist/Modelfile").read_text()


@pytest.mark.llama
def test_llama_cpp_runs_the_quantized_model_and_a_listed_family_works_too(shrink, llama):
    run, ids = shrink(model=llama), families.probe()
    found = families.llama_cpp_log_probs(run.folder / "model.gguf", ids)
    near, far = (
        families.errors(found, families.our_log_probs(parelm.load(one).model, ids)).mean()
        for one in (run, llama)
    )
    assert near < 0.5 * far
    assert run.report["exports"][0]["agreement"]["logit_error"] < 0.15


def test_a_family_with_no_file_is_read_on_demand(model, shrink):
    assert reads_on_demand(load_lazily(model).model)
    assert reads_on_demand(load_lazily(shrink().folder).model)


@pytest.mark.usefixtures("without_llama_cpp")
def test_joined_repeated_padded_and_foreign_matrices_keep_to_the_size(shrink, source, tmp_path, caplog):
    def rearranged(tensors):
        for layer in range(2):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.weight"] = torch.cat(parts)
        tensors["blk.2.nextn.embed_tokens.weight"] = tensors["token_embd.weight"]
        tensors["token_embd.weight"] = torch.nn.functional.pad(tensors["token_embd.weight"], (0, 0, 0, 64))
        return tensors | {"blk.2.nextn.eh_proj.weight": torch.randn(64, 128).half()}

    given = gguf_files.rewritten(source, tmp_path / "given.gguf", rearranged)
    assert_is_the_source_quantized(shrink(given, size=115_000).folder / "model.gguf", given, 115_000)
    assert re.search(r"1 of the 14 matrices .*eh_proj.* rounded without calibration", caplog.text)
    assert "written but not run" in caplog.text


@pytest.mark.usefixtures("without_llama_cpp")
def test_what_llama_cpp_keeps_in_floats_stays_as_it_is(shrink, source, tmp_path):
    def with_floats(tensors):
        router = {"blk.0.ffn_gate_inp.weight": torch.randn(4, 64).half()}
        return tensors | router | {"blk.0.attn_k.weight": tensors["blk.0.attn_k.weight"].float()}

    given = gguf_files.rewritten(source, tmp_path / "given.gguf", with_floats)
    found, wanted = map(gguf_files.values, (shrink(given, size=95_000).folder / "model.gguf", given))
    for name in ("blk.0.ffn_gate_inp.weight", "blk.0.attn_k.weight"):
        assert torch.equal(found[name], wanted[name])


@pytest.mark.slow
def test_a_split_source_gives_the_same_file_and_its_recipe_does_too(shrink, source, tmp_path):
    whole = shrink(gguf_files.rewritten(source, tmp_path / "whole.gguf"))
    split = shrink(gguf_files.rewritten(source, tmp_path / "a.gguf", split_max_tensors=8), out=tmp_path / "b")
    again = parelm.train(split.folder / "recipe.yaml", out=tmp_path / "again")
    assert len({(run.folder / "model.gguf").read_bytes() for run in (whole, split, again)}) == 1
    with pytest.raises(UserError, match="only applies gptq"):
        parelm.train(split.folder / "recipe.yaml", {"steps": 2}, out=tmp_path / "trained")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"data": None}, {"max_loss": "5%", "size": None}, {"prefer": "speed"}])
def test_the_other_flags_work_with_a_source(options, shrink):
    run = shrink(**options)
    assert (run.folder / "model.gguf").stat().st_size <= run.report["budget"]["size"]
    assert run.report["verdict"]["loss"] < 0.05


def test_a_run_resumes_only_with_the_same_source(shrink, source, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    given = gguf_files.rewritten(source, tmp_path / "given.gguf")
    with monkeypatch.context() as patch:
        patch.setattr("parelm.runner.run.finish_run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            shrink(given)
    with pytest.raises(UserError, match=r"--source-gguf was .*given.gguf and is now not given"):
        shrink(None)
    stored = given.read_bytes()
    given.write_bytes(stored + bytes(32))
    with pytest.raises(UserError, match=r"The file '.*given.gguf'"):
        shrink(given)
    given.write_bytes(stored)
    assert_is_the_source_quantized(shrink(given).folder / "model.gguf", given)


def test_rows_in_the_wrong_places_fail_the_export(shrink, tmp_path, monkeypatch):
    gathered = source_module._gathered
    monkeypatch.setattr(source_module, "_gathered", lambda *given: gathered(*given)[::-1])
    with pytest.raises(RunError, match="decodes to other values"):
        shrink()
    assert not (tmp_path / "run/model.gguf").exists()


@pytest.mark.llama
def test_a_source_that_predicts_unlike_the_model_is_named(shrink, source, tmp_path, caplog):
    def with_other_gains(tensors):
        return tensors | {"output_norm.weight": 1.3 * tensors["output_norm.weight"]}

    shrink(gguf_files.rewritten(source, tmp_path / "given.gguf", with_other_gains))
    assert "given.gguf itself predicts unlike the model" in caplog.text


def test_a_source_of_the_wrong_kind_is_refused_before_any_work(shrink, llama, source, text, tmp_path):
    def changed(name, change):
        return gguf_files.rewritten(
            source, tmp_path / name, lambda old: {key: change(old[key]) for key in old}
        )

    parelm.export(llama, tmp_path / "q8.gguf", weights="q8_0")
    refusals = {
        tmp_path / "missing.gguf": "No file at",
        text: "not a whole GGUF file",
        tmp_path / "q8.gguf": "already quantized",
        changed("f32.gguf", torch.Tensor.float): "no 16-bit matrices",
        changed("tuned.gguf", lambda values: values + 0.001): "16 of the 16 matrices .* another model",
    }
    for file, message in refusals.items():
        with pytest.raises(UserError, match=message):
            shrink(file)
    assert not (tmp_path / "run").exists()


def test_what_would_change_more_than_the_matrices_is_refused(shrink, tmp_path):
    chats.write(tmp_path / "chats.jsonl", chats.records(40))
    refusals = {
        "or --specialize out": {"specialize": True},
        "or --format onnx out": {"format": "onnx"},
        "smallest reachable size.*cannot be pruned": {"size": 40_000},
        "keeps its own vocabulary and chat template": {"data": tmp_path / "chats.jsonl", "layout": "chats"},
        "is for causal models": {"model": families.checkpoint(tmp_path / "bert", "bert")[0]},
    }
    for message, options in refusals.items():
        with pytest.raises(UserError, match=message):
            shrink(**options)


def test_a_source_without_the_models_adapter_is_refused(shrink, llama, text, tmp_path):
    settings = {"methods": [{"kind": "lora", "targets": ["*.q_proj"]}], "data.context": 16, "batch_size": 2}
    settings |= {"report.speed": False, "report.max_tokens": 64, "optimizer.lr": 0.01, "export": "peft"}
    tuned = parelm.train("lm", settings, model=llama, data=text, steps=3, out=tmp_path / "tuned")
    with pytest.raises(UserError, match=r"2 of the 16 matrices .* lacks the adapter.*--format hf"):
        shrink(model=tuned.folder / "peft")


def test_the_refusal_of_an_unknown_family_gives_the_two_commands(shrink, model, tmp_path):
    commands = (
        f"\n  python convert_hf_to_gguf.py {model} --outfile source.gguf"
        f"\n  parelm shrink {model} --source-gguf source.gguf"
    )
    with pytest.raises(UserError, match=re.escape(commands)):
        shrink(None)
    with pytest.raises(UserError, match=re.escape(commands)):
        parelm.export(model, tmp_path / "a.gguf")


@pytest.mark.parametrize("is_tuned", [True, False])
def test_the_file_of_a_fine_tunes_base_is_refused_and_a_scaled_matrix_is_not(
    is_tuned, shrink, source, tmp_path
):
    def changed(tensors):
        values = tensors[name := "blk.1.attn_v.weight"].float()
        values = values + 0.02 * values.std() * torch.randn_like(values) if is_tuned else 1.7 * values
        return tensors | {name: values.half()}

    given = gguf_files.rewritten(source, tmp_path / "given.gguf", changed)
    if is_tuned:
        with pytest.raises(UserError, match="weight differs as it would after fine-tuning"):
            shrink(given, dry_run=True)
    else:
        assert shrink(given, dry_run=True).size <= SIZE
