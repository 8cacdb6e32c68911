"""Token ids on disk, written once and then memory-mapped, so that a corpus need not fit in memory."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic
from parelm.data.documents import Piece
from parelm.data.splits import Split
from parelm.data.tokenizer import Codec

log = logging.getLogger(__name__)

STORE_FORMAT = StoredFormat("parelm-tokens", 1)
_BATCH_CHARACTERS = 1 << 19


class TokenStore:
    """One split as a single sequence, with the end-of-text token between documents."""

    def __init__(self, folder: Path) -> None:
        header = STORE_FORMAT.read(folder / "tokens.json")
        path, dtype = folder / "tokens.bin", np.dtype(header["dtype"])
        if not path.is_file() or path.stat().st_size != header["tokens"] * dtype.itemsize:
            raise UserError(f"{path} is damaged. Delete {folder}, and the text will be tokenized again.")
        self.ids: NDArray[np.integer] = np.memmap(path, dtype, mode="r")
        self.checksum: str = header["checksum"]
        # 1 unless the tokenizer loses text, as one for words does with spacing and rare words.
        self.text_bytes_per_token_byte: float = header["text_bytes"] / max(1, header["token_bytes"])

    def __len__(self) -> int:
        return len(self.ids)


def write_store(folder: Path, split: Split, codec: Codec, enough_tokens: int | None = None) -> TokenStore:
    """Tokenize `split`, stopping some way past `enough_tokens` if that is given."""
    dtype = np.dtype("<u2" if codec.vocab_size <= 1 << 16 else "<u4")
    lengths = np.array([len(spelling) for spelling in codec.token_bytes])
    tokens = text_bytes = token_bytes = unknown = 0
    digest = hashlib.sha256()
    with atomic(folder) as draft:
        draft.mkdir()
        with (draft / "tokens.bin").open("wb") as file:
            for pieces in _batches(split.pieces()):
                ids = np.array(_encode(pieces, codec, opens_corpus=tokens == 0), dtype)
                file.write(ids.tobytes())
                digest.update(ids.tobytes())
                tokens += len(ids)
                text_bytes += sum(len(piece.text.encode()) for piece in pieces)
                token_bytes += int(lengths[ids].sum())
                unknown += int((ids == codec.unknown_id).sum())
                if enough_tokens is not None and tokens >= enough_tokens:
                    break
        if tokens < 2:
            raise UserError(f"{split} gives {tokens} token(s), too few to predict any. Give more text.")
        counts = {"tokens": tokens, "text_bytes": text_bytes, "token_bytes": token_bytes}
        STORE_FORMAT.write(
            draft / "tokens.json", {"dtype": dtype.str, "checksum": digest.hexdigest(), **counts}
        )
    if unknown:
        log.warning("%s: %d of %d tokens are the unknown token", split, unknown, tokens)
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


def _encode(pieces: list[Piece], codec: Codec, opens_corpus: bool) -> list[int]:
    texts = [
        piece.text.removeprefix(" ") if codec.adds_leading_space and not piece.opens_document else piece.text
        for piece in pieces
    ]
    ids: list[int] = []
    for piece, encoded in zip(pieces, codec.encode_batch(texts), strict=True):
        if piece.opens_document:
            if ids or not opens_corpus:
                ids.append(codec.eos_id)
            if codec.bos_id is not None:
                ids.append(codec.bos_id)
        ids.extend(encoded)
    return ids
