"""A checkpoint is loaded whole, or what is left out is said."""

import json
import shutil
from unittest import mock

import gguf
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import parelm
from parelm.core.errors import UserError
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.hub import locate
from parelm.models.io.loading import load_lazily

from support import families, tiny
from support.foreign_tokenizers import sentencepiece_style

QUICK = {"data.context": 16, "batch_size": 2, "report.speed": False, "report.max_tokens": 64}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return families.checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)[0]


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | change(tensors), folder / "model.safetensors", {"format": "pt"})


def assert_same_predictions(model, network):
    ids = families.probe()
    assert torch.allclose(families.our_log_probs(model, ids), families.log_probs_of(network, ids), atol=1e-4)


def test_blocks_that_the_config_leaves_out_are_refused(source):
    change_config(source, num_hidden_layers=1)
    with pytest.raises(UserError, match=r"model.layers.1.* and 8 more tensors.*no place"):
        parelm.load(source)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "lm_head.bias",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.norm.bias",
    ],
)
def test_a_tensor_that_the_config_has_no_place_for_is_refused(name, source):
    change_tensors(source, lambda _: {name: torch.ones(64)})
    with pytest.raises(UserError, match=name):
        parelm.load(source)


def test_another_head_beside_the_model_is_named(source, caplog):
    change_tensors(source, lambda _: {"v_head.summary.weight": torch.ones(1, 64)})
    for _ in range(2):
        caplog.clear()
        parelm.load(source)
        assert "v_head.summary.weight" in caplog.text


def test_tensors_that_transformers_passes_over_are_named(tmp_path, caplog):
    source, _ = families.checkpoint(tmp_path, "qwen3_5_text")
    change_tensors(source, lambda _: {"mtp.fc.weight": torch.ones(64, 128)})
    parelm.load(source)
    assert "mtp.fc.weight" in caplog.text


