"""What a stage that only quantizes has finished, saved after each block, so that it resumes at the next."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from parelm.compression.calibration.spool import Spool
from parelm.core.errors import UserError
from parelm.core.files import NewerFormatError, StoredFormat, atomic, checksum, remove
from parelm.core.lazy_tensor import LazyTensor
from parelm.core.tensor_files import save_tensors
from parelm.formats.base import Quantized
from parelm.formats.registry import FORMATS
from parelm.models.io.packing import Dequantizing, pack_quantized, unpack_quantized
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of

log = logging.getLogger(__name__)

BLOCKS_FORMAT = StoredFormat("parelm-blocks", 1)
Streams = list[list[Tensor]]  # The hidden states between two blocks: of each model that runs, for each batch.


class BlockCheckpoints:
    """The first part is what lies outside the blocks, and each block is another."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self._folder, self._weights, self._record = folder, weights_of(model), record_of(model)
        self._unsaved: dict[str, tuple[str, dict[str, Tensor]]] = {}
        self._manifest = self._sound_manifest() or {"choices": None, "parts": [], "streams": None}

    def _sound_manifest(self) -> dict[str, Any] | None:
        if not (path := self._folder / "manifest.json").is_file():
            return None
        try:
            manifest = BLOCKS_FORMAT.read(path)
            entries = [
                entry
                for entry in (*manifest["parts"], manifest["streams"], manifest.get("outliers"))
                if entry is not None
            ]
            if all(checksum(self._folder / entry["file"]) == entry["checksum"] for entry in entries):
                return manifest
        except NewerFormatError:
            raise
        except (UserError, OSError, KeyError, TypeError):
            pass
        log.warning("%s is damaged, so its stage starts again", self._folder)
        return None

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """JSON values that the parts depend on, and that a resumed run need not compute again."""
        if self._manifest.get(key) is None:
            self._manifest[key] = compute()
            BLOCKS_FORMAT.write(self._folder / "manifest.json", self._manifest)
        return self._manifest[key]

    def put_outliers(self, outliers: dict[str, Tensor]) -> None:
        """They are found with the choices, and count as saved once those are."""
        self._manifest["outliers"] = self._write("outliers.safetensors", outliers)

    def outliers(self) -> dict[str, Tensor]:
        entry = self._manifest.get("outliers")
        stored = {} if entry is None else load_file(self._folder / entry["file"])
        return {
            name: tensor.clone() for name, tensor in stored.items()
        }  # A mapped file could not be removed on Windows.

    def restore(self, spool: Spool) -> tuple[int, Streams]:
        """Gives the model the finished parts. Returns their number, and the streams after the last."""
        for part in self._manifest["parts"]:
            self._read(part)
        if (entry := self._manifest["streams"]) is None:
            return len(self._manifest["parts"]), []
        tensors, device = (
            load_file(self._folder / entry["file"]),
            next(iter(self._weights.values())).parameter.device,
        )
        return len(self._manifest["parts"]), [
            spool.keep(tensors[f"{stream}/{batch}"].to(device, copy=True) for batch in range(batches))
            for stream, batches in enumerate(entry["batches"])
        ]

    def put(self, weight: Weight, quantized: Quantized) -> None:
        """The weight takes these values at once. They are saved with the rest of their part."""
        parts = pack_quantized(weight, quantized, self._record.masks.get(weight.name))
        self._unsaved[weight.name] = quantized.format.name, parts
        self._apply(weight, quantized.format.name, parts)

    def save(self, streams: Streams) -> None:
        number, earlier = len(self._manifest["parts"]), self._manifest["streams"]
        tensors = {
            f"{name}:{key}": tensor
            for name, (_, parts) in self._unsaved.items()
            for key, tensor in parts.items()
        }
        formats = {name: number_format for name, (number_format, _) in self._unsaved.items()}
        part = self._write(f"part-{number:03d}.safetensors", tensors) | {"formats": formats}
        hiddens = {
            f"{stream}/{batch}": hidden.cpu().contiguous()
            for stream, batches in enumerate(streams)
            for batch, hidden in enumerate(batches)
        }
        written = self._write(f"streams-{number:03d}.safetensors", hiddens) | {
            "batches": list(map(len, streams))
        }
        self._manifest |= {"parts": [*self._manifest["parts"], part], "streams": written}
        BLOCKS_FORMAT.write(self._folder / "manifest.json", self._manifest)
        if earlier is not None:
            remove(self._folder / earlier["file"])
        self._unsaved.clear()
        self._read(part, only_lazy=True)  # Their codes are then in the file alone.

    def _write(self, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        with atomic(self._folder / name) as draft:
            save_tensors(tensors, draft)
        return {"file": name, "checksum": checksum(self._folder / name)}

    def _read(self, part: dict[str, Any], only_lazy: bool = False) -> None:
        tensors = load_file(self._folder / part["file"])
        for name, number_format in part["formats"].items():
            weight = self._weights[name]
            if isinstance(weight.parameter, LazyTensor) or not only_lazy:
                parts = {
                    key.rpartition(":")[2]: tensors[key] for key in tensors if key.startswith(f"{name}:")
                }
                self._apply(weight, number_format, parts)

    @torch.no_grad()
    def _apply(self, weight: Weight, number_format: str, parts: dict[str, Tensor]) -> None:
        parameter = weight.parameter
        quantized = unpack_quantized(weight, FORMATS[number_format], parts, isinstance(parameter, LazyTensor))
        self._record.quantized[weight.name] = quantized
        if isinstance(parameter, LazyTensor):
            parameter.read_from(Dequantizing(weight, quantized))
        else:
            parameter.copy_(weight.shaped(quantized.values()))
