"""Measures what a run left on disk. Every figure comes from a reloaded file."""

import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from parelm.compression.stack import sharing_weights
from parelm.core.allocator import release_memory
from parelm.core.config import Config, Count, TokenLimit
from parelm.core.files import StoredFormat, StrPath
from parelm.data.batch import is_annotation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import content_of
from parelm.data.labeled.annotation import comes_from_checkpoint
from parelm.data.sources.splits import Split
from parelm.data.stores.examples import ExampleStore, Store, running_ids
from parelm.data.stores.tokens import TokenStore, Writing, write_store
from parelm.data.stores.writing import write_chats, write_items
from parelm.data.tokenizers.base import Codec, Tokenizer
from parelm.evaluation.chat_scores import attempt, questions_in, token_allowance
from parelm.evaluation.inspection import inspect_adapter, inspect_tensors
from parelm.evaluation.micronet_score import micronet_score
from parelm.evaluation.perplexity import score
from parelm.evaluation.speed import measure_speeds
from parelm.inference.beam_search import BEAMS
from parelm.models.io.adapter_folder import adapter_in
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_for_run, load_frozen, load_to_read, weight_bytes
from parelm.models.io.weight_store import reads_on_demand
from parelm.models.native.electra import Electra
from parelm.models.record import sparsity, tuning_of
from parelm.models.weights import count_parameters
from parelm.report.gains import describe_gain
from parelm.report.summary import Row
from parelm.runtimes.base import Runtime
from parelm.runtimes.opening import open_runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.kl import Reference
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer, reported_replies

log = logging.getLogger(__name__)

REPORT_FORMAT = StoredFormat("parelm-report", 1)
AUTO_BUDGET = 5e11  # Parameters × tokens for each score: some ten seconds on a laptop.
OTHER_TOKENS, QUICK_TOKENS = 8192, 4096
DECODING_BUDGET = 2.5e10  # Parameters × tokens of a chat model's own answers, for each score.
_MOST_ANSWERS, _SHOWN_ANSWERS, _SHOWN_TOKENS = 100, 3, 64
STREAMING_ROOM = 2e8  # Bytes, for the models that are held whole.
_ROUNDS, _TIMING_SECONDS = 7, 3.0
_SLOW_PARAMETERS, _SHORT_TIMING = 500_000_000, {"prompt_tokens": 32, "decode_tokens": 8}


# Writes a model in an export format, as floats, for as long as its block lasts. It gives None if it cannot.
Unquantized = Callable[[Bundle, str], AbstractContextManager[Path | None]]


class ReportConfig(Config):
    max_tokens: TokenLimit = "auto"
    speed: bool = True
    quick: bool = False  # For a trial run: every score is on a few thousand tokens, and the report says so.
    # Text of another kind, which shows what a model has lost. False scores none.
    other_text: str | Literal[False] | None = None
    beams: Count = BEAMS  # For an encoder-decoder's BLEU and chrF.


@dataclass(frozen=True)
class Subject:
    """A stage's saved model, or a model from outside that the run started or learned from."""

    name: str
    source: StrPath
    context: int
    parent: str | None = None  # The subject that it is compared with.
    facts: dict[str, Any] = field(default_factory=dict)  # What training recorded.


