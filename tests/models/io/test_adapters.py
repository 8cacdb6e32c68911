"""Adapters go to peft and come from it with equal logits."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app

from support import chats, families, tiny

IDS = torch.tensor([[5, 9, 40, 7, 300, 11]])


def ours(source, ids=IDS):
    model = parelm.load(source).model
    return model.log_probs(model(ids).hidden)


def theirs(network, ids=IDS):
    return network.eval()(input_ids=ids).logits.log_softmax(-1)


def saved_by_peft(folder, model_type="llama", change=None, padding=0, **settings):
    base = chats.checkpoint(folder / "base", model_type, tie_word_embeddings=True, padding=padding)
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens", "lm_head"]}],
    ids=str,
)
def test_resizing_to_the_tokenizer_may_have_dropped_the_bases_spare_rows(settings, tmp_path):
    tokenizer = chats.tokenizer().with_tokens(["<new>"])
    folder, adapted = saved_by_peft(
        tmp_path,
        change=lambda network: network.resize_token_embeddings(tokenizer.vocab_size),
        padding=30,
        **settings,
    )
    tokenizer.save(folder)
    ids = torch.tensor([[5, tokenizer.vocab_size - 1, 7]])
    for source in (folder, parelm.export(folder, tmp_path / "merged", format="hf").path):
        torch.testing.assert_close(ours(source, ids), theirs(adapted, ids), atol=2e-4, rtol=0)


def test_a_token_may_be_renamed_but_another_tokenizer_is_refused(tmp_path):
    folder, adapted = saved_by_peft(tmp_path)
    (tokenizer := chats.tokenizer()).save(folder)
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text("utf-8").replace("<|im_start|>", "<turn>"), "utf-8")
    assert parelm.load(folder).tokenizer.encode("<turn>") == tokenizer.encode("<|im_start|>")
    torch.testing.assert_close(ours(folder), theirs(adapted), atol=2e-4, rtol=0)
    ids = tokenizer.definition["model"]["vocab"]
    tokenizer.with_rules({"model": {"vocab": ids | {"a": ids["b"], "b": ids["a"]}}}).save(folder)
    with pytest.raises(parelm.UserError, match="is not its base model's: 'b' is id"):
        parelm.load(folder)


def test_only_a_new_token_needs_a_row(tmp_path):
    folder, adapted = saved_by_peft(tmp_path)
    for place in (folder, tmp_path / "base"):
        (tokenizer := chats.tokenizer().with_tokens(["<image>"])).save(place)
    torch.testing.assert_close(ours(folder), theirs(adapted), atol=2e-4, rtol=0)
    tokenizer.with_tokens(["<new>"]).save(folder)
    with pytest.raises(parelm.UserError, match="has no embeddings for them"):
        parelm.load(folder)


def on_a_quantized_base(folder):
    adapter, adapted = saved_by_peft(folder)
    (packed := folder / "base-4bit").mkdir()
    config = json.loads((folder / "base/config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "bitsandbytes"}})
    )
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": str(packed)})
    )
    return adapter, adapted


def test_an_adapter_that_names_a_quantized_base_takes_another(tmp_path):
    (adapter, adapted), base = on_a_quantized_base(tmp_path), tmp_path / "base"
    with pytest.raises(parelm.UserError, match=r"base-4bit, which is quantized.* --base"):
        parelm.load(adapter)
    with pytest.raises(parelm.UserError, match="is none"):
        parelm.load(base, base=base)
    command = [
        "export",
        str(adapter),
        "--base",
        str(base),
        "--format",
        "peft",
        "--out",
        str(tmp_path / "copy"),
    ]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    for source in (parelm.load(adapter, base=base), tmp_path / "copy"):
        torch.testing.assert_close(ours(source), theirs(adapted), atol=2e-4, rtol=0)


def test_with_another_base_messages_still_name_the_users_adapter(tmp_path, caplog):
    adapter, _ = on_a_quantized_base(tmp_path)
    parelm.load(adapter, base=tmp_path / "base")
    assert f"{adapter} is a LoRA adapter" in caplog.text
    with pytest.raises(parelm.UserError, match=re.escape(f"The base of the adapter {adapter} is")):
        parelm.load(adapter, base=tmp_path / "base-4bit")


@pytest.mark.slow
def test_shrink_keeps_the_base_that_it_was_given(text, tmp_path):
    (adapter, adapted), out = on_a_quantized_base(tmp_path), tmp_path / "run"
    options = {"data": text, "size": "1MB", "quick": True, "out": out}
    run = parelm.shrink(adapter, base=tmp_path / "base", **options)
    moved = (theirs(adapted) - ours(tmp_path / "base")).std()
    assert (theirs(adapted) - ours(run)).std() < moved / 10
    assert parelm.shrink(adapter, base=tmp_path / "base", **options).report == run.report
    assert parelm.train(out / "recipe.yaml", out=out).report == run.report
    with pytest.raises(parelm.UserError, match="is not what the run"):
        parelm.shrink(adapter, base=tmp_path / "base-4bit", **options)


def saved_by_mlx(folder, kind):
    """The folder, and its base with what mlx-lm computes: x·Wᵀ + scale·x·a·b, and for DoRA rows of length m."""
    network, tensors = (
        transformers.AutoModelForCausalLM.from_pretrained(chats.checkpoint(folder / "base")),
        {},
    )
    for name in ("model.layers.1.self_attn.v_proj", "model.layers.1.mlp.down_proj"):
        weight = network.get_submodule(name).weight.data
        a, b = 0.1 * torch.randn(weight.shape[1], 4), 0.1 * torch.randn(4, len(weight))
        weight += 20 * (a @ b).T
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        if kind == "dora":
            tensors[f"{name}.m"] = lengths = 1 + torch.rand(len(weight))
            weight *= (lengths / weight.norm(dim=1))[:, None]
    (adapter := folder / "adapters").mkdir()
    save_file(tensors, adapter / "adapters.safetensors")
    settings = {
        "model": "base",
        "fine_tune_type": kind,
        "iters": 9,
        "lora_parameters": {"rank": 4, "scale": 20.0},
    }
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    return adapter, network


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_adapter_of_mlx_lms_is_applied(kind, tmp_path):
    adapter, network = saved_by_mlx(tmp_path, kind)
    torch.testing.assert_close(ours(adapter), theirs(network), atol=2e-4, rtol=0)
    moved = parelm.load(adapter, base=(tmp_path / "base").rename(tmp_path / "elsewhere"))
    torch.testing.assert_close(ours(moved), theirs(network), atol=2e-4, rtol=0)


@pytest.mark.parametrize("scale", ["null", "NaN"])
def test_an_adapter_of_mlx_lms_needs_its_scale(scale, tmp_path):
    config = saved_by_mlx(tmp_path, "lora")[0] / "adapter_config.json"
    config.write_text(config.read_text().replace("20.0", scale))
    with pytest.raises(parelm.UserError, match="no valid rank and scale"):
        parelm.load(config.parent)


def test_full_tuning_by_mlx_lm_is_refused_with_its_own_remedy(tmp_path):
    with pytest.raises(parelm.UserError, match=r"fine_tune_type=full.*mlx_lm\.fuse"):
        parelm.load(saved_by_mlx(tmp_path, "full")[0])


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


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8}},
    "qwen3_5": {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}},
}


def multimodal(folder, model_type):
    tokenizer = chats.tokenizer()
    text = families.config(f"{model_type}_text", tokenizer).to_dict() | {"final_logit_softcapping": None}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **TOWERS[model_type])
    return families.saved(
        folder, tiny.scramble(transformers.AutoModelForImageTextToText.from_config(config)), tokenizer
    )


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", TOWERS)
def test_peft_applies_our_adapter_to_a_multimodal_base(model_type, tmp_path):
    run = tuned(source := multimodal(tmp_path / "base", model_type), tmp_path / "run")
    network = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")
    torch.testing.assert_close(ours(run), theirs(network), atol=2e-4, rtol=0)
    assert (ours(run) - ours(source)).abs().max() > 0.01


def test_an_adapter_that_also_reaches_the_vision_tower_gives_its_text_model(tmp_path, caplog):
    network = transformers.AutoModelForCausalLM.from_pretrained(multimodal(tmp_path / "base", "gemma3"))
    adapted = peft.get_peft_model(
        network, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(ours(tmp_path / "adapter"), theirs(adapted), atol=2e-4, rtol=0)
    assert "not used, such as model.vision_tower" in caplog.text


def test_a_model_without_an_adapter_has_none_to_export(tmp_path):
    with pytest.raises(parelm.UserError, match="no adapter"):
        parelm.export(tiny.bundle("llama"), tmp_path / "adapter", format="peft")


def test_an_embedders_adapter_on_a_decoder_is_not_taken_for_a_generator(tmp_path):
    body = transformers.AutoModel.from_pretrained(chats.checkpoint(tmp_path / "base"))
    settings = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q_proj"])
    peft.get_peft_model(body, settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(parelm.UserError, match="nothing states its pooling"):
        parelm.load(tmp_path / "adapter")
