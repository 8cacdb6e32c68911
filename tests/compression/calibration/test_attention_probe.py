import torch
from torch import nn

from parelm.compression.calibration.attention_probe import AttentionProbe
from parelm.models.weights import weights_of


class Attending(nn.Module):
    """Every token reads the first one's values alone, and the output adds those up."""

    def __init__(self):
        super().__init__()
        self.values, self.output = nn.Linear(8, 4), nn.Linear(4, 8)
        nn.init.ones_(self.output.weight)

    def forward(self, hidden):
        return hidden + self.output(self.values(hidden)[:, :1].expand(-1, hidden.shape[1], -1))


@torch.no_grad()
def test_the_tokens_that_others_read_count_and_outputs_that_are_added_up_can_cancel():
    block, hidden = Attending(), torch.randn(50, 20, 8)
    hidden[:, 0, 4:] = hidden[:, 1:, :4] = 0
    readers = {block.values: weights_of(block)["values.weight"]}
    probe, wanted = AttentionProbe(block, readers, block.output), block(hidden)
    with probe.watching():
        found = block(hidden)
    assert torch.equal(found, wanted)
    assert not found.requires_grad
    assert not torch.is_grad_enabled()
    ((_, (hessian,), (tokens,), outputs),) = probe.results()
    assert tokens == 1000
    assert hessian.diagonal()[:4].min() > 50 * hessian.diagonal()[4:].max() > 0
    assert torch.allclose(outputs, outputs[0, 0].expand(4, 4))
