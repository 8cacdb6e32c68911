"""Four fine-tuned encoders from the hub, shrunk on plain texts, beside ONNX Runtime's dynamic int8 of each.

Every score is taken here, with plain ONNX Runtime and `tokenizers`, on data that `shrink` was not given.
"""

import functools
import json
import statistics
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_by_fusion
from seqeval.metrics import f1_score

from parelm.data.labeled.queries import Bm25

from harness import Bench, Case, in_turns, median_ratio
from inputs import downloaded, english_sentences, tagged_sentences, xquad
from quantizing import converter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers


class Encoder(NamedTuple):
    name: str
    loader: str  # transformers' class for it.
    metric: str
    megabytes: int
    speed: float  # The least, over int8.
    minutes: float | None = None


FOR_TEXTS = "AutoModelForSequenceClassification"
ENCODERS = {
    "classifier": Encoder(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", FOR_TEXTS, "same label", 25, 1.6, 6
    ),
    "tagger": Encoder("dslim/bert-base-NER", "AutoModelForTokenClassification", "F1", 40, 1.5, 6),
    "embedder": Encoder("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "recall at 1", 14, 1.0),
    "reranker": Encoder("cross-encoder/ms-marco-MiniLM-L6-v2", FOR_TEXTS, "MRR", 14, 0.9),
}
RERANKED_ONE_IN, CANDIDATES = 5, 5
TIMED_TEXTS = 30
# For each type whose blocks divide a width of 384, the embedding's type that brings the file near 15 MB.
GGUF_PEERS = {"Q4_0": "q4_0", "IQ4_NL": "iq4_nl", "Q4_1": "q4_1", "Q5_0": "iq4_nl"}


def shrinking_texts(case, data):
    if case == "tagger":
        return [text for text, _ in tagged_sentences(data / "uner-english-ewt/dev.iob2")]
    return english_sentences(data)[0] if case == "classifier" else xquad(data)[0]


class File:
    """As a server would run it: one text at a time."""

    def __init__(self, path, tokenizer):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.spin_duration_us", "5000")
        self.session, self.tokenizer = onnxruntime.InferenceSession(path, options), tokenizer
        self.names = [port.name for port in self.session.get_inputs()]

    def __call__(self, text, split=False):
        found = self.tokenizer.encode(*(text if isinstance(text, tuple) else [text]), is_pretokenized=split)
        given = {
            "input_ids": found.ids,
            "attention_mask": found.attention_mask,
            "token_type_ids": found.type_ids,
        }
        output = self.session.run(None, {name: np.array([given[name]]) for name in self.names})[0][0]
        return output[[found.word_ids.index(word) for word in range(len(text))]] if split else output


class _Plain(torch.nn.Module):
    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs):
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def write_peers(name, loader, folder):
    """The original in floats, and in int8 with and without the fusions of ONNX Runtime's optimizer."""
    if (folder / "fused-int8.onnx").exists():
        return
    network = getattr(transformers, loader).from_pretrained(name, attn_implementation="eager").eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["one", "one and two"], padding=True, return_tensors="pt"
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Plain(network, list(inputs)).eval(),
            tuple(inputs.values()),
            folder / "float.onnx",
            input_names=list(inputs),
            dynamic_axes={key: {0: "rows", 1: "length"} for key in inputs},
            dynamo=False,
        )
    shape = network.config.num_attention_heads, network.config.hidden_size
    fused = optimize_by_fusion(onnx.load(folder / "float.onnx"), "bert", *shape).model
    fused.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"per_channel": True, "weight_type": QuantType.QInt8, "extra_options": {"DefaultTensorType": 1}}
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", **options)
    quantize_dynamic(fused, folder / "fused-int8.onnx", **options)


def entity_f1(file, data, labels):
    """The data has no MISC, so that counts as no entity."""
    sentences = [rows for _, rows in tagged_sentences(data / "uner-english-ewt/test.iob2")]
    found = [
        [labels[index] for index in file([word for word, _ in rows], True).argmax(1)] for rows in sentences
    ]
    found = [["O" if tag.endswith("MISC") else tag for tag in tags] for tags in found]
    return 100 * f1_score([[tag for _, tag in rows] for rows in sentences], found)


def classes(file, data):
    return [int(file(text).argmax()) for text in english_sentences(data)[1]]


def recall_at_1(file, data):
    passages, questions = xquad(data)
    sides = [
        np.array([file(text).mean(0) for text in texts])
        for texts in ([text for text, _ in questions], passages)
    ]
    queries, documents = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides)
    return 100 * float(np.mean((queries @ documents.T).argmax(1) == [at for _, at in questions]))


def reranked_pairs(data):
    """For some of the questions: its own passage, and then the others that BM25 ranks highest."""
    passages, questions = xquad(data)
    index = Bm25(passages)
    for question, at in questions[::RERANKED_ONE_IN]:
        wrong = [passage for passage in index.ranked(question) if passage != passages[at]]
        yield [(question, passage) for passage in (passages[at], *wrong[: CANDIDATES - 1])]


