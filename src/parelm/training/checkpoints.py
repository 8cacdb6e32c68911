"""Checkpoints: written whole or not at all, verified when read, and the oldest removed."""

import hashlib
import json
import logging
import math
import time
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from safetensors.torch import load_file

from parelm.core.clock import Clock
from parelm.core.config import Config
from parelm.core.errors import RunError, UserError
from parelm.core.files import NewerFormatError, StoredFormat, atomic, checksum, discard, remove
from parelm.core.tensor_files import save_tensors
from parelm.core.trees import all_finite, join_tensors, split_tensors
from parelm.training.loop import DIVERGENCE_REMEDY

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = StoredFormat("parelm-checkpoint", 1)


class CheckpointConfig(Config):
    """A checkpoint is saved whenever one of the first three says so, and at the end of each stage."""

    every: PositiveInt | None = None
    minutes: PositiveFloat | None = 5.0
    per_epoch: PositiveInt | None = None
    keep: PositiveInt = 2


class Checkpoints:
    """The checkpoints of one stage, in a folder that it shares with the run's other stages."""

    def __init__(self, folder: Path, config: CheckpointConfig, stage_number: int) -> None:
        self._folder = folder
        self._config = config
        self._prefix = f"stage-{stage_number:03d}-step-"
        self._saved_at = time.monotonic()

    def due(self, clock: Clock) -> bool:
        every, minutes, per_epoch = self._config.every, self._config.minutes, self._config.per_epoch
        if every is not None and clock.step % every == 0:
            return True
        if minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes:
            return True
        if per_epoch is None:
            return False
        before, now = (
            math.floor(step * per_epoch / clock.steps_per_epoch + 1e-9)
            for step in (clock.step - 1, clock.step)
        )
        return now > before

    def save(self, step: int, state: dict[str, Any]) -> None:
        if not all_finite(state):
            raise RunError(f"Training diverged: the state at step {step} is not finite. {DIVERGENCE_REMEDY}")
        skeleton, tensors = split_tensors(state)
        target = self._folder / f"{self._prefix}{step:09d}"
        try:
            with atomic(target) as draft:
                draft.mkdir()
                save_tensors(tensors, draft / "state.safetensors")
                manifest = {"checksum": _checksum(draft, skeleton), "state": skeleton}
                CHECKPOINT_FORMAT.write(draft / "manifest.json", manifest)
        except OSError as error:
            raise RunError(
                f"Could not write {target}: {error}. Earlier checkpoints are intact. Make room on the disk, "
                "then run the same command again to resume."
            ) from error
        # Those after `target` are ones that resuming passed over as damaged, and must not displace sound ones.
        up_to_target = [path for path in sorted(self._folder.glob("stage-*")) if path <= target]
        for old in up_to_target[: -self._config.keep]:
            discard(old)
        for leftover in self._folder.glob(".stage-*"):
            remove(leftover)
        self._saved_at = time.monotonic()

    def load_newest(self) -> dict[str, Any] | None:
        for path in sorted(self._folder.glob(f"{self._prefix}*"), reverse=True):
            try:
                manifest = CHECKPOINT_FORMAT.read(path / "manifest.json")
                if manifest["checksum"] == _checksum(path, manifest["state"]):
                    return join_tensors(manifest["state"], load_file(path / "state.safetensors"))
            except NewerFormatError:
                raise
            except (UserError, OSError, KeyError):
                pass
            log.warning("Skipping the checkpoint %s, which is damaged", path)
        return None


def _checksum(folder: Path, skeleton: Any) -> str:
    both = checksum(folder / "state.safetensors") + json.dumps(skeleton)
    return hashlib.sha256(both.encode()).hexdigest()
