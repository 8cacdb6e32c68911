import pytest
import transformers

import parelm

pytestmark = [pytest.mark.hub, pytest.mark.data]
PERPLEXITIES = {"distilbert/distilgpt2": 51.22, "HuggingFaceTB/SmolLM2-135M": 20.93}


@pytest.mark.parametrize("name", PERPLEXITIES)
def test_perplexity_equals_that_measured_with_transformers(name, real_data):
    text = real_data / "wikitext-2-raw/test.txt"
    scores = parelm.evaluate(name, text, context=512, max_tokens=4096, separate_windows=True)
    assert (scores.tokens, round(scores.perplexity, 2)) == (4088, PERPLEXITIES[name])


@pytest.mark.llama
@pytest.mark.parametrize("name", PERPLEXITIES)
def test_a_pruned_and_quantized_model_runs_in_llama_cpp(name, real_data, tmp_path):
    overrides = {
        "methods": [
            {"kind": "gradual_magnitude", "sparsity": 0.1},
            {"kind": "qat", "bits": 4, "embedding_bits": 8},
        ],
        "batch_size": 1,
        "data.context": 128,
        "validation": {"every": "100%", "max_tokens": 128},
        "report": {"max_tokens": 256, "speed": False, "other_text": False},
        "export": "gguf",
    }
    report = parelm.train(
        "lm", overrides, model=name, data=real_data / "sgd/text/valid.txt", steps=4, out=tmp_path
    ).report
    (stage,), (exported,) = report["stages"], report["exports"]
    assert stage["valid"]["loss"] < stage["before_recovery"]["loss"]
    assert exported["valid"]["loss"] == pytest.approx(stage["valid"]["loss"], rel=0.02)
    assert exported["bytes"] < stage["parameters"]


@pytest.mark.llama
def test_a_chat_model_keeps_its_template_and_still_answers(tmp_path):
    import llama_cpp

    parelm.export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "chat.gguf", weights="q8_0")
    model = llama_cpp.Llama(str(tmp_path / "chat.gguf"), verbose=False, n_threads=1, n_threads_batch=1)
    question = {"role": "user", "content": "What is the capital of France?"}
    (reply,) = model.create_chat_completion([question], max_tokens=200, temperature=0)["choices"]
    assert "<|im_start|>" in model.metadata["tokenizer.chat_template"]
    assert ("Paris" in reply["message"]["content"], reply["finish_reason"]) == (True, "stop")


def test_a_pretrained_encoder_fills_masks_as_in_transformers_and_in_onnx(real_data, tmp_path):
    name, prompt = "distilbert/distilbert-base-uncased", "The capital of Germany is [MASK]."
    (best,) = transformers.pipeline("fill-mask", name)(prompt, top_k=1)
    bundle = parelm.load(name)
    parelm.export(bundle, tmp_path / "a.onnx", format="onnx", weights="q8_0")
    text = real_data / "wikitext-2-raw/valid.txt"
    ours, theirs = (
        parelm.evaluate(each, text, context=128, max_tokens=1500) for each in (bundle, tmp_path / "a.onnx")
    )
    assert theirs.loss == pytest.approx(ours.loss, rel=0.03)
    assert ours.loss < 3.5
    assert parelm.generate(tmp_path / "a.onnx", prompt).split()[-2] == best["token_str"]


def test_t5_is_tuned_rounded_and_translates_in_onnx(real_data, tmp_path):
    overrides = {
        "data.pairs.prefix": "translate English to German: ",
        "methods": [{"kind": "qat", "bits": 8}],
        "batch_size": 4,
        "validation": {"every": "100%", "max_tokens": 64},
        "report": {"max_tokens": 200, "speed": False},
        "export": "onnx",
    }
    data = real_data / "tatoeba-en-de/valid.tsv"
    run = parelm.train("seq2seq", overrides, model="google-t5/t5-small", data=data, steps=2, out=tmp_path)
    (stage,), (file,) = run.report["stages"], run.report["exports"]
    assert file["valid"]["loss"] == pytest.approx(stage["valid"]["loss"], rel=0.03)
    assert file["valid"]["chrf"] > 40
    assert parelm.generate(tmp_path / "model.onnx", "The house is wonderful.") == "Das Haus ist wunderbar."