def mrr(file, data):
    scores = np.array([[file(pair).item() for pair in pairs] for pairs in reranked_pairs(data)])
    return 100 * float(np.mean(1 / (scores >= scores[:, :1]).sum(1)))


def timed_texts(case, data):
    if case == "tagger":
        texts = [text for text, _ in tagged_sentences(data / "uner-english-ewt/test.iob2")]
    elif case == "classifier":
        texts = english_sentences(data)[1]
    else:
        texts = (
            [text for text, _ in xquad(data)[1]]
            if case == "embedder"
            else [p[0] for p in reranked_pairs(data)]
        )
    return texts[:: len(texts) // TIMED_TEXTS]


def beside_int8(case: str, bench: Bench) -> None:
    encoder, data, dist = ENCODERS[case], bench.data, bench.out / "run/dist"
    flags = (
        "--data",
        bench.written("texts.txt", shrinking_texts(case, data)),
        "--size",
        f"{encoder.megabytes}MB",
    )
    write_peers(encoder.name, encoder.loader, bench.out)
    run = bench.parelm(
        "run", "shrink", encoder.name, *flags, *(["--minutes", encoder.minutes] if encoder.minutes else [])
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(dist / "tokenizer.json"))
    paths = {"ours": dist / "onnx/model.onnx"}
    paths |= {name: bench.out / f"{name}.onnx" for name in ("float", "int8", "fused-int8")}
    files, texts = {name: File(path, tokenizer) for name, path in paths.items()}, timed_texts(case, data)
    turns = in_turns([lambda file=file: list(map(file, texts)) for file in files.values()], 5)
    seconds = dict(zip(files, turns, strict=True))
    peer = min("int8", "fused-int8", key=lambda name: statistics.median(seconds[name]))
    names = json.loads((dist / "config.json").read_text("utf-8"))["id2label"]
    labels = {int(index): label for index, label in names.items()}
    tagging = functools.partial(entity_f1, labels=labels)
    measure = {"tagger": tagging, "classifier": classes, "embedder": recall_at_1, "reranker": mrr}[case]
    titles = {"ours": "`shrink`", peer: "int8", "float": "The original"}
    scores = {name: bench.once(name, functools.partial(measure, files[name], data)) for name in titles}
    if case == "classifier":
        scores = {
            name: 100 * float(np.mean(np.equal(found, scores["float"]))) for name, found in scores.items()
        }
    for name, title in titles.items():
        cells = {"megabytes": paths[name].stat().st_size / 1e6, "score": scores[name]}
        cells["milliseconds"] = 1000 * statistics.median(seconds[name]) / len(texts)
        cells |= {"minutes": run.seconds / 60} if name == "ours" else {}
        bench.row("encoders", model=f"{Path(encoder.name).name}, {encoder.metric}", file=title, **cells)
    allowed = {"classifier": 8, "tagger": 2, "embedder": 1, "reranker": 0.01 * scores["float"]}
    bench.at_most("points lost", scores["float"] - scores["ours"], allowed[case])
    bench.at_most("MB", paths["ours"].stat().st_size / 1e6, encoder.megabytes)
    bench.at_least("speed over int8", median_ratio(seconds[peer], seconds["ours"]), encoder.speed)


def embedder_in_gguf(bench: Bench) -> None:
    """Beside llama.cpp's files of about that size, by the mean cosine to sentence-transformers' vectors."""
    from sentence_transformers import SentenceTransformer

    model, f16, (passages, questions) = ENCODERS["embedder"].name, bench.out / "f16.gguf", xquad(bench.data)
    kinds = [question for question, _ in questions], english_sentences(bench.data)[1]
    texts = [text for kind in kinds for text in kind[:: len(kind) // 150][:150]]
    wanted = SentenceTransformer(model).encode(texts, normalize_embeddings=True)
    flags = "--data", bench.written("passages.txt", passages), "--size", "15MB", "--format", "gguf"
    bench.parelm("run", "shrink", model, *flags)
    bench.run("convert", *converter(), downloaded(model), "--outtype", "f16", "--outfile", f16)
    files = {"parelm": bench.out / "run/dist/model.gguf"}
    for name, table in GGUF_PEERS.items():
        files[name] = bench.out / f"{name}.gguf"
        bench.run(name, "llama-quantize", "--pure", "--token-embedding-type", table, f16, files[name], name)
    cosines = {}
    for name, file in files.items():
        with servers.llama_server(file, "--embeddings", "--parallel", 1) as url:
            vectors = [
                servers.post(f"{url}/embeddings", {"input": text})["data"][0]["embedding"] for text in texts
            ]
        cosines[name] = float((np.array(vectors) * wanted).sum(1).mean())
    ours = cosines.pop("parelm")
    bench.at_least("mean cosine, against llama.cpp's best file", ours, max(0.99, *cosines.values()))


CASES = {
    **{
        f"encoder-{case}": Case(functools.partial(beside_int8, case), minutes, is_headline=case != "reranker")
        for case, minutes in zip(ENCODERS, (8, 11, 2, 6), strict=True)
    },
    "embedder-gguf": Case(embedder_in_gguf, 3),
}
