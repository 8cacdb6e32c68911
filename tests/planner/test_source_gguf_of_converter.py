"""`--source-gguf` on files of llama.cpp's own converter, beside what llama.cpp's own quantizer makes of them."""

import base64
import json
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import parelm
from parelm.data.chat.chatml import with_chat_template

from support import converter, families, gguf_files, servers, tiny, unlisted

pytestmark = [pytest.mark.converter, pytest.mark.llama]


def divergence(file, source):
    """The mean KL divergence in llama.cpp, on text that neither quantizer has seen."""
    rows = torch.tensor(tiny.tokenizer().encode(tiny.story(200, seed=5))[: 8 * 120]).view(8, -1)
    found, wanted = (
        torch.cat([families.llama_cpp_log_probs(one, ids) for ids in rows]) for one in (file, source)
    )
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def quantized_by_llama_cpp(source, text):
    matrix, file = source.with_name("imatrix.gguf"), source.with_name("theirs.gguf")
    reading = ["-f", text, "-c", 128, "--chunks", 16, "--no-ppl"]
    for command in (
        ["llama-imatrix", "-t", 1, "-m", source, *reading, "-o", matrix],
        ["llama-quantize", "--imatrix", matrix, source, file, "Q4_K_M", 1],
    ):
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return file


@pytest.mark.server
@pytest.mark.parametrize("model_type", unlisted.COMPARED)
def test_the_file_is_nearer_its_source_than_llama_quantizes_of_that_size(model_type, text, tmp_path, caplog):
    model = unlisted.checkpoint(tmp_path / "model", model_type)
    theirs = quantized_by_llama_cpp(source := converter.convert(model, tmp_path / "source.gguf"), text)
    size = theirs.stat().st_size
    run = parelm.shrink(model, source_gguf=source, data=text, size=size, quick=True, out=tmp_path / "run")
    ours = run.folder / "model.gguf"
    found, rival = divergence(ours, source), divergence(theirs, source)
    print(f"{model_type}: KL {found:.5f} in {ours.stat().st_size} bytes, against {rival:.5f} in {size}")
    assert ours.stat().st_size <= size
    assert found < rival
    assert "match none" not in caplog.text
    assert gguf_files.metadata(ours) == gguf_files.metadata(source)


@pytest.mark.parametrize(
    ("model_type", "flags", "unmatched"),
    [
        ("bloom", [], 0),  # The converter states a context, and the model has none.
        ("deepseek_v3", ["--outtype", "bf16"], 2),  # The converter transposes a part of one matrix.
        ("gemma3n_text", [], 0),
        ("gpt_oss", [], 6),  # transformers holds its experts transposed.
        ("mixtral", ["--split-max-tensors", "9", "--fuse-qkv"], 0),
        ("mamba2", [], 0),
        ("nemotron_h", [], 0),  # Its experts have no gate.
        ("qwen3_next", ["--fuse-gate-up-exps", "--no-mtp"], 0),
    ],
)
def test_unusual_layouts_run_in_llama_cpp(model_type, flags, unmatched, text, tmp_path, caplog):
    model = unlisted.checkpoint(tmp_path / "model", model_type)
    converter.convert(model, tmp_path / "source.gguf", *flags)
    source = min(tmp_path.glob("source*.gguf"))
    run = parelm.shrink(model, source_gguf=source, data=text, size="q5_k_m", quick=True, out=tmp_path / "run")
    assert (f"{unmatched} of the" in caplog.text) if unmatched else ("match none" not in caplog.text)
    assert run.report["exports"][0]["run"]
    assert divergence(run.folder / "model.gguf", source) < 0.05


def test_layers_for_multi_token_prediction_stay_in_the_file(text, tmp_path, caplog):
    model = unlisted.checkpoint(tmp_path / "model", "glm4_moe")
    tensors, extra = load_file(model / "model.safetensors"), "model.layers.2."
    for name in [name for name in tensors if name.startswith("model.layers.1.")]:
        tensors[name.replace("model.layers.1.", extra)] = -tensors[name]
    tensors |= {f"{extra}{name}.weight": torch.ones(256) for name in ("enorm", "hnorm", "shared_head.norm")}
    tensors[f"{extra}eh_proj.weight"] = torch.randn(256, 512)
    tensors[f"{extra}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    source = converter.convert(model, tmp_path / "source.gguf")
    run = parelm.shrink(model, source_gguf=source, data=text, size="q4_k_m", quick=True, out=tmp_path / "run")
    found, wanted = map(gguf_files.values, (run.folder / "model.gguf", source))
    assert found.keys() == wanted.keys()
    name = "blk.2.nextn.eh_proj.weight"
    assert 0 < (found[name] - wanted[name]).norm() < 0.1 * wanted[name].norm()
    assert divergence(run.folder / "model.gguf", source) < 0.05


@pytest.mark.server
@pytest.mark.parametrize("has_source", [True, False])
def test_llama_cpps_own_mmproj_file_works_beside_that_of_a_multimodal_model(has_source, text, tmp_path):
    tokenizer = with_chat_template(tiny.tokenizer())
    usual = {"num_hidden_layers": 6, "layer_types": None, "final_logit_softcapping": None}
    language = families.config("gemma3_text", tokenizer, **usual)
    vision = {"image_size": 56, "patch_size": 14, "num_hidden_layers": 1}
    vision |= {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=language, vision_config=vision, mm_tokens_per_image=4)
    whole = tiny.scramble(transformers.AutoModelForImageTextToText.from_config(config))
    model = families.saved(tmp_path / "model", whole.bfloat16(), tokenizer)
    stored = load_file(model / "model.safetensors")  # The converter knows only the published names.
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): stored[name] for name in stored}
    save_file(published, model / "model.safetensors", {"format": "pt"})
    preprocessor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 4}
    (model / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    source = converter.convert(model, tmp_path / "source.gguf") if has_source else None
    mmproj = converter.convert(model, tmp_path / "mmproj.gguf", "--mmproj")
    run = parelm.shrink(model, source_gguf=source, data=text, quick=True, out=tmp_path / "run")

    picture = base64.b64encode(b"P6 56 56 255 " + bytes(range(56)) * 3 * 56).decode()
    words = {"type": "text", "text": "What is this?"}
    image = {"type": "image_url", "image_url": {"url": f"data:image/ppm;base64,{picture}"}}
    with servers.llama_server(run.folder / "model.gguf", "--mmproj", mmproj, "--no-warmup") as url:
        # A random model may write half of a character, on which the server fails.
        requests = (
            {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "grammar": 'root ::= "a"'}
            for content in ([words], [image, words])
        )
        without, with_image = (servers.post(f"{url}/chat/completions", body)["usage"] for body in requests)
    assert with_image["prompt_tokens"] >= without["prompt_tokens"] + config.mm_tokens_per_image


@pytest.mark.ollama
def test_ollama_runs_the_folder_to_ship(text, tmp_path):
    model = unlisted.checkpoint(tmp_path / "model", "starcoder2")
    source = converter.convert(model, tmp_path / "source.gguf")
    run = parelm.shrink(model, source_gguf=source, data=text, quick=True, out=tmp_path / "run")
    prompt, options = tiny.story(2), {"num_predict": 1, "num_thread": 1}
    with servers.ollama(tmp_path / "ollama") as ollama:
        ollama.create("tiny", run.folder / "dist/Modelfile")
        request = {"model": "tiny", "prompt": prompt, "stream": False, "options": options}
        answer = servers.post(f"{ollama.url}/api/generate", request)
    assert answer["prompt_eval_count"] == len(tiny.tokenizer().encode(prompt))
