"""A file's labels mean what their writer meant, and none is lost."""

import json

import pytest
import transformers

import parelm
from parelm.core.errors import UserError
from parelm.data.labeled.matching import matched
from parelm.data.labeled.scheme import Example, Scheme, scheme_of
from parelm.recipes.loading import load_recipe

from support import encoders

TEXTS = sorted(set(encoders.sentences(300)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A classifier that gives each of its classes to some of the texts."""
    folder = encoders.checkpoint(tmp_path_factory.mktemp("classifier"), "classes")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    network.classifier.bias.data -= network(**inputs).logits.mean(0).detach()
    network.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def answers(source):
    return [row["label"] for row in transformers.pipeline("text-classification", str(source))(TEXTS)]


def prepared(source, data, out, **settings):
    return parelm.prepare("classify", settings, model=source, data=data, out=out)


def numbered(answers, order):
    return [{"text": text, "label": order.index(answer)} for text, answer in zip(TEXTS, answers, strict=True)]


def test_numbers_in_the_models_order_stand_for_its_names(source, answers):
    assert parelm.evaluate(source, numbered(answers, encoders.CLASSES)).accuracy == 1


def test_numbers_in_another_order_are_refused(source, answers, tmp_path):
    rows = numbered(answers, ["carries", "sees", "forgets"])
    message = "another order than the model, whose 1 is 'carries'.* answers 'sees'"
    with pytest.raises(UserError, match=message):
        parelm.evaluate(source, rows)
    with pytest.raises(UserError, match=message):
        prepared(source, rows, tmp_path / "shards")


def test_a_model_that_is_only_wrong_is_scored(source):
    rows = [{"text": text, "label": number % 3} for number, text in enumerate(TEXTS)]
    assert parelm.evaluate(source, rows).accuracy < 0.6


@pytest.mark.parametrize("form", ["file", "missing", "", "?"])
def test_rows_without_labels_get_the_models_and_only_the_others_are_scored(form, source, answers, tmp_path):
    wrong = [encoders.CLASSES[encoders.CLASSES.index(answer) - 1] for answer in answers]
    own = [{"text": text, "label": label} for text, label in zip(TEXTS[3:], wrong[3:], strict=True)]
    bare = [{"text": text} | ({} if form.isalpha() else {"label": form}) for text in TEXTS[:3]]
    (data := tmp_path / "data").mkdir()
    encoders.write_rows(data / "a.jsonl", bare + own * (form != "file"))
    if form == "file":
        encoders.write_rows(data / "b.jsonl", own)
    shards = prepared(source, data, tmp_path / "shards", **{"data.labeled_by": str(source)})
    stores = shards.stores
    labels = {item.words[0]: item.labels[0] for store in stores.values() for item in store.items()}
    assert labels == dict(zip(TEXTS, answers[:3] + wrong[3:], strict=True))
    assert "?" not in scheme_of(shards.tokenizer).labels
    assert not stores["valid"].is_model_labeled


def test_a_label_field_that_no_row_has_is_refused(source, tmp_path):
    settings = {"data.labeled_by": str(source), "data.label_field": "lable"}
    with pytest.raises(UserError, match=r"no field 'lable'\. Did you mean 'label'"):
        prepared(source, [{"text": text, "label": "sees"} for text in TEXTS], tmp_path / "shards", **settings)


@pytest.mark.parametrize(
    ("counts", "known", "wanted"),
    [
        ({"US": 40, "us": 30, "Us": 1}, [], {"US": 41, "us": 30}),
        ({"US": 2, "us": 2}, [], {"US": 2, "us": 2}),
        ({"refund": 100, "Refund": 4}, [], {"refund": 104}),
        ({"true": 20, "TRUE": 20}, [], {"true": 40}),
        ({"US": 40, "us": 30}, ["US"], {"US": 40, "us": 30}),
        ({"US": 40, "us": 1}, ["US", "us"], {"US": 40, "us": 1}),
        ({"refund": 3, "Refund": 2}, ["refund"], {"refund": 5}),
        ({"positive": 50}, ["POSITIVE"], {"POSITIVE": 50}),
    ],
)
def test_labels_that_differ_by_case_are_merged_only_where_one_is_a_slip(counts, known, wanted):
    examples = [Example("", ["Text"], [label]) for label, count in counts.items() for _ in range(count)]
    found = [example.labels[0] for example in matched(examples, Scheme(layout="classes", labels=known))]
    assert {label: found.count(label) for label in found} == wanted


def test_a_conversations_answer_is_its_label(source, answers):
    def chat(text, answer):
        said = {"system": "Name the verb.", "user": text, "assistant": answer}
        return {
            "messages": [{"role": role, "content": content} for role, content in said.items()],
            "topic": "a",
        }

    assert parelm.evaluate(source, list(map(chat, TEXTS, answers))).accuracy == 1


@pytest.mark.parametrize(
    ("family", "stated", "length"), [("bert", 24, 24), ("bert", None, 40), ("roberta", None, 512)]
)
def test_a_labeled_recipe_keeps_its_encoders_length(family, stated, length, tmp_path):
    positions = {"max_position_embeddings": 514} if family == "roberta" else {}
    body = encoders.checkpoint(tmp_path / "body", None, family, "AutoModel", **positions)
    settings = json.loads((body / "tokenizer_config.json").read_text()) | {
        "model_max_length": stated or 10**30
    }
    (body / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in ("classify", "multi-label", "regress", "embed", "rerank", "tag", "srl"):
        assert load_recipe(name, model=str(body)).data.context == length
    assert load_recipe("classify", [("data.context", 16)], str(body)).data.context == 16


def test_a_classifier_ships_its_encoders_length_and_says_what_it_read(tmp_path, caplog):
    body = encoders.checkpoint(tmp_path / "body", None, "roberta", "AutoModel")
    (data := tmp_path / "data").mkdir()
    turkish = "text,label,id\nKartımı kaybettim; şifremi değiştirmek için şubeye uğrayamıyorum,a,1\n"
    (data / "a.csv").write_bytes(turkish.encode("cp1254"))
    rows = [{"text": text, "label": "b"} for text in TEXTS]
    encoders.write_rows(data / "b.jl", [*rows, {"text": "Last", "label": "b", "agent": "Zoë"}])
    with caplog.at_level("INFO", "parelm"):
        run = parelm.train(
            "classify", {"report.speed": False}, model=body, data=data, out=tmp_path / "run", steps=1
        )
    assert parelm.load(run).context == encoders.LONGEST
    assert "Read 2 files (a.csv, b.jl); a.csv in cp1254; " in caplog.text
    assert "text 'text'; label 'label'; unused 'id', 'agent'; 2 labels" in caplog.text
