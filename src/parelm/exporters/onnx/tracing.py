"""A Hugging Face model with its head, traced by PyTorch and fused by ONNX Runtime's optimizer.

The graph has the hub's inputs and outputs. Its matrices are then replaced by their stored codes.
"""

import copy
import functools
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from parelm.compression.stack import sharing_weights
from parelm.core.errors import UserError
from parelm.data.labeled.scheme import Scheme
from parelm.exporters.onnx.graph import Graph, Value
from parelm.exporters.onnx.layers import LayerWriter
from parelm.models.blocks import wrapped_forward
from parelm.models.heads import PooledConfig
from parelm.models.pooling import pool
from parelm.models.surgery.backbone import Backbone
from parelm.models.task_model import Embedder, TaskModel
from parelm.runtimes.onnx import PROMPT_LENGTH

OPSET = 18
_MASKED = -10_000.0  # With which BERT masks, and the optimizer knows it.


def check_traced(model: nn.Module) -> None:
    backbone = Backbone(model)
    if not backbone.family.can_be_plain or backbone.family.experts or backbone.family.recurrence:
        raise UserError(f"ONNX export does not know the blocks of a {backbone.family.title} model.")


class _HubInterface(nn.Module):
    def __init__(self, model: TaskModel, inputs: list[str], heads: list[int]) -> None:
        super().__init__()
        self.model, self._inputs, self._heads = model, inputs, heads

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        given, model = dict(zip(self._inputs, arguments, strict=True)), self.model
        mask, head = given["attention_mask"], model.config.head
        with _plain_attention(Backbone(model), self._heads, mask):
            tokens = model(given["input_ids"], present=mask, segments=given.get("token_type_ids")).hidden
        if isinstance(model, Embedder):
            return tokens, model.vectors(tokens, mask, given.get(PROMPT_LENGTH))[:, 0]
        if not isinstance(head, PooledConfig):
            return (model.head.labels(model.pooler(tokens)),)
        pooled = tokens[:, :1] if head.pooling == "first" else pool(tokens, mask, head.pooling)
        return (model.head.labels(model.pooler(pooled))[:, 0],)


@contextmanager
def _plain_attention(backbone: Backbone, head_counts: list[int], mask: Tensor) -> Iterator[None]:
    """BERT's attention in the one form that the optimizer recognizes. Any other is traced as it is."""
    attention, size = backbone.family.attention, backbone.head_size
    bias = (1.0 - mask[:, None, None].float()) * _MASKED

    def forward_of(block: nn.Module) -> Callable[..., Any]:
        heads, output = head_counts[backbone.blocks.index(block)], block.get_submodule(attention.output)

        def forward(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
            q, k, v = (layer(x).view(x.shape[0], x.shape[1], heads, size) for layer in backbone.qkv(block))
            weights = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / size**0.5 + bias).softmax(-1)
            mixed = (
                (weights @ v.transpose(1, 2)).transpose(1, 2).reshape(x.shape[0], x.shape[1], heads * size)
            )
            return output(mixed) if attention.output.startswith(f"{attention.module}.") else mixed, None

        return forward

    with ExitStack() as stack:
        for block in backbone.blocks if attention.norm_of_sum and not attention.shared_bias else ():
            module = block.get_submodule(attention.module)
            stack.enter_context(wrapped_forward([module], lambda _, block=block: forward_of(block)))  # type: ignore[misc]
        yield


def _product(layer: nn.Linear, x: Tensor) -> Tensor:
    return x @ layer.weight if layer.bias is None else x @ layer.weight + layer.bias


