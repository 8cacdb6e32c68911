"""What a run costs a GPU in uploads, waiting and memory. `test_second_device.py` runs these."""

import functools
import gc
import math
import sys

import pytest
import torch

import parelm
from parelm.compression.calibration import block_checkpoints, error_feedback
from parelm.compression.calibration.generated_text import generate_rows, generating_bytes
from parelm.compression.pruning.importance import unit_importance
from parelm.compression.quantization import rounding
from parelm.compression.quantization.sensitivity import estimate_sensitivities, estimating_bytes
from parelm.core.devices import choose_device
from parelm.core.errors import UserError
from parelm.models.io.loading import load_lazily
from parelm.models.io.placement import keep_weights
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import weights_of
from parelm.runner.stage import StageRunner
from parelm.runtimes.llamacpp import LlamaRuntime
from parelm.runtimes.opening import open_runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.scorer import Scorer

from support import chats, families, killing, tiny, training
from support.second_device import DEVICE, NAME, usage

WIDE = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "max_position_embeddings": 512}


@pytest.fixture(autouse=True)
def _short_and_untimed(monkeypatch):
    """Each decoded token costs as much here as a whole batch, and saving by the clock would blur the counts."""
    monkeypatch.setattr("parelm.tasks.language.causal._SHORT_SAMPLE_TOKENS", 2)
    monkeypatch.setattr("parelm.tasks.language.causal._SAMPLE_TOKENS", 2)
    for module in ("runner.stage", "planner.shrink"):
        monkeypatch.setattr(f"parelm.{module}.generate_rows", functools.partial(generate_rows, length=8))
    monkeypatch.setattr(block_checkpoints, "_SECONDS_BETWEEN_SAVES", math.inf)
    choose_device(NAME)
    gc.collect()
    usage.reset()


def source_in_bf16(folder, **changes):
    return families.saved(
        folder, families.network("llama", tiny.tokenizer(), **changes).bfloat16(), tiny.tokenizer()
    )


def size_of(source):
    return (source / "model.safetensors").stat().st_size


def compressible(model):
    return [weight for weight in weights_of(model).values() if weight.is_compressible]


def quantizing(source, **settings):
    method = {"kind": "gptq", "size": "1MB", "choices": ["q4_0"], "tokens": 128, "written_tokens": 32}
    return tiny.recipe(model=str(source), steps=0, methods=[method | settings]) | {"device": NAME}


def test_shrink_uploads_a_model_about_once_and_waits_no_more_for_more_tokens(text, tmp_path, monkeypatch):
    """Without llama.cpp, so that the result is uploaded and scored too."""
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    source, counts, tokens = source_in_bf16(tmp_path / "source", num_hidden_layers=3, **WIDE), [], []
    for quick in (True, False):
        usage.reset()
        usage.capacity = 80 * 10**9
        parelm.shrink(source, data=text, out=tmp_path / str(quick), quick=quick, device=NAME)
        assert size_of(source) <= usage.uploaded <= 1.5 * size_of(source)
        counts.append(usage.synchronizations)
        plan = parelm.shrink(source, data=text, quick=quick, device=NAME, dry_run=True)
        method = plan.recipe["stages"][0]["methods"][0]
        tokens.append(method["tokens"] + method["written_tokens"])
    print(f"{tokens} tokens, {counts} synchronizations, {usage.uploaded / size_of(source):.2f} uploads")
    assert tokens[1] == 5 * tokens[0]
    # A matrix takes one more if outliers were found in its inputs, which depends on the text.
    assert counts[1] <= counts[0] + len(compressible(load_lazily(source).model))


def test_generating_uploads_the_weights_once_and_waits_for_no_token(tmp_path, monkeypatch):
    source, counts = source_in_bf16(tmp_path), []
    for tokens, length in ((8, 4), (256, 16)):
        bundle = load_lazily(source)
        usage.reset()
        bundle.model.to(DEVICE)
        rows = generate_rows(bundle, tokens, seed=0, length=length)
        counts.append(usage.synchronizations)
        assert usage.uploaded < 1.1 * size_of(source)
    assert counts[0] == counts[1]
    # A CPU may multiply in bf16 or int8, which would change some draws.
    monkeypatch.setattr("parelm.layers.products.has_fast_bf16", lambda _: False)
    monkeypatch.setattr("parelm.compression.calibration.generated_text.has_fast_int8", lambda _: False)
    assert torch.equal(rows, generate_rows(load_lazily(source), tokens, seed=0, length=length))


