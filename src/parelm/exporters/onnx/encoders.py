"""Hugging Face's BERT family and T5 as ONNX graphs."""

from typing import Any

from parelm.core.errors import UserError
from parelm.exporters.onnx.attention import ACTIVATIONS, Cache, Heads, View, bucket_bias
from parelm.exporters.onnx.graph import INT32, Value
from parelm.exporters.onnx.layers import LayerWriter, output_width
from parelm.models.hf import HuggingFaceModel
from parelm.models.surgery.backbone import Backbone


def _activation(config: dict[str, Any]) -> str:
    return next(config[key] for key in ("dense_act_fn", "hidden_act", "activation") if key in config)


def check_bidirectional(model: HuggingFaceModel) -> None:
    config = model.config.config
    is_encoder = model.family is not None and model.family.onnx in ("bert", "roberta")
    if not (is_encoder or config["model_type"] in ("t5", "mt5")):
        raise UserError(f"ONNX export does not know {config['model_type']} models.")
    if _activation(config) not in ACTIVATIONS:
        raise UserError(f"ONNX export does not support the activation {_activation(config)}.")


def encoder_hidden(writer: LayerWriter, model: Any, x: Value, mask: Value) -> Value:
    """From the words' embeddings."""
    config = model.config.config
    backbone = Backbone(model)
    family, size = backbone.family, backbone.head_size
    embeddings, positions = (
        model.get_submodule(family.embedding.rpartition(".")[0]),
        writer.positions(0, x.size(1)),
    )
    real = mask("Cast", to=INT32)
    if family.onnx == "roberta":  # It counts the tokens that are no padding, from after the padding's id.
        positions = mask("CumSum", 1) * mask + embeddings.padding_idx
    x += writer.lookup(embeddings.position_embeddings.weight, positions)
    if hasattr(embeddings, "token_type_embeddings"):
        x += writer.lookup(embeddings.token_type_embeddings.weight, writer.graph.constant([0]))
    x = writer.norm(embeddings.LayerNorm, x)
    for block in backbone.blocks:
        out, down = backbone.output_projections(block)
        attention_norm, ffn_norm = (
            block.get_submodule(branch.norm_of_sum or "") for branch in backbone.branches(block)
        )
        qkv, up = backbone.qkv(block), block.get_submodule(*family.ffn.inputs)
        read = [writer.linear(layer, x) for layer in qkv]
        (mixed,) = writer.graph.node(
            "com.microsoft.MultiHeadAttention", *read, None, real, num_heads=output_width(qkv[0]) // size
        )
        x = writer.norm_of_sum(attention_norm, x, writer.linear(out, mixed))
        x = writer.norm_of_sum(
            ffn_norm, x, writer.linear(down, ACTIVATIONS[_activation(config)](writer.linear(up, x)))
        )
    return x


def before_encoder_head(writer: LayerWriter, model: Any, x: Value) -> Value:
    dense, norm = map(model.get_submodule, model.family.before_head)
    activation = ACTIVATIONS["gelu" if model.family.onnx == "roberta" else _activation(model.config.config)]
    return writer.norm(norm, activation(writer.linear(dense, x)))


def t5_hidden(
    writer: LayerWriter, model: Any, ids: Value, source_ids: Value, new_mask: Value, source_mask: Value
) -> Value:
    config, cache = model.config.config, Cache(writer, "rows")
    size, heads = config["d_kv"], config["num_heads"]

    def attended(name: str | None, layer: Any, x: Value, keyed: Value, bias: Value) -> Value:
        qkv = Heads.projected(writer, (layer.q, layer.k, layer.v), x, keyed, size, size)
        if name is not None:
            qkv = qkv.cached(cache, name)
        return writer.linear(layer.o, qkv.attend(bias))  # T5 does not scale its scores.

    def feed_forward(layer: Any, x: Value) -> Value:
        ffn, read, activation = (
            layer.DenseReluDense,
            writer.norm(layer.layer_norm, x),
            ACTIVATIONS[_activation(config)],
        )
        if hasattr(ffn, "wi"):
            return writer.linear(ffn.wo, activation(writer.linear(ffn.wi, read)))
        return writer.linear(
            ffn.wo, activation(writer.linear(ffn.wi_0, read)) * writer.linear(ffn.wi_1, read)
        )

    def stack(part: Any, tokens: Value, view: View, source: tuple[Value, Value] | None) -> Value:
        biases = writer.as_floats(part.block[0].layer[0].SelfAttention.relative_attention_bias.weight)
        limits = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]
        bias = bucket_bias(biases, view.offsets, *limits, bidirectional=source is None) + view.mask_bias
        x = writer.lookup(part.embed_tokens.weight, tokens)
        for index, block in enumerate(part.block):
            read = writer.norm(block.layer[0].layer_norm, x)
            x += attended(
                None if source is None else f"{index}.", block.layer[0].SelfAttention, read, read, bias
            )
            if source is not None:
                read = writer.norm(block.layer[1].layer_norm, x)
                x += attended(f"{index}.source_", block.layer[1].EncDecAttention, read, *source)
            x += feed_forward(block.layer[-1], x)
        return writer.norm(part.final_layer_norm, x)

    length = source_ids.size(1)
    states = stack(
        model.encoder, source_ids, View.of(writer, writer.positions(0, length), length, new_mask), None
    )
    seen = cache.past("0.key", heads, size).size(2)
    positions = writer.positions(seen, ids.size(1))
    mask_bias = View.of(writer, positions, source_mask.size(1), source_mask).mask_bias
    x = stack(model.decoder, ids, View.of(writer, positions, seen + ids.size(1), None), (states, mask_bias))
    return x * model.width**-0.5 if config.get("scale_decoder_outputs", config["tie_word_embeddings"]) else x
