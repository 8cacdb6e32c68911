import json

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.trimming import trim_tokenizer
from parelm.models.surgery.vocabulary import trim_to

from support import tiny
from support.foreign_tokenizers import LLAMA3_RULE, WHOLE_WORD, byte_level, sentencepiece_style, split_by

NARROW = "The teacher counts the morning. " * 40 + "Nobody carries bread."
WHOLE = tiny.tokenizer(vocab_size=400)
TRIMMED = trim_tokenizer(WHOLE, [NARROW], 270)


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_still_round_trips(text):
    assert TRIMMED.decode(TRIMMED.encode(text + tiny.story(3))) == text + tiny.story(3)


@pytest.mark.parametrize("whole", [WHOLE, sentencepiece_style()], ids=["byte-level", "sentencepiece"])
def test_the_training_text_keeps_its_tokens_and_special_tokens_stay(whole):
    trimmed = trim_tokenizer(whole, [NARROW], None)
    assert trimmed.vocab_size < whole.vocab_size - 20
    assert trimmed.backend.encode(NARROW).tokens == whole.backend.encode(NARROW).tokens
    assert trimmed.tokens[trimmed.eos_id] == whole.tokens[whole.eos_id]
    assert trimmed.decode(trimmed.encode("Zoë 🙂 sees")) == whole.decode(whole.encode("Zoë 🙂 sees"))


def test_a_size_is_met_with_the_commonest_tokens_or_refused_with_the_least():
    assert 267 <= TRIMMED.vocab_size <= 270
    assert "The" in TRIMMED.tokens
    assert "Nobody" not in TRIMMED.tokens
    with pytest.raises(UserError, match="needs 257 tokens"):
        trim_tokenizer(WHOLE, [NARROW], 100)


@pytest.mark.parametrize("family", ["own", "gpt2", "llama"])
def test_logits_of_kept_tokens_are_unchanged_and_the_embedding_stays_tied(family, tmp_path):
    def logits(model, ids):
        return model(torch.tensor([ids])).hidden[0] @ model.linear_head().weight.T

    model, rows = (
        tiny.model(
            family, WHOLE.vocab_size, **{"pad_token_id": WHOLE.vocab_size - 1} if family == "llama" else {}
        ),
        [WHOLE.tokens.index(token) for token in TRIMMED.tokens],
    )
    ids, tensors = TRIMMED.encode(NARROW[:60]), len(list(model.parameters()))
    expected = logits(model, [rows[index] for index in ids])[:, rows]
    loaded = parelm.load(trim_to(parelm.Bundle(model, WHOLE, 64), TRIMMED).save(tmp_path / "model")).model
    assert all(torch.allclose(logits(trimmed, ids), expected, atol=1e-5) for trimmed in (model, loaded))
    assert len(list(loaded.parameters())) == tensors


def test_a_run_trims_student_and_teacher_and_scores_the_original_on_the_same_text(tmp_path):
    original = str(parelm.Bundle(tiny.model("gpt2", WHOLE.vocab_size), WHOLE, 64).save(tmp_path / "original"))
    (tmp_path / "train.txt").write_text(NARROW)
    (tmp_path / "valid.jsonl").write_text("\n".join(json.dumps(tiny.story(2, seed)) for seed in range(9)))
    recipe = tiny.recipe(model=original, objective={"kind": "distill", "teacher": original})
    overrides = {"data.tokenizer.trim": "used", "export": ["gguf", "onnx", "hf"]}
    run = parelm.train(
        recipe, overrides, data=tmp_path / "train.txt", valid=tmp_path / "valid.jsonl", out=tmp_path / "run"
    )
    (before,), (after,) = run.report["originals"], run.report["stages"]
    assert (
        before["parameters"] - after["parameters"]
        == 64 * (WHOLE.vocab_size - parelm.load(run).tokenizer.vocab_size)
        > 0
    )
    assert before["valid"]["bits_per_byte"] == pytest.approx(
        parelm.evaluate(original, tmp_path / "valid.jsonl", context=16).bits_per_byte
    )
    assert after["valid"]["tokens"] > before["valid"]["tokens"]


def test_a_word_that_only_ignore_merges_gives_is_kept_if_it_is_used():
    whole = byte_level(split_by(LLAMA3_RULE), extra=[WHOLE_WORD, "Ġjxqz"], ignore_merges=True)
    trimmed = trim_tokenizer(whole, ["The zqxj"], None)
    assert trimmed.backend.encode("The zqxj").tokens == whole.backend.encode("The zqxj").tokens
    assert (WHOLE_WORD in trimmed.tokens, "Ġjxqz" in trimmed.tokens) == (True, False)
    assert trimmed.decode(trimmed.encode(" jxqz")) == " jxqz"


def _pieces(kind):
    """Latin, Greek and Han characters, with words of each, the commonest first."""
    characters, words = [*"abcdeghnorstu.,7", *"αβγ", *"北京"], ["the", "cat", "dog", "horse", "αβγ", "北京"]
    if kind == "unigram":
        entries = ["</s>", "<unk>", "▁", *characters, *(f"▁{word}" for word in words)]
        scores = [(entry, -9.0 if len(entry) == 1 else -0.1 * rank) for rank, entry in enumerate(entries)]
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, unk_id=1))
        backend.pre_tokenizer, backend.decoder = (
            tokenizers.pre_tokenizers.Metaspace(),
            tokenizers.decoders.Metaspace(),
        )
    else:
        entries = ["</s>", "<unk>", "[unused0]", *characters, *(f"##{one}" for one in characters), *words]
        vocabulary = {entry: index for index, entry in enumerate(entries)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = (
            tokenizers.pre_tokenizers.Whitespace(),
            tokenizers.decoders.WordPiece(),
        )
    backend.add_special_tokens(["</s>"])
    return Tokenizer(backend, {"eos_token": "</s>"})


@pytest.mark.parametrize("kind", ["unigram", "wordpiece"])
def test_pieces_spell_any_word_in_the_texts_scripts_and_common_ones_fill_a_size(kind):
    def split(tokenizer, text):
        return [tokenizer.tokens[index].strip("▁#") for index in tokenizer.encode(text)]

    whole, text = _pieces(kind), "the horse α"
    used = trim_tokenizer(whole, [text], None)
    assert split(used, text) == split(whole, text)
    assert ["".join(split(used, word)) for word in ("cat", "αβγ", "7", "北")] == ["cat", "αβγ", "7", "<unk>"]
    assert len(used.encode("cat")) > 1
    filled = trim_tokenizer(whole, [text], used.vocab_size + 1)
    assert [token.strip("▁") for token in set(filled.tokens) - set(used.tokens)] == ["cat"]
