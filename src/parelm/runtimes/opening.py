"""Chooses the runtime for what a user calls a model."""

import re
from pathlib import Path

import torch

from parelm.core.devices import choose_device, memory_bytes
from parelm.core.errors import UserError
from parelm.core.files import StrPath
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_bundle, load_lazily, load_to_read, weight_bytes
from parelm.models.io.placement import keep_weights
from parelm.models.io.weight_store import read_whole
from parelm.models.weights import count_parameters
from parelm.runtimes.base import Runtime
from parelm.runtimes.hub_onnx import HubOnnxRuntime
from parelm.runtimes.llamacpp_pooled import open_gguf
from parelm.runtimes.onnx import OnnxRuntime, open_session
from parelm.runtimes.pytorch import TorchRuntime

ModelSource = StrPath | Bundle


def exported_file(source: ModelSource) -> Path | None:
    if isinstance(source, Bundle) or Path(source).suffix.lower() not in (".gguf", ".onnx"):
        return None
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"No file at {path}. Check the path.")
    return path


def stored_bytes(source: StrPath) -> int:
    """An ONNX file's weights may lie beside it, in files that are named after it."""
    if (path := exported_file(source)) is None:
        return weight_bytes(source)
    beside = [
        file
        for file in path.parent.iterdir()
        if re.fullmatch(rf"{re.escape(path.name)}[._]data\w*", file.name)
    ]
    return sum(file.stat().st_size for file in (path, *beside))


def open_bundle(source: ModelSource, to_read: bool = False) -> Bundle:
    """A large model that is only `to_read` leaves its matrices in their files."""
    if isinstance(source, Bundle):
        return source
    return load_to_read(source) if to_read else load_bundle(source)


def _open_on_gpu(source: StrPath, device: torch.device) -> Bundle:
    """Its weights are sent as they are stored, and widened there if there is room, since it then decodes faster."""
    bundle = load_lazily(source)
    model = bundle.model.to(device)
    if 4 * count_parameters(model) <= memory_bytes(device) / 2:
        read_whole(model)
    keep_weights(model)
    return bundle


def open_runtime(
    source: ModelSource, device: str = "auto", to_score: bool = False, like: Runtime | None = None
) -> Runtime:
    """A bundle stays on the device where its owner put it. Another tool's file may need one that it is `like`."""
    if (path := exported_file(source)) is not None:
        if path.suffix.lower() == ".gguf":
            return open_gguf(path, like=like, device=choose_device(device if to_score else "cpu"))
        session = open_session(path)
        is_ours = "parelm" in session.get_modelmeta().custom_metadata_map
        return OnnxRuntime(path, session) if is_ours else HubOnnxRuntime(session, path, like)
    if not isinstance(source, Bundle):
        chosen = choose_device(device)
        source = open_bundle(source, to_score) if chosen.type == "cpu" else _open_on_gpu(source, chosen)
    source.model.eval()
    return TorchRuntime(source)
