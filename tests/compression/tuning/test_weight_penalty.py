import torch

import parelm

from support import tiny


def test_penalties_cover_the_parameters_that_their_patterns_name():
    model = tiny.model()
    methods = [
        {"kind": "weight_penalty", "l1": 0.1, "targets": "blocks.0.ffn.up"},
        {"kind": "weight_penalty", "l2": 0.01, "targets": "final_norm"},
    ]
    parelm.attach(model, methods, steps=1).penalty().backward()
    up, gain = model.blocks[0].ffn.up.weight, model.final_norm.weight
    assert torch.allclose(up.grad, 0.1 * up.sign())
    assert torch.allclose(gain.grad, 0.02 * gain)
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 2
