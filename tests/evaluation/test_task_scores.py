"""Beam search, and the scores of models that are not causal."""

import itertools
from types import SimpleNamespace

import pytest
import sacrebleu
import torch

import parelm
from parelm.core.errors import UserError
from parelm.evaluation.task_scores import area_under_curve
from parelm.inference.beam_search import beam_search
from parelm.models.io.folder import Bundle
from parelm.runtimes.pytorch import TorchRuntime

from support import tiny

FRAMING = SimpleNamespace(target_begin=0, target_end=1)
SOURCES = [[2, 3, 1], [3, 1], [2, 2, 3, 0, 1], [0, 1]]


def total(model, source, path):
    ids = torch.tensor([[0, *path]])
    output = model(ids[:, :-1], model.encode_source(torch.tensor([source]), None))
    return float(model.target_log_probs(output, ids[:, 1:]).sum().detach())


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["encoder_decoder", "t5"])
@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_search_finds_what_brute_force_does(family, penalty):
    model = tiny.model(family, vocab_size=4, seed=3)
    paths = [[*path, 1] for length in range(3) for path in itertools.product((0, 2, 3), repeat=length)]
    paths += map(list, itertools.product((0, 2, 3), repeat=3))
    best = [
        max(paths, key=lambda path: total(model, source, path) / len(path) ** penalty) for source in SOURCES
    ]
    found = beam_search(TorchRuntime(Bundle(model, None, 16)), SOURCES, FRAMING, 3, 64, penalty)
    assert found == [[token for token in path if token != 1] for path in best]


def test_one_beam_is_greedy_as_in_transformers_and_batching_changes_nothing():
    model = tiny.model("t5", vocab_size=6, seed=1, tie_word_embeddings=False)
    runtime = TorchRuntime(Bundle(model, None, 16))
    theirs = [
        model._network.generate(torch.tensor([source]), max_new_tokens=9, decoder_start_token_id=0)[0, 1:]
        for source in SOURCES
    ]
    assert beam_search(runtime, SOURCES, FRAMING, 9, 1) == [ids[ids != 1].tolist() for ids in theirs]
    assert beam_search(runtime, SOURCES, FRAMING, 9, 3) == [
        beam_search(runtime, [source], FRAMING, 9, 3)[0] for source in SOURCES
    ]


def test_the_area_under_the_curve_counts_every_pair():
    positives, negatives = torch.randint(9, (40,)).float(), torch.randint(7, (55,)).float()
    wins = [(a > b) + (a == b) / 2 for a in positives.tolist() for b in negatives.tolist()]
    assert area_under_curve(positives, negatives) == pytest.approx(sum(wins) / len(wins))


@pytest.mark.parametrize("family", ["encoder", "electra", "encoder_decoder"])
def test_scores_do_not_depend_on_the_batch(family, text, tmp_path):
    bundle, data = (
        tiny.bundle(family),
        tiny.write_pairs(tmp_path / "a.tsv") if family == "encoder_decoder" else text,
    )
    scores = (parelm.evaluate(bundle, data, context=24, max_tokens=150, batch_size=rows) for rows in (1, 5))
    first, second = ({key: value for key, value in vars(one).items() if value is not None} for one in scores)
    assert first == pytest.approx(second, rel=1e-5)


def test_a_masked_score_is_of_the_positions_that_show_the_mask(tmp_path):
    bundle = tiny.bundle("encoder")
    mask = bundle.tokenizer.mask_id
    (tmp_path / "a.jsonl").write_text(f'{{"x": [5, {mask}, 7, 9], "y": [0, 6, 8, 9]}}')
    scores = parelm.evaluate(bundle, tmp_path / "a.jsonl")
    expected = -bundle.model.log_probs(bundle.model(torch.tensor([[5, mask, 7, 9]])).hidden)[0, 1, 6]
    assert (scores.tokens, scores.loss) == (1, pytest.approx(expected.item()))


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    recipe = tiny.recipe(model=tiny.OWN["encoder_decoder"], steps=120, batch_size=16, optimizer={"lr": 0.02})
    overrides = {"data.tokenizer": {"kind": "word", "lowercase": True}, "export": "onnx"}
    return parelm.train(recipe, overrides, data=tiny.write_pairs(folder / "pairs.tsv"), out=folder / "run")


@pytest.mark.slow
def test_bleu_and_chrf_are_sacrebleus_against_the_references_as_written(translator, tmp_path):
    path = tiny.write_pairs(tmp_path / "test.tsv", 12, seed=5)
    sources, references = zip(
        *(line.split("\t") for line in path.read_text("utf-8").splitlines()), strict=True
    )
    found = [parelm.generate(parelm.load(translator), source) for source in sources]
    assert found == [reference.lower() for reference in references]
    references = [f"{reply} unheard-of" for reply in found]
    path.write_text("".join(f"{a}\t{b.upper()}\n" for a, b in zip(sources, references, strict=True)), "utf-8")
    for model in (translator, translator.folder / "model.onnx"):
        scores = parelm.evaluate(model, path)
        assert 10 < scores.bleu == pytest.approx(sacrebleu.corpus_bleu(found, [references]).score)
        assert 99 > scores.chrf == pytest.approx(sacrebleu.corpus_chrf(found, [references]).score)


def test_an_option_of_another_kind_of_model_is_refused(translator, trained, text):
    for call, message in (
        (lambda: parelm.generate(translator, "A", top_k=3), "no use for top_k"),
        (lambda: parelm.generate(translator, " "), "Give --prompt"),
        (lambda: parelm.generate(trained, "A", beams=3), "no use for beams"),
        (lambda: parelm.generate(tiny.bundle("encoder"), "A"), r"Put \[MASK\] in"),
        (lambda: parelm.evaluate(tiny.bundle("encoder"), text, stride=8), "for a causal model"),
        (
            lambda: parelm.shrink(translator, data=text, size="1MB", out=translator.folder.parent / "a"),
            "causal model",
        ),
    ):
        with pytest.raises(UserError, match=message):
            call()
