"""Tiny fine-tuned checkpoints of the encoders and some decoders, as their own libraries save them."""

import json
import string

import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import parelm

from support import labelled

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "electra", "modernbert", "deberta-v2")
DECODERS = ("qwen3", "llama", "gpt2")
LONGEST = 24
CLASSES = ["sees", "carries", "forgets"]
TAGS = ["O", "B-who", "I-who", "B-what", "I-what"]
# For each task: its labels, and the problem that its config states.
_HEADS = {
    "classes": (CLASSES, None),
    "label_sets": (CLASSES, "multi_label_classification"),
    "numbers": (["LABEL_0"], "regression"),
    "rankings": (["LABEL_0"], None),
    "tags": (TAGS, None),
}
TASKS = (*_HEADS, "embeddings")
_SHAPE = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": 40}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_PARTICULAR = {
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
    },
    "gemma3_text": _GROUPED
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "qwen3": _GROUPED,
    "distilbert": {"hidden_dim": 128},
    "electra": {"embedding_size": 32},
    "modernbert": {"local_attention": 8, "classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
}


def sentences(count=60, seed=0):
    return [
        " ".join([*subject, verb, *thing]) + "." for subject, verb, thing in labelled.clauses(count, seed)
    ]


def texts():
    """Of unequal lengths, with one past the maximum, punctuation inside words, and an unknown word."""
    return [*sentences(3), "Zoë's cat-flap (quickly)!", "bread", " ".join(sentences(12))]


def pairs():
    return list(zip(texts(), [*texts()[::-1][:-1], texts()[-1]], strict=True))


def _tokenizer(family):
    if family in ("bert", "distilbert", "electra", "deberta-v2"):
        words = sorted({word.lower().strip(".") for text in sentences() for word in text.split()})
        letters = [*string.ascii_lowercase, *string.digits, *string.punctuation]
        entries = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *letters,
            *(f"##{x}" for x in letters),
            *words,
        ]
        vocabulary = {entry: index for index, entry in enumerate(dict.fromkeys(entries))}
        kind = (
            transformers.BertTokenizer if family in ("bert", "electra") else transformers.DistilBertTokenizer
        )
        return kind(vocab=vocabulary, model_max_length=LONGEST)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.NFC()
    if family == "xlm-roberta":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        alphabet = list(string.printable[:94])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = tokenizers.decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(), trainer)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    if family == "qwen3":  # Its embedders end a text with another token than the one that ends an answer.
        backend.post_processor = processors.TemplateProcessing("$A <mask>", "$A $B <mask>", [("<mask>", 4)])
    names = {
        "bos_token": "<s>",
        "cls_token": "<s>",
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "sep_token": "</s>",
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", mask_token="<mask>", model_max_length=LONGEST, **names
    )


def checkpoint(folder, task, family="bert", loader=None, tokenizer=None, **settings):
    """Its weights are large enough for every layer to matter, and for the texts to get unlike labels."""
    if task == "embeddings":
        return embedder(folder, family)
    tokenizer, (labels, problem) = tokenizer or _tokenizer(family), _HEADS.get(task, (CLASSES, None))
    shape = (
        _SHAPE | ({} if family == "distilbert" else {"intermediate_size": 128}) | _PARTICULAR.get(family, {})
    )
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.cls_token_id,
        eos_token_id=tokenizer.sep_token_id,
        id2label=dict(enumerate(labels)),
        problem_type=problem,
        **shape | settings,
    )
    usual = "AutoModelForTokenClassification" if task == "tags" else "AutoModelForSequenceClassification"
    torch.manual_seed(0)
    network = getattr(transformers, loader or usual).from_config(config)
    for name, parameter in network.named_parameters():
        spread = 1.0 if "embed" in name and parameter.ndim > 1 else 0.12
        parameter.data = parameter.data * (parameter.ndim == 1) + spread * torch.randn(parameter.shape)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def embedder(
    folder, family="bert", pooling="mean", include_prompt=True, layers=("Normalize",), body=None, **options
):
    """`body` has more arguments for `checkpoint`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = checkpoint(folder.with_name(f"{folder.name}-body"), None, family, "AutoModel", **body or {})
    pool = modules.Pooling(64, pooling, include_prompt=include_prompt)
    made = {
        "Dense": lambda: modules.Dense(pool.pooling_output_dimension, 32),
        "Up": lambda: modules.Dense(64, 96, bias=False, activation_function=torch.nn.Identity()),
        "Down": lambda: modules.Dense(96, 64, bias=False, activation_function=torch.nn.Identity()),
        "LayerNorm": lambda: modules.LayerNorm(32),
        "Dropout": modules.Dropout,
        "Normalize": modules.Normalize,
    }
    stack = [modules.Transformer(str(body)), pool, *(made[name]() for name in layers)]
    SentenceTransformer(modules=stack, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def predicted(model, folder, key, rows=None, **options):
    """That field of each prediction, for `texts()` or for some records."""
    path = write_rows(folder / "rows.jsonl", rows or ({"text": text} for text in texts()))
    return [item.examples[0][key] for item in parelm.predict(model, path, **options)]


def queries():
    return [{"query": query, "passage": passage} for query, passage in pairs()]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))