def test_a_model_that_does_not_fit_streams_to_the_same_bytes(short_text, tmp_path):
    source, stored, uploads = source_in_bf16(tmp_path / "source", num_hidden_layers=2), [], []
    for free in (usage.capacity, 5 * 10**8):
        gc.collect()
        usage.reset()
        usage.taken_by_others = usage.capacity - free
        folder = training.stages_only(quantizing(source), short_text, tmp_path / str(free))
        stored.append((folder / "model.safetensors").read_bytes())
        uploads.append(usage.uploaded / size_of(source))
    assert uploads[0] < 2 < 8 < uploads[1]
    assert stored[0] == stored[1]


def test_as_on_a_mac_the_cpu_may_factor_and_search(short_text, tmp_path, monkeypatch):
    source, divergences = source_in_bf16(tmp_path / "source", num_hidden_layers=1), []
    for name in ("device", "mac"):
        report = parelm.train(quantizing(source), data=short_text, out=tmp_path / name).report
        divergences.append(report["stages"][0]["divergence"]["nats"])
        for module in (error_feedback, rounding, sys.modules["parelm.compression.calibration.regression"]):
            monkeypatch.setattr(module, "for_factoring", torch.Tensor.cpu)
        monkeypatch.setattr(rounding, "search_on_device", None)
    assert divergences[1] == pytest.approx(divergences[0], rel=0.1)


def test_too_little_free_memory_for_the_generation_cache_is_said_before_any_work(
    short_text, tmp_path, monkeypatch
):
    source, begun = source_in_bf16(tmp_path / "source", num_hidden_layers=16), []
    monkeypatch.setattr(StageRunner, "run", lambda _, index: begun.append(index))
    usage.taken_by_others = usage.capacity - usage.allocated - 2 * 10**6
    training.stages_only(quantizing(source, tokens=732, written_tokens=0), short_text, tmp_path / "read")
    with pytest.raises(UserError, match=rf"{NAME} has [\d.]+ MB.*Other programs"):
        training.stages_only(quantizing(source, tokens=32, written_tokens=700), short_text, tmp_path / "run")
    assert begun == [0]


@pytest.mark.parametrize("devices", [(NAME, "cpu"), ("cpu", NAME)])
def test_a_stopped_quantization_ends_on_another_device(devices, short_text, tmp_path, monkeypatch):
    source = source_in_bf16(tmp_path / "source", num_hidden_layers=2)
    first, second = (
        quantizing(source, size=None, bits=4, tokens=4096, written_tokens=0) | {"device": device}
        for device in devices
    )
    monkeypatch.setattr(block_checkpoints, "_SECONDS_BETWEEN_SAVES", 0)
    killing.interrupted(2, first, short_text, tmp_path / "moved")
    moved, unbroken = (
        training.stages_only(second, short_text, tmp_path / name) for name in ("moved", "unbroken")
    )
    assert (moved / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_units_are_ranked_by_many_rows_at_once_as_on_the_cpu():
    model, batch = tiny.model("llama"), tiny.batch(rows=8)
    wanted, counts = unit_importance(Backbone(model), [batch]), []
    for rows in (batch.part(0, 4), batch):
        backbone, there = Backbone(model.to(DEVICE)), rows.to(DEVICE)
        usage.reset()
        found = unit_importance(backbone, [there])
        counts.append(usage.synchronizations)
    assert counts[0] == counts[1]
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-6)


def test_the_estimates_of_memory_are_under_the_peaks_and_near_them(tmp_path):
    bundle = load_lazily(source_in_bf16(tmp_path, padding=8000, num_hidden_layers=2))
    model = bundle.model.to(DEVICE)
    model.vocab_size = len(model.output_layer.weight)
    keep_weights(model)
    weights, batches = compressible(model), [tiny.batch(8, 64).to(DEVICE)]
    for estimate, work in (
        (
            estimating_bytes(model, weights, 512, DEVICE),
            lambda: list(estimate_sensitivities(model, weights, batches)),
        ),
        (generating_bytes(model, 64 * 200, DEVICE), lambda: generate_rows(bundle, 64 * 200, seed=0)),
    ):
        usage.reset()
        before = usage.allocated
        work()
        assert estimate <= usage.peak - before <= 2 * estimate


def test_a_report_leaves_on_the_cpu_the_models_that_do_not_fit(short_text, tmp_path, monkeypatch):
    plan = tiny.recipe({"name": "more", "steps": 1, "batch_size": 2}, steps=1) | {"device": NAME}
    training.stages_only(plan, short_text, tmp_path)
    gc.collect()
    model_bytes = (tmp_path / "stages/base/model.safetensors").stat().st_size
    usage.taken_by_others = usage.capacity * 7 // 8 - usage.allocated - 3 * model_bytes // 2
    places, losses = set(), TorchRuntime.losses
    monkeypatch.setattr(
        TorchRuntime, "losses", lambda self, *given: places.add(self.name) or losses(self, *given)
    )
    report = parelm.train(plan, data=short_text, out=tmp_path).report
    assert places == {f"PyTorch on {DEVICE}", "PyTorch"}
    assert report["stages"][1]["divergence"]["nats"] > 0


