"""Tiny but real text, models and recipes."""

import json
import random

import torch
from safetensors.torch import load_file

from parelm.data.batch import Batch
from parelm.data.tokenizers.training import TokenizerConfig, train_tokenizer
from parelm.models.base import MODELS
from parelm.models.hf import HuggingFaceConfig
from parelm.models.io.folder import Bundle

MODEL = {"kind": "transformer", "layers": 2, "width": 32, "heads": 2, "kv_heads": 1, "ffn_width": 64}
OWN = {
    "own": MODEL,
    "encoder": MODEL | {"kind": "encoder"},
    "bilstm": {"kind": "bilstm", "units": 32, "embedding_width": 32},
    "encoder_decoder": MODEL | {"kind": "encoder_decoder"},
    "electra": MODEL
    | {"kind": "electra", "generator": {"layers": 1, "width": 64, "heads": 2, "ffn_width": 64}},
}
MEAD = {"kv_heads": 2, "positions": "shaw", "activation": "gelu", "norm": "layer", "bias": True}
OPTIONS = {
    "rotary": {"head_size": 6},
    "none": {"positions": "none", "activation": "relu", "head_bias": True, "tie": False},
    "sinusoidal": MEAD | {"positions": "sinusoidal", "norm_placement": "post"},
    "learned": {"positions": "learned", "heads": 1, "bare_head": True, "head_size": 5},
    "shaw": MEAD
    | {"positions": {"kind": "shaw", "k": [3, 0], "in_source": True}, "norm_placement": "normed_residual"},
    "window": {"positions": {"kind": "shaw", "k": 2, "values": True, "window": True}},
    "both": {"positions": {"kind": "shaw", "k": 2, "absolute": "learned"}},
    "t5": {"positions": {"kind": "t5", "buckets": 8, "max_distance": 10, "in_source": True}},
    "alibi": {"positions": "alibi", "heads": 6, "kv_heads": 3, "head_size": 4},
    "gmlp": {"block": "gmlp", "max_length": 128, "bias": True},
    "toeplitz": {"block": "gmlp", "toeplitz": True, "positions": "learned"},
}
_ADAPTIVE = {"layers": 2, "width": 16, "cutoffs": [10, 30], "cluster_widths": [16, 8, 4]}
STATEFUL = {
    "micronet": {"kind": "micronet", "heads": 2, "head_size": 6, "window": 4, **_ADAPTIVE},
    "sru": {"kind": "sru", "rank": 10, "highway_bias": 0, "tie_projections": True, **_ADAPTIVE},
    "transformer_xl": {"kind": "transformer_xl", "heads": 2, "memory": 24, **_ADAPTIVE},
}
_ROTARY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
FAMILIES = {
    "gpt2": {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "llama": {"model_type": "llama", **_ROTARY},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, **_ROTARY},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, **_ROTARY},
}
_BERT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_T5 = {"model_type": "t5", "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
BIDIRECTIONAL = {
    "bert": {"model_type": "bert", **_BERT, "max_position_embeddings": 128},
    "roberta": {"model_type": "roberta", **_BERT, "max_position_embeddings": 130},
    "distilbert": {"model_type": "distilbert", "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2},
    "t5": _T5,
    "flan": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


def story(sentences=600, seed=0):
    """Text with structure enough for a tiny model to learn in a few steps."""
    pick = random.Random(seed).choice
    subjects = ["The cat", "A miller", "Zoë", "The river", "Nobody", "Our teacher"]
    verbs = ["sees", "carries", "forgets", "counts", "doesn't like"]
    things = ["the bridge", "12 apples", "a café", "the morning", "some bread", "the town"]
    ends = [". ", ". ", ".\n"]
    return "".join(f"{pick(subjects)} {pick(verbs)} {pick(things)}{pick(ends)}" for _ in range(sentences))


def write_pairs(path, count=400, seed=0):
    """A toy translation: the same words, backwards."""
    sources = [each.strip() for each in story(count, seed).split(".") if each.strip()]
    path.write_text("".join(f"{each}\t{' '.join(each.split()[::-1])}\n" for each in sources), "utf-8")
    return path


def write_tasks(
    folder, sentences=("A miller sees the bridge", "Zoë forgets 12 apples", "Our teacher carries bread")
):
    """A file for each sentence, named by its first word, in which that sentence is most of the text."""
    folder.mkdir()
    for seed, sentence in enumerate(sentences):
        text = "".join(f"{sentence}. {sentence}. {each}. " for each in story(12, seed).split(". "))
        (folder / f"{sentence.split()[0]}.txt").write_text(text, "utf-8")
    return folder


def tokenizer(kind="bpe", text=None, vocab_size=320):
    config = TokenizerConfig(kind=kind, vocab_size=vocab_size if kind == "bpe" else None)
    return train_tokenizer(config, [text or story()])


def scramble(model, seed=0):
    """Fresh models have zeroed projections and unit gains, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 0.15)
            else:
                parameter.add_(noise * 0.1)
    return model.eval()


def model(family="own", vocab_size=50, seed=0, **settings):
    torch.manual_seed(seed)
    if family in OWN:
        config = MODELS.parse(OWN[family] | settings)
    elif family in STATEFUL:
        config = MODELS.parse(STATEFUL[family] | settings)
    else:
        config = HuggingFaceConfig(config=(FAMILIES | BIDIRECTIONAL)[family] | settings)
    return scramble(config.build(vocab_size), seed)


def bundle(family="own", kind="bpe", padding=0, **settings):
    words = tokenizer(kind).with_tokens(
        ["[MASK]"] * (family in ("encoder", "bilstm", "electra", *BIDIRECTIONAL))
    )
    if padding:
        config = HuggingFaceConfig(config=FAMILIES[family] | {"vocab_size": words.vocab_size + padding})
        return Bundle(scramble(config.build(words.vocab_size)), words, 128)
    return Bundle(model(family, words.vocab_size, **settings), words, 128)


def batch(rows=4, length=12, vocab_size=50, seed=0):
    ids = torch.randint(vocab_size, (rows, length + 1), generator=torch.Generator().manual_seed(seed))
    return Batch(ids[:, :-1], ids[:, 1:].clone())


def recipe(*later_stages, **first_stage):
    first = {"name": "base", "model": MODEL, "steps": 6, "batch_size": 4} | first_stage
    return {
        "device": "cpu",
        "checkpoint": {"keep_finished": True},
        "precision": "fp32",
        "data": {"tokenizer": {"kind": "auto", "vocab_size": 320}, "context": 16},
        "stages": [{key: value for key, value in first.items() if value is not None}, *later_stages],
        "logging": {"tensorboard": False, "every": 1},
        "report": {"speed": False},
    }


def as_if_begun_before_0_7(folder):
    header = json.loads((folder / "run.json").read_text())
    del header["begun_by"], header["typed"], header["reading_rules"]
    (folder / "run.json").write_text(json.dumps(header))


def stored_weights(folder):
    return load_file(folder / "model" / "model.safetensors")


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def metrics(folder, split="train"):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if row["split"] == split]


def chunked_log_probs(network, some_batch, sizes):
    """Each target's log-probability, with the text fed in pieces and the state carried."""
    state, parts = None, []
    for inputs, targets in zip(
        some_batch.inputs.split(sizes, 1), some_batch.targets.split(sizes, 1), strict=True
    ):
        output = network(inputs, state, remember=True)
        state = output.state
        parts.append(network.target_log_probs(output, targets))
    return torch.cat(parts, 1)


def drop_checksums(folder):
    """As in a folder of an earlier release."""
    header = json.loads((folder / "config.json").read_text())
    del header["checksums"]
    (folder / "config.json").write_text(json.dumps(header))
