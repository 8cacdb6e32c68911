import copy

import torch

from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.formats.gguf import GGUF_FORMATS
from parelm.models.record import record_of


def held_in(name, layer):
    number_format = GGUF_FORMATS[name]
    return FakeQuantize(
        layer, {"weight": number_format}, {"weight": number_format.quantize(layer.weight.data).scales}
    )


def test_resuming_takes_the_checkpoints_formats_though_others_were_chosen_since():
    saved, resumed = torch.nn.Linear(256, 4), torch.nn.Linear(256, 4)
    first, second = held_in("q8_0", saved), held_in("q4_k", resumed)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    second.before_step()
    second.finalize()
    assert record_of(resumed).quantized["weight"].format.name == "q8_0"
    assert torch.equal(resumed.weight, saved.weight)
