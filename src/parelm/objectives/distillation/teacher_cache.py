"""A teacher's top-k predictions for every training token, memory-mapped, and tied to the text that made them."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic, checksums_of, verify_checksums
from parelm.data.collate import in_reading_order
from parelm.data.stores.tokens import TokenStore
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import LanguageModel, chunk_rows
from parelm.models.hf import expects_begin_token
from parelm.models.io.folder import Bundle
from parelm.models.weights import weights_fingerprint

log = logging.getLogger(__name__)

TEACHER_FORMAT = StoredFormat("parelm-teacher-cache", 1)
_PROBABILITY_TYPE = np.dtype("<f2")


class TeacherCache:
    """Row p is the prediction of token p from the tokens before it. Row 0 is filler."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, train: TokenStore, k: int) -> None:
        header = TEACHER_FORMAT.read(folder / "teacher.json")
        remedy = "Delete it, or give another folder, and name the teacher so that a new one is made."
        verify_checksums(folder / "teacher.json", header, remedy)
        if header["tokenizer"] != tokenizer.fingerprint:
            raise UserError(f"The teacher cache {folder} was made with another tokenizer. {remedy}")
        if header["data"] != train.checksum:
            raise UserError(f"The teacher cache {folder} was made from other text. {remedy}")
        if header["k"] < k:
            raise UserError(f"The teacher cache {folder} holds {header['k']} tokens a row, not {k}. {remedy}")
        self.teacher: str = header["teacher"]
        shape = len(train), header["k"]
        try:
            self._ids = np.memmap(folder / "ids.bin", train.ids.dtype, "r", shape=shape)[:, :k]
            self._probs = np.memmap(folder / "probabilities.bin", _PROBABILITY_TYPE, "r", shape=shape)[:, :k]
        except (OSError, ValueError) as error:
            raise UserError(f"The teacher cache {folder} is damaged: {error}. {remedy}") from None

    def rows(self, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Ids and probabilities [rows, length, k] for the targets of windows whose inputs begin at `starts`."""
        positions = starts.numpy()[:, None] + np.arange(1, length + 1)
        return torch.from_numpy(self._ids[positions].astype(np.int64)), torch.from_numpy(
            self._probs[positions]
        ).float()


class LiveTeacher:
    """Gives a cache's rows without storing any. It reads each window from a fresh start."""

    def __init__(self, teacher: Bundle, train: TokenStore, k: int) -> None:
        self._teacher, self._model, self._train, self._k = teacher, teacher.model.eval(), train, k

    @torch.no_grad()
    def rows(self, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
        windows = self._train.ids[starts.numpy()[:, None] + np.arange(length)].astype(np.int64)
        hidden = self._model(_as_read_by(self._teacher, torch.from_numpy(windows))).hidden
        ids, probs = _likeliest(self._model, hidden.flatten(0, 1), self._k)
        return ids.view(*windows.shape, -1), probs.view(*windows.shape, -1)


def _as_read_by(teacher: Bundle, windows: Tensor) -> Tensor:
    if expects_begin_token(teacher.model, teacher.tokenizer):
        windows = windows.index_fill(1, torch.tensor([0]), teacher.tokenizer.start_id)
    return windows.to(teacher.model.device)


def _likeliest(model: LanguageModel, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    found = [model.likeliest(chunk, k) for chunk in hidden.split(chunk_rows(model.vocab_size))]
    log_probs, ids = (torch.cat(parts) for parts in zip(*found, strict=True))
    return ids, log_probs.exp()


@torch.no_grad()
def write_teacher_cache(folder: Path, teacher: Bundle, train: TokenStore, k: int) -> None:
    """The teacher reads the text in order, carrying its state if it has one. Its neural cache takes no part."""
    model, state = teacher.model.eval(), None
    size = len(train) * k * (train.ids.itemsize + _PROBABILITY_TYPE.itemsize)
    log.info("Storing the teacher's top %d for %s tokens: %.0f MB", k, f"{len(train):,}", size / 1e6)
    with atomic(folder) as draft:
        draft.mkdir()
        with (draft / "ids.bin").open("wb") as ids, (draft / "probabilities.bin").open("wb") as probabilities:
            ids.write(bytes(k * train.ids.itemsize))
            probabilities.write(bytes(k * _PROBABILITY_TYPE.itemsize))
            for batch in in_reading_order(train.ids, teacher.context):
                output = model(_as_read_by(teacher, batch.inputs), state, remember=model.carries_state)
                state = output.state
                words, probs = _likeliest(model, output.hidden[0], k)
                ids.write(words.cpu().numpy().astype(train.ids.dtype).tobytes())
                probabilities.write(probs.cpu().numpy().astype(_PROBABILITY_TYPE).tobytes())
        origin = {
            "data": train.checksum,
            "tokenizer": teacher.tokenizer.fingerprint,
            "teacher": weights_fingerprint(model),
        }
        TEACHER_FORMAT.write(
            draft / "teacher.json", {"k": k, "tokens": len(train), **origin, **checksums_of(draft, "*.bin")}
        )
