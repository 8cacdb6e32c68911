"""Running text as ids on disk, written once and then memory-mapped, so that a corpus need not fit in memory."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from parelm.core.background import mapped_ahead
from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic, checksums_of
from parelm.data.readers.documents import Piece
from parelm.data.sources.splits import Split
from parelm.data.stores.id_files import IdWriter, id_type, open_ids, remedy_for
from parelm.data.tokenizers.base import Codec

log = logging.getLogger(__name__)

STORE_FORMAT = StoredFormat("parelm-tokens", 2)
_BATCH_CHARACTERS = 1 << 19


@dataclass(frozen=True)
class Writing:
    workers: int = 0  # Threads that tokenize while the next text is read and the last ids are written.
    shard_bytes: int | None = None
    enough_tokens: int | None = None  # Stop some way past so many.
    quiet: bool = False  # About examples that were cut.
    context_setting: str | None = None  # What the user can raise, so that fewer conversations are cut.


class TokenStore:
    """One split as a single sequence, with the end-of-text token between documents."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with STORE_FORMAT.reading(folder / "tokens.json", remedy_for(folder)) as header:
            shards = header.get("shards", [header["tokens"]])  # Version 1 had a single file.
            self.ids = open_ids(folder, "tokens", np.dtype(header["dtype"]), shards)
            self.checksum: str = header["checksum"]
            self.documents: int | None = header.get("documents")
            # 1 unless the tokenizer loses text, as one for words does with spacing and rare words.
            self.text_bytes_per_token_byte: float = header["text_bytes"] / max(1, header["token_bytes"])

    def __len__(self) -> int:
        return len(self.ids)


def write_store(folder: Path, split: Split, codec: Codec, writing: Writing | None = None) -> TokenStore:
    writing, dtype = writing or Writing(), id_type(codec.vocab_size)
    lengths = np.array([len(text) for text in codec.token_bytes])
    text_bytes, documents, uses = 0, 0, np.zeros(codec.vocab_size, np.int64)
    batches = enumerate(_batches(split.pieces()))
    with atomic(folder) as draft:
        draft.mkdir()
        file = IdWriter(draft, "tokens", dtype, writing.shard_bytes)
        for ids, size, opened in mapped_ahead(functools.partial(_encode, codec), batches, writing.workers):
            file.write(ids)
            text_bytes, documents = text_bytes + size, documents + opened
            uses += np.bincount(ids, minlength=len(uses))
            if writing.enough_tokens is not None and len(file) >= writing.enough_tokens:
                break
        if len(file) < 2:
            raise UserError(f"{split} gives {len(file)} token(s), too few to predict any. Give more text.")
        counts = {"tokens": len(file), "shards": file.shards, "text_bytes": text_bytes}
        STORE_FORMAT.write(
            draft / "tokens.json",
            {
                "dtype": dtype.str,
                "checksum": file.digest.hexdigest(),
                **counts,
                "token_bytes": int(uses @ lengths),
                "documents": documents,
                **checksums_of(draft, "*.bin"),
            },
        )
    if codec.unknown_id is not None and (unknown := uses[codec.unknown_id]):
        log.warning("%s: %d of %d tokens are the unknown token", split, unknown, len(file))
    return TokenStore(folder)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _encode(codec: Codec, batch: tuple[int, list[Piece]]) -> tuple[NDArray[np.int64], int, int]:
    """The ids of a numbered batch, the bytes of its text, and the documents that begin in it."""
    number, pieces = batch
    texts = [
        piece.text.removeprefix(" ") if codec.adds_leading_space and not piece.opens_document else piece.text
        for piece in pieces
    ]
    opening = [] if codec.bos_id is None else [codec.bos_id]
    parts: list[list[int]] = []
    for piece, encoded in zip(pieces, codec.encode_batch(texts), strict=True):
        if piece.opens_document:
            parts.append([codec.eos_id, *opening] if number or parts else opening)
        parts.append(encoded)
    ids = np.fromiter(itertools.chain.from_iterable(parts), np.int64, sum(map(len, parts)))
    return (
        ids,
        sum(len(piece.text.encode()) for piece in pieces),
        sum(piece.opens_document for piece in pieces),
    )
