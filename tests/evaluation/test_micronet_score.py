import torch

from parelm.evaluation.micronet_score import challenge_score, micronet_score
from parelm.models.weights import count_parameters
from parelm.recipes.loading import load_recipe

from support import tiny, training


def test_the_full_student_has_its_published_size_and_work():
    with torch.device("meta"):
        stage = load_recipe("micronet-full").stages[1]
        model = stage.model.build(267_735)
    norms = sum(
        parameter.numel() for name, parameter in model.named_parameters() if "norm" in name or "cache" in name
    )
    assert count_parameters(model) - norms == 8_296_021
    model.cache.size = torch.tensor(2000)
    assert round(micronet_score(model).operations / 1e6) == 18
    assert round(challenge_score(1_757_392, 8.8e6), 4) == 0.0387


def test_size_counts_values_at_their_bits_masks_and_scales():
    model = tiny.model("micronet")
    dense = micronet_score(model)
    only = {"targets": "blocks.0.ffn.up.weight"}
    training.compress(
        model,
        {"kind": "gradual_magnitude", "sparsity": 0.25, **only},
        {"kind": "range_qat", "bits": 9, **only},
    )
    assert dense.size == count_parameters(model)
    assert micronet_score(model).size == dense.size - 768 + 576 * 9 / 32 + 768 / 32 + 1
    assert micronet_score(model).operations == dense.operations - 2 * 192
