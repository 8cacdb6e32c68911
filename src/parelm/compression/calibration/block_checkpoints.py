"""What a stage that only quantizes has finished, so that it resumes at a later block.

Codes are written after every block, since a model that reads its weights on demand then reads them from there. The
hidden states are far larger, so they are written by the clock, and only then do the blocks so far count as saved.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from parelm.compression.calibration.activation_cache import ActivationCache
from parelm.core.devices import batch_items
from parelm.core.errors import UserError
from parelm.core.files import NewerFormatError, StoredFormat, atomic, checksum, remove
from parelm.core.lazy_tensor import LazyTensor, in_memory, is_lazy
from parelm.core.tensor_files import save_tensors
from parelm.formats.base import Quantized
from parelm.formats.registry import FORMATS
from parelm.models.io.packing import Dequantizing, pack_quantized, unpack_quantized
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of

log = logging.getLogger(__name__)

BLOCKS_FORMAT = StoredFormat("parelm-blocks", 1)
_SECONDS_BETWEEN_SAVES = 60.0
Streams = list[list[Tensor]]  # The hidden states between two blocks: of each model that runs, for each batch.


class BlockCheckpoints:
    """The first part is what lies outside the blocks, and each block is another."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self._folder, self._weights, self._record = folder, weights_of(model), record_of(model)
        self._unsaved: dict[str, tuple[str, dict[str, Tensor]]] = {}
        self._manifest = self._sound_manifest() or {"choices": None, "parts": [], "streams": None}
        self._last_save = time.monotonic()
        # The streams are in the batches of the device that saved them.
        batch_tokens = batch_items(next(model.parameters()).device, on_cpu=0)
        if self._manifest["parts"] and self._manifest.get("batch_tokens", 0) != batch_tokens:
            log.info("The blocks are quantized again, because this device takes batches of another size")
            self._manifest |= {"parts": [], "streams": None}
        self._manifest["batch_tokens"] = batch_tokens

    @property
    def finished(self) -> set[str]:
        return {name for part in self._manifest["parts"] for name in part["formats"]}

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

    def restore(self, cache: ActivationCache) -> tuple[int, Streams]:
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
            cache.keep(tensors[f"{stream}/{batch}"].to(device, copy=True) for batch in range(batches))
            for stream, batches in enumerate(entry["batches"])
        ]

    def put(self, weight: Weight, quantized: Quantized) -> None:
        """The weight takes these values at once. They are saved with the rest of their part."""
        parts = pack_quantized(weight, quantized, self._record.masks.get(weight.name))
        self._unsaved[weight.name] = quantized.format.name, parts
        self._apply(weight, quantized.format.name, parts, quantized)

    def save(self, streams: Streams) -> None:
        number = len(self._manifest["parts"])
        tensors = {
            f"{name}:{key}": tensor
            for name, (_, parts) in self._unsaved.items()
            for key, tensor in parts.items()
        }
        formats = {name: number_format for name, (number_format, _) in self._unsaved.items()}
        part = self._write(f"part-{number:03d}.safetensors", tensors) | {"formats": formats}
        self._manifest["parts"].append(part)
        self._unsaved.clear()
        self._read(part, only_lazy=True)  # Their codes are then in the file alone.
        if not streams or time.monotonic() - self._last_save >= _SECONDS_BETWEEN_SAVES:
            self._save_streams(number, streams)

    def _save_streams(self, number: int, streams: Streams) -> None:
        hiddens = {
            f"{stream}/{batch}": hidden.cpu().contiguous()
            for stream, batches in enumerate(streams)
            for batch, hidden in enumerate(batches)
        }
        earlier, written = (
            self._manifest["streams"],
            self._write(f"streams-{number:03d}.safetensors", hiddens),
        )
        self._manifest["streams"] = written | {"batches": list(map(len, streams))}
        BLOCKS_FORMAT.write(self._folder / "manifest.json", self._manifest)
        if earlier is not None:
            remove(self._folder / earlier["file"])
        self._last_save = time.monotonic()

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
    def _apply(
        self, weight: Weight, number_format: str, parts: dict[str, Tensor], unpacked: Quantized | None = None
    ) -> None:
        parameter = weight.parameter
        quantized = unpack_quantized(weight, FORMATS[number_format], parts, isinstance(parameter, LazyTensor))
        self._record.quantized[weight.name] = quantized
        if isinstance(parameter, LazyTensor):
            parameter.read = Dequantizing(weight, quantized)
        if not is_lazy(parameter):
            in_memory(parameter).copy_(weight.shaped((unpacked or quantized).values()))
