"""Our ONNX files in ONNX Runtime."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from parelm.core.devices import thread_count
from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, published_name
from parelm.data.batch import IGNORED, Batch, real_tokens
from parelm.data.task_spec import head_for, is_labeled
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.heads import Logits, PooledConfig, decisions
from parelm.models.native.electra import two_classes
from parelm.runtimes.base import Runtime

ONNX_FORMAT = StoredFormat("parelm-onnx", 4)
PROMPT_LENGTH = "prompt_length"  # An optional input of an embedder whose pooling leaves its prompt out.
_SCORED_AT_ONCE = 256

State = dict[str, np.ndarray]


def data_file(path: Path) -> Path:
    """Where a large model's weights lie, beside its graph."""
    return path.with_name(f"{published_name(path).name}_data")


def onnx_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, data_file(path)) if file.is_file())


def open_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = 3
    # Idle threads stay awake from one token to the next, but not into another runtime's turn.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "5000")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # It raises a class of its own for each status code.
        raise UserError(f"ONNX Runtime cannot load {path}: {error}. Export it again.") from None


class OnnxRuntime(Runtime):
    name = "ONNX Runtime"

    def __init__(self, path: Path, session: Any = None) -> None:
        self._session = session or open_session(path)
        metadata = self._session.get_modelmeta().custom_metadata_map
        header = ONNX_FORMAT.check(json.loads(metadata["parelm"]), path)
        self.codec = Tokenizer(
            tokenizers.Tokenizer.from_str(metadata["tokenizer"]), header["tokenizer_config"]
        )
        self.context, self.max_context = header["context"], header["max_context"]
        self.carries_state = header["carries_state"]
        self.task = header.get("task", "causal")  # Version 1 had no other.
        self._empty: State = {
            port.name: np.zeros(
                [size if isinstance(size, int) else 0 for size in port.shape],
                np.int64 if "int64" in port.type else np.float32,
            )
            for port in self._session.get_inputs()
            if port.name.startswith("past.")
        }
        self._outputs = ["logits", *(name.replace("past.", "present.") for name in self._empty)]
        self._inputs = [port.name for port in self._session.get_inputs()]
        self._all_outputs = [port.name for port in self._session.get_outputs()]
        self._state = self._empty
        self._source: State = {}

    def _run(self, ids: Sequence[int], state: State, kept: int) -> tuple[Tensor, State]:
        inputs = {"input_ids": np.array([ids], np.int64), "logits_to_keep": np.array([kept], np.int64)}
        logits, *present = self._session.run(self._outputs, inputs | state)
        return torch.from_numpy(logits[0]), dict(zip(self._empty, present, strict=True))

    def reset(self, room: int) -> None:
        self._state = self._empty

    def feed(self, ids: Sequence[int]) -> Tensor:
        logits, self._state = self._run(ids, self._state, 1)
        return logits[0]

    def window_logits(self, ids: Sequence[int]) -> Tensor:
        return super().window_logits(ids) if self.carries_state else self._run(ids, self._empty, len(ids))[0]

    def losses(self, inputs: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        # What Transformer-XL sees depends on where its windows end, so those are not cut.
        size = inputs.shape[1] if self.carries_state else _SCORED_AT_ONCE
        losses, carried = [], None
        for row_inputs, row_targets in zip(inputs, targets, strict=True):
            carried = state or self._empty
            for ids, wanted in zip(row_inputs.split(size), row_targets.split(size), strict=True):
                logits, carried = self._run(ids.tolist(), carried, len(ids))
                losses.append(torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
        return torch.cat(losses).view(inputs.shape), carried

    def predictions(self, batch: Batch) -> Tensor:
        if is_labeled(self.task):
            return decisions(self.logits(batch), batch, self.task)
        scored = batch.targets != IGNORED
        if batch.source is not None:
            self.begin_targets(batch.source, batch.source_present)
            return self._decode(batch.inputs)[scored].log_softmax(-1)
        inputs = {
            "input_ids": batch.inputs,
            "attention_mask": real_tokens(batch.inputs, batch.present),
            "wanted": scored,
        }
        (logits,) = self._session.run(None, {name: tensor.long().numpy() for name, tensor in inputs.items()})
        logits = torch.from_numpy(logits)
        return two_classes(logits) if self.task == "replaced" else logits.log_softmax(-1)

    def logits(self, batch: Batch) -> Logits:
        if head_for(self.task).outputs == "vector":
            return {"logits": self._vectors(batch)}
        given: dict[str, Any] = {
            "input_ids": batch.inputs,
            "attention_mask": real_tokens(batch.inputs, batch.present),
            "segment_ids": batch.segments,
            "token_type_ids": batch.segments,
            "word_starts": batch.words,
            "word_mask": batch.targets != IGNORED,
        }
        results = self._session.run(
            None, {name: given[name].long().contiguous().numpy() for name in self._inputs}
        )
        found = dict(zip(self._all_outputs, map(torch.from_numpy, results), strict=True))
        if issubclass(head_for(self.task), PooledConfig):
            return {"logits": found["logits"][:, None]}
        if "word_starts" in self._inputs:
            return found
        assert batch.words is not None
        return {"logits": found["logits"].take_along_dim(batch.words[..., None], 1)}

    def _vectors(self, batch: Batch) -> Tensor:
        """[rows, texts, width]: a row's text, and then its passage if it has one."""
        assert batch.words is not None
        sides, found = [(batch.inputs, batch.present), (batch.source, batch.source_present)], []
        takes_prompts = bool(self._session.get_overridable_initializers())
        for (ids, present), skipped in zip(sides, batch.words.split(1, 1), strict=False):
            assert ids is not None
            given = {
                "input_ids": ids,
                "attention_mask": real_tokens(ids, present),
                "token_type_ids": torch.zeros_like(ids),
                PROMPT_LENGTH: skipped,
            }
            names = [*self._inputs, PROMPT_LENGTH] if takes_prompts else self._inputs
            inputs = {name: given[name].long().contiguous().numpy() for name in names}
            found.append(torch.from_numpy(self._session.run(["sentence_embedding"], inputs)[0]))
        return torch.stack(found, 1)

    def begin_targets(self, source: Tensor, present: Tensor | None) -> None:
        self._source = {
            "source_ids": source.numpy(),
            "source_mask": real_tokens(source, present).long().numpy(),
        }
        self._state = {
            name: np.zeros((len(source), *array.shape[1:]), array.dtype)
            for name, array in self._empty.items()
        }

    def _decode(self, ids: Tensor) -> Tensor:
        logits, *present = self._session.run(
            self._outputs, {"input_ids": ids.numpy()} | self._source | self._state
        )
        self._state = dict(zip(self._empty, present, strict=True))
        self._source["source_ids"] = self._source["source_ids"][:, :0]
        return torch.from_numpy(logits)

    def extend_targets(self, tokens: Tensor) -> Tensor:
        return self._decode(tokens[:, None])[:, 0].log_softmax(-1)

    def keep_targets(self, rows: Tensor) -> None:
        self._state, self._source = (
            {name: array[rows.numpy()] for name, array in part.items()}
            for part in (self._state, self._source)
        )
