"""The tests that `test_second_device.py` runs, in a process with the plugin `support.second_device`."""

import functools

import pytest
import torch

import parelm
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.compression.calibration.generated_text import generate_rows
from parelm.core.lazy_tensor import is_lazy

from support import chats, examples, families, tiny, training
from support.second_device import DEVICE, NAME


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    """Each decoded token costs as much here as a whole batch."""
    monkeypatch.setattr("parelm.tasks.language.causal._SAMPLE_TOKENS", 4)
    monkeypatch.setattr("parelm.tasks.language.causal._SHORT_SAMPLE_TOKENS", 4)
    monkeypatch.setattr("parelm.runner.stage.generate_rows", functools.partial(generate_rows, length=8))


def test_a_tensor_that_is_left_on_the_cpu_fails():
    model = tiny.model().to(DEVICE)
    with pytest.raises(RuntimeError, match="on both devices"):
        model(tiny.batch().inputs)


def test_what_mps_lacks_fails():
    values = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"no kernel for aten\.take"):
        values.take(torch.zeros(1, dtype=torch.long, device=DEVICE))
    with pytest.raises(RuntimeError, match="no float64"):
        values.double()


@pytest.mark.parametrize("part", [part for part in examples.every_part() if part.startswith("method:")])
def test_every_method_trains_and_is_measured(part, short_text, tmp_path):
    stage, steps = examples.every_part()[part], 14 if part == "method:distiller" else 7
    recipe = examples.two_stages(stage, steps) | {"device": NAME}
    run = parelm.train(recipe, data=examples.data_for(stage, short_text, tmp_path), out=tmp_path / "run")
    assert run.report["stages"][-1]["training"]["steps"] == steps


def test_an_adapter_with_new_tokens_is_trained_and_measured(tmp_path):
    source, data = (
        chats.checkpoint(tmp_path / "base", template=None),
        chats.write(tmp_path / "a.jsonl", chats.records(20)),
    )
    ours, theirs = (
        parelm.train(
            "lora", chats.QUICK | {"device": device}, model=source, data=data, out=tmp_path / device, steps=2
        ).report["stages"][0]["valid"]["loss"]
        for device in (NAME, "cpu")
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_preconditioned_stage_trains_as_on_the_cpu(short_text, tmp_path):
    recipe = tiny.recipe(precondition=2, optimizer={"kind": "adamw", "relative": True}, steps=3)
    for device in ("cpu", NAME):
        training.stages_only(recipe | {"device": device}, short_text, tmp_path / device)
    ours, theirs = (tiny.metrics(tmp_path / device)[-1]["loss"] for device in (NAME, "cpu"))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_grouped_queries_attend_as_on_the_cpu():
    model, batch = tiny.model(heads=4, kv_heads=2), tiny.batch()
    found = []
    for device in ("cpu", DEVICE):
        hidden = model.to(device)(batch.inputs.to(device)).hidden
        gradients = torch.autograd.grad(hidden[..., 0].sum(), list(model.blocks.parameters()))
        found.append([tensor.detach().cpu() for tensor in (hidden, *gradients)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma4_text"])
def test_quantizing_holds_one_block_there_and_does_as_well_as_on_the_cpu(
    family, short_text, tmp_path, monkeypatch
):
    real, held = BlockCheckpoints.put, []

    def put(self, weight, quantized):
        matrices = [other for other in self._weights.values() if other.parameter.ndim > 1]
        assert weight.parameter.device == DEVICE
        held.append({other.name.split(".")[2] for other in matrices if not is_lazy(other.parameter)})
        real(self, weight, quantized)

    source, _ = families.checkpoint(tmp_path / "source", family)
    method = {"kind": "gptq", "size": "1MB", "choices": ["q4_0"], "tokens": 256, "written_tokens": 16}
    plan = tiny.recipe(model=str(source), steps=0, methods=[method])
    on_cpu = parelm.train(plan, data=short_text, out=tmp_path / "cpu").report
    monkeypatch.setattr(BlockCheckpoints, "put", put)
    on_device = parelm.train(plan, {"device": NAME}, data=short_text, out=tmp_path / "device").report
    assert max(map(len, held)) == 1
    ours, theirs = (report["stages"][0]["divergence"]["nats"] for report in (on_device, on_cpu))
    assert ours == pytest.approx(theirs, rel=0.3)