def _traced(model: TaskModel, scheme: Scheme) -> onnx.ModelProto:
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if model.config.token_types else [])]
    is_pooled = isinstance(model.config.head, PooledConfig)
    outputs = {"logits": {0: "rows"} if is_pooled else {0: "rows", 1: "length"}}
    if isinstance(model, Embedder):
        outputs = {"last_hidden_state": {0: "rows", 1: "length"}, "sentence_embedding": {0: "rows"}}
    axes = {name: {0: "rows", 1: "length"} for name in inputs} | outputs
    # Padded, and as long as a sliding window, because transformers leaves out a mask that would hide nothing.
    length = min(
        model.max_context or 8,
        max(8, 2 * (model.body.config.model_dump()["config"].get("local_attention") or 0)),
    )
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, length // 2 :] = 0
    examples = [torch.full_like(mask, min(5, model.vocab_size - 1)), mask, torch.zeros_like(mask)][
        : len(inputs)
    ]
    if isinstance(model, Embedder) and not scheme.pools_prompt:
        inputs, examples = [*inputs, PROMPT_LENGTH], [*examples, mask[:, :1]]
        axes[PROMPT_LENGTH] = {0: "prompts"}
    backbone = Backbone(model)
    heads = [backbone.shape(block).heads for block in backbone.blocks]
    twin = sharing_weights(model) if model.device.type == "cpu" else copy.deepcopy(model).cpu()
    for module in twin.modules():
        if isinstance(module, nn.Linear):
            # A transpose in the graph would be folded, and lose its weight's name.
            module.weight = nn.Parameter(module.weight.detach().T)
            vars(module)["forward"] = functools.partial(_product, module)
    twin.body.use_plain_attention()  # type: ignore[operator]
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # The newer exporter takes five times as long. As inputs, equal weights keep a name each.
        torch.onnx.export(
            _HubInterface(twin, inputs, heads).eval(),
            tuple(examples),
            file,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
            keep_initializers_as_inputs=True,
        )
    proto = onnx.load_from_string(file.getvalue())
    _keep(proto.graph.input, [port for port in proto.graph.input if port.name in inputs])
    return proto


def _fused(proto: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    options.use_multi_head_attention = True  # It leaves the projections apart, and so free to be quantized.
    options.enable_embed_layer_norm = False  # That one needs the embedding matrix in floats.
    options.enable_shape_inference = False
    options.enable_rotary_embeddings = False
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Its modules log under bare names.
    try:
        return optimize_by_fusion(proto, "bert", optimization_options=options).model
    finally:
        logging.disable(disabled)


def _keep(field: Any, items: list[Any]) -> None:
    copies = copy.deepcopy(items)
    del field[:]
    field.extend(copies)


def traced_graph(writer: LayerWriter, model: TaskModel, scheme: Scheme) -> onnx.GraphProto:
    """`writer` stores each matrix, and chooses the kernel that reads it."""
    traced = _fused(_traced(model, scheme)).graph
    graph: Graph = writer.graph
    matrices = {f"model.{name}": weight for name, weight in model.named_parameters() if weight.ndim == 2}
    renamed: dict[str, str] = {}
    for node in _in_order(traced):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        if node.op_type == "MatMul" and node.input[1] in matrices:
            renamed[node.output[0]] = writer.product(
                Value(graph, node.input[0]), matrices[node.input[1]]
            ).name
        elif node.op_type == "Gather" and node.input[0] in matrices:
            renamed[node.output[0]] = writer.lookup(matrices[node.input[0]], Value(graph, node.input[1])).name
        elif node.op_type == "SkipLayerNormalization" and not any(node.output[1:]):
            _unfuse_norm(graph, node)
        else:
            node.name = ""
            graph.append(node)
    whole = graph.proto("model")
    read = {name for node in whole.node for name in node.input}
    whole.initializer.extend(tensor for tensor in traced.initializer if tensor.name in read)
    whole.input.extend(traced.input)
    whole.output.extend(traced.output)
    for port in whole.output:  # The trace forgets some fixed sizes.
        port.type.tensor_type.shape.dim[-1].dim_value = {
            "logits": len(model.config.labels) or 1,
            "last_hidden_state": model.body.width,
            "sentence_embedding": model.width,
        }[port.name]
    if any(port.name == PROMPT_LENGTH for port in whole.input):
        # With a default, other programs need not know of it.
        whole.initializer.append(onnx.helper.make_tensor(PROMPT_LENGTH, onnx.TensorProto.INT64, [1, 1], [0]))
    return whole


def _unfuse_norm(graph: Graph, node: onnx.NodeProto) -> None:
    """The optimizer finds attention by this node, but its kernel is four times as slow as the plain norm's."""
    x, skip, gain, shift, *bias = node.input
    total = functools.reduce(Value.__add__, (Value(graph, name) for name in (x, *bias, skip)))
    epsilon = onnx.helper.get_node_attr_value(node, "epsilon")
    graph.append(
        onnx.helper.make_node(
            "LayerNormalization", [total.name, gain, shift], node.output[:1], epsilon=epsilon
        )
    )


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel.graph_topological_sort(graph)
    return list(graph.node)
