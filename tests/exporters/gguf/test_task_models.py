"""GGUF embedders and rerankers give in llama.cpp and Ollama what sentence-transformers gives, or are refused."""

import json
import re
import string

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app

from support import encoders, labelled, servers

pytestmark = pytest.mark.llama
TEXTS = encoders.texts()[:3] + encoders.texts()[4:5]  # The servers refuse a text that is too long.
PAIRS = [(text, "bread") for text in TEXTS]
BIDIRECTIONAL = {"use_bidirectional_attention": True}


def unigram(*more):
    words = {word.strip(".") for text in encoders.sentences() for word in text.split()}
    pieces = ["▁", *string.printable[:94], *sorted(f"▁{word}" for word in (*words, *more))]
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    vocabulary = special + [(piece, -5 - index / 100) for index, piece in enumerate(pieces)]
    return transformers.XLMRobertaTokenizer(vocab=vocabulary, model_max_length=encoders.LONGEST)


def embedder(folder, family, pooling="mean", body=None, **settings):
    body = (body or {}) | ({"tokenizer": unigram()} if family == "xlm-roberta" else {})
    return encoders.embedder(folder / family, family, pooling, body=body, **settings)


def reranker(folder, family, **settings):
    tokenizer = unigram() if family == "xlm-roberta" else None
    source = encoders.checkpoint(folder / family, "rankings", family, tokenizer=tokenizer, **settings)
    if family == "qwen3":  # llama-server ends the query as it ends a text.
        backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        backend.post_processor = tokenizers.processors.ByteLevel()
        backend.save(str(source / "tokenizer.json"))
    return source


def exported(source, **options):
    return parelm.export(source, source.with_suffix(".gguf"), **options).path


def in_llama_cpp(path, texts):
    """Through llama-cpp-python's own interface, which tokenizes and pools as the file says."""
    from llama_cpp import Llama

    model = Llama(str(path), embedding=True, verbose=False, n_threads=1, n_threads_batch=1)
    return np.array([model.embed(text, normalize=True) for text in texts])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("distilbert", {"pooling": "cls"}),
        ("electra", {"body": {"embedding_size": 64}}),
        ("roberta", {}),
        ("xlm-roberta", {"pooling": "cls"}),
        ("modernbert", {}),
        ("qwen3", {"pooling": "lasttoken"}),
        ("llama", {}),
        ("gemma3_text", {"layers": ("Up", "Down", "Normalize"), "body": BIDIRECTIONAL}),
    ],
)
def test_an_embedder_gives_the_vectors_of_sentence_transformers(family, settings, tmp_path):
    source = embedder(tmp_path, family, **settings)
    file, model = exported(source), SentenceTransformer(str(source))
    np.testing.assert_allclose(in_llama_cpp(file, TEXTS), model.encode(TEXTS), atol=5e-3)
    np.testing.assert_allclose(
        encoders.predicted(file, tmp_path, "embedding"), model.encode(encoders.texts()), atol=5e-3
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("xlm-roberta", {}),
        ("modernbert", {}),
        ("modernbert", {"classifier_pooling": "cls"}),
        ("qwen3", {}),
    ],
)
def test_a_reranker_gives_the_scores_of_its_cross_encoder(family, settings, tmp_path):
    source = reranker(tmp_path, family, **settings)
    found = encoders.predicted(exported(source), tmp_path, "score", encoders.queries())
    np.testing.assert_allclose(found, CrossEncoder(str(source)).predict(encoders.pairs()), atol=5e-3)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mpnet", {}, "cannot run MPNet"),
        ("deberta-v2", {}, "cannot run DeBERTa"),
        ("electra", {}, "no place for electra.embeddings_project"),
        ("bert", {"pooling": "max"}, "not by max"),
        ("bert", {"layers": ("Dense", "Normalize")}, "Dense module"),
        ("qwen3", {"layers": ("Up", "Down")}, "Dense module"),
        ("bert", {"truncate_dim": 16}, "truncate_dim"),
        ("bert", {"include_prompt": False, "prompts": {"query": "Who: "}}, "include_prompt"),
        ("bert", {"body": {"hidden_act": "relu"}}, "hidden_act"),
    ],
)
def test_an_embedder_that_llama_cpp_cannot_run_is_refused_by_name(family, settings, cause, tmp_path):
    with pytest.raises(parelm.UserError, match=f"{cause}.*Export to onnx"):
        exported(embedder(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("family", "cause"), [("bert", "token type"), ("distilbert", "no relu"), ("llama", "no head")]
)
def test_a_reranker_that_llama_cpp_cannot_run_is_refused_by_name(family, cause, tmp_path):
    with pytest.raises(parelm.UserError, match=cause):
        exported(reranker(tmp_path, family))


def test_a_text_past_the_maximum_length_is_read_as_far_as_there_are_positions(tmp_path):
    source, texts = embedder(tmp_path, "roberta"), [" ".join(["bread"] * 30)]
    model = SentenceTransformer(str(source))
    model.max_seq_length = 38
    assert encoders.LONGEST < len(model.tokenizer.encode(texts[0])) <= 38
    np.testing.assert_allclose(in_llama_cpp(exported(source), texts), model.encode(texts), atol=5e-3)


@pytest.mark.parametrize(
    ("family", "body"), [("modernbert", {}), ("llama", {}), ("qwen3", {"is_causal": False})]
)
def test_an_embedder_that_ollama_would_get_wrong_is_offered_only_to_llama_cpp(family, body, tmp_path, caplog):
    command = ["export", embedder(tmp_path, family, body=body), "--out", tmp_path / "model.gguf"]
    printed = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).stdout
    assert "llama-server" in printed
    assert "ollama create" not in printed
    assert "gets no Modelfile" in caplog.text
    assert not (tmp_path / "Modelfile").exists()


