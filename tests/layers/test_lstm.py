import torch
from torch import nn

from parelm.layers.lstm import reversal

from support import tiny


def test_the_lstm_is_pytorchs():
    block, theirs = tiny.model("bilstm").blocks[0], nn.LSTM(32, 32, batch_first=True, bidirectional=True)
    for suffix, ours in zip(("", "_reverse"), block.directions, strict=True):
        values = ours.input_weight, ours.recurrent_weight, ours.bias, 0 * ours.bias
        for name, value in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), values, strict=True):
            getattr(theirs, f"{name}_l0{suffix}").data = value.detach()
    x = torch.randn(3, 7, 32)
    assert torch.allclose(block(x, reversal(None, x)), theirs(x)[0], atol=1e-6)
