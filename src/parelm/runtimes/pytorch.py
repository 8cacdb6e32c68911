"""A model in PyTorch, on whichever device it is."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from parelm.core.devices import batch_items, memory_bytes
from parelm.core.lazy_tensor import loaded
from parelm.data.batch import Batch, padded
from parelm.data.task_spec import reads_rows
from parelm.models.heads import Logits, decisions
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.io.weight_store import reads_on_demand
from parelm.models.native.transformer import Transformer
from parelm.models.task_model import TaskModel
from parelm.models.weights import count_parameters
from parelm.runtimes.base import BATCH_TOKENS, Runtime

_DOWNLOADED_LOGITS = 1 << 28  # At once. They take 1 GB, on the device and again on the host.


class TorchRuntime(Runtime):
    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.model = bundle, bundle.model
        self.codec = bundle.tokenizer
        self.context = bundle.context
        self.max_context = bundle.model.max_context
        self.carries_state = bundle.model.carries_state
        self.task = bundle.model.task
        self._device = bundle.model.device
        self._state: Any = None
        self.name = "PyTorch" if self._device.type == "cpu" else f"PyTorch on {self._device}"
        self.decodes_slowly = reads_on_demand(self.model)
        # The state of any other model need not have its rows first.
        has_family = isinstance(self.model, HuggingFaceModel) and self.model.family is not None
        self.decodes_rows = has_family or type(self.model) is Transformer

    def batch_tokens(self, on_cpu: int = BATCH_TOKENS) -> int:
        return batch_items(self._device, on_cpu)

    def ready_to_decode(self) -> AbstractContextManager[None]:
        fits = 4 * count_parameters(self.model) < memory_bytes(self._device) / 2
        return loaded(self.model.parameters() if fits else ())

    @torch.no_grad()
    def losses(self, inputs: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        output = self.model(inputs.to(self._device), state, remember=self.carries_state)
        return -self.model.target_log_probs(output, targets.to(self._device)).cpu(), output.state

    def window_logits(self, ids: Sequence[int]) -> Tensor:
        return self.last_logits(ids, len(ids))

    @torch.no_grad()
    def last_logits(self, ids: Sequence[int], count: int) -> Tensor:
        if self.carries_state:
            return super().window_logits(ids)[-count:]
        hidden = self.model(torch.tensor([ids], device=self._device)).hidden
        return self.model.log_probs(hidden[0, -count:]).cpu()

    def each_last_logits(self, windows: Sequence[tuple[Sequence[int], int]]) -> Iterator[Tensor]:
        if self._device.type == "cpu" or self.carries_state or not windows:
            yield from super().each_last_logits(windows)
            return
        longest, most = max(len(ids) for ids, _ in windows), max(count for _, count in windows)
        downloaded = _DOWNLOADED_LOGITS // (most * self.model.vocab_size)
        rows = max(1, min(self.batch_tokens() // longest, downloaded))
        for start in range(0, len(windows), rows):
            yield from self._last_logits_together(windows[start : start + rows])

    @torch.no_grad()
    def _last_logits_together(self, windows: Sequence[tuple[Sequence[int], int]]) -> Sequence[Tensor]:
        """No token reads the padding that follows it."""
        hidden = self.model(padded([ids for ids, _ in windows], 0)[0].to(self._device)).hidden
        last = [row[len(ids) - count : len(ids)] for row, (ids, count) in zip(hidden, windows, strict=True)]
        return self.model.log_probs(torch.cat(last)).cpu().split([count for _, count in windows])

    def reset(self, room: int) -> None:
        self._state = None

    def feed(self, ids: Sequence[int]) -> Tensor:
        return self.feed_rows([ids])[0]

    def begin_rows(self, prefix: Sequence[int], rows: int, room: int) -> None:
        self._state = None
        if prefix:
            self.feed(prefix)
            self.keep_rows([0] * rows)

    @torch.inference_mode()
    def feed_rows(self, ids: Sequence[Sequence[int]]) -> Tensor:
        output = self.model(torch.tensor(ids, device=self._device), self._state, remember=True)
        self._state = output.state
        return self.model.next_log_probs(output).cpu()

    @torch.inference_mode()
    def keep_rows(self, rows: Sequence[int]) -> None:
        chosen = torch.tensor(rows, device=self._device)
        if isinstance(self.model, HuggingFaceModel):
            self._state.reorder_cache(chosen)
        else:
            self._state = self.model.select_rows(self._state, chosen)

    @torch.no_grad()
    def predictions(self, batch: Batch) -> Tensor:
        if reads_rows(self.task):
            return decisions(self.logits(batch), batch, self.task)
        batch = batch.to(self._device)
        return self.model.predictions(self.model.read(batch), batch).cpu()

    @torch.no_grad()
    def logits(self, batch: Batch) -> Logits:
        assert isinstance(self.model, TaskModel)
        return {name: logits.cpu() for name, logits in self.model.logits(batch.to(self._device)).items()}

    @torch.no_grad()
    def begin_targets(self, source: Tensor, present: Tensor | None) -> None:
        present = None if present is None else present.to(self._device)
        self._state = self.model.encode_source(source.to(self._device), present)

    @torch.no_grad()
    def extend_targets(self, tokens: Tensor) -> Tensor:
        output = self.model(tokens[:, None].to(self._device), self._state, remember=True)
        self._state = output.state
        return self.model.next_log_probs(output).cpu()

    def keep_targets(self, rows: Tensor) -> None:
        self._state = self.model.select_rows(self._state, rows.to(self._device))