def test_more_special_tokens_around_a_text_than_llama_cpp_adds_are_refused(tmp_path):
    source = embedder(tmp_path, "qwen3", "lasttoken")
    backend = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    ends = [("</s>", 2), ("<mask>", 4)]
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s> <mask>", None, ends)
    backend.save(str(source / "tokenizer.json"))
    with pytest.raises(parelm.UserError, match="at most one token before a text and one after"):
        exported(source)


def test_a_cased_vocabulary_stays_so_and_what_a_server_leaves_undone_is_said(tmp_path, caplog):
    entries = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Bread", "bread", "Zoë"]
    cased = transformers.BertTokenizer(
        {entry: index for index, entry in enumerate(entries)}, do_lower_case=False
    )
    settings = {"layers": (), "similarity_fn_name": "dot", "prompts": {"query": "Who: "}}
    source, texts = (
        embedder(tmp_path, "bert", body={"tokenizer": cased}, **settings),
        ["Bread", "bread", "Zoë"],
    )
    wanted = SentenceTransformer(str(source)).encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(in_llama_cpp(exported(source), texts), wanted, atol=5e-3)
    for remark in ("tells capitals apart", "query: 'Who: '", "embd_normalize"):
        assert remark in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "pooling", "flags"), [("bert", "mean", ["--format", "gguf"]), ("qwen3", "lasttoken", [])]
)
def test_shrink_quantizes_an_embedder_to_its_size_and_beats_plain_rounding(family, pooling, flags, tmp_path):
    # With one last token for all texts, a random decoder's vectors would be too alike to have a nearest one.
    texts = [" ".join(encoders.sentences(2, seed)).rstrip(".") for seed in range(200)]
    source = embedder(tmp_path, family, pooling)
    plain, data = parelm.export(source, tmp_path / "plain.gguf", weights="q4_0"), tmp_path / "texts.txt"
    size, run = plain.bytes + 1000, tmp_path / "run"
    encoders.write_lines(data, texts)
    command = ["shrink", source, "--data", data, "--size", size, "--out", run, *flags]
    printed = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).stdout
    assert "model.gguf --embeddings" in printed
    file = run / "dist/model.gguf"
    assert file.stat().st_size <= size
    wanted = SentenceTransformer(str(source)).encode(TEXTS)
    ours, rounded = (1 - (in_llama_cpp(path, TEXTS) * wanted).sum(1).mean() for path in (file, plain.path))
    assert ours < rounded
    assert json.loads((run / "report.json").read_text())["exports"][0]["closeness"]["cosine"] > 1 - 3 * ours
    with pytest.raises(parelm.UserError, match=r"No gguf file.*--format onnx"):
        parelm.shrink(source, data=data, size=size // 2, format="gguf", dry_run=True)
    if flags:
        with pytest.raises(parelm.UserError, match="Add --format gguf"):
            parelm.shrink(source, data=data, size="q4_k_m", dry_run=True)


@pytest.mark.slow
def test_shrink_ships_a_reranker_with_a_trimmed_vocabulary(tmp_path):
    source = encoders.checkpoint(
        tmp_path / "model", "rankings", "xlm-roberta", tokenizer=unigram("spare", "unused")
    )
    data = labelled.write("rankings", tmp_path / "data", 64)
    options = {"data": data, "format": "gguf", "specialize": True, "out": tmp_path / "run"}
    with pytest.raises(parelm.UserError, match="smallest reachable") as refusal:
        parelm.shrink(source, size=1000, **options)
    run = parelm.shrink(source, size=int(re.search(r"\((\d+) bytes", str(refusal.value))[1]), **options)
    assert parelm.load(run).tokenizer.vocab_size == len(unigram())
    assert not (run.folder / "dist/Modelfile").exists()
    assert "model.gguf --reranking" in (run.folder / "dist/README.md").read_text("utf-8")
    assert parelm.evaluate(run.folder / "model.gguf", data).loss == pytest.approx(
        parelm.evaluate(run, data).loss, rel=0.05
    )


def test_another_tools_file_is_run_only_beside_its_original(tmp_path):
    file = tmp_path / "theirs.gguf"
    ours = exported(source := embedder(tmp_path, "bert"))
    file.write_bytes(source.with_suffix(".gguf").read_bytes().replace(b"parelm.task", b"others.task"))
    assert "parelm.task" in gguf.GGUFReader(ours).fields
    data = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
    with pytest.raises(parelm.UserError, match="parelm compare ORIGINAL FILE"):
        parelm.predict(file, data)
    assert parelm.compare(source, file, data=data, speed=False).models[1]["closeness"]["cosine"] > 0.999


@pytest.mark.server
@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert", "qwen3"])
def test_llama_server_reranks_as_the_cross_encoder_does(family, tmp_path):
    source = reranker(tmp_path, family)
    with servers.llama_server(exported(source), "--reranking") as url:
        answers = [
            servers.post(f"{url}/rerank", {"query": query, "documents": [text]}) for query, text in PAIRS
        ]
    scores = np.array([answer["results"][0]["relevance_score"] for answer in answers])
    found = scores if family == "qwen3" else 1 / (1 + np.exp(-scores))
    np.testing.assert_allclose(found, CrossEncoder(str(source)).predict(PAIRS), atol=5e-3)


@pytest.mark.ollama
def test_ollama_embeds_as_sentence_transformers_does_and_its_limit_is_said(tmp_path, caplog):
    texts = [text.replace("ë", "e").replace("é", "e") for text in encoders.texts()]
    models = {
        "bert": {},
        "distilbert": {"pooling": "cls"},
        "roberta": {},
        "xlm-roberta": {},
        "qwen3": {"pooling": "lasttoken"},
    }
    with servers.ollama(tmp_path / "home") as ollama:
        for family, settings in models.items():
            source = embedder(tmp_path, family, **settings)
            ollama.create(family, parelm.export(source, source.with_suffix(".gguf")).modelfile)
            found = servers.post(f"{ollama.url}/api/embed", {"model": family, "input": texts})["embeddings"]
            model = SentenceTransformer(str(source))
            if (
                family == "qwen3"
            ):  # Ollama cuts a long text to leave room for a BOS token that this model lacks.
                model.max_seq_length -= 1
            np.testing.assert_allclose(found, model.encode(texts), atol=5e-3, err_msg=family)
    assert "misreads accents" in caplog.text