def test_constants_that_old_versions_saved_are_no_loss(source, caplog):
    change_tensors(source, lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    parelm.load(source)
    assert not caplog.text


@pytest.mark.parametrize(
    "described",
    [
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
        {"quantization_config": {"quant_method": "never-heard-of"}},
        {"quantization": {"group_size": 64, "bits": 4}},
    ],
)
def test_a_quantized_checkpoint_is_refused(described, source):
    change_config(source, **described)
    with pytest.raises(UserError, match=r"already quantized.*unquantized model"):
        parelm.load(source)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantized_tensors_are_refused_though_the_config_is_silent(dtype, source):
    name = "model.layers.0.mlp.up_proj.weight"
    change_tensors(source, lambda tensors: {name: (100 * tensors[name]).to(dtype)})
    with pytest.raises(UserError, match=f"{name}.*quantized type"):
        parelm.load(source)


def test_integer_weights_are_refused_in_a_pytorch_file_too(source):
    tensors, name = load_file(source / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    torch.save(tensors | {name: (100 * tensors[name]).to(torch.int8)}, source / "pytorch_model.bin")
    (source / "model.safetensors").rename(source / "other")
    with pytest.raises(UserError, match=f"{name}.*quantized type"):
        parelm.load(source)


def test_an_adapters_weights_without_its_config_are_named(source, caplog):
    (source / "adapter_model.safetensors").touch()
    parelm.load(source)
    assert "adapter_model.safetensors is not applied" in caplog.text


def test_generation_settings_that_are_not_obeyed_are_named(source, tmp_path, caplog):
    (source / "generation_config.json").write_text(
        '{"stop_strings": ["###"], "top_p": 0.0, "do_sample": true}'
    )
    parelm.generate(source, "The", max_tokens=2)
    assert "does not apply the model's stop_strings, top_p" in caplog.text
    parelm.export(source, tmp_path / "a.gguf")
    assert "no place for the generation settings stop_strings" in caplog.text


def test_a_model_that_expects_a_begin_token_trains_on_windows_that_start_with_it(text, tmp_path, monkeypatch):
    tokenizer, firsts, read = sentencepiece_style(), [], HuggingFaceModel.read
    source = families.saved(tmp_path / "source", families.network("gemma2", tokenizer), tokenizer)

    def watched(model, batch, state=None):
        firsts.extend(batch.inputs[:, 0].tolist())
        return read(model, batch, state)

    monkeypatch.setattr(HuggingFaceModel, "read", watched)
    parelm.train("lm", QUICK, model=source, data=text, out=tmp_path / "run", steps=3)
    assert firsts == [tokenizer.bos_id] * 6


def test_a_weight_that_is_not_finite_is_refused_by_name(source):
    change_tensors(source, lambda _: {"model.norm.weight": torch.full((64,), torch.nan)})
    with pytest.raises(UserError, match=r"model.norm.weight.*not finite"):
        parelm.load(source)


def test_an_adapter_beside_the_weights_is_never_passed_over(source):
    (source / "adapter_config.json").write_text('{"peft_type": "PROMPT_TUNING"}')
    with pytest.raises(UserError, match="adapter"):
        parelm.load(source)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert"])
def test_a_head_of_its_own_outlasts_a_flag_that_says_tied(model_type, tmp_path):
    source, network = families.checkpoint(tmp_path / "source", model_type, tie_word_embeddings=False)
    change_config(source, tie_word_embeddings=True)
    reopened = parelm.load(parelm.load(source).save(tmp_path / "ours"))
    parelm.export(reopened, tmp_path / "hf", format="hf")
    assert_same_predictions(reopened.model, network)
    assert_same_predictions(parelm.load(tmp_path / "hf").model, network)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "llava": ("llama", {"vision_config": VISION | {"model_type": "clip_vision_model"}}),
    "qwen3_5": (
        "qwen3_5_text",
        {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}},
    ),
    "gemma4": ("gemma4_text", {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8}}),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_gives_its_text_model_and_says_so(model_type, tmp_path, caplog):
    tokenizer, (text_type, settings) = tiny.tokenizer(), MULTIMODAL[model_type]
    text_config = families.config(text_type, tokenizer).to_dict() | {"final_logit_softcapping": None}
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, **settings)
    network = tiny.scramble(transformers.AutoModelForImageTextToText.from_config(config))
    bundle = parelm.load(families.saved(tmp_path / "source", network, tokenizer))
    assert "Only its text model is used" in caplog.text
    assert "llama.cpp's own mmproj file" in caplog.text
    assert bundle.model.config.config["model_type"] == text_type
    assert_same_predictions(parelm.load(bundle.save(tmp_path / "ours")).model, network)
    parelm.export(bundle, tmp_path / "a.gguf")
    half = families.saved(tmp_path / "half", network.bfloat16(), tokenizer)
    lazy, whole = (
        families.our_log_probs(load(half).model, families.probe()) for load in (load_lazily, parelm.load)
    )
    assert torch.allclose(lazy, whole, atol=1e-4)


def test_a_special_token_with_no_row_is_dropped_and_named(source, caplog):
    tiny.tokenizer().with_tokens(["<image_soft_token>"]).save(source)
    assert parelm.load(source).tokenizer.tokens == tiny.tokenizer().tokens
    assert "<image_soft_token>" in caplog.text


def test_an_end_token_with_no_row_is_refused(source):
    tokenizer = tiny.tokenizer().with_tokens(["<|im_end|>"])
    tokenizer.settings = tokenizer.settings | {"eos_token": "<|im_end|>"}
    tokenizer.save(source)
    with pytest.raises(UserError, match="320 embeddings but its tokenizer has 321"):
        parelm.load(source)