def test_a_model_is_widened_for_decoding_only_if_the_device_has_room(tmp_path):
    source = source_in_bf16(tmp_path)
    usage.taken_by_others = usage.capacity - 3 * size_of(source)
    runtime = open_runtime(source, NAME)
    with runtime.ready_to_decode():
        assert usage.allocated < size_of(source)
        streamed = runtime.feed([1, 2, 3])
    usage.reset()
    runtime = open_runtime(source, NAME)
    assert not runtime.decodes_slowly
    assert usage.uploaded < 1.1 * size_of(source)
    torch.testing.assert_close(runtime.feed([1, 2, 3]), streamed)


def test_passages_of_any_lengths_are_read_together_as_they_are_alone():
    bundle, windows = tiny.bundle("llama"), [([3, 4, 5, 6], 4), ([7, 8], 1), ([9, 1, 2], 2)]
    alone = [TorchRuntime(bundle).last_logits(*window) for window in windows]
    bundle.model.to(DEVICE)
    torch.testing.assert_close(list(TorchRuntime(bundle).each_last_logits(windows)), alone)


def test_more_chats_are_scored_with_no_more_waiting_and_as_on_the_cpu(tmp_path, monkeypatch):
    """Decoding the answers is left out, since the host must learn after each step which have ended."""
    monkeypatch.setattr("parelm.tasks.requests.Scorer", lambda *given, **_: Scorer(*given))
    source, counts = chats.checkpoint(tmp_path / "source"), []
    for count in (8, 48):
        data = chats.write(tmp_path / f"{count}.jsonl", chats.varied(count))
        usage.reset()
        usage.capacity = 80 * 10**9
        found = parelm.evaluate(source, data, device=NAME)
        counts.append(usage.synchronizations)
    assert counts[0] == counts[1]
    assert found.loss == pytest.approx(parelm.evaluate(source, data, device="cpu").loss, rel=1e-4)


@pytest.mark.parametrize("content", ["text", "chats"])
def test_training_waits_no_more_for_more_rows(content, text, tmp_path):
    plan, data, counts = tiny.recipe(steps=2) | {"device": NAME}, text, []
    if content == "chats":
        data, plan["data"] = chats.write(tmp_path / "chats.jsonl", chats.varied(48)), {"layout": "chats"}
        source = chats.checkpoint(tmp_path / "source")
        plan["stages"][0] |= {"model": str(source), "methods": [{"kind": "lora"}]}
    for rows in (2, 16):
        plan["stages"][0]["batch_size"] = rows
        usage.reset()
        training.stages_only(plan, data, tmp_path / str(rows))
        counts.append(usage.synchronizations)
    assert counts[0] == counts[1]


def test_a_gpu_plans_larger_batches_for_long_training(text, tmp_path, monkeypatch):
    monkeypatch.setattr("parelm.planner.measure._kept_timing", lambda _: 1e-13)
    (tmp_path / "long.txt").write_text(tiny.story(100_000))
    source = source_in_bf16(tmp_path / "source")
    on_cpu, there = (
        parelm.shrink(source, data=tmp_path / "long.txt", specialize=True, device=device, dry_run=True).recipe
        for device in ("cpu", NAME)
    )
    assert there["stages"][0]["batch_size"] >= 2 * on_cpu["stages"][0]["batch_size"]


@pytest.mark.parametrize("can_load", [True, False])
def test_llama_cpp_scores_on_a_gpu_if_its_build_has_one_and_is_timed_on_the_cpu(
    can_load, tmp_path, monkeypatch
):
    library = pytest.importorskip("llama_cpp")
    parelm.export(source_in_bf16(tmp_path / "source"), path := tmp_path / "model.gguf", format="gguf")
    load, layers = library.llama_model_load_from_file, []

    def load_on_cpu(file, settings):
        layers.append(settings.n_gpu_layers)
        return load(file, library.llama_model_default_params()) if can_load or layers[-1] == 0 else None

    monkeypatch.setattr(library, "llama_model_load_from_file", load_on_cpu)
    monkeypatch.setattr(library, "llama_supports_gpu_offload", lambda: False)
    assert open_runtime(path, NAME, to_score=True).name == LlamaRuntime.name
    monkeypatch.setattr(library, "llama_supports_gpu_offload", lambda: True)
    runtime = open_runtime(path, NAME, to_score=True)
    assert runtime.name == (f"llama.cpp on {NAME}" if can_load else "llama.cpp")
    assert runtime.to_time().name == "llama.cpp"
    assert layers == [0, -1, 0]
