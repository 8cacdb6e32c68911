import logging

import pytest
import torch

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.compression.calibration.hessians import Hessians
from parelm.core.clock import Clock
from parelm.models.blocks import inputs_of
from parelm.models.record import record_of
from parelm.models.weights import weights_of

from support import families, tiny, training


@pytest.fixture
def model(tmp_path):
    return parelm.load(families.checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1)[0]).model


@torch.no_grad()
def test_each_expert_is_calibrated_on_the_tokens_routed_to_it(model):
    mixture = model.model.layers[0].mlp
    hessians = Hessians([weight for weight in weights_of(model).values() if weight.is_experts])
    with hessians.watching(model), inputs_of([mixture]) as inputs:
        model.read(tiny.batch(16, 24, model.vocab_size))
    (_, of_inputs, *_), (_, of_inner, *_) = hessians.results()
    for expert in range(4):
        rows, inner = [], []
        for x in inputs[0].flatten(0, 1):
            shares, chosen = (mixture.gate.weight @ x).softmax(0).topk(2)
            if expert in chosen:
                share = shares[chosen == expert] / shares.sum()
                gate, up = (mixture.experts.gate_up_proj[expert] @ x).chunk(2)
                rows.append(share * x)
                inner.append(share * torch.nn.functional.silu(gate) * up)
        for found, seen in ((of_inputs, torch.stack(rows)), (of_inner, torch.stack(inner))):
            assert torch.allclose(found[expert], seen.T @ seen / len(seen), atol=1e-4)


def test_an_expert_that_sees_too_few_tokens_is_quantized_plainly(model, caplog):
    caplog.set_level(logging.INFO, "parelm")
    mixture = model.model.layers[0].mlp
    # Whatever would go to the last expert goes to the one before.
    mixture.gate.register_forward_hook(lambda _, __, output: (*output[:2], output[2].clamp_max(2)))
    name, before = "model.layers.0.mlp.experts.down_proj", mixture.experts.down_proj.detach().clone()
    training.compress(model, {"kind": "gptq", "bits": 4, "tokens": 1000}, steps=0)
    quantized = record_of(model).quantized[name]
    nearest = quantized.format.encode(before.flatten(1), quantized.scales).codes
    assert [torch.equal(*codes) for codes in zip(quantized.codes, nearest, strict=True)] == [
        False,
        False,
        False,
        True,
    ]
    assert "1 of 4 experts saw too few tokens" in caplog.text
    assert "model.layers.0.mlp.gate.weight" not in record_of(model).quantized


def test_experts_are_pruned_one_by_one(model):
    training.compress(model, {"kind": "calibrated_pruning", "pattern": "2:4", "tokens": 600}, steps=0)
    kept = model.model.layers[0].mlp.experts.gate_up_proj != 0
    assert (kept.unflatten(2, (-1, 4)).sum(-1) == 2).all()


@torch.no_grad()
def test_what_lies_between_blocks_reaches_the_next_blocks_hessian():
    model = tiny.model("llama")
    first, second = model.model.layers
    model.model.layers.__class__ = type(
        "Shifting", (torch.nn.ModuleList,), {"__getitem__": lambda self, _: [shifted, second]}
    )

    def shifted(*arguments, **options):
        return first(*arguments, **options) + 1

    batch, weight = tiny.batch(8), weights_of(model)["model.layers.1.self_attn.q_proj.weight"]
    with inputs_of([second.self_attn.q_proj]) as inputs:
        model.read(batch)
    setting = MethodSetting(Clock(0), None, lambda _: iter([batch]))
    ((_, (hessian,), *_),) = CalibratedConfig().statistics(model, [weight], setting)
    seen = inputs[0].flatten(0, 1)
    assert torch.allclose(hessian, seen.T @ seen / len(seen), atol=1e-4)
