import numpy as np
import pytest
import torch

from parelm.core.errors import UserError
from parelm.data.streams import STREAMS, ContiguousRows, Interleaved, Opening, ShuffledWindows

IDS = np.arange(161)


@pytest.mark.parametrize("sampling", STREAMS)
def test_targets_follow_inputs_and_any_position_resumes(sampling):
    unbroken = STREAMS[sampling](IDS, 8, 3, seed=1)
    for _ in range(20):  # Across epoch boundaries.
        resumed = STREAMS[sampling](IDS, 8, 3, seed=1)
        resumed.load_state_dict(unbroken.state_dict())
        batch = next(unbroken)
        assert torch.equal(batch.inputs, next(resumed).inputs)
        assert torch.equal(batch.targets, batch.inputs + 1)
        assert torch.equal(batch.starts, batch.inputs[:, 0])


def test_each_epoch_covers_the_corpus_in_a_new_order():
    stream = ShuffledWindows(IDS, 8, 4, seed=0)
    first, *later = (torch.cat([next(stream).targets.flatten() for _ in range(5)]).tolist() for _ in range(4))
    assert sorted(first) == list(range(1, 161))
    assert all(epoch != first and len(set(epoch)) >= 156 for epoch in later)


def test_contiguous_rows_go_on_until_the_epoch_ends():
    stream = ContiguousRows(IDS, 16, 2, seed=0)
    batches = [next(stream) for _ in range(6)]
    assert torch.cat([batch.inputs for batch in batches[:5]], 1).flatten().tolist() == list(range(160))
    assert [batch.continues for batch in batches] == [False, True, True, True, True, False]


def test_a_corpus_shorter_than_a_window_is_refused():
    with pytest.raises(UserError, match="161 tokens, too few for one window of 200"):
        ShuffledWindows(IDS, 200, 1, seed=0)


def test_a_share_of_windows_open_as_a_text_does():
    plain, opened = (STREAMS["windows"](np.arange(1, 500), 8, 3, seed=0) for _ in range(2))
    opened.opening = Opening(token=0, share=0.25)
    pairs = [(next(plain), next(opened)) for _ in range(8)]
    assert sum(int((batch.inputs[:, 0] == 0).sum()) for _, batch in pairs) == 6
    assert all(a.targets.equal(b.targets) and a.inputs[:, 1:].equal(b.inputs[:, 1:]) for a, b in pairs)


@pytest.mark.parametrize("share", [0.1, 0.25, 0.7])
def test_interleaving_takes_its_share_and_skips_no_batch_of_either_stream(share):
    def streams():
        return ShuffledWindows(IDS, 8, 2, seed=0), ShuffledWindows(IDS + 1000, 8, 2, seed=0)

    mixed, (main, other), from_other = Interleaved(*streams(), share), streams(), 0
    for _ in range(100):
        batch = next(mixed)
        is_other = bool(batch.inputs.min() >= 1000)
        assert torch.equal(batch.inputs, next(other if is_other else main).inputs)
        from_other += is_other
    assert from_other == round(100 * share)
    assert mixed.batches_per_epoch * (1 - share) == pytest.approx(10)
