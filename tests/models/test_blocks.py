import pytest

from parelm.models.blocks import depths_of

from support import tiny


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "encoder_decoder"])
def test_the_embedding_is_the_lowest_layer_in_every_family(family):
    model = tiny.model(family)
    depths = depths_of(model)
    assert (depths[model.linear_head().weight], set(depths.values())) == (2, {0, 1, 2})
    assert depths.keys() == set(model.parameters())


def test_a_discriminators_head_is_its_top_layer():
    model = tiny.model("electra")
    assert depths_of(model)[model.detector] == 0
