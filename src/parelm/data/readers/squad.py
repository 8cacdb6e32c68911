"""SQuAD's JSON, as rows of a question and the paragraph that it is about."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from parelm.core.errors import UserError
from parelm.data.readers.decoding import content_suffix, read_blocks
from parelm.data.readers.rows import Row

_OPENING = re.compile(r'\s*\{.{0,200}"data"\s*:\s*\[.{0,1000}"paragraphs"\s*:', re.DOTALL)


def is_squad(path: Path, encoding: str | None) -> bool:
    return (
        content_suffix(path) == ".json" and _OPENING.match(next(read_blocks(path, encoding), "")) is not None
    )


def read_squad(path: Path, encoding: str | None) -> Iterator[Row]:
    try:
        pairs = [
            {"question": asked["question"], "context": paragraph["context"]}
            for article in json.loads("".join(read_blocks(path, encoding)))["data"]
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    except (KeyError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} begins as SQuAD's JSON does, and is not that: {reason}. Copy it again."
        ) from None
    return (Row(f"{path}, question {number}", pair) for number, pair in enumerate(pairs, start=1))
