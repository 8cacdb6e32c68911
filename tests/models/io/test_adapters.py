"""Adapters go to peft and come from it with equal logits."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import parelm

from support import chats, families, tiny

IDS = torch.tensor([[5, 9, 40, 7, 300, 11]])


def ours(source, ids=IDS):
    model = parelm.load(source).model
    return model.log_probs(model(ids).hidden)


def theirs(network, ids=IDS):
    return network.eval()(input_ids=ids).logits.log_softmax(-1)


def saved_by_peft(folder, model_type="llama", change=None, **settings):
    base = chats.checkpoint(folder / "base", model_type, tie_word_embeddings=True)
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    if change is not None:
        change(network)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(network, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter) * parameter.requires_grad)
    adapted.save_pretrained(folder / "adapter")
    return folder / "adapter", adapted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_type": "gpt2", "bias": "all"},
        {"model_type": "phi3", "use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"trainable_token_indices": [5, 40]},
    ],
    ids=str,
)
def test_an_adapter_of_pefts_gives_pefts_logits(settings, tmp_path, caplog):
    folder, adapted = saved_by_peft(tmp_path, **settings)
    torch.testing.assert_close(ours(folder), theirs(adapted), atol=2e-4, rtol=0)
    assert "is applied to its base" in caplog.text


def test_an_adapter_beside_the_weights_is_applied_once_and_said_so(tmp_path, caplog):
    folder, adapted = saved_by_peft(tmp_path)
    for file in folder.glob("adapter_*"):
        shutil.move(file, tmp_path / "base")
    torch.testing.assert_close(ours(tmp_path / "base"), theirs(adapted), atol=2e-4, rtol=0)
    assert "beside its weights" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_the_tokens_and_template_saved_with_an_adapter_are_used(tmp_path):
    tokenizer = chats.tokenizer("Hark! " + chats.PLAIN).with_tokens(["<new>"])
    folder, adapted = saved_by_peft(
        tmp_path,
        change=lambda network: network.resize_token_embeddings(tokenizer.vocab_size),
        modules_to_save=["embed_tokens", "lm_head"],
    )
    tokenizer.save(folder)
    ids = torch.tensor([[5, tokenizer.vocab_size - 1, 7]])
    torch.testing.assert_close(ours(folder, ids), theirs(adapted, ids), atol=2e-4, rtol=0)
    assert parelm.load(folder).tokenizer.settings["chat_template"].startswith("Hark!")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "kind IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"a_later_invention": True}, "a_later_invention"),
        ({"base_model_name_or_path": "/no/such/base"}, "needs the base model /no/such/base"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(change, cause, tmp_path):
    config = saved_by_peft(tmp_path)[0] / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(parelm.UserError, match=cause):
        parelm.load(config.parent)


def tuned(source, out, **settings):
    data = chats.write(out.with_suffix(".jsonl"), chats.varied(20))
    settings = chats.QUICK | {"optimizer.lr": 0.01, "validation.keep_best": False} | settings
    return parelm.train("lora", settings, model=source, data=data, out=out, steps=3)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "base",
    [
        {"dtype": torch.bfloat16},
        {"model_type": "gpt2", "dtype": torch.float16},
        {"template": None, "tie_word_embeddings": True, "dtype": torch.bfloat16},
        {"template": None, "tie_word_embeddings": False},
    ],
    ids=str,
)
def test_peft_loads_our_adapter_with_equal_logits_and_the_export_merges_it(base, tmp_path):
    source = chats.checkpoint(tmp_path / "base", **base)
    run = tuned(source, tmp_path / "run")
    parelm.export(run, tmp_path / "adapter", format="peft")
    parelm.export(run, tmp_path / "merged", format="hf")
    ids = torch.tensor([[5, 9, parelm.load(run).tokenizer.eos_id, 7]])
    for loader, name in (
        (peft.AutoPeftModelForCausalLM, "adapter"),
        (transformers.AutoModelForCausalLM, "merged"),
    ):
        network = loader.from_pretrained(tmp_path / name, dtype=torch.float32)
        torch.testing.assert_close(ours(run, ids), theirs(network, ids), atol=2e-4, rtol=0)
    # The report measured it unmerged, and training validated it with its hooks.
    loss = parelm.evaluate(run, chats.write(tmp_path / "valid.jsonl", chats.varied(20)[-1:])).loss
    assert run.report["stages"][0]["valid"]["loss"] == pytest.approx(loss, rel=1e-4)
    assert tiny.metrics(run.folder, "valid")[-1]["loss"] == pytest.approx(loss, rel=1e-4)
    state = load_file(max(run.folder.glob("checkpoints/*/state.safetensors")))
    assert all(tensor.ndim < 2 or min(tensor.shape) <= 16 for tensor in state.values())


def test_training_goes_on_from_an_adapter_and_gives_one_for_the_same_base(tmp_path):
    folder, _ = saved_by_peft(tmp_path, target_modules=["q_proj"])
    run = tuned(folder, tmp_path / "run")
    network = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")
    assert network.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")
    torch.testing.assert_close(ours(run), theirs(network), atol=2e-4, rtol=0)
    assert tiny.metrics(run.folder, "valid")[-1]["loss"] == pytest.approx(
        run.report["stages"][0]["valid"]["loss"], rel=1e-4
    )
    tokenizer = chats.tokenizer()
    families.saved(tmp_path / "base", tiny.scramble(families.network("llama", tokenizer), seed=1), tokenizer)
    with pytest.raises(parelm.UserError, match="has changed since"):
        parelm.load(run)


def test_a_model_without_an_adapter_has_none_to_export(tmp_path):
    with pytest.raises(parelm.UserError, match="no adapter"):
        parelm.export(tiny.bundle("llama"), tmp_path / "adapter", format="peft")
