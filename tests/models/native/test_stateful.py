import pytest
import torch

import parelm

from support import tiny, training


@pytest.mark.parametrize("family", tiny.STATEFUL)
@pytest.mark.parametrize("sizes", [[10, 10], [1, 2, 9, 3, 5]])
def test_losses_do_not_depend_on_how_the_text_is_chunked(family, sizes):
    model, batch = tiny.model(family, cache={"size": 7}), tiny.batch(length=20)
    assert torch.allclose(
        tiny.chunked_log_probs(model, batch, sizes), tiny.chunked_log_probs(model, batch, [20]), atol=1e-4
    )


def test_scoring_carries_state(text):
    bundle = tiny.bundle("micronet", cache={"size": 50})
    short, long = (
        parelm.evaluate(bundle, text, context=context, max_tokens=200).loss for context in (7, 500)
    )
    assert short == pytest.approx(long, rel=1e-5)


def test_micronet_sees_exactly_layers_times_window_back():
    model, ids = tiny.model("micronet"), tiny.batch(rows=1, length=12).inputs
    changed = torch.cat([(ids[:, :1] + 1) % 50, ids[:, 1:]], 1)
    differs = (model(ids).hidden != model(changed).hidden).any(2)[0]
    assert differs.tolist() == [True] * 9 + [False] * 3


def test_transformer_xl_remembers_only_its_memory():
    model = tiny.model("transformer_xl", memory=5)
    layers, _ = model(tiny.batch().inputs, remember=True).state
    assert [tuple(memory.shape) for memory in layers] == [(4, 5, 16)] * 2


@pytest.mark.parametrize(("sampling", "carried"), [("contiguous", [0, 1, 1, 0, 1]), ("random", [0] * 5)])
def test_state_is_carried_detached_and_only_along_contiguous_text(sampling, carried):
    model, states = tiny.model("sru"), []
    model.register_forward_pre_hook(lambda _, arguments: states.append(arguments[1]))
    list(training.trainer(model, sampling=sampling, batch_size=50, steps=5).steps())
    assert [state is not None for state in states] == carried
    assert not any(cell.requires_grad for state in filter(None, states) for cell in state[0])
