"""The functions that score models."""

import os
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from parelm.api.arguments import Cache, Data, Model, caching_of, episodes_of, opened, warn_of_unused
from parelm.core.config import Config, parse
from parelm.core.errors import UserError, warning_afresh
from parelm.core.files import StrPath
from parelm.core.outputs import HTML_COMMENT, may_write_signed, write_signed
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import require_data
from parelm.evaluation.dialogue_scores import ReplyScores
from parelm.evaluation.task_scores import AnyScores
from parelm.report.comparison import comparison_page
from parelm.runner.episodes import score_episodes
from parelm.runner.in_memory import is_path, name_of, saving
from parelm.runtimes.opening import open_runtime, stored_bytes
from parelm.tasks.comparison import Comparison, Entry, compare_models
from parelm.tasks.requests import ScoringRequest, score_data


@warning_afresh
def evaluate(
    model: Model,
    data: Data,
    *,
    context: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    separate_windows: bool = False,
    batch_size: int | None = None,
    text_field: str | None = None,
    device: str = "auto",
    beams: int | None = None,
    layout: str | None = None,
    source_field: str | None = None,
    target_field: str | None = None,
    reader: Any = None,
    label_field: str | None = None,
    episodes: StrPath | None = None,
    retrieval: bool = False,
    pair_field: str | None = None,
    tokenizer: Any = None,
    encoding: str | None = None,
    cache: Cache | None = None,
) -> AnyScores | ReplyScores:
    """Score a model, or an exported file, on the first `max_tokens` tokens of some data.

    The class of the scores follows the kind of model. The layout, the fields and the reader are as a recipe's
    `data` has them. `episodes` and `retrieval` are as for `predict`.
    """
    fields = {"text_field": text_field, "source_field": source_field, "target_field": target_field}
    fields |= {"label_field": label_field, "pair_field": pair_field, "layout": layout, "reader": reader}
    scoring = {
        "context": context,
        "stride": stride,
        "max_tokens": max_tokens,
        "separate_windows": separate_windows,
        "batch_size": batch_size,
        "beams": beams,
        "cache": caching_of(cache),
    }
    if episodes is not None or retrieval:
        warn_of_unused(fields | scoring, "episodes")
        return score_episodes(
            *episodes_of(opened(model, tokenizer), data, episodes, retrieval, device, encoding)
        )
    if (max_tokens is not None and max_tokens < 2) or (batch_size is not None and batch_size < 1):
        raise UserError("Scoring needs max_tokens of at least 2 and a batch size of at least 1.")
    request = parse(ScoringRequest, scoring | {"options": fields | {"encoding": encoding}}, "options")
    with saving() as saved:
        return score_data(opened(model, tokenizer), os.fspath(saved.data(data)), device, request)


@warning_afresh
def compare(
    original: Model,
    *models: Model,
    data: Data,
    out: StrPath | None = None,
    max_tokens: int = 4096,
    speed: bool = True,
    text_field: str | None = None,
    label_field: str | None = None,
    pair_field: str | None = None,
    layout: str | None = None,
    device: str = "auto",
    encoding: str | None = None,
) -> Comparison:
    """Set models and exported files against their original, on about `max_tokens` tokens from all over the data.

    With `out`, it writes an HTML page there, which replaces only an unedited one of its own.
    """
    fields = {
        "text_field": text_field,
        "label_field": label_field,
        "pair_field": pair_field,
        "layout": layout,
        "encoding": encoding,
    }
    options = parse(_Comparing, {"max_tokens": max_tokens, "reading": fields}, "options")
    page = None if out is None else Path(out).expanduser()
    if not models:
        raise UserError("There is nothing to compare the original with. Name at least two models.")
    if page is not None and (page.suffix.lower() not in (".html", ".htm") or page.is_dir()):
        raise UserError(f"The comparison is one page. Write it to {page.stem or 'comparison'}.html.")
    if page is not None and not may_write_signed(page, HTML_COMMENT):
        raise _page_is_taken(page)
    with saving() as saved:
        require_data(path := os.fspath(saved.data(data)))
        entries: list[Entry] = []
        for number, model in enumerate((original, *models), start=1):
            source = saved.model(model, name=f"model-{number}")
            name = os.fspath(source) if is_path(model) else f"{name_of(model)} ({number})"
            runtime = open_runtime(
                source, device, to_score=True, like=entries[0].runtime if entries else None
            )
            entries.append(Entry(name, stored_bytes(source), runtime))
        comparison = compare_models(entries, path, options.reading, options.max_tokens, speed)
    if page is not None and not write_signed(page, comparison_page(comparison), HTML_COMMENT):
        raise _page_is_taken(page)
    return comparison


def _page_is_taken(page: Path) -> UserError:
    return UserError(
        f"{page} exists, and is no unedited page of compare's. Delete it, or give another --out."
    )


class _Comparing(Config):
    max_tokens: PositiveInt
    reading: ReadOptions
