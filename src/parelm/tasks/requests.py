"""`eval`: from a model's name and a path to its scores."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import cast

from parelm.core.config import Config, Count, Length, Size
from parelm.core.errors import UserError
from parelm.core.files import scratch_folder
from parelm.data.chat.reading import with_detected_layout
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import content_of
from parelm.data.labeled.scheme import scheme_of
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import require_data
from parelm.data.sources.splits import find_scoring_split
from parelm.data.stores.examples import ExampleStore, Store
from parelm.data.stores.prepared import Prepared, open_prepared
from parelm.data.stores.tokens import TokenStore, Writing
from parelm.data.stores.writing import write_chats, write_split
from parelm.data.task_spec import is_labeled, layout_for, spec_of
from parelm.data.tokenizers.base import Tokenizer
from parelm.evaluation.perplexity import check_windows, score
from parelm.evaluation.task_scores import AnyScores
from parelm.inference.beam_search import BEAMS
from parelm.runtimes.base import Runtime
from parelm.runtimes.caching import CachingConfig, with_cache
from parelm.runtimes.opening import ModelSource, open_runtime
from parelm.tasks.numbering import check_numbered_labels
from parelm.tasks.scorer import Scorer


class ScoringRequest(Config):
    options: ReadOptions
    context: Length | None
    stride: int | None
    max_tokens: int | None
    separate_windows: bool
    batch_size: Size | None
    beams: Count | None
    cache: CachingConfig | None = None


def score_data(model: ModelSource, data: str, device: str, request: ScoringRequest) -> AnyScores:
    require_data(data)
    if request.cache is not None and (request.stride is not None or request.separate_windows):
        raise UserError("A cache reads the text once, in order. Leave the stride and separate windows out.")
    runtime = with_cache(open_runtime(model, device, to_score=True), request.cache, to_score=True)
    source = open_prepared(data) or find_scoring_split(data, request.options.for_task(runtime.task))
    is_settled = request.options.layout is not None or request.stride is not None or request.separate_windows
    if runtime.task == "causal" and not is_settled and not isinstance(source, Prepared):
        options = with_detected_layout(
            source.files, source.options, lambda: bool(runtime.codec.chat_settings.get("chat_template"))
        )
        source = replace(source, options=options)
    layout = content_of(source.stores["train"]) if isinstance(source, Prepared) else source.options.layout
    # A conversation costs only its own length, so it gets all the positions that the model has.
    usual = (layout == "chats" and runtime.max_context) or runtime.context
    context = usual if request.context is None else request.context
    check_windows(runtime, context, request.stride, request.separate_windows)
    if request.beams is not None and runtime.task != "seq2seq":
        raise UserError(f"This is {spec_of(runtime.task).noun}, which has no use for beams. Leave them out.")
    with scratch_folder() as scratch:
        if isinstance(source, Prepared):
            store = _held_out(source, runtime, scratch, context)
        else:
            split, writing = source.as_trained(runtime.codec), Writing(enough_tokens=request.max_tokens)
            if is_labeled(runtime.task):
                check_numbered_labels(split, scheme_of(runtime.tokenizer), lambda: runtime)
            store = write_split(scratch / "tokens", split, runtime.codec, context, writing)
        if (
            isinstance(store, ExampleStore)
            and is_labeled(runtime.task)
            and layout_for(runtime.task).has_classes
        ):
            _require_known_class(store, runtime, data)
        if runtime.task == "causal" and isinstance(store, TokenStore):
            windows = request.stride, request.max_tokens, request.separate_windows
            return score(runtime, store, context, *windows, request.batch_size)
        if request.stride is not None or request.separate_windows or request.cache is not None:
            raise UserError(
                "A stride, separate windows and a cache are for a causal model on running text. Leave them out."
            )
        tokenizer = source.tokenizer if isinstance(source, Prepared) else runtime.codec
        tokenizer = runtime.codec if isinstance(runtime.codec, Tokenizer) else tokenizer
        scorer = Scorer(
            store,
            cast(Tokenizer, tokenizer),  # A GGUF file gets here with chats, which need only a codec.
            context,
            request.max_tokens,
            request.batch_size,
            request.beams or BEAMS,
            decoded_replies=sys.maxsize,
        )
        with runtime.ready_to_decode():
            return scorer(runtime)


def _held_out(prepared: Prepared, runtime: Runtime, scratch: Path, context: int) -> Store:
    """The model may have further special tokens, such as a mask. Chats are rendered anew, with its template."""
    store = prepared.stores.get("test") or prepared.stores["valid"]
    if isinstance(store, ExampleStore) and content_of(store) == "chats":
        template = ChatTemplate(runtime.codec)
        return write_chats(scratch / "chats", store.items(), template, context, str(prepared.folder))
    ours, theirs = prepared.tokenizer.token_bytes, runtime.codec.token_bytes
    if ours != theirs[: len(ours)] or any(theirs[len(ours) :]):
        raise UserError(
            f"{prepared.folder} was prepared with another tokenizer than the model's. Give the text."
        )
    return store


def _require_known_class(store: ExampleStore, runtime: Runtime, data: str) -> None:
    assert isinstance(runtime.codec, Tokenizer)
    if store.labels and set(known := scheme_of(runtime.codec).labels).isdisjoint(store.labels):
        raise UserError(
            f"{data} has labels such as '{store.labels[0]}', and none of the model's, such as '{known[0]}'. "
            "Name the right field with --label-field."
        )
