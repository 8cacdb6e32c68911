"""One safetensors file for any compressed module, whose class the user brings."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, StrPath, atomic
from parelm.core.tensor_files import save_tensors
from parelm.models.io.packing import Packed, pack, unpack
from parelm.models.surgery.structure import describe_structure, rebuild_structure

WEIGHTS_FORMAT = StoredFormat("parelm-weights", 1)


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _header_of(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        return WEIGHTS_FORMAT.check(json.loads((file.metadata() or {}).get("parelm", "{}")), path)


def save_weights(model: nn.Module, path: StrPath) -> None:
    """Write a module's weights packed, with the changes of shape that methods made to it."""
    structure, packed = describe_structure(model), pack(model)
    header = WEIGHTS_FORMAT.stamp(
        {"structure": structure, "packed": packed.layout, "checksum": _checksum(packed.tensors)}
    )
    if (path := Path(path).expanduser()).exists():
        try:
            _header_of(path)
        except (UserError, ValueError, OSError, SafetensorError):
            raise UserError(f"{path} exists, and save_weights did not write it. Give another name.") from None
    with atomic(path) as draft:
        save_tensors(packed.tensors, draft, {"parelm": json.dumps(header)})


def load_weights(model: nn.Module, path: StrPath) -> nn.Module:
    """Give a newly built module, on the CPU, the shapes and weights that `save_weights` wrote."""
    path = Path(path).expanduser()
    try:
        header = _header_of(path)
        tensors = load_file(path)
        if "checksum" in header and header["checksum"] != _checksum(tensors):
            raise UserError(f"{path} is damaged: it does not match its checksum. Restore it from a copy.")
        with torch.random.fork_rng(devices=[]):
            rebuild_structure(model, header["structure"])
        unpack(Packed(tensors, header["packed"]), model)
    except (AttributeError, KeyError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot load {path} into this module: {error!r}. Build the module as it was before compression."
        ) from None
    return model
