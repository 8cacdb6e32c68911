"""Masking, framing, and streams of examples."""

import logging
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch
from parelm.data.collate import Collator
from parelm.data.masking import Masker, MaskingConfig
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import write_split
from parelm.data.streams import Examples
from parelm.data.tokenizers.pairs import PairsConfig, with_pairs

from support import shards, tiny

WORDS = tiny.tokenizer().with_tokens(["[CLS]", "[MASK]", "<go>"])
ANY = np.random.default_rng(0)


def stored(tmp_path, content, layout="text", tokenizer=WORDS, context=16):
    if isinstance(content, str):
        (file := tmp_path / "a.txt").write_text(content, "utf-8")
    else:
        file = shards.write_folder(tmp_path, "json", content) / "part-0.json"
    return write_split(tmp_path / "store", Split((file,), ReadOptions(layout=layout)), tokenizer, context)


def test_masking_keeps_its_rates_within_binomial_error():
    ids = torch.randint(1, 300, (400, 250))
    batch = Masker(MaskingConfig(), WORDS)(Batch(ids, ids), np.random.default_rng(0))
    selected = batch.targets != IGNORED
    assert torch.equal(batch.targets[selected], ids[selected])
    assert torch.equal(batch.inputs[~selected], ids[~selected])
    masked, kept = batch.inputs[selected] == WORDS.mask_id, (batch.inputs == ids)[selected]
    for events, rate in ((selected, 0.15), (masked, 0.8), (kept, 0.1), (~masked & ~kept, 0.1)):
        assert abs(events.float().mean() - rate) < 4 * (rate * (1 - rate) / events.numel()) ** 0.5


def test_padding_and_special_tokens_are_never_selected_nor_drawn():
    ids = torch.randint(WORDS.vocab_size, (200, 50))
    present, special = (torch.arange(50) < 30).expand(200, -1), torch.tensor(sorted(WORDS.special_ids))
    batch = Masker(MaskingConfig(rate=1, mask=0, random=1), WORDS)(Batch(ids, ids, present=present), ANY)
    assert len(special) == 4
    assert torch.equal(batch.targets != IGNORED, present & ~torch.isin(ids, special))
    assert not torch.isin(batch.inputs[batch.targets != IGNORED], special).any()


def test_a_tokenizer_with_no_mask_token_is_refused():
    with pytest.raises(UserError, match="needs a mask token"):
        Masker(MaskingConfig(), tiny.tokenizer())


def test_a_pair_is_framed_shifted_and_cut_at_its_own_lengths(tmp_path, caplog):
    config = PairsConfig(source_length=5, target_length=6, source_begin="[CLS]", target_begin="<go>")
    letters = with_pairs(tiny.tokenizer("byte").with_tokens(config.tokens), config, 16)
    with caplog.at_level(logging.WARNING):
        store = stored(tmp_path, "ab\tcd\nefghij\tklmnopq\n", "pairs", letters)
    batch = Collator("seq2seq", store, letters).of_examples([0, 1], ANY)
    (end, cls, go), of = range(256, 259), lambda text: list(text.encode())
    assert batch.source.tolist() == [[cls, *of("ab"), end, end], [cls, *of("hij"), end]]
    assert batch.source_present.sum(1).tolist() == [4, 5]
    assert batch.inputs.tolist() == [[go, *of("cd"), end, end], [go, *of("klmn")]]
    assert batch.targets.tolist() == [[*of("cd"), end, IGNORED, IGNORED], of("klmno")]
    assert "2 sources and targets were cut" in caplog.text
    assert list(store.references()) == ["cd", "klmnopq"]


def test_a_line_is_a_sequence_between_cls_and_the_end_and_a_long_one_loses_nothing(tmp_path):
    store = stored(tmp_path, "The cat\n\n" + "sees " * 30, "lines")
    rows = [store.columns[0][row].tolist() for row in range(store.count)]
    assert {(WORDS.tokens[row[0]], row[-1]) for row in rows} == {("[CLS]", WORDS.eos_id)}
    assert store.longest == 16
    assert "".join(map(WORDS.decode, rows)) == "The cat" + ("sees " * 30).strip()


def test_shards_are_read_as_their_task_needs(tmp_path):
    records = [
        {"x": [5, WORDS.mask_id, 7, 9, 0], "y": [0, 6, 8, 0, 0]},
        {"x": [5, 6, 0, 0, 0], "y": [-100, 6, 0, 0, 0]},
    ]
    store = stored(tmp_path, records)
    batch = Collator("masked", store, WORDS).of_examples([0, 1], ANY)
    assert batch.inputs[0].tolist() == records[0]["x"]
    assert batch.targets.tolist() == [[IGNORED, 6, 8, IGNORED, IGNORED], [IGNORED, 6, *[IGNORED] * 3]]
    assert batch.present.sum(1).tolist() == [5, 3]  # Here 0 is the end token too, so one stays.
    with pytest.raises(UserError, match="already masked, which a causal model cannot"):
        Collator("causal", store, WORDS)
    plain = Collator("causal", stored(tmp_path / "plain", [{"x": [5, 6, 7]}]), WORDS).of_examples([0], ANY)
    assert (plain.inputs.tolist(), plain.targets.tolist()) == ([[5, 6]], [[6, 7]])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [5, 999]}, "line 2 has ids from 5 to 999"),
        ({"x": [5, 1.5]}, "line 2 does not hold lists"),
        ({"x": [5, 6], "y": [1]}, "line 2 has 2 ids and 1 labels"),
        ({"x": [5, 6], "y": [0, 6]}, "with labels and records without"),
    ],
)
def test_a_faulty_record_is_named(second, message, tmp_path):
    with pytest.raises(UserError, match=message):
        stored(tmp_path, [{"x": [5, 6]}, second])


def test_targets_that_begin_otherwise_than_decoding_would_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"begins with '<go>'.*data\.pairs\.target_begin"):
        stored(tmp_path, [{"x": [5, 0], "y": [WORDS.tokens.index("<go>"), 6, 0]}], "pairs")


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return stored(
        tmp_path_factory.mktemp("numbered"), [{"x": [row + 1] * (2 + row % 9)} for row in range(203)]
    )


@given(rows=st.integers(1, 250), workers=st.integers(0, 3), ranks=st.integers(1, 3))
def test_all_ranks_and_workers_together_see_each_record_once_an_epoch(numbered, rows, workers, ranks):
    stream = Examples(numbered, Collator("causal", numbered, WORDS), rows, seed=1, at_random=False)
    stream.workers = workers
    assert stream.batches_per_epoch == 203 / rows
    batches = [next(stream) for _ in range(-(-3 * 203 // rows))]
    seen = [
        first_id
        for batch in batches
        for rank in range(ranks)
        for first_id in batch.part(rank, ranks).inputs[:, 0].tolist()
    ]
    epochs = [seen[start : start + 203] for start in (0, 203, 406)]
    assert all(Counter(epoch) == Counter(range(1, 204)) for epoch in epochs)
    assert epochs[0] != epochs[1]


def test_batches_hold_like_lengths_and_resume_from_the_last_that_was_handed_out(numbered):
    first, second = (Examples(numbered, Collator("masked", numbered, WORDS), 4, 1, False) for _ in range(2))
    first.workers = 2
    batches = [next(first) for _ in range(150)]
    assert sum(batch.tokens for batch in batches) > 0.93 * sum(batch.inputs.numel() for batch in batches)
    second.load_state_dict(first.state_dict())
    for _ in range(3):
        assert torch.equal(next(first).inputs, next(second).inputs)
