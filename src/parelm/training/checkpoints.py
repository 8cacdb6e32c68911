"""Checkpoints: written whole or not at all, verified when read, and the oldest removed.

Each process writes one file. The first's holds what all share; each holds its own rows of sharded tensors, and
what is its own alone, such as its random state.
"""

import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from safetensors.torch import load_file
from torch import Tensor

from parelm.core.clock import Clock
from parelm.core.config import Config
from parelm.core.errors import RunError, UserError
from parelm.core.files import NewerFormatError, StoredFormat, atomic, checksum, discard, flush, remove
from parelm.core.group import ALONE, Group
from parelm.core.sharding import is_sharded, local
from parelm.core.tensor_files import save_tensors
from parelm.core.trees import TENSOR_KEY, all_finite, join_tensors, map_tensors, split_tensors
from parelm.training.loop import DIVERGENCE_REMEDY

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = StoredFormat("parelm-checkpoint", 2)
_SHARD = "shard-"


class CheckpointConfig(Config):
    every: PositiveInt | None = None
    """Steps between checkpoints. One is saved whenever this or one of the next two says so."""
    minutes: PositiveFloat | None = 5.0
    """The time between them."""
    per_epoch: PositiveInt | None = None
    """Their number in an epoch."""
    keep: PositiveInt = 2
    """How many of the latest stay."""
    keep_finished: bool | None = None
    """Whether they and any teacher's cache stay once the run has finished. By default, if `every` or `per_epoch` is
    set."""

    @property
    def outlast_the_run(self) -> bool:
        return bool(self.every or self.per_epoch) if self.keep_finished is None else self.keep_finished


class Saved(NamedTuple):
    state: dict[str, Any]  # Rank zero's, with sharded tensors whole.
    own: dict[str, Any]  # What the process of this rank kept apart, if there was one.
    processes: int


class Checkpoints:
    """The checkpoints of one stage, in a folder that it shares with the run's other stages."""

    def __init__(
        self, folder: Path, config: CheckpointConfig, stage_number: int, group: Group = ALONE
    ) -> None:
        self._folder = folder
        self._config = config
        self._group = group
        self._prefix = f"stage-{stage_number:03d}-step-"
        self._saved_at = time.monotonic()

    @property
    def overdue(self) -> bool:
        """By this process's own watch."""
        minutes = self._config.minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def due(self, clock: Clock) -> bool:
        every, per_epoch = self._config.every, self._config.per_epoch
        if every is not None and clock.step % every == 0:
            return True
        if per_epoch is None:
            return False
        before, now = (
            math.floor(step * per_epoch / clock.steps_per_epoch + 1e-9)
            for step in (clock.step - 1, clock.step)
        )
        return now > before

    def save(self, step: int, state: dict[str, Any], own: dict[str, Any] | None = None) -> None:
        """`own` is the part of `state` in which processes differ."""
        group, target = self._group, self._folder / f"{self._prefix}{step:09d}"
        with ExitStack() as drafting:

            def begin() -> Path:
                with _explaining_a_full_disk(target):
                    draft = drafting.enter_context(atomic(target))
                    draft.mkdir()
                    return draft

            def write() -> dict[str, Any]:
                if not all_finite(state):
                    raise RunError(
                        f"Training diverged: the state at step {step} is not finite. {DIVERGENCE_REMEDY}"
                    )
                with _explaining_a_full_disk(target):
                    return _write_part(
                        draft / _file_of(group.rank), state, None if group.is_rank_zero else own or {}
                    )

            def finish() -> None:
                with _explaining_a_full_disk(target):
                    CHECKPOINT_FORMAT.write(draft / "manifest.json", first | {"others": others})
                    if target.is_dir():  # A damaged one, which resuming passed over.
                        discard(target)
                    drafting.close()
                self._remove_before(target)

            draft = group.on_rank_zero(begin)
            first, *others = group.everywhere(write)
            group.on_rank_zero(finish)
        self._saved_at = time.monotonic()

    def _remove_before(self, target: Path) -> None:
        # Those after `target` are ones that resuming passed over as damaged, and must not displace sound ones.
        up_to_target = [path for path in sorted(self._folder.glob("stage-*")) if path <= target]
        for old in up_to_target[: -self._config.keep]:
            with suppress(PermissionError):  # On Windows it may be in use, and then goes with the next.
                discard(old)
        for leftover in self._folder.glob(".stage-*"):
            with suppress(PermissionError):
                remove(leftover)

    def load_newest(self) -> Saved | None:
        if (found := self._group.on_rank_zero(self._newest_sound)) is None:
            return None
        (path, skeletons), rank = found, self._group.rank
        files = [load_file(path / _file_of(rank)) for rank in range(len(skeletons))]
        joined = {key: torch.cat([file[key] for file in files]) for key in files[0] if key.startswith(_SHARD)}
        own = join_tensors(skeletons[rank], files[rank]) if 0 < rank < len(files) else {}
        return Saved(join_tensors(skeletons[0], files[0] | joined), own, len(files))

    def _newest_sound(self) -> tuple[Path, list[Any]] | None:
        for path in sorted(self._folder.glob(f"{self._prefix}*"), reverse=True):
            try:
                manifest = CHECKPOINT_FORMAT.read(path / "manifest.json")
                parts = [manifest, *(manifest["others"] if manifest["format_version"] > 1 else ())]
                if all(
                    part["checksum"] == _checksum(path / _file_of(rank), part["state"])
                    for rank, part in enumerate(parts)
                ):
                    return path, [part["state"] for part in parts]
            except NewerFormatError:
                raise
            except (UserError, OSError, KeyError, TypeError):
                pass
            log.warning("Skipping the checkpoint %s, which is damaged", path)
        return None


@contextmanager
def _explaining_a_full_disk(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {target}: {error}. Earlier checkpoints are intact. Make room on the disk, "
            "then run the same command again to resume."
        ) from error


def _file_of(rank: int) -> str:
    return f"state-{rank}.safetensors" if rank else "state.safetensors"


def _write_part(path: Path, state: dict[str, Any], only: dict[str, Any] | None) -> dict[str, Any]:
    shards: dict[str, Tensor] = {}

    def set_shard_aside(tensor: Tensor) -> Any:
        if not is_sharded(tensor):
            return tensor
        key = f"{_SHARD}{len(shards)}"
        shards[key] = local(tensor).to("cpu", copy=True).contiguous()
        return {TENSOR_KEY: key}

    unsharded = map_tensors(set_shard_aside, state)
    skeleton, tensors = split_tensors(unsharded if only is None else only)
    save_tensors(tensors | shards, path)
    flush(path)  # Rank zero cannot do that for another machine.
    return {"checksum": _checksum(path, skeleton), "state": skeleton}


def _checksum(file: Path, skeleton: Any) -> str:
    return hashlib.sha256((checksum(file) + json.dumps(skeleton)).encode()).hexdigest()
