"""Writes what a stage reports to metrics.jsonl and TensorBoard."""

import json
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, TextIO

import torch
from pydantic import PositiveInt

from parelm.core.config import Config
from parelm.core.devices import peak_memory_bytes
from parelm.core.sharding import whole
from parelm.evaluation.task_scores import AnyScores
from parelm.models.record import sparsity
from parelm.training.loop import Step, Trainer


class LoggingConfig(Config):
    every: PositiveInt = 10
    """Steps between the lines of `metrics.jsonl`."""
    tensorboard: bool = True
    """Whether the same values go to TensorBoard."""
    histograms: bool = False
    """Whether it also gets each parameter and its last gradient, at each validation."""


def _tag(name: str) -> str:
    """It may hold a task's name, which is that of a user's file."""
    return re.sub(r"[^\w/.#-]", "_", name)


class MetricsLog:
    """A training row holds means over the steps since the last. Rows past a resumed checkpoint are dropped."""

    def __init__(self, run_folder: Path, stage: str, config: LoggingConfig, trainer: Trainer) -> None:
        self._path = run_folder / "metrics.jsonl"
        self._events = run_folder / "tensorboard" / stage
        self._stage = stage
        self._config = config
        self._trainer = trainer
        self._pending: list[Step] = []
        self._board: Any = None
        self._file: TextIO | None = None
        if config.histograms and config.tensorboard:
            trainer.last_gradients = {}

    def __enter__(self) -> "MetricsLog":
        if not self._trainer.parallel.group.is_rank_zero:
            # The others only take part in measuring sharded weights.
            return self
        step = self._trainer.clock.step
        self._drop_rows_after(step or -1)  # No checkpoint is from step 0, but a validation may be.
        self._file = self._path.open("a", encoding="utf-8", buffering=1)
        if self._config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self._events), purge_step=step + 1, flush_secs=10)
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()
        if self._board is not None:
            self._board.close()

    def _drop_rows_after(self, step: int) -> None:
        if not self._path.exists():
            return
        kept = 0
        with self._path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:  # Cut short by a kill.
                    break
                if not line.endswith(b"\n") or (row["stage"] == self._stage and row["step"] > step):
                    break
                kept += len(line)
        os.truncate(self._path, kept)

    def add_step(self, step: Step) -> None:
        self._pending.append(step)
        if self._trainer.clock.step % self._config.every == 0 or self._trainer.clock.finished:
            self.write_pending()

    def write_pending(self) -> None:
        if self._pending:
            self._write("train", self._training_row())
            self._pending.clear()

    def _training_row(self) -> dict[str, float]:
        trainer = self._trainer
        series = defaultdict(list)
        for step in self._pending:
            if step.skipped:
                continue
            for name, value in step.values.items():
                series[name].append(value)
        row = {name: float(torch.stack(values).mean()) for name, values in series.items()}
        row |= {"lr" if name == "model" else f"{name}/lr": group.lr for name, group in trainer.groups.items()}
        if trainer.precision.name == "fp16":
            row["loss_scale"] = trainer.precision.loss_scale
        return row | {
            "parameter_norm": float(whole(torch.nn.utils.get_total_norm(trainer.model.parameters()))),
            "sparsity": sparsity(trainer.model),
            "epoch": trainer.clock.epoch,
            "tokens": trainer.tokens,
            "tokens_per_second": sum(s.tokens for s in self._pending) / sum(s.seconds for s in self._pending),
            "skipped_steps": trainer.skipped_steps,
            "peak_memory_bytes": peak_memory_bytes(trainer.model.device),
            **trainer.model.metrics(),
            **trainer.objective.metrics(),
            **trainer.methods.metrics(),
        }

    def add_validation(self, scores: AnyScores) -> None:
        self._write(
            "valid", {name: value for name, value in vars(scores).items() if isinstance(value, float)}
        )
        if not self._config.tensorboard:
            return
        histograms = self._trainer.methods.histograms()
        if self._config.histograms:
            histograms |= {
                f"weights/{name}": parameter for name, parameter in self._trainer.model.named_parameters()
            }
            gradients = self._trainer.last_gradients or {}
            histograms |= {
                f"gradients/{name}": gradient.to_dense() if gradient.is_sparse else gradient
                for name, gradient in gradients.items()
            }
        for name, tensor in histograms.items():
            values = whole(tensor.detach())
            if self._board is not None and values.numel() and values.isfinite().all():
                self._board.add_histogram(_tag(name), values.float().cpu(), self._trainer.clock.step)

    def _write(self, split: str, values: dict[str, float]) -> None:
        if self._file is None:
            return
        step = self._trainer.clock.step
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._file.write(json.dumps({"stage": self._stage, "split": split, "step": step, **finite}) + "\n")
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(_tag(name if "/" in name else f"{split}/{name}"), value, step)
