"""A causal model's graph under the hub's names, as transformers.js runs it. Its weights stay in our own file."""

import mmap
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from parelm.core.errors import RunError
from parelm.exporters.onnx.graph import END, INT64, SMALLEST_EXTERNAL

_CACHE = re.compile(r"past\.(\d+\.(?:key|value))")


def hub_graph(file: Path, data_name: str) -> onnx.ModelProto | None:
    """It reads its weights from `file`, or that one's data file, under the name `data_name`. None for another cache."""
    model = onnx.load(file, load_external_data=False)
    graph, states = model.graph, [port.name for port in model.graph.input if port.name.startswith("past.")]
    if not all(map(_CACHE.fullmatch, states)):
        return None
    renamed = {name: _CACHE.sub(r"past_key_values.\1", name) for name in states}
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for port in graph.input:
        port.name = renamed.get(port.name, port.name)
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        offset = 0
        for tensor in graph.initializer:  # Protobuf stores them in order, each one's bytes as they are.
            for entry in tensor.external_data:
                entry.value = data_name if entry.key == "location" else entry.value
            if (length := len(tensor.raw_data)) >= SMALLEST_EXTERNAL:
                offset = stored.find(tensor.raw_data, offset)
                if offset < 0:
                    raise RunError(f"{file} has changed while it was read. Run the command again.")
                external_data_helper.set_external_data(tensor, data_name, offset, length)
                tensor.ClearField("raw_data")
                offset += length
    # The graph takes one sequence, so the mask that callers give has nothing to hide.
    graph.input.remove(next(port for port in graph.input if port.name == "logits_to_keep"))
    graph.initializer.append(numpy_helper.from_array(np.array([END]), "logits_to_keep"))
    graph.input.insert(1, helper.make_tensor_value_info("attention_mask", INT64, [1, "total"]))
    del model.metadata_props[:]
    return model
