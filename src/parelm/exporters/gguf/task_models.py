"""Embedders and rerankers in llama.cpp's terms. Their pooling is in the file, and what it cannot hold is refused."""

from dataclasses import replace
from typing import Any, NamedTuple

import gguf
import torch
from torch import nn

from parelm.core.errors import UserError
from parelm.data.labeled.scheme import Scheme, scheme_of
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.task_vocabulary import (
    add_text_rules,
    check_frame,
    remarks_on_text,
    separates_pairs,
)
from parelm.exporters.layout import Exported, exported
from parelm.models.heads import EmbedderConfig, RerankerConfig
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.io.packing import check_record
from parelm.models.pooling import DenseConfig, LayerNormConfig, NormalizeConfig, PoolerLayer, TruncateConfig
from parelm.models.record import record_of
from parelm.models.task_model import TaskModel
from parelm.models.weights import Weight, weights_of
from parelm.runtimes.llamacpp_pooled import TASK_KEY, task_header

_POOLINGS = {"mean": gguf.PoolingType.MEAN, "first": gguf.PoolingType.CLS, "last": gguf.PoolingType.LAST}
# The pooling and the activation that every release takes for granted in a reranker. Recent ones read others.
_USUAL_RANKING = {"bert": ("first", "tanh"), "modern-bert": ("mean", "gelu")}
_RANKING_ACTIVATIONS = ("gelu", "silu", "tanh")
_GEMMA_EMBEDDING = "gemma-embedding"
_OUTPUT = "head.labels"


class _Head(NamedTuple):
    metadata: dict[str, Any]
    names: dict[str, str]  # llama.cpp's, for the layers after the body.


def decoder_of(bundle: Bundle) -> Decoder:
    """What the file is written from. A task model is told as its body, with a few more tensors and settings."""
    model = bundle.model
    if model.task == "causal":
        return Decoder.of(exported(bundle))
    if not (isinstance(model, TaskModel) and isinstance(model.config.head, EmbedderConfig | RerankerConfig)):
        raise UserError("GGUF export is for causal models, embedders and rerankers.")
    if not isinstance(body := model.body, HuggingFaceModel):
        raise UserError(
            "GGUF export takes an embedder or a reranker only if its body is a Hugging Face model."
        )
    if body.family is not None and body.family.gguf is None:
        raise UserError(f"llama.cpp cannot run {body.family.title}.")
    check_frame(bundle.tokenizer)
    layout, scheme = _layout(bundle, model, body), scheme_of(bundle.tokenizer)
    # EmbeddingGemma is a Gemma 3 that looks both ways, for which llama.cpp has a graph of its own.
    is_gemma = layout.config["model_type"] == "gemma3_text" and layout.config.pop(
        "use_bidirectional_attention"
    )
    decoder = Decoder.of(layout)
    architecture = replace(decoder.architecture, name=_GEMMA_EMBEDDING) if is_gemma else decoder.architecture
    is_causal = body.task == "causal" and not is_gemma and layout.config.get("is_causal") is not False
    if isinstance(model.config.head, EmbedderConfig):
        head = _embedder(model.config.head, model.config.pooler, scheme, architecture.name, body.width)
    else:
        separates_pairs(bundle.tokenizer)
        head = _reranker(model, architecture.name)
    constants = {**architecture.constants, "attention.causal": is_causal, **_period(decoder), **head.metadata}
    described = replace(
        decoder.gguf,
        architectures=(replace(architecture, constants=constants),),
        names={**decoder.gguf.names, **head.names},
    )
    return replace(decoder, gguf=described)


def _layout(bundle: Bundle, model: TaskModel, body: HuggingFaceModel) -> Exported:
    layout, record, weights = exported(replace(bundle, model=body)), record_of(model), weights_of(model)
    for weight in weights.values():
        check_record(weight, record)
    weights = {name.removeprefix("body."): weight for name, weight in weights.items()}
    quantized = {name.removeprefix("body."): codes for name, codes in record.quantized.items()}
    if body.task != "causal":
        layout.config.update(_encoder_settings(body))
        weights |= _encoder_tables(body, weights)
    elif isinstance(model.config.head, RerankerConfig) and not model.head.labels.bias.any():
        # llama.cpp gives the softmax of a yes and a no. With a no of 0, that is the sigmoid of the score.
        score = weights[f"{_OUTPUT}.weight"]
        weights[f"{_OUTPUT}.weight"] = _holding(score, nn.functional.pad(score.matrix, (0, 0, 0, 1)))
        del weights[f"{_OUTPUT}.bias"]
    return replace(layout, weights=weights, quantized=quantized)


