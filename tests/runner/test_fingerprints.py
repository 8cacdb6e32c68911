"""A run never answers for a model, a file or a flag other than those that it began with."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

import parelm
from parelm.core.errors import UserError
from parelm.models.io import fingerprint as module
from parelm.models.io.fingerprint import changed_files, fingerprint
from parelm.models.weights import weights_fingerprint
from parelm.planner import max_loss

from support import chats, tiny


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")


def retrain(folder):
    """Only a norm, which no adapter touches."""
    tensors = load_file(path := folder / "model.safetensors")
    tensors = {name: tensor + 0.5 * (name == "model.norm.weight") for name, tensor in tensors.items()}
    save_file(tensors, path, {"format": "pt"})


EDITS = {
    "model.safetensors": retrain,
    "config.json": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.01),
    "tokenizer.json": lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"}),
    "chat_template.jinja": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
}


def stop(progress):
    raise KeyboardInterrupt


@pytest.fixture
def base(tmp_path):
    return chats.checkpoint(tmp_path / "base")


@pytest.fixture
def train(base, short_text, tmp_path):
    def run(settings=(), model=base, out="run", data=short_text, **options):
        return parelm.train(
            tiny.recipe(steps=2), settings, model=model, data=data, out=tmp_path / out, **options
        )

    return run


@pytest.fixture
def tune(tmp_path):
    data = chats.write(tmp_path / "chats.jsonl", chats.varied(20))
    return lambda model, out="tuned", settings={}, **options: parelm.train(
        "lora", chats.QUICK | settings, model=model, data=data, out=tmp_path / out, steps=1, **options
    )


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "interrupted"])
def test_any_change_to_the_model_is_refused_by_its_file_until_it_is_restored(finished, base, train, tmp_path):
    if finished:
        train()
    else:
        with pytest.raises(KeyboardInterrupt):
            train(callbacks=[stop])
    copy = shutil.copytree(base, tmp_path / "copy")
    for name, edit in EDITS.items():
        edit(base)
        with pytest.raises(UserError, match=f"{name} of the model '.*base' has changed"):
            train()
        shutil.rmtree(base)
        shutil.copytree(copy, base)
    assert train().report["stages"]


def test_what_leaves_the_model_the_same_is_no_change_and_a_finished_run_does_not_need_it(base, train):
    report = train().report
    edit_json(base / "config.json", transformers_version="99.0")
    for name in ("README.md", "trainer_state.json", "optimizer.pt", "model.gguf"):
        (base / name).write_text("{}")
    assert train().report == report
    (base / "model.safetensors").unlink()
    assert train().report == report
    shutil.rmtree(base)
    assert train().report == report


def test_shrink_refuses_a_model_that_was_trained_again(base, text, tmp_path):
    options = {"data": text, "quick": True, "minutes": 0.01, "out": tmp_path / "run"}
    parelm.shrink(base, **options)
    retrain(base)
    with pytest.raises(UserError, match="has changed since the run"):
        parelm.shrink(base, **options)


def test_a_trial_of_max_loss_serves_again_only_for_the_same_model(base, text, tmp_path, monkeypatch):
    losses = []

    def one_trial(trial, sizes, *_):
        losses.append(
            (trial(sizes.at(5)), next(tmp_path.glob("run/trials/*/report.json")).stat().st_mtime_ns)
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(max_loss, "smallest_size", one_trial)
    for edit in (str, str, retrain):
        edit(base)
        with pytest.raises(KeyboardInterrupt):
            parelm.shrink(base, data=text, specialize=True, max_loss="5%", minutes=0.01, out=tmp_path / "run")
    assert losses[0] == losses[1]
    assert losses[2][0] != losses[0][0]


def test_an_adapter_and_a_run_from_it_know_the_whole_base(base, tune, train, tmp_path):
    adapter = tune(base)
    train(model=adapter)
    copy = shutil.copytree(base, tmp_path / "copy")
    for name in ("model.safetensors", "config.json"):
        EDITS[name](base)
        with pytest.raises(UserError, match=f"has changed since the adapter .* in {name}"):
            parelm.load(adapter)
        with pytest.raises(UserError, match=f"{name} of the model '.*base' has changed"):
            train(model=adapter)
        shutil.copytree(copy, base, dirs_exist_ok=True)
    template = parelm.load(adapter).tokenizer.settings["chat_template"]
    EDITS["chat_template.jinja"](base)
    assert parelm.load(adapter).tokenizer.settings["chat_template"] == template


def test_a_run_of_a_model_in_memory_answers_and_exports_after_it_is_moved(base, tune, tmp_path):
    pair = (
        transformers.AutoModelForCausalLM.from_pretrained(base),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    text = chats.write(tmp_path / "valid.jsonl", chats.varied(2))
    loss = parelm.evaluate(run := tune(pair), text).loss
    moved = run.folder.rename(tmp_path / "moved")
    assert parelm.evaluate(moved, text).loss == loss
    assert parelm.train(moved / "recipe.yaml", out=moved).report == run.report
    assert tune(pair, "moved", {"export": ["hf"]}).report["exports"]


def test_a_file_that_the_recipe_names_counts_by_its_content(base, tune, tmp_path):
    (template := tmp_path / "own.jinja").write_text(chats.TEMPLATES["default system"], "utf-8")
    tune(base, settings={"data.chat_template": str(template)})
    template.write_text("Hark! " + chats.TEMPLATES["default system"], "utf-8")
    with pytest.raises(UserError, match=r"The file '.*own\.jinja' has changed"):
        tune(base, settings={"data.chat_template": str(template)})


def test_a_changed_teacher_is_refused(base, train):
    settings = {"objective": {"kind": "distill", "teacher": str(base)}}
    train(settings, model=None)
    retrain(base)
    with pytest.raises(UserError, match="has changed since"):
        train(settings, model=None)


def test_an_edited_copy_of_the_recipe_is_a_change_and_stays_as_it_is(train):
    run = train()
    edited = (path := run.folder / "recipe.yaml").read_text().replace("steps: 2", "steps: 3")
    path.write_text(edited)
    with pytest.raises(UserError, match="steps was 2 and is now 3"):
        parelm.train(path, out=run.folder)
    assert train({"export": ["hf"]}).report["stages"][0]["training"]["steps"] == 2
    assert path.read_text() == edited


def test_a_changed_flag_is_named_with_both_values(base, train, text, short_text, tmp_path):
    train(seed=1)
    other = shutil.copytree(base, tmp_path / ("long-" * 20))
    for options, message in [
        ({"seed": 2}, "--seed was 1 and is now 2"),
        ({}, "--seed was 1 and is now not given"),
        ({"seed": 1, "steps": 3}, "--steps was not given and is now 3"),
        ({"seed": 1, "encoding": "utf-8"}, "--encoding was not given and is now utf-8"),
        ({"seed": 1, "settings": ["optimizer.lr=0.5"]}, "optimizer.lr was not given and is now 0.5"),
        ({"seed": 1, "model": other}, f"--model was {base} and is now {other}"),
        ({"seed": 1, "data": text}, f"--data was {short_text} and is now {text}"),
        ({"seed": 1, "test": text}, f"--test was not given and is now {text}"),
    ]:
        with pytest.raises(UserError) as refusal:
            train(**options)
        assert message in str(refusal.value)


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "interrupted"])
def test_a_run_of_an_earlier_release_keeps_its_fingerprint_of_the_weights(finished, base, train):
    header = json.loads((path := train().folder / "run.json").read_text())
    inputs = {
        "text": header["inputs"]["text"],
        "model": {str(base): weights_fingerprint(parelm.load(base).model)},
    }
    earlier = {key: header[key] for key in ("format", "begun_by", "reading_rules")}
    path.write_text(json.dumps(earlier | {"format_version": 1, "inputs": inputs}))
    if not finished:
        path.with_name("report.json").unlink()
    train()
    assert json.loads(path.read_text())["inputs"] == inputs
    if not finished:
        path.with_name("report.json").unlink()
    retrain(base)
    with pytest.raises(UserError, match=r"The model '.*base' has changed"):
        train()


def test_a_hub_model_changes_with_its_files_and_not_with_its_commit_or_its_cache(base, tmp_path, monkeypatch):
    def download(_, name):
        if not (base / name).is_file():
            return None
        (snapshot := tmp_path / commit).mkdir(exist_ok=True)
        shutil.copy(base / name, snapshot)
        return snapshot / name

    monkeypatch.setattr(module, "pretrained_file", download)
    commit = "first"
    for name in ("model.safetensors", "tokenizer.json"):
        download("owner/name", name)
    known = fingerprint("owner/name")
    commit = "second"
    assert changed_files("owner/name", known) == []
    commit = "first"
    download("owner/name", "generation_config.json")
    assert changed_files("owner/name", known) == []
    commit = "third"
    retrain(base)
    EDITS["chat_template.jinja"](base)
    assert changed_files("owner/name", known) == ["chat_template.jinja", "model.safetensors"]
