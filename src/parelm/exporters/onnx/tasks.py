"""The inputs and the logits of each task's ONNX graph."""

from typing import Any

from parelm.exporters.onnx.decoders import transformer_logits
from parelm.exporters.onnx.encoders import before_encoder_head, t5_hidden
from parelm.exporters.onnx.graph import INT64, Value
from parelm.exporters.onnx.heads import encoded, task_outputs
from parelm.exporters.onnx.layers import LayerWriter
from parelm.exporters.onnx.native import StackWriter
from parelm.exporters.onnx.stateful import stateful_log_probs
from parelm.models.base import LanguageModel
from parelm.models.native.adaptive import AdaptiveModel
from parelm.models.native.bilstm import BiLstm
from parelm.models.native.electra import Electra
from parelm.models.native.transformer import Transformer
from parelm.models.task_model import TaskModel


def write_graph(writer: LayerWriter, model: LanguageModel) -> None:
    graphs = {"causal": _causal, "masked": _encoder, "replaced": _encoder, "seq2seq": _encoder_decoder}
    outputs = (
        task_outputs(writer, model)
        if isinstance(model, TaskModel)
        else {"logits": graphs[model.task](writer, model)}
    )
    for name, (value, shape) in outputs.items():
        writer.graph.output(name, value, shape)


def _through_head(writer: LayerWriter, model: Any, hidden: Value) -> Value:
    head = model.head if isinstance(model, Transformer | BiLstm) else model.output_layer
    assert head is not None
    return writer.product(hidden, head.weight, head.bias)


def _causal(writer: LayerWriter, model: Any) -> tuple[Value, list[int | str]]:
    ids = writer.graph.input("input_ids", [1, "length"], INT64)
    wanted = writer.graph.input("logits_to_keep", [1], INT64)

    def last(hidden: Value) -> Value:
        return hidden.sliced(1, wanted("Neg"))

    if isinstance(model, AdaptiveModel):
        logits = stateful_log_probs(writer, model, ids, last)
    elif isinstance(model, Transformer) and model.config.unlike_llama:
        logits = _through_head(writer, model, last(StackWriter(writer, model, ids).hidden()))
    else:
        logits = transformer_logits(writer, model, ids, last)
    return logits, [1, "kept", model.vocab_size]


def _encoder(writer: LayerWriter, model: Any) -> tuple[Value, list[int | str]]:
    ids, mask, wanted = (
        writer.graph.input(name, ["rows", "length"], INT64)
        for name in ("input_ids", "attention_mask", "wanted")
    )
    own, hidden = isinstance(model, Transformer | BiLstm), encoded(writer, model, ids, mask)
    hidden = hidden("Flatten", axis=2)("Compress", wanted("Greater", 0)("Reshape", [-1]), axis=0)
    if isinstance(model, Electra):
        for quantizer in model.generator.modules():  # The file holds the discriminator alone.
            writer.unwritten_quantizers.pop(quantizer, None)
        return hidden @ model.detector[:, None] + model.detector_bias, ["predicted", 1]
    hidden = hidden if own else before_encoder_head(writer, model, hidden)
    return _through_head(writer, model, hidden), ["predicted", model.vocab_size]


def _encoder_decoder(writer: LayerWriter, model: Any) -> tuple[Value, list[int | str]]:
    """After the first call `source_ids` is empty, so the encoder has no work, and the cache stands in for it."""
    source_ids = writer.graph.input("source_ids", ["rows", "new_source"], INT64)
    source_mask = writer.graph.input("source_mask", ["rows", "source"], INT64)
    ids = writer.graph.input("input_ids", ["rows", "length"], INT64)
    new_mask = source_mask.sliced(1, 0, source_ids.size(1))
    if isinstance(model, Transformer):
        encoder: Any = model.encoder
        states = StackWriter(writer, encoder, source_ids, new_mask).hidden()
        hidden = StackWriter(writer, model, ids, rows="rows").hidden(states, source_mask)
    else:
        hidden = t5_hidden(writer, model, ids, source_ids, new_mask, source_mask)
    return _through_head(writer, model, hidden), ["rows", "length", model.vocab_size]
