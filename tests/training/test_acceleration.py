"""Compiling, and what a GPU adds: bf16, fused attention and pinned batches."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import parelm
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.core.clock import Clock
from parelm.core.devices import repeatable_attention
from parelm.core.lazy_tensor import is_lazy
from parelm.data.streams import ShuffledWindows
from parelm.training.compiling import repays_compiling

from support import examples, families, tiny

CUDA = torch.device("cuda")
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def losses(text, out, **overrides):
    recipe = tiny.recipe(steps=8, methods=[examples.PRUNE_FIRST], optimizer="adamw")
    return [row["loss"] for row in tiny.metrics(parelm.train(recipe, overrides, data=text, out=out).folder)]


def test_only_a_long_stage_on_a_gpu_is_compiled_unasked():
    model, long = tiny.model(), Clock(10**6)
    assert repays_compiling(model, CUDA, long, 10**6)
    assert repays_compiling(model, CUDA, Clock(1000, time_limit=600), 1)
    assert not repays_compiling(model, CUDA, Clock(1000), 10**6)
    assert not repays_compiling(model, torch.device("cpu"), long, 10**6)


def test_on_cuda_calibration_turns_off_the_attention_kernels_that_do_not_repeat():
    flags = torch.backends.cuda
    fused = flags.flash_sdp_enabled, flags.mem_efficient_sdp_enabled, flags.cudnn_sdp_enabled
    with repeatable_attention(CUDA):
        assert not any(is_enabled() for is_enabled in fused)
    with repeatable_attention(torch.device("cpu")):
        assert flags.flash_sdp_enabled()


def test_without_a_compiler_training_goes_on_plainly(text, tmp_path, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", lambda _: broken)
    assert losses(text, tmp_path / "a", compile=True) == losses(text, tmp_path / "b")
    assert "without compiling, which failed here: No working" in caplog.text


@pytest.mark.launch
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_compiled_training_follows_plain_training(device, text, tmp_path):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    compiled = losses(text, tmp_path / "a", compile=True, device=device)
    assert counters["stats"]["unique_graphs"] > before + 1
    assert compiled == pytest.approx(losses(text, tmp_path / "b"), rel=1e-3)


@gpu
def test_a_gpu_trains_in_bf16_with_fused_attention_alone_and_follows_the_cpu(text, tmp_path):
    grouped = {"model.heads": 4, "model.kv_heads": 2}
    with sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    ):
        on_gpu = losses(text, tmp_path / "a", device="cuda", precision="auto", **grouped)
    assert on_gpu == pytest.approx(losses(text, tmp_path / "b", **grouped), rel=0.02)
    assert (
        '"precision": "bf16"' in (tmp_path / "a/report.json").read_text()
    ) == torch.cuda.is_bf16_supported(False)


@gpu
def test_batches_for_a_gpu_are_pinned_and_the_same():
    plain, ahead = (ShuffledWindows(np.arange(999), 8, 2, seed=0) for _ in range(2))
    ahead.read_ahead(CUDA)
    for _ in range(5):
        batch = next(ahead)
        assert batch.inputs.is_pinned()
        assert torch.equal(batch.to(CUDA).inputs.cpu(), next(plain).inputs)


@gpu
@pytest.mark.parametrize("part", examples.every_part())
def test_every_part_trains_on_a_gpu_and_scores_alike_on_the_cpu(part, short_text, tmp_path):
    stage = examples.every_part()[part]
    recipe = examples.two_stages(stage) | {"device": "cuda", "precision": "auto"}
    places = {"data": examples.data_for(stage, short_text, tmp_path), "out": tmp_path / "run"}
    on_gpu = parelm.train(recipe, **places).report
    again = parelm.train(recipe, {"device": "cpu", "report.beams": 3}, **places).report  # Measures again.
    assert again["stages"][-1]["valid"]["loss"] == pytest.approx(
        on_gpu["stages"][-1]["valid"]["loss"], rel=0.01
    )


@gpu
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_moe"])
def test_quantizing_holds_one_block_on_a_gpu_and_does_as_well_as_the_cpu(family, text, tmp_path, monkeypatch):
    real, held = BlockCheckpoints.put, []

    def put(self, weight, quantized):
        matrices = [other for other in self._weights.values() if other.parameter.ndim > 1]
        assert weight.parameter.is_cuda
        held.append({other.name.split(".")[2] for other in matrices if not is_lazy(other.parameter)})
        real(self, weight, quantized)

    source, _ = families.checkpoint(tmp_path / "source", family)
    method = {"kind": "gptq", "size": "1MB", "choices": ["q4_0"], "tokens": 1024, "written_tokens": 256}
    plan = tiny.recipe(model=str(source), steps=0, methods=[method])
    on_cpu = parelm.train(plan, {"device": "cpu"}, data=text, out=tmp_path / "cpu").report
    monkeypatch.setattr(BlockCheckpoints, "put", put)
    on_gpu = parelm.train(plan, {"device": "cuda"}, data=text, out=tmp_path / "gpu").report
    assert max(map(len, held)) == 1
    ours, theirs = (report["stages"][0]["divergence"]["nats"] for report in (on_gpu, on_cpu))
    assert ours == pytest.approx(theirs, rel=0.4)