class Measurer:
    """`stores` holds the splits to score. This is the only place that sees the test split."""

    def __init__(
        self,
        stores: dict[str, Store],
        tokenizer: Tokenizer,
        max_tokens: int | None,
        device: torch.device,
        scratch: Path,
        beams: int = BEAMS,
        frozen: bool = False,
        streams: bool = False,
    ) -> None:
        """With `frozen`, the stages are adapters, and share one copy of their base, in its stored precision.

        After a run that `streams` its weights, models that are not small read theirs on demand, and are not timed.
        """
        self._room = STREAMING_ROOM if streams else None
        self._frozen, self._base = frozen, list[Bundle]()
        self._fewest_answers = _SHOWN_ANSWERS
        self._beams = beams
        self._electra: Electra | None = None  # The last that was measured, whose generator tests its exports.
        self._stores = stores
        self._tokenizer = tokenizer
        self._scratch = scratch
        self._max_tokens = max_tokens
        self._device = device
        self._running: list[tuple[Row, Runtime]] = []

    def report(
        self,
        originals: Sequence[Subject],
        stages: Sequence[Subject],
        exports: Sequence[Row],
        timed: bool,
        as_file: Unquantized,
    ) -> dict[str, Any]:
        original_rows, stage_rows = (
            [self._model_row(entry) for entry in group] for group in (originals, stages)
        )
        export_rows = [self._export_row(export, stage_rows[-1], stages[-1].context) for export in exports]
        if timed:
            self._add_speeds(stage_rows[-1], as_file)
        by_name = {row["name"]: row for row in (*original_rows, *stage_rows)}
        for row in (*stage_rows, *export_rows):
            row["gain"] = None if row["parent"] is None else describe_gain(by_name[row["parent"]], row)
        # Only models of the last one's task can be compared with it.
        self._running = [entry for entry in self._running if entry[0]["task"] == stage_rows[-1]["task"]]
        (first, _), (last, _) = self._running[0], self._running[-1]
        scorer = Scorer(self._stores["valid"], self._tokenizer, min(stage.context for stage in stages))
        release_memory()
        self._add_divergences(scorer)
        release_memory()
        answers = self._compared_answers(scorer) if content_of(scorer.store) == "chats" else []
        samples = [
            {"model": row["name"], "prompt": f"{answers[0]['prompt']}\n", "continuation": answers[0][when]}
            if answers
            else self._sample(row, runtime, scorer)
            for when, (row, runtime) in self._compared().items()
        ]
        inspect = inspect_adapter if adapter_in(stages[-1].source) else inspect_tensors
        return {
            "originals": original_rows,
            "stages": stage_rows,
            "exports": export_rows,
            "overall": None if last is first else describe_gain(first, last),
            "first_sample": None if last is first else samples[0],
            "sample": samples[-1],
            "tensors": [asdict(tensor) for tensor in inspect(stages[-1].source)],
            **({"answers": answers} if answers else {}),
        }

    def _compared(self) -> dict[str, tuple[Row, Runtime]]:
        first, last = self._running[0], self._running[-1]
        return {"after": last} if first is last else {"before": first, "after": last}

    def _compared_answers(self, scorer: Scorer) -> list[dict[str, str]]:
        """The first and the last model's, to a few questions of the validation data."""
        rows = []
        for question in questions_in(scorer.items, self._fewest_answers):
            row = {"prompt": question.messages[-2]["content"]}
            for when, (_, runtime) in self._compared().items():
                with runtime.ready_to_decode():
                    tried = attempt(
                        runtime, ChatTemplate(runtime.codec, self._tokenizer), question, _SHOWN_TOKENS
                    )
                row |= {"reference": tried.reference, when: tried.text + ("" if tried.stopped else " ...")}
            rows.append(row)
        return rows

    def _open(self, source: StrPath) -> Bundle:
        if comes_from_checkpoint(self._tokenizer):
            return load_for_run(source, self._tokenizer)
        if self._room is not None:
            bundle = load_to_read(source, self._room, fine_tuned=False)
            self._room -= 0 if reads_on_demand(bundle.model) else 4 * count_parameters(bundle.model)
            return bundle
        if not self._frozen:
            return load_for_run(source, self._tokenizer)
        shared = [
            replace(base, model=sharing_weights(base.model)) for base in self._base if adapter_in(source)
        ]
        bundle = load_frozen(source, *shared)
        tuning = tuning_of(bundle.model)
        if not self._running and tuning.base is not None and tuning.adapter is None:
            self._base.append(bundle)
        return bundle

    def _has_our_ids(self, runtime: Runtime) -> bool:
        """An original may have as many tokens as a run that trimmed some and learned others."""
        if isinstance(runtime.codec, Tokenizer):
            return runtime.codec.fingerprint == self._tokenizer.fingerprint
        return runtime.codec.vocab_size == self._tokenizer.vocab_size

    def _chat_scores(self, store: ExampleStore, runtime: Runtime, context: int, parameters: int) -> Row:
        """A larger model gives fewer answers. Each may run to its limit, as an untrained model's do."""
        longest = token_allowance(store.columns[1].ids[:].sum() / store.count)
        answers = max(1, min(_MOST_ANSWERS, int(DECODING_BUDGET / parameters / longest)))
        self._fewest_answers = min(self._fewest_answers, answers)
        limit, tokenizer = self._max_tokens, self._tokenizer
        if not self._has_our_ids(runtime):  # It reads the same chats in its own tokens.
            folder, template = (
                Path(tempfile.mkdtemp(dir=self._scratch)),
                ChatTemplate(runtime.codec, tokenizer),
            )
            own = write_chats(
                folder / "chats", store.items(), template, runtime.max_context, "", Writing(quiet=True)
            )
            store, limit = own, limit and limit * len(own) // len(store)
        with runtime.ready_to_decode():
            return asdict(Scorer(store, tokenizer, context, limit, decoded_replies=answers)(runtime))

    def _add_divergences(self, scorer: Scorer) -> None:
        """From the first model that has the run's vocabulary."""
        (first, runtime), *others = (entry for entry in self._running if self._has_our_ids(entry[1]))
        if others:
            reference = Reference(runtime, scorer)
            for row, runtime in others:
                if reference.has_choices_of(runtime):
                    row |= reference.distance_of(runtime, first["name"])

    def _sample(self, row: Row, runtime: Runtime, scorer: Scorer) -> dict[str, str]:
        electra = None if isinstance(runtime, TorchRuntime) else self._electra
        return {"model": row["name"], **task_named(runtime.task).sample(runtime, scorer, electra)._asdict()}

    def _model_row(self, subject: Subject) -> Row:
        bundle = self._open(subject.source)
        model = bundle.model.to(self._device)
        row: Row = {
            "name": subject.name,
            "parent": subject.parent,
            "task": model.task,
            "parameters": count_parameters(model),
            "sparsity": sparsity(model),
            "bytes": weight_bytes(subject.source),
        }
        self._electra = model if isinstance(model, Electra) else None
        if (challenge := micronet_score(model)) is not None:
            row["micronet"] = asdict(challenge)
        return self._scored(row | subject.facts, TorchRuntime(bundle), subject.context)

    def _export_row(self, export: Row, source: Row, context: int) -> Row:
        path, was_run = Path(export["path"]), export["agreement"] is not None
        row = {"name": path.name, "parent": source["name"], **export, "path": path.name, "run": was_run}
        runs = was_run and export["format"] in ("gguf", "onnx")
        row |= {key: source[key] for key in ("task", "parameters", "sparsity")}
        return self._scored(row, open_runtime(path), context) if runs else row

    def _scored(self, row: Row, runtime: Runtime, context: int) -> Row:
        log.info("Measuring %s", row["name"])
        release_memory()
        for name, store in self._stores.items():
            limit = (
                min(OTHER_TOKENS, self._max_tokens or OTHER_TOKENS) if name == "other" else self._max_tokens
            )
            if isinstance(store, ExampleStore) and store.content == "chats":
                row[name] = self._chat_scores(store, runtime, context, row["parameters"])
            elif self._has_our_ids(runtime):
                scorer = Scorer(
                    store,
                    self._tokenizer,
                    context,
                    limit,
                    beams=self._beams,
                    decoded_replies=reported_replies(limit),
                )
                if name != "other" or runtime.task == "causal":
                    row[name] = asdict(scorer(runtime, self._electra))
            # The original of a trimmed model reads the same data in its own tokens.
            elif isinstance(store, ExampleStore) and is_annotation(store.content):
                assert isinstance(runtime.codec, Tokenizer)
                folder = Path(tempfile.mkdtemp(dir=self._scratch)) / "examples"
                own = write_items(folder, store.items(), runtime.codec, context, name)
                limit = limit and limit * len(own) // len(store)
                row[name] = asdict(
                    Scorer(own, runtime.codec, context, limit, decoded_replies=reported_replies(limit))(
                        runtime
                    )
                )
            else:
                row[name] = asdict(score(runtime, self._retokenized(store, limit, runtime.codec), context))
        self._running.append((row, runtime))
        return row

    def _retokenized(self, store: Store, limit: int | None, codec: Codec) -> TokenStore:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        tokenizer, ids = self._tokenizer, running_ids(store)[:limit].tolist()
        with (folder / "text.jsonl").open("w", encoding="utf-8") as file:
            for _, document in itertools.groupby(
                ids, key=lambda index: index in (tokenizer.eos_id, tokenizer.bos_id)
            ):
                text = tokenizer.decode(document)
                file.write(
                    json.dumps(text.removeprefix(" ") if tokenizer.family == "sentencepiece" else text) + "\n"
                )
        return write_store(folder / "tokens", Split((folder / "text.jsonl",)), codec)

    def _add_speeds(self, last: Row, as_file: Unquantized) -> None:
        """A file is set against the first model in its own runtime, whose speed would otherwise count as a gain."""
        first, original = next(entry for entry in self._running if entry[0]["task"] == last["task"])
        timed = [(row, "speed", runtime) for row, runtime in self._running if not runtime.decodes_slowly]
        release_memory()
        with ExitStack() as files:
            for row in [row for row, _ in self._running if "format" in row and first is not last]:
                assert isinstance(original, TorchRuntime)
                if (path := files.enter_context(as_file(original.bundle, row["format"]))) is not None:
                    release_memory()
                    timed.append((row, "original_speed", open_runtime(path)))
            lengths = _SHORT_TIMING if first["parameters"] > _SLOW_PARAMETERS else {}
            runtimes = [runtime for *_, runtime in timed]
            speeds = (
                measure_speeds(runtimes, _ROUNDS, enough_seconds=_TIMING_SECONDS, **lengths) if timed else []
            )
            for (row, key, _), speed in zip(timed, speeds, strict=True):
                row[key] = asdict(speed) | ({"of": first["name"]} if key == "original_speed" else {})
