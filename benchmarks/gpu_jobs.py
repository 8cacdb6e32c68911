"""The pieces of work that `gpu_check.py` runs, each in a process of its own."""

import itertools
import os
import signal
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import parelm
from parelm.compression.calibration import block_checkpoints
from parelm.core.devices import choose_device, has_fast_bf16, peak_memory_bytes
from parelm.models.base import MODELS

_RESCORED_TOKENS = 256


class Machine(NamedTuple):
    device: str
    name: str
    cuda_devices: int


class Finished(NamedTuple):
    report: dict[str, Any]
    began: float  # By the clock that dates files.
    seconds: float
    peak_bytes: int  # On the device.
    step_seconds: float | None = None


def machine(name: str | None) -> Machine:
    """With no name it takes the GPU that `auto` would, and that must pass the small test."""
    device = choose_device(name or ("mps" if torch.backends.mps.is_available() else "cuda"))
    if device.type != "cuda":
        return Machine(str(device), str(device), 0)
    return Machine(str(device), torch.cuda.get_device_name(device), torch.cuda.device_count())


def command(verb: str, *arguments: Any, device: str, **options: Any) -> Finished:
    began = time.time()
    run = getattr(parelm, verb)(*arguments, device=device, **options)
    return Finished(run.report, began, time.time() - began, peak_memory_bytes(torch.device(device)))


def rescored(model: Path, data: Path, device: str) -> tuple[float, float]:
    """Its loss on the device, and on the CPU."""
    there, here = (
        parelm.evaluate(model, data, max_tokens=_RESCORED_TOKENS, device=name).loss
        for name in (device, "cpu")
    )
    return there, here


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def shrink_until_killed(*arguments: Any, **options: Any) -> None:
    """It dies once its first block is saved."""
    save = block_checkpoints.BlockCheckpoints.save

    def fatal_save(
        checkpoints: block_checkpoints.BlockCheckpoints, streams: block_checkpoints.Streams
    ) -> None:
        save(checkpoints, streams)
        if streams:
            _die()

    block_checkpoints._SECONDS_BETWEEN_SAVES = 0
    block_checkpoints.BlockCheckpoints.save = fatal_save
    parelm.shrink(*arguments, **options)


def train_until_killed(step: int, *arguments: Any, **options: Any) -> None:
    parelm.train(
        *arguments, callbacks=[lambda progress: _die() if progress.step == step else None], **options
    )


def _steady_seconds(marks: list[float]) -> float:
    """Between the later marks, once all is compiled."""
    return statistics.median(now - before for before, now in itertools.pairwise(marks[len(marks) // 2 :]))


def timed_training(*arguments: Any, **options: Any) -> Finished:
    marks: list[float] = []
    finished = command(
        "train", *arguments, callbacks=[lambda _: marks.append(time.perf_counter())], **options
    )
    return finished._replace(step_seconds=_steady_seconds(marks))


def plain_step_seconds(settings: dict[str, Any], device: str) -> float:
    """The same model and batch in a loop of PyTorch's own parts, with the loss compiled too."""
    vocabulary = settings["data.tokenizer.vocab_size"]
    model = MODELS.parse(settings["model"]).build(vocabulary).to(device)
    ids = torch.randint(vocabulary, (settings["batch_size"], settings["data.context"] + 1), device=device)
    optimizer, marks = torch.optim.AdamW(model.parameters(), fused=True), []

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        logits = functional.linear(model(ids[:, :-1]).hidden, model.linear_head().weight)
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    forward = torch.compile(loss_of) if settings["compile"] else loss_of
    for _ in range(settings["steps"]):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=has_fast_bf16(model.device)):
            loss = forward(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # It waits for the device.
        marks.append(time.perf_counter())
    return _steady_seconds(marks)