def test_the_name_license_and_base_model_reach_every_export(source, text, tmp_path):
    (source / "README.md").write_text(
        "---\nlicense: other\nlicense_name: mill-1.0\nbase_model:\n- mill/Grain-1B\n---\nText"
    )
    run = parelm.train(
        "lm", QUICK | {"export": ["hf", "onnx"]}, model=source, data=text, out=tmp_path / "run", steps=1
    )
    parelm.export(run.folder / "hf", tmp_path / "a.gguf")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    found = [
        fields[f"general.{key}"].contents()
        for key in ("name", "license", "license.name", "base_model.0.repo_url")
    ]
    assert found == ["source", "other", "mill-1.0", "https://huggingface.co/mill/Grain-1B"]
    assert "base_model: mill/Grain-1B" in (run.folder / "hf" / "README.md").read_text()
    assert b"mill-1.0" in (run.folder / "model.onnx").read_bytes()


def test_a_tilde_means_the_home_folder_everywhere(source, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(source)
    shutil.copy(text, tmp_path / "a.txt")
    settings = {
        "stages.0.model": "~/source",
        "data.tokenizer": {"kind": "model", "source": "~/source"},
        "data.path": "~/a.txt",
        "objective": {"kind": "distill", "teacher": "~/source"},
        "report.other_text": "~/a.txt",
    }
    parelm.train("lm", QUICK | settings, out="~/run", steps=1)
    parelm.export("~/source", "~/a.onnx", format="onnx")
    assert parelm.evaluate("~/a.onnx", "~/a.txt", max_tokens=50).tokens == 49
    bundle = parelm.load(parelm.load("~/run").save("~/saved"))
    parelm.save_weights(bundle.model, "~/weights.safetensors")
    parelm.load_weights(bundle.model, "~/weights.safetensors")
    assert not list(tmp_path.rglob("~"))


def test_a_revision_reaches_every_request_to_the_hub(source, monkeypatch):
    asked = []

    def from_the_folder(function, position):
        def call(*arguments, **options):
            if arguments[position] == "mill/grain":
                asked.append(options.pop("revision", None))
                arguments = (*arguments[:position], str(source), *arguments[position + 1 :])
            return function(*arguments, **options)

        return call

    for loader in (transformers.AutoConfig, transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        monkeypatch.setattr(loader, "from_pretrained", from_the_folder(loader.from_pretrained, 0))
    monkeypatch.setattr(transformers.utils, "cached_file", from_the_folder(transformers.utils.cached_file, 0))
    parelm.load("mill/grain@refs/pr/3")
    assert len(asked) > 3
    assert set(asked) == {"refs/pr/3"}


def test_a_folder_may_have_an_at_sign_in_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grain@v2").mkdir()
    assert locate("grain@v2") == ("grain@v2", None, True)
    assert locate("grain@v3") == ("grain", "v3", False)


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (errors.GatedRepoError, "gated.*huggingface.co/mill/grain,.*hf auth login"),
        (errors.RepositoryNotFoundError, "no public model mill/grain.*hf auth login"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_a_refusal_of_the_hub_is_explained(cause, message, monkeypatch):
    def refuse(*_, **__):
        raise cause("refused", response=mock.Mock(status_code=401, headers={}))

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=message):
        parelm.load("mill/grain@v9")


def test_a_decoder_with_no_family_is_scored_and_quantized_but_not_cut(text, tmp_path):
    """Cohere multiplies its logits, and its two branches share a norm."""
    tokenizer = tiny.tokenizer()
    network = tiny.scramble(
        transformers.AutoModelForCausalLM.from_config(families.config("cohere", tokenizer, logit_scale=0.5))
    )
    source = families.saved(tmp_path / "source", network, tokenizer)
    assert_same_predictions(parelm.load(source).model, network)
    with pytest.raises(UserError, match=r"(?s)does not know cohere.*quantized and scored"):
        parelm.shrink(source, data=text, size="1MB", out=tmp_path / "shrunk")
    options = {"model": source, "data": text}
    with pytest.raises(UserError, match="structure of a cohere model is not known"):
        parelm.train(
            "lm", QUICK | {"methods": [{"kind": "structured", "ffn": 0.5}]}, out=tmp_path / "cut", **options
        )
    settings = {"steps": 0, "methods": [{"kind": "gptq", "size": "200kB", "tokens": 512}]}
    report = parelm.train("lm", QUICK | settings, out=tmp_path / "run", **options).report
    assert report["stages"][0]["valid"]["loss"] == pytest.approx(
        report["originals"][0]["valid"]["loss"], rel=0.01
    )
    assert report["stages"][0]["bytes"] < report["originals"][0]["bytes"] / 3


def test_a_cap_that_the_config_does_not_explain_is_refused(tmp_path, monkeypatch):
    """Even where the logits are too small to show it."""
    source, _ = families.checkpoint(tmp_path, "gemma2", final_logit_softcapping=300.0)
    monkeypatch.setattr("parelm.models.hf.family_of", lambda _: families.families()["llama"])
    with pytest.raises(UserError, match="plain linear head"):
        parelm.load(source)


def unigram_pieces(first):
    trained = tokenizers.SentencePieceUnigramTokenizer()
    trained.train_from_iterator([tiny.story()], vocab_size=80, show_progress=False)
    pieces = json.loads(trained.to_str())["model"]["vocab"]
    return [(token, 0.0) for token in first] + [tuple(piece) for piece in pieces]


def test_xlm_r_is_tuned_and_fills_masks_in_onnx_as_in_transformers(text, tmp_path):
    tokenizer = transformers.XLMRobertaTokenizer(
        vocab=[*unigram_pieces(["<s>", "<pad>", "</s>", "<unk>"]), ("<mask>", 0.0)]
    )
    config = transformers.XLMRobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=130, **VISION)
    for part in (tiny.scramble(transformers.XLMRobertaForMaskedLM(config)), tokenizer):
        part.save_pretrained(tmp_path / "source")
    settings = QUICK | {"export": ["onnx", "hf"]}
    run = parelm.train("mlm", settings, model=tmp_path / "source", data=text, out=tmp_path / "run", steps=2)
    (best,) = transformers.pipeline("fill-mask", str(run.folder / "hf"))("The cat sees <mask>", top_k=1)
    assert (
        best["token_str"].strip()
        in parelm.generate(run.folder / "model.onnx", "The cat sees <mask>").split("sees")[1]
    )
    assert run.report["exports"][0]["valid"]["loss"] == pytest.approx(
        run.report["stages"][0]["valid"]["loss"], rel=0.01
    )


def test_mt5_is_tuned_and_scores_in_onnx_as_in_transformers(tmp_path):
    tokenizer = transformers.T5Tokenizer(vocab=unigram_pieces(["<pad>", "</s>", "<unk>"]), extra_ids=0)
    config = transformers.MT5Config(
        vocab_size=len(tokenizer), d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    network = transformers.MT5ForConditionalGeneration(config)
    network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone())  # As in the published ones.
    for part in (tiny.scramble(network), tokenizer):
        part.save_pretrained(tmp_path / "source")
    source, target = "The cat sees the bridge", "bridge the sees cat The"
    (tmp_path / "one.tsv").write_text(f"{source}\t{target}\n")
    wanted = network(**tokenizer(source, text_target=target, return_tensors="pt")).loss.item()
    parelm.export(tmp_path / "source", tmp_path / "a.onnx", format="onnx", weights="f32")
    for model in (tmp_path / "source", tmp_path / "a.onnx"):
        assert parelm.evaluate(model, tmp_path / "one.tsv").loss == pytest.approx(wanted, rel=1e-4)
    pairs = tiny.write_pairs(tmp_path / "pairs.tsv", 60)
    settings = {
        "batch_size": 4,
        "optimizer.lr": 3e-3,
        "report.speed": False,
        "report.max_tokens": 32,
        "report.beams": 1,
    }
    report = parelm.train(
        "seq2seq", settings, model=tmp_path / "source", data=pairs, out=tmp_path / "run", steps=4
    ).report
    assert report["stages"][0]["valid"]["loss"] < report["originals"][0]["valid"]["loss"]
