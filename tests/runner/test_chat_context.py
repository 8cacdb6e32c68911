"""Conversations get the context that they need, up to the model's, and a run that would lose many is refused."""

import pytest

import parelm
from parelm.data.stores.examples import open_store
from parelm.recipes.loading import load_recipe

from support import chats, tiny

LONG = 1200  # Tokens, which is more than a hub model's scoring window.
SETTINGS = {key: value for key, value in chats.QUICK.items() if key != "data.context"}


def with_long_ones(path, long, short):
    question = chats.tokenizer().decode(chats.tokenizer().encode(tiny.story(600))[:LONG])
    rows = [{"messages": chats.messages(f"{number}. {question}", "Yes.")} for number in range(long)]
    return chats.write(path, [*rows, *chats.varied(short)])


def kept(folder):
    return sum(open_store(folder / name).count for name in ("train", "valid"))


@pytest.mark.parametrize("recipe", ["chat", "lora"])
def test_every_conversation_that_the_model_can_read_is_trained(recipe, tmp_path):
    model = chats.checkpoint(tmp_path / "model", max_position_embeddings=4096)
    data = with_long_ones(tmp_path / "a.jsonl", 4, 2)
    run = parelm.train(recipe, SETTINGS, model=model, data=data, out=tmp_path / "run", steps=1)
    assert kept(run.folder / "data") == 6
    assert load_recipe(recipe, model=str(run.folder)).data.context == 4096


@pytest.mark.slow
def test_shrink_keeps_them_too(tmp_path):
    model = chats.checkpoint(tmp_path / "model", max_position_embeddings=4096)
    data = with_long_ones(tmp_path / "a.jsonl", 4, 2)
    run = parelm.shrink(model, data=data, size="1MB", quick=True, out=tmp_path / "run")
    assert kept(run.folder / "data") == 6


def test_auto_is_never_more_than_the_model_has_and_no_wider_a_window_for_running_text(tmp_path):
    short, long = (str(chats.checkpoint(tmp_path / str(n), max_position_embeddings=n)) for n in (256, 4096))
    as_text = [("data.layout", "text")]
    contexts = [
        load_recipe("lora", overrides, model).data.context
        for model, overrides in (
            (short, []),
            (short, as_text),
            (long, as_text),
            (long, [("data.context", 64)]),
        )
    ]
    assert contexts == [256, 256, 1024, 64]
    assert (
        load_recipe({"data": {"layout": "chats"}, "stages": [{"model": long, "steps": 1}]}).data.context
        == 4096
    )


def test_losing_over_a_tenth_is_refused_with_the_remedy_that_there_is(tmp_path):
    model = chats.checkpoint(tmp_path / "model", max_position_embeddings=512)
    data, out = with_long_ones(tmp_path / "a.jsonl", 5, 15), tmp_path / "out"
    cause = r"conversations of .*a.jsonl are longer than the context of "
    with pytest.raises(parelm.UserError, match=cause + r"512 .*line \d. Split or shorten them\.$"):
        parelm.prepare("chat", model=model, data=data, out=out)
    with pytest.raises(parelm.UserError, match=cause + r"128 .*raise data.context"):
        parelm.prepare("lora", {"data.context": 128}, model=model, data=data, out=out)
    with pytest.raises(parelm.UserError, match=cause + r"512 .*shorten them\.$"):
        parelm.shrink(model, data=data, size="1MB", out=out)
    parelm.prepare("chat", model=model, data=with_long_ones(data, 1, 19), out=out)
    assert kept(out) == 19
