"""A stage that only quantizes holds one block at a time, and resumes at the block where it stopped."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch

import parelm
from parelm.compression.calibration import base, block_checkpoints
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.compression.quantization import gptq, sensitivity
from parelm.core import progress
from parelm.core.errors import UserError
from parelm.core.lazy_tensor import is_lazy
from parelm.models.io.loading import load_bundle
from parelm.models.record import record_of
from parelm.runner import memory

from support import examples, families, tiny, training
from support.killing import interrupted


def recipe(source, **settings):
    method = {"kind": "gptq", "size": "1MB", "choices": ["q4_0"], "tokens": 64} | settings
    return tiny.recipe(model=str(source), steps=0, methods=[method])


def stored(folder):
    return (folder / "stages/base/model.safetensors").read_bytes()


@pytest.fixture(autouse=True)
def _saving_every_block(monkeypatch):
    monkeypatch.setattr(block_checkpoints, "_SECONDS_BETWEEN_SAVES", 0)


@pytest.fixture
def quantized(monkeypatch):
    """The weights, as they are quantized."""
    real, seen = gptq._quantize, []

    def quantize(statistics, *others):
        seen.append(statistics.weight)
        return real(statistics, *others)

    monkeypatch.setattr(gptq, "_quantize", quantize)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("model_type", families.DECODERS)
def test_any_family_resumes_to_the_same_bytes(model_type, short_text, tmp_path, quantized):
    source, _ = families.checkpoint(tmp_path / "source", model_type)
    training.stages_only(recipe(source), data=short_text, out=tmp_path / "unbroken")
    names = [weight.name for weight in quantized]
    interrupted(3, recipe(source), data=short_text, out=tmp_path / "broken")
    quantized.clear()
    training.stages_only(recipe(source), data=short_text, out=tmp_path / "broken")
    later = [name for name in names[:-1] if ".2." in name or ".3." in name]
    assert [weight.name for weight in quantized] == [*later, names[-1]]  # The head comes last.
    assert stored(tmp_path / "broken") == stored(tmp_path / "unbroken")
    assert not list(tmp_path.glob("broken/checkpoints/*"))


def test_blocks_since_the_last_saved_activations_are_done_again(short_text, tmp_path, monkeypatch, quantized):
    plan = recipe(families.checkpoint(tmp_path / "source")[0])
    training.stages_only(plan, data=short_text, out=tmp_path / "unbroken")
    interrupted(2, plan, data=short_text, out=tmp_path / "broken")
    monkeypatch.setattr(block_checkpoints, "_SECONDS_BETWEEN_SAVES", 1e9)
    interrupted(2, plan, data=short_text, out=tmp_path / "broken")
    assert [path.name for path in tmp_path.glob("broken/*/*/streams-*")] == ["streams-001.safetensors"]
    quantized.clear()
    training.stages_only(plan, data=short_text, out=tmp_path / "broken")
    assert ".1." in quantized[0].name
    assert stored(tmp_path / "broken") == stored(tmp_path / "unbroken")


def test_in_bf16_it_resumes_to_the_same_bytes_too(short_text, tmp_path, monkeypatch):
    plan = recipe(families.checkpoint(tmp_path / "source")[0])
    for is_fast in (False, True):
        monkeypatch.setattr("parelm.layers.products.has_fast_bf16", lambda _, is_fast=is_fast: is_fast)
        training.stages_only(plan, data=short_text, out=tmp_path / str(is_fast))
    interrupted(2, plan, data=short_text, out=tmp_path / "broken")
    training.stages_only(plan, data=short_text, out=tmp_path / "broken")
    assert stored(tmp_path / "broken") == stored(tmp_path / "True") != stored(tmp_path / "False")


def test_outlier_tokens_reach_the_blocks_after_a_stop(short_text, tmp_path, monkeypatch):
    plan = recipe(tiny.bundle("llama").save(tmp_path / "source"))
    monkeypatch.setattr(sensitivity, "_OUTLIER_FACTOR", 0.5)
    training.stages_only(plan, data=short_text, out=tmp_path / "unbroken")
    for folder in ("broken", "forgetful"):
        interrupted(1, plan, data=short_text, out=tmp_path / folder)
    training.stages_only(plan, data=short_text, out=tmp_path / "broken")
    monkeypatch.setattr(BlockCheckpoints, "outliers", lambda _: {})
    training.stages_only(plan, data=short_text, out=tmp_path / "forgetful")
    assert stored(tmp_path / "broken") == stored(tmp_path / "unbroken") != stored(tmp_path / "forgetful")


@pytest.mark.sweep
@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("family", ["own", "llama"])
def test_it_may_stop_before_every_part(family, refit, short_text, tmp_path):
    plan = recipe(tiny.bundle(family).save(tmp_path / "source"), refit=refit)
    training.stages_only(plan, data=short_text, out=tmp_path / "unbroken")
    for finished in (0, 1, 1):
        interrupted(finished, plan, data=short_text, out=tmp_path / "broken")
    parelm.train(plan, data=short_text, out=tmp_path / "broken")
    assert stored(tmp_path / "broken") == stored(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["part-001.safetensors", "streams-001.safetensors", "outliers.safetensors", "manifest.json"]
)
def test_a_damaged_part_is_reported_and_done_again(name, short_text, tmp_path, caplog):
    plan = recipe(tiny.bundle("llama").save(tmp_path / "source"))
    training.stages_only(plan, data=short_text, out=tmp_path / "unbroken")
    interrupted(2, plan, data=short_text, out=tmp_path / "broken")
    path = tmp_path / "broken/checkpoints/blocks-001" / name
    path.write_bytes(path.read_bytes()[:-9] + bytes(range(9)))
    training.stages_only(plan, data=short_text, out=tmp_path / "broken")
    assert "is damaged, so its stage starts again" in caplog.text
    assert stored(tmp_path / "broken") == stored(tmp_path / "unbroken")


def test_only_the_block_at_hand_is_in_memory(short_text, tmp_path, monkeypatch):
    real, held = BlockCheckpoints.put, []

    def put(self, weight, quantized):
        matrices = [other for other in self._weights.values() if other.parameter.ndim > 1]
        held.append({other.name.split(".")[2] for other in matrices if not is_lazy(other.parameter)})
        real(self, weight, quantized)

    monkeypatch.setattr(BlockCheckpoints, "put", put)
    training.stages_only(
        recipe(families.checkpoint(tmp_path / "source")[0]), data=short_text, out=tmp_path / "run"
    )
    assert held == [set(), *({str(block)} for block in range(families.LAYERS) for _ in range(7)), set()]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
def test_the_result_is_as_near_the_original_as_with_the_whole_model(model_type, text, tmp_path, monkeypatch):
    plan = recipe(families.checkpoint(tmp_path / "source", model_type)[0], tokens=512)
    lazily = parelm.train(plan, data=text, out=tmp_path / "lazily")
    monkeypatch.setattr("parelm.runner.command.load_lazily", lambda source, _: load_bundle(source))
    whole = parelm.train(plan, data=text, out=tmp_path / "whole")
    found, wanted = (run.report["stages"][0]["divergence"]["nats"] for run in (lazily, whole))
    assert found == pytest.approx(wanted, rel=0.25)


@pytest.mark.parametrize(
    "earlier", [examples.PRUNE_FIRST, {"kind": "qat", "targets": "lm_head"}], ids=["zeros", "format"]
)
def test_what_an_earlier_method_left_is_kept(earlier, short_text, tmp_path):
    bundle = tiny.bundle("llama")
    training.compress(bundle.model, earlier, steps=0)
    plan = recipe(bundle.save(tmp_path / "source"), embeddings=False)
    model = parelm.load(parelm.train(plan, data=short_text, out=tmp_path / "run")).model
    assert torch.equal(model.lm_head.weight, bundle.model.lm_head.weight)
    assert not any(
        model.get_parameter(name)[~mask].any() for name, mask in record_of(bundle.model).masks.items()
    )
    assert len(record_of(model).quantized) == 14 + len(record_of(bundle.model).quantized)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_run_exports_to_every_format(model_type, short_text, tmp_path):
    plan = recipe(families.checkpoint(tmp_path / "source", model_type)[0]) | {
        "export": ["gguf", "onnx", "hf"]
    }
    exports = parelm.train(plan, data=short_text, out=tmp_path / "run").report["exports"]
    assert [export["run"] for export in exports[1:]] == [True, True]


def test_progress_shows_each_block_and_the_time_left(short_text, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    caplog.set_level("INFO", "parelm")
    training.stages_only(
        recipe(tiny.bundle().save(tmp_path / "source")), data=short_text, out=tmp_path / "run"
    )
    assert re.findall(r"gptq: block (\d/\d), \d:\d\d:\d\d left", caplog.text) == ["1/2", "2/2"]


def test_a_size_far_above_the_models_asks_for_no_more_disk(short_text, tmp_path):
    plan = recipe(tiny.bundle().save(tmp_path / "source"), size=10**16)
    assert parelm.train(plan, data=short_text, out=tmp_path / "run").report["stages"][0]["bytes"] < 10**5


def test_too_little_memory_or_disk_is_said_before_any_work(short_text, tmp_path, monkeypatch, quantized):
    source, _ = families.checkpoint(tmp_path / "source")
    with pytest.raises(UserError, match=r"at least [\d.,]+ GB of disk, and .* Lower gptq\.tokens"):
        parelm.train(recipe(source, tokens=10**12), data=short_text, out=tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(memory, "memory_bytes", lambda _: 10_000)
        with pytest.raises(UserError, match=r"at least [\d.]+ [kM]B of memory, and cpu has 10(\.0)? kB"):
            parelm.train(recipe(source), data=short_text, out=tmp_path / "run")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(UserError, match=r"at least [\d.]+ [kM]B of disk, and .* has 50(\.0)? kB free"):
        parelm.train(recipe(source), data=short_text, out=tmp_path / "run")
    assert not quantized


@pytest.mark.slow
@pytest.mark.parametrize(("family", "refit"), [("llama", True), ("gemma2", True), ("llama", False)])
def test_streams_on_the_disk_give_the_same_bytes_and_resume(family, refit, short_text, tmp_path, monkeypatch):
    plan = recipe(families.checkpoint(tmp_path / "source", family)[0], refit=refit)
    training.stages_only(plan, data=short_text, out=tmp_path / "held")
    monkeypatch.setattr(base, "CACHED_ABOVE", 0)
    interrupted(2, plan, data=short_text, out=tmp_path / "spooled")
    training.stages_only(plan, data=short_text, out=tmp_path / "spooled")
    assert stored(tmp_path / "spooled") == stored(tmp_path / "held")


@pytest.mark.slow
def test_text_is_written_once_by_the_original_and_changes_the_result(short_text, tmp_path, monkeypatch):
    source, _ = families.checkpoint(tmp_path / "source")
    plan = recipe(source, written_tokens=100)
    training.stages_only(recipe(source), data=short_text, out=tmp_path / "plain")
    training.stages_only(plan, data=short_text, out=tmp_path / "whole")
    interrupted(2, plan, data=short_text, out=tmp_path / "broken")
    monkeypatch.setattr("parelm.runner.stage.generate_rows", lambda *_, **__: pytest.fail("It wrote again"))
    training.stages_only(plan, data=short_text, out=tmp_path / "broken")
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole") != stored(tmp_path / "plain")
