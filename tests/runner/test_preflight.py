import pytest

import parelm
from parelm.core.errors import UserError
from parelm.models.io.folder import Bundle

from support import examples, tiny


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            tiny.recipe(examples.QAT_STAGE, model=tiny.MODEL | {"ffn_width": 72}),
            r"blocks\.0\.ffn\.down\.weight has 72 inputs",
        ),
        (tiny.recipe(examples.QAT_STAGE, examples.PRUNE_STAGE), "Stage 'prune'.*already quantized"),
        (tiny.recipe(examples.QAT_STAGE | {"context": 9999}), "too few for one window"),
        (
            tiny.recipe(model={"kind": "huggingface", "config": tiny.FAMILIES["gpt2"]}, context=200),
            "128 positions",
        ),
        (tiny.recipe() | {"export": "gguf", "data": {"tokenizer": "word", "context": 8}}, "WordLevel"),
        (
            tiny.recipe(methods={"kind": "range_qat", "activation_bits": 8}) | {"export": "hf"},
            "quantized output",
        ),
        (
            tiny.recipe(methods={"kind": "structured", "ffn": 0.5, "uniform": False}) | {"export": "hf"},
            "is narrowed",
        ),
        (tiny.recipe(methods={"kind": "structured", "layers": 0.2}), "would remove nothing"),
        (tiny.recipe(short_windows=0.5, sampling="contiguous"), "without contiguous sampling"),
        (tiny.recipe(short_windows=0.5, context=6), "too short to divide"),
    ],
    ids=[
        "partial-block",
        "pruning-after-quantizing",
        "short-text",
        "long-context",
        "tokenizer-that-gguf-lacks",
        "activations",
        "uneven",
        "no-cut",
        "short-contiguous-windows",
        "short-context",
    ],
)
def test_a_fault_in_any_stage_is_found_before_the_first_step(recipe, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(recipe, data=text, out=tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()
    # The folder is still free.
    assert parelm.train(tiny.recipe(steps=1), data=text, out=tmp_path).report["stages"]


def test_a_teacher_with_other_ids_is_refused(text, tmp_path):
    other = tiny.tokenizer(text=tiny.story().upper())
    teacher = Bundle(tiny.model(vocab_size=other.vocab_size), other, 16).save(tmp_path / "teacher")
    assert other.vocab_size == tiny.tokenizer().vocab_size
    recipe = tiny.recipe(objective={"kind": "distill", "teacher": str(teacher)})
    with pytest.raises(UserError, match=r"another tokenizer than this run: id \d+"):
        parelm.train(recipe, {"data.tokenizer.kind": "bpe"}, data=text, out=tmp_path / "run")
    run = parelm.train(recipe, data=text, out=tmp_path / "run")
    assert parelm.load(run).tokenizer.tokens == other.tokens


@pytest.mark.parametrize(
    ("config", "message"), [({"n_layers": 1}, "Did you mean 'n_layer'"), ({"n_embd": "wide"}, "cannot build")]
)
def test_a_faulty_hugging_face_config_is_refused(config, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(
            tiny.recipe(model={"kind": "huggingface", "config": tiny.FAMILIES["gpt2"] | config}),
            data=text,
            out=tmp_path,
        )
