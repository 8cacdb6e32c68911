"""The verbs take models and data in memory, give what their files would, and leave them unchanged."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import parelm
from parelm.core.errors import UserError
from parelm.runner.in_memory import saving

from support import chats, encoders, families, tiny

TEXTS = [tiny.story(8, seed) for seed in range(12)]


@pytest.fixture
def loaded(tmp_path):
    source, network = families.checkpoint(tmp_path / "source")
    return source, network, transformers.AutoTokenizer.from_pretrained(source)


def test_a_model_and_strings_score_as_their_files_do(loaded, tmp_path):
    source, network, tokenizer = loaded
    file = chats.write(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    wanted = parelm.evaluate(source, file, device="cpu")
    assert parelm.evaluate(network, TEXTS, tokenizer=tokenizer) == wanted
    assert parelm.evaluate((network, tokenizer), ({"text": text} for text in TEXTS)) == wanted


def test_a_peft_model_is_merged_in_a_copy(loaded, tmp_path):
    _, network, tokenizer = loaded
    adapted = peft.get_peft_model(
        network, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    before, settings, ids = copy.deepcopy(adapted.state_dict()), network.config.to_dict(), families.probe()
    found = families.our_log_probs(parelm.load(adapted, tokenizer=tokenizer).model, ids)
    assert torch.allclose(found, families.log_probs_of(adapted.eval(), ids), atol=1e-4)
    assert tiny.same_tensors(adapted.state_dict(), before)
    assert network.config.to_dict() == settings


def test_a_run_keeps_its_inputs_resumes_with_the_same_and_refuses_others(loaded, tmp_path):
    _, network, tokenizer = loaded
    network.config.architectures, recipe = None, tiny.recipe(steps=2)

    def train(texts):
        return parelm.train(recipe, model=network, tokenizer=tokenizer, data=texts, out=tmp_path / "run")

    before, run = copy.deepcopy(network.state_dict()), train(TEXTS)
    assert train(iter(TEXTS)).report == run.report
    assert tiny.same_tensors(network.state_dict(), before)
    assert network.config.architectures is None
    with pytest.raises(UserError, match="The data is not what the run"):
        train(TEXTS[1:])


def test_a_datasets_classes_keep_their_names_and_its_splits_theirs():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features)
    with saving() as saved:
        folder = saved.data(datasets.DatasetDict(train=rows, validation=rows))
        lines = (folder / "valid.jsonl").read_text().splitlines()
        from_frame = saved.data(rows.to_pandas(), "frame").read_text().splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["yes", None]
    assert json.loads(from_frame[0]) == {"text": "a", "label": 1}


def test_predictions_are_made_after_the_call_has_returned(tmp_path):
    predictions = parelm.predict(encoders.checkpoint(tmp_path, "classes"), encoders.sentences(3))
    assert [one.examples[0]["text"] for one in predictions] == encoders.sentences(3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        (7, "is a int"),
        (["a", ("b", "c")], "Item 2 of `data` is a tuple"),
        ([__file__], "name of a file"),
        ([Path("a.txt")], "name of a file"),
        ({"text": ["a"]}, "Give its rows"),
        ([{"text": object()}], "no text or number"),
    ],
)
def test_data_that_would_be_misread_is_refused(data, message, loaded):
    with pytest.raises(UserError, match=message):
        parelm.evaluate(loaded[0], data)


def test_a_model_needs_its_tokenizer_and_a_name_needs_none(loaded):
    source, network, tokenizer = loaded
    with pytest.raises(UserError, match="needs its transformers tokenizer"):
        parelm.generate(network)
    with pytest.raises(UserError, match="Leave it out"):
        parelm.generate(source, tokenizer=tokenizer)
    with pytest.raises(UserError, match="A Linear is no model"):
        parelm.generate(torch.nn.Linear(1, 1))
