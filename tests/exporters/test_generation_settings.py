"""What a checkpoint says beside its weights and vocabulary, through model folders, exports and `generate`."""

import json

import gguf
import pytest
import tokenizers
import torch
import transformers

import parelm
from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.gguf import special_tokens
from parelm.inference.generate import Sampling
from parelm.runtimes.opening import open_runtime
from parelm.tasks.registry import task_named

from support import foreign_tokenizers as foreign
from support import tiny
from support.foreign_tokenizers import byte_level, checkpoint, special

TURNS = [f"<|over{number}|>" for number in range(6)]
WORDS = byte_level(added=[*map(special, TURNS), special("<|im_end|>")])
ID = WORDS.backend.token_to_id
FORMS = ["source", "folder", "hf", "onnx", pytest.param("gguf", marks=pytest.mark.llama)]


def in_form(source, form):
    if form == "source":
        return source
    if form == "folder":
        return parelm.load(source).save(source.parent / "folder")
    parelm.export(source, source.parent / f"out.{form}", format=form)
    return source.parent / f"out.{form}"


def generating(folder, **settings):
    return checkpoint(folder / "source", WORDS, files={"generation_config.json": settings})


def scripted(model, tokens, prompt="a", **options):
    """What `generate` gives if the model predicts these tokens, and all that it was fed."""
    runtime, script, fed = open_runtime(model, "cpu"), iter(tokens), []
    runtime.feed = lambda ids: fed.extend(ids) or 99 * torch.eye(runtime.codec.vocab_size)[next(script)]
    return "".join(
        task_named(runtime.task).answer(runtime, prompt, Sampling(max_tokens=len(tokens), **options))
    ), fed


@pytest.mark.parametrize("form", FORMS)
def test_generation_stops_at_every_end_token_and_at_no_other(form, tmp_path):
    files = {"generation_config.json": {"eos_token_id": [ID(TURNS[0]), ID("!")]}}
    model = in_form(checkpoint(tmp_path / "source", WORDS, files=files, eos_token_id=ID(TURNS[1])), form)
    for end in (TURNS[0], "!", TURNS[1], "<|endoftext|>"):
        assert scripted(model, [ID("x"), ID(end), ID("y")])[0] == "x"
    assert scripted(model, [ID("x"), ID("<|im_end|>"), ID("y")])[0] == "xy"


@pytest.mark.llama
def test_llama_cpp_itself_stops_at_each_end_token_or_it_is_said(tmp_path, caplog):
    import llama_cpp

    ends = ["<|im_end|>", *TURNS]
    path = in_form(generating(tmp_path, eos_token_id=list(map(ID, ends))), "gguf")
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    words = llama_cpp.llama_model_get_vocab(model.model)
    assert [end for end in ends if not llama_cpp.llama_vocab_is_eog(words, ID(end))] == [TURNS[-1]]
    assert f"stop at the end token {TURNS[-1]}." in caplog.text


@pytest.mark.llama
def test_another_tools_gguf_file_stops_wherever_llama_cpp_would(tmp_path, monkeypatch):
    monkeypatch.setattr(special_tokens, "END_TOKENS_KEY", "other.key")
    path = in_form(generating(tmp_path, eos_token_id=ID(TURNS[0])), "gguf")
    found = [scripted(path, [ID("x"), ID(end), ID("y")])[0] for end in (TURNS[0], "<|im_end|>", TURNS[1])]
    assert found == ["x", "x", "xy"]


def test_an_architectures_default_end_id_is_not_taken_for_an_end_token(tmp_path):
    source = checkpoint(tmp_path / "source", WORDS, eos_token_id=2)
    assert parelm.load(source).tokenizer.end_ids == [WORDS.eos_id]


def test_a_trimmed_run_exports_the_generation_settings_under_the_new_ids(text, tmp_path):
    rare = WORDS.encode("हिन्दी")[0]
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    ids = {"eos_token_id": [ID(TURNS[2]), rare], "bad_words_ids": [[ID(TURNS[3]), ID("a")]]}
    source = generating(tmp_path, **sampling, **ids)
    overrides = {"data.tokenizer.trim": "used", "export": ["hf"]}
    parelm.train(tiny.recipe(model=str(source), steps=1), overrides, data=text, out=tmp_path / "run")
    config = transformers.GenerationConfig.from_pretrained(tmp_path / "run/hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    assert len(tokenizer) < WORDS.vocab_size
    assert {key: getattr(config, key) for key in sampling} == sampling
    assert tokenizer.convert_ids_to_tokens(config.eos_token_id) == [
        TURNS[2],
        WORDS.tokens[rare],
        "<|endoftext|>",
    ]
    assert tokenizer.convert_ids_to_tokens(config.bad_words_ids[0]) == [TURNS[3], "a"]


@pytest.mark.parametrize("form", FORMS)
def test_the_models_sampling_settings_hold_unless_the_user_gives_others(form, tmp_path):
    model = in_form(generating(tmp_path, do_sample=True, top_k=1, suppress_tokens=[ID("x")]), form)
    greedy = parelm.generate(model, "The", max_tokens=9, temperature=0)
    assert parelm.generate(model, "The", max_tokens=9, seed=0) == greedy
    assert parelm.generate(model, "The", max_tokens=9, seed=0, top_k=40) != greedy
    assert scripted(model, [ID("x")])[0] != "x"


def test_a_token_id_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(UserError, match="'</s>' for a token's id"):
        parelm.load(generating(tmp_path, eos_token_id="</s>"))


def test_a_prompt_that_has_its_begin_token_gets_no_second():
    tokenizer = byte_level(begin="<|start|>")
    bundle = parelm.Bundle(tiny.model(vocab_size=tokenizer.vocab_size), tokenizer, 16)
    for prompt in ("a", "<|start|>a"):
        assert scripted(bundle, [0], prompt)[1] == [tokenizer.bos_id, ID("a")]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"chat_template.jinja": "A"}, {"default": "A"}),
        ({"chat_template.json": {"chat_template": "A"}}, {"default": "A"}),
        (
            {"chat_template.jinja": "A", "chat_template.json": {"chat_template": "B"}},
            {"default": "A", "processor": "B"},
        ),
        (
            {"chat_template.jinja": "A", "additional_chat_templates/tools.jinja": "B"},
            {"default": "A", "tools": "B"},
        ),
        (
            {
                "tokenizer_config.json": {"chat_template": [{"name": "default", "template": "A"}]},
                "additional_chat_templates/rag.jinja": "B",
            },
            {"default": "A", "rag": "B"},
        ),
    ],
)
def test_every_chat_template_reaches_every_export(files, expected, tmp_path):
    folder = in_form(checkpoint(tmp_path / "source", WORDS, files=files), "folder")
    loaded = transformers.AutoTokenizer.from_pretrained(in_form(folder, "hf")).chat_template
    assert loaded == (expected if len(expected) > 1 else expected["default"])
    fields = gguf.GGUFReader(in_form(folder, "gguf")).fields
    keys = {name: f"tokenizer.chat_template.{name}".removesuffix(".default") for name in expected}
    assert {name: fields[key].contents() for name, key in keys.items()} == expected
    stored = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    assert open_runtime(in_form(folder, "onnx")).codec.settings["chat_template"] == stored


