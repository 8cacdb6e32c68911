import copy

import torch

from support import tiny, training


@torch.no_grad()
def test_what_all_rows_of_a_head_share_costs_no_precision():
    plain = tiny.model("llama")
    shifted = copy.deepcopy(plain)
    shifted.lm_head.weight += 3 * torch.randn(64)
    ids = tiny.batch().inputs
    wanted = plain.log_probs(plain(ids).hidden)
    errors = []
    for model in (plain, shifted):
        training.compress(model, {"kind": "gptq", "bits": 4, "targets": "lm_head", "tokens": 500}, steps=0)
        errors.append((model.log_probs(model(ids).hidden) - wanted).norm())
    assert errors[1] < 1.1 * errors[0]
