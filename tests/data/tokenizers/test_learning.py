import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.core.errors import UserError
from parelm.data.tokenizers.learning import learn_tokens
from parelm.models.surgery.vocabulary import trim_to

from support import tiny

RECORDS = ["Your card_payment of 250 didn't arrive.\n"] * 30 + ["A rare zebra.\n"]
DOMAIN = "".join(RECORDS)
OLD = tiny.tokenizer()
NEW = learn_tokens(OLD, RECORDS, 100)


def test_common_words_become_tokens_and_no_id_changes():
    pieces = [NEW.decode([index]) for index in NEW.encode("Your card_payment of 250 didn't arrive.\n")]
    assert pieces == ["Your", " card", "_payment", " of", " ", "250", " didn", "'t", " arrive", ".\n"]
    assert NEW.tokens[: OLD.vocab_size] == OLD.tokens
    assert len(NEW.encode(" zebra")) > 3
    assert learn_tokens(OLD, RECORDS, 5).vocab_size == OLD.vocab_size + 5


@given(st.text())
def test_any_text_round_trips(text):
    assert NEW.decode(NEW.encode(text)) == text


def test_a_new_row_is_the_mean_of_its_old_pieces():
    bundle = tiny.bundle("llama")
    old = bundle.model.input_table().weight.detach().clone()
    new = trim_to(bundle, NEW, has_learned=True).model.input_table().weight
    assert torch.equal(new[: len(old)], old)
    assert torch.allclose(new[NEW.encode(" arrive")[0]], old[OLD.encode(" arrive")].mean(0))


@pytest.mark.llama
def test_llama_cpp_splits_text_as_we_do(tmp_path):
    from llama_cpp import Llama

    path = parelm.export(trim_to(tiny.bundle("llama"), NEW, has_learned=True), tmp_path / "a.gguf").path
    text = f"{DOMAIN[:90]}{tiny.story(5)}DIDN'T  _payment_card 2502500 世界.\r\n\n "
    assert Llama(path, vocab_only=True, verbose=False).tokenize(text.encode(), add_bos=False) == NEW.encode(
        text
    )


def test_an_original_of_as_many_tokens_is_still_scored_in_its_own(tmp_path):
    source = tiny.bundle().save(tmp_path / "model")
    (tmp_path / "a.txt").write_text(DOMAIN * 8 + tiny.story(400), "utf-8")
    changes = {"data.tokenizer.trim": OLD.vocab_size - 20, "data.tokenizer.learn": 20, "steps": 0}
    run = parelm.train(tiny.recipe(), changes, model=source, data=tmp_path / "a.txt", out=tmp_path / "run")
    assert parelm.load(run).tokenizer.vocab_size == OLD.vocab_size
    assert run.report["originals"][0]["valid"]["tokens"] != run.report["stages"][0]["valid"]["tokens"]


def test_a_teacher_that_never_read_the_new_tokens_is_refused(text, tmp_path):
    source = str(tiny.bundle().save(tmp_path / "model"))
    recipe = tiny.recipe(objective={"kind": "distill", "teacher": source})
    with pytest.raises(UserError, match="cannot teach"):
        parelm.train(recipe, {"data.tokenizer.learn": 5}, model=source, data=text, out=tmp_path / "run")