def _holding(weight: Weight, values: torch.Tensor) -> Weight:
    return replace(weight, parameter=nn.Parameter(values, requires_grad=False))


def _encoder_settings(body: HuggingFaceModel) -> dict[str, Any]:
    """Under the keys that decoders have for them."""
    settings = {key: body.setting(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")}
    return settings | {
        # All of them, also past the model's maximum length, since llama.cpp aborts on a position that the file lacks.
        "max_position_embeddings": body.max_context,
        "sliding_window": body.config.config.get("local_attention"),
        "layer_norm_eps": next(norm.eps for norm in body.modules() if isinstance(norm, nn.LayerNorm)),
    }


def _encoder_tables(body: HuggingFaceModel, weights: dict[str, Weight]) -> dict[str, Weight]:
    """The positions, which RoBERTa does not count from 0, and a table of token types."""
    name = f"{body.body_name}.embeddings.{{}}_embeddings.weight".format
    if (positions := weights.get(name("position"))) is None:
        return {}
    assert body.max_context is not None
    first = len(positions.matrix) - body.max_context
    # DistilBERT has no types, and Ollama insists on them.
    types = weights.get(name("token_type")) or _holding(positions, torch.zeros(1, positions.inputs))
    return {
        name("position"): _holding(positions, positions.matrix[first:]),
        name("token_type"): types,
    }


def _period(decoder: Decoder) -> dict[str, int]:
    """Older releases read ModernBERT's pattern of windows only as a period that begins with a full layer."""
    periods = range(2, len(decoder.layers) + 1) if decoder.architecture.name == "modern-bert" else ()
    for period in periods:
        if decoder.sliding == [layer % period != 0 for layer in decoder.layers]:
            return {"attention.sliding_window_pattern": period}
    return {}


def _embedder(
    head: EmbedderConfig, layers: list[PoolerLayer], scheme: Scheme, architecture: str, width: int
) -> _Head:
    if len(head.pooling) > 1 or head.pooling[0] not in _POOLINGS:
        raise UserError(
            f"llama.cpp pools by the mean, the first token or the last, and not by {' and '.join(head.pooling)}."
        )
    if not scheme.pools_prompt and any(scheme.prompts.values()) and head.pooling != ["last"]:
        raise UserError("llama.cpp cannot leave a prompt out of the pooling (include_prompt).")
    if any(isinstance(layer, TruncateConfig) for layer in layers):
        raise UserError(
            "llama.cpp cannot shorten vectors to truncate_dim. For GGUF, delete that key from "
            "config_sentence_transformers.json, and cut the vectors where you use them."
        )
    metadata = {"pooling_type": int(_POOLINGS[head.pooling[0]])}
    layers = layers[:-1] if layers[-1:] == [NormalizeConfig()] else layers  # The servers do that.
    if not layers:
        return _Head(metadata, {})
    inner = layers[0].width if isinstance(layers[0], DenseConfig) else width
    if architecture != _GEMMA_EMBEDDING or layers != [
        DenseConfig(width=out, bias=False) for out in (inner, width)
    ]:
        module = type(layers[0]).__name__.removesuffix("Config")
        raise UserError(f"llama.cpp's {architecture} cannot apply this {module} module after pooling.")
    sizes = {"2_feat_in": width, "2_feat_out": inner, "3_feat_in": inner, "3_feat_out": width}
    metadata |= {f"dense_{key}": size for key, size in sizes.items()}
    return _Head(metadata, {"pooler.0.linear": "dense_2", "pooler.1.linear": "dense_3"})


def _reranker(model: TaskModel, architecture: str) -> _Head:
    if model.config.token_types:
        raise UserError(
            "llama.cpp gives every token the first token type, and this reranker tells the passage by the second."
        )
    metadata: dict[str, Any] = {"pooling_type": int(gguf.PoolingType.RANK)}
    names = {"pooler.0.linear": "cls", "pooler.1": "cls.norm", _OUTPUT: "cls.output"}
    pooling, activation = _ranking(model)
    if architecture == "qwen3" and (pooling, activation) == ("last", None):
        return _Head(metadata | {"classifier.output_labels": ["yes", "no"]}, names)
    if architecture not in _USUAL_RANKING or pooling == "last":
        raise UserError(
            f"llama.cpp's {architecture} has no head for a reranker that pools by the {pooling} token."
        )
    if activation not in (None, *_RANKING_ACTIVATIONS):
        raise UserError(f"llama.cpp has no {activation} in the head of a reranker.")
    if architecture == "bert" and any(isinstance(layer, LayerNormConfig) for layer in model.config.pooler):
        raise UserError("llama.cpp's bert has no norm in the head of a reranker.")
    metadata["classifier.pooling_type"] = int(_POOLINGS[pooling])
    return _Head(metadata | ({"classifier.activation": activation} if activation else {}), names)


def _ranking(model: TaskModel) -> tuple[str, str | None]:
    """A reranker's pooling, and the activation of its dense layer if it has one."""
    head, layers = model.config.head, model.config.pooler
    assert isinstance(head, RerankerConfig)
    return head.pooling, next((layer.activation for layer in layers if isinstance(layer, DenseConfig)), None)


def add_task_keys(writer: gguf.GGUFWriter, bundle: Bundle, decoder: Decoder) -> None:
    """Call it after `add_vocabulary`. It adds nothing for a causal model."""
    if not isinstance(model := bundle.model, TaskModel):
        return
    add_text_rules(writer, bundle.tokenizer)
    if model.task == "rankings":
        writer.add_add_sep_token(separates_pairs(bundle.tokenizer))
    if decoder.architecture.name == "bert":
        writer.add_token_type_count(decoder.config.get("type_vocab_size", 1))
    writer.add_string(TASK_KEY, task_header(model.task, _normalizes(model), bundle.tokenizer))


def _normalizes(model: TaskModel) -> bool:
    return model.config.pooler[-1:] == [NormalizeConfig()]


def suits_ollama(bundle: Bundle) -> bool:
    """Ollama 0.24 has no way to rerank, and fails or gives wrong vectors with any other kind of embedder."""
    if bundle.model.task != "embeddings":
        return bundle.model.task == "causal"
    architecture = decoder_of(bundle).architecture
    is_causal = bool(architecture.constants["attention.causal"])
    return architecture.name == "bert" or (architecture.name == "qwen3" and is_causal)


def remarks_on_task(bundle: Bundle, decoder: Decoder) -> list[str]:
    """What the program that calls the server must do, or must have. There is nothing for a causal model."""
    if not isinstance(model := bundle.model, TaskModel):
        return []
    scheme, remarks = scheme_of(bundle.tokenizer), remarks_on_text(bundle.tokenizer, suits_ollama(bundle))
    if model.task == "embeddings" and not suits_ollama(bundle):
        remarks.append(
            f"Ollama 0.24 fails or gives wrong vectors with this kind of {decoder.architecture.name} embedder, so it "
            "gets no Modelfile. Serve it with llama.cpp"
        )
    if prompts := [f"{name}: {prompt!r}" for name, prompt in scheme.prompts.items() if prompt]:
        remarks.append(
            f"llama.cpp and Ollama add no prompt, so put it before each text ({', '.join(prompts)})"
        )
    if model.task == "embeddings" and scheme.similarity != "cosine" and not _normalizes(model):
        remarks.append(
            f"This model's similarity ({scheme.similarity}) depends on its vectors' lengths, which the servers make 1. "
            'Send llama-server "embd_normalize": -1, or use Ollama\'s /api/embeddings'
        )
    if model.task == "rankings" and (usual := _USUAL_RANKING.get(decoder.architecture.name)):
        pooling, activation = _ranking(model)
        if pooling != usual[0] or activation not in (None, usual[1]):
            remarks.append(
                "This reranker's head needs the llama.cpp of llama-cpp-python 0.3.38 or later. An older one loads "
                "the file, and gives other scores"
            )
    return remarks
