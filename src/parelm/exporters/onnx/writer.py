"""Writes one ONNX file that holds the model, its tokenizer and its settings."""

import json
from contextlib import ExitStack
from pathlib import Path

import onnx
from onnx import helper

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.scheme import comes_from_checkpoint, scheme_of
from parelm.data.task_spec import is_labeled, reads_rows
from parelm.exporters.onnx.decoders import check_transformer
from parelm.exporters.onnx.encoders import check_bidirectional
from parelm.exporters.onnx.graph import ExternalData
from parelm.exporters.onnx.layers import LayerWriter, has_integer_kernel
from parelm.exporters.onnx.stateful import ENCODERS
from parelm.exporters.onnx.tasks import write_graph
from parelm.exporters.onnx.tracing import OPSET, check_traced, traced_graph
from parelm.models.heads import TaggerConfig
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.fine_tuned.checkpoint import task_head
from parelm.models.io.folder import Bundle
from parelm.models.io.origin import ORIGIN
from parelm.models.io.packing import check_record
from parelm.models.native.bilstm import BiLstm
from parelm.models.native.electra import Electra
from parelm.models.native.encoder_decoder import EncoderDecoder
from parelm.models.native.transformer import Transformer
from parelm.models.record import record_of
from parelm.models.surgery.structure import describe_structure
from parelm.models.task_model import DialogueModel, Embedder, TaskModel, body_of
from parelm.models.weights import count_parameters, weights_of
from parelm.runtimes.onnx import ONNX_FORMAT, data_file

_OPSETS = {"": 23, "com.microsoft": 1}
_IR_VERSION, _TRACED_IR_VERSION = 11, 9
_MOST_IN_GRAPH = 500_000_000  # Parameters. As float32 they must fit in protobuf's 2 GB.


def is_traced(bundle: Bundle) -> bool:
    """Whether its graph is the hub's. Taggers that got their head here read words, and keep a graph of their own."""
    model = bundle.model
    if not (isinstance(model, TaskModel) and isinstance(body := model.body, HuggingFaceModel)):
        return False
    if (
        task_head(body.config.config) is None
        or model.bottleneck is not None
        or isinstance(model, DialogueModel)
    ):
        return False
    if comes_from_checkpoint(bundle.tokenizer):
        return True
    is_reshaped = any(edit["edit"] != "narrowed" for edit in describe_structure(model))
    head = model.config.head
    return (
        reads_rows(model.task) or (isinstance(head, TaggerConfig) and head.every_token)
    ) and not is_reshaped


def check_onnx(bundle: Bundle) -> None:
    model, body = bundle.model, body_of(bundle.model)
    if isinstance(model, DialogueModel):
        raise UserError("ONNX export does not take a dialogue model.")
    if is_traced(bundle):
        check_traced(model)
        if edits := [edit for edit in describe_structure(model) if edit["edit"] != "narrowed"]:
            what = edits[0]["edit"].replace("_", " ")
            raise UserError(f"{edits[0]['module']} is {what}, which the hub's ONNX graph has no place for.")
    elif isinstance(model, Embedder):
        raise UserError("ONNX export takes an embedder only if its body is a Hugging Face model.")
    elif isinstance(body, HuggingFaceModel):
        (check_transformer if body.task == "causal" else check_bidirectional)(body)
    elif type(body) not in (Transformer, Electra, EncoderDecoder, BiLstm, *ENCODERS):
        raise UserError(f"ONNX export does not know a '{body.config.kind}' model.")
    if is_traced(bundle) and count_parameters(model) > _MOST_IN_GRAPH:
        raise UserError(
            "The ONNX file of a Hugging Face model with a head holds at most 500 million parameters."
        )
    describe_structure(model)  # It refuses gates that are not finalized.
    for weight in weights_of(model).values():
        check_record(weight, record_of(model))


def write_onnx(
    bundle: Bundle, path: Path, half: bool = True, packed: bool = True, exact: bool = False
) -> None:
    """With `packed`, quantized matrices are written as integers. With `half`, the others are float16.

    A task model's take a faster and coarser kernel, unless `exact`.
    """
    model = bundle.model
    if packed and not all(map(has_integer_kernel, record_of(model).quantized.values())):
        warn_once(
            "ONNX Runtime has no kernel for some of these formats, so those tensors are written as floats"
        )
    writer = LayerWriter(
        model, half, packed, by_row=is_labeled(model.task) and not exact, seven_bits=is_traced(bundle)
    )
    versions = _OPSETS
    if is_traced(bundle):
        assert isinstance(model, TaskModel)
        graph, versions = traced_graph(writer, model, scheme_of(bundle.tokenizer)), _OPSETS | {"": OPSET}
    else:
        with ExitStack() as opened:
            if count_parameters(model) > _MOST_IN_GRAPH:
                data = data_file(path)
                writer.graph.external = ExternalData(opened.enter_context(data.open("wb")), data.name)
            write_graph(writer, model)
        graph = writer.graph.proto("model")
    if writer.unwritten_quantizers:
        name = next(iter(writer.unwritten_quantizers.values()))
        raise UserError(
            f"ONNX export has no place for {name}. Quantize only the outputs of linear layers and norms."
        )

    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    file = helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=_TRACED_IR_VERSION if is_traced(bundle) else _IR_VERSION,
        producer_name="parelm",
    )
    settings = {
        "task": model.task,
        "context": bundle.context,
        "max_context": model.max_context,
        "carries_state": model.carries_state,
    }
    if isinstance(body := body_of(model), HuggingFaceModel) and ORIGIN in body.config.config:
        settings["origin"] = body.config.config[ORIGIN]
    header = ONNX_FORMAT.stamp(settings | {"tokenizer_config": bundle.tokenizer.settings})
    helper.set_model_props(
        file, {"parelm": json.dumps(header), "tokenizer": bundle.tokenizer.backend.to_str()}
    )
    onnx.save_model(file, path, "protobuf")