def test_named_and_extra_special_tokens_reach_transformers(tmp_path):
    named = {"bos_token": "<|start|>", "pad_token": TURNS[0], "image_token": TURNS[1], "padding_side": "left"}
    files = {"tokenizer_config.json": named | {"additional_special_tokens": TURNS[2:4]}}
    folder = in_form(checkpoint(tmp_path / "source", WORDS, files=files), "hf")
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    assert {key: getattr(loaded, key) for key in named} == named
    assert loaded.extra_special_tokens == TURNS[2:4]
    assert transformers.GenerationConfig.from_pretrained(folder).bos_token_id == ID("<|start|>")


def test_a_token_that_is_only_appended_is_no_begin_token():
    backend, end = byte_level().backend, "<|endoftext|>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {end}", special_tokens=[(end, ID(end))]
    )
    assert Tokenizer(backend, {"eos_token": end, "bos_token": end}).bos_id is None


def as_class(folder, tokenizer, name):
    return checkpoint(
        folder / "source", tokenizer, files={"tokenizer_config.json": {"tokenizer_class": name}}
    )


def by_its_file(folder, text):
    return (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        .encode(text, add_special_tokens=False)
        .ids
    )


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"pre_tokenizer": foreign.split_by(foreign.LLAMA3_RULE)}, foreign.TELLING_TEXT),
        ({"normalizer": tokenizers.normalizers.Replace("☃", "snow")}, "a ☃"),
        ({"ignore_merges": True, "extra": [foreign.WHOLE_WORD]}, " zqxj"),
    ],
)
def test_rules_that_a_tokenizer_class_would_drop_are_kept_and_that_is_said(options, text, tmp_path, caplog):
    source = as_class(tmp_path, byte_level(**options), "GPT2Tokenizer")
    expected = by_its_file(source, text)
    assert transformers.AutoTokenizer.from_pretrained(source).encode(text) != expected
    assert transformers.AutoTokenizer.from_pretrained(in_form(source, "hf")).encode(text) == expected
    assert "follows tokenizer.json" in caplog.text


def test_an_export_reads_as_its_source_did_where_class_and_file_differ_only_on_unusual_text(tmp_path, caplog):
    source, text = as_class(tmp_path, foreign.sentencepiece("legacy"), "LlamaTokenizer"), " The cat"
    folder = in_form(in_form(source, "folder"), "hf")
    before, after = (
        transformers.AutoTokenizer.from_pretrained(path).encode(text, add_special_tokens=False)
        for path in (source, folder)
    )
    assert before == after != by_its_file(source, text) == by_its_file(folder, text)
    assert not caplog.messages


def test_it_is_said_if_an_architecture_forces_another_tokenizer_on_the_export(tmp_path, caplog):
    parelm.export(
        parelm.Bundle(tiny.model("qwen2", WORDS.vocab_size), WORDS, 16), tmp_path / "hf", format="hf"
    )
    assert "Load it with PreTrainedTokenizerFast" in caplog.text


def test_a_checkpoints_dropout_is_turned_off_and_that_is_said(tmp_path, caplog):
    tokenizer = parelm.load(checkpoint(tmp_path, byte_level(dropout=0.5))).tokenizer
    assert tokenizer.encode(tiny.story(20)) == byte_level().encode(tiny.story(20))
    assert "dropout 0.5" in caplog.text


def test_a_begin_token_that_only_the_config_asks_for_is_said_not_to_be_added(tmp_path, caplog):
    files = {"tokenizer_config.json": {"bos_token": "<|start|>", "add_bos_token": True}}
    tokenizer = parelm.load(checkpoint(tmp_path, WORDS, files=files)).tokenizer
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a") == [ID("a")]
    assert tokenizer.bos_id is None
    assert "sets add_bos_token" in caplog.text
