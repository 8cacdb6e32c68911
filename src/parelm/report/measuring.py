"""Measures what a run left on disk. Every figure comes from a reloaded file."""

import itertools
import json
import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveInt

from parelm.core.allocator import release_memory
from parelm.core.config import Config, Count, TokenLimit
from parelm.core.files import StoredFormat, StrPath
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import content_of
from parelm.data.sources.splits import Split
from parelm.data.stores.examples import ExampleStore, Store, running_ids
from parelm.data.stores.tokens import TokenStore, Writing, write_store
from parelm.data.stores.writing import write_chats, write_items
from parelm.data.task_spec import is_labeled
from parelm.data.tokenizers.base import Codec, Tokenizer
from parelm.evaluation.chat_scores import questions_in
from parelm.evaluation.inspection import TensorFacts, inspect_adapter, inspect_tensors
from parelm.evaluation.micronet_score import micronet_score
from parelm.evaluation.mistakes import mistakes_of
from parelm.evaluation.perplexity import Scores, perplexity_of, score, text_windows
from parelm.inference.beam_search import BEAMS
from parelm.models.io.adapter_folder import adapter_in
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import weight_bytes
from parelm.models.io.placement import move_if_it_fits
from parelm.models.native.electra import Electra
from parelm.models.record import sparsity
from parelm.models.weights import count_parameters
from parelm.report.answering import AnswerKind, Answers, answer_the_rest
from parelm.report.baselines import scored_examples
from parelm.report.gains import describe_gain
from parelm.report.summary import FILE_FORMATS, Row
from parelm.report.verdict import has_trained, judge
from parelm.runtimes.base import Runtime
from parelm.runtimes.opening import open_runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.headed.classification import Classification
from parelm.tasks.kl import Reference
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer, reported_replies
from parelm.tasks.side_by_side import (
    SHOWN_ANSWERS,
    SHOWN_TOKENS,
    Passage,
    answer_each,
    score_passages,
    time_in_turns,
)

log = logging.getLogger(__name__)


class _ReportFormat(StoredFormat):
    def read(self, path: Path) -> dict[str, Any]:
        """Releases before 0.8 stored no verdict, and did not say whether a run had learned from the user's data."""
        report = super().read(path)
        return (
            report if "verdict" in report else report | {"learned_from_data": True, "verdict": judge(report)}
        )


REPORT_FORMAT = _ReportFormat("parelm-report", 1)
AUTO_BUDGET = 5e11  # Parameters × tokens for each score: some ten seconds on a laptop.
OTHER_TOKENS = 8192
QUICK_TOKENS = 4096
_DIVERGENCE_TOKENS = 512  # Where it takes a pass of its own.
_LONGEST_DIVERGENCE_WINDOW = 256
_LONGEST_OTHER_WINDOW = 1024  # A run on conversations may have its model's whole context.
_TIMING_SECONDS = 1.5

# Is shown the first and the last model's rows, once they have their validation scores and no others. It may raise.
Check = Callable[[Row, Row], None]
# Gives a model as a file of floats in an export format, opened in its runtime, if there can be one.
ReferenceExport = Callable[[Bundle, str], Runtime | None]


class ReportConfig(Config):
    max_tokens: TokenLimit = "auto"
    """The tokens to score of each split, or `all`. `auto` is a few seconds' worth, and at least 4,096."""
    examples: PositiveInt = 1000
    """So many held-out examples are scored whatever `max_tokens`, if each is right or wrong, as a label is. It is
    also the most conversations that are answered."""
    each_stage: bool = True
    """If false, only the originals and the exports are scored, and a stage that trains keeps its validation
    score."""
    beside: str | None = None
    """A stage that is scored even without `each_stage`, and that the verdict compares the result with."""
    speed: bool = True
    """Whether the models are timed."""
    quick: bool = False
    """Every score is on a few thousand tokens, and the report says so. By default, only for a built-in recipe with
    `--steps` of 100 or fewer."""
    other_text: str | Literal[False] | None = None
    """For a causal model, text of another kind that shows what it has forgotten, or false. By default Python's
    language reference, if the run starts or learns from an outside model."""
    beams: Count = BEAMS
    """For an encoder-decoder's BLEU and chrF."""


@dataclass(frozen=True)
class Subject:
    """A stage's saved model, or a model from outside that the run started or learned from."""

    name: str
    source: StrPath
    context: int
    parent: str | None = None  # The subject that it is compared with.
    facts: dict[str, Any] = field(default_factory=dict)  # What training recorded.


class _Running(NamedTuple):
    row: Row
    runtime: Runtime
    context: int


class Measurer:
    """`stores` holds the splits to score. This is the only place that sees the test split."""

    def __init__(
        self,
        config: ReportConfig,
        stores: dict[str, Store],
        tokenizer: Tokenizer,
        max_tokens: int | None,
        device: torch.device,
        scratch: Path,
        open_model: Callable[[StrPath], Bundle],
    ) -> None:
        self._config, self._stores, self._tokenizer = config, stores, tokenizer
        self._max_tokens, self._device, self._scratch, self._open = max_tokens, device, scratch, open_model
        self._fewest_answers = SHOWN_ANSWERS
        self._running: list[_Running] = []

    def report(
        self,
        originals: Sequence[Subject],
        stages: Sequence[Subject],
        exports: Sequence[Row],
        shipped: Row | None,
        reference_of: ReferenceExport,
        check: Check | None = None,
    ) -> dict[str, Any]:
        """`shipped` is the one of the `exports` by which the run is judged."""
        files = [export for export in exports if export["agreement"] and export["format"] in FILE_FORMATS]
        scored_stages = stages if self._config.each_stage else [] if shipped in files else stages[-1:]
        original_rows = [self._model_row(subject, is_scored=True) for subject in originals]
        stage_rows = [
            self._model_row(subject, subject in scored_stages or subject.name == self._config.beside)
            for subject in stages
        ]
        export_rows = [
            self._export_row(one, stage_rows[-1], stages[-1].context, one in files) for one in exports
        ]
        # Only models of the last one's task can be compared with it.
        compared = [one for one in self._running if one.row["task"] == stage_rows[-1]["task"]]
        shipped_row = None if shipped is None else export_rows[exports.index(shipped)]
        judged = shipped_row if shipped in files else stage_rows[-1]
        first, last = compared[0], next(one for one in compared if one.row is judged)
        scorer = Scorer(self._stores["valid"], self._tokenizer, min(stage.context for stage in stages))
        for name in sorted(self._stores, key=lambda name: name != "valid"):
            self._score(name)
            if name == "valid":
                self._add_divergences(compared, scorer)
            if name == "valid" and check is not None:
                check(first.row, last.row)
        self._add_mistakes(last)
        checks_answers = self._add_answers(compared, last, has_trained(stage_rows))
        if not scored_stages:  # The file holds the last stage's weights, so its scores stand for both.
            shared = last.row.keys() & {*self._stores, "divergence", "closeness"}
            stage_rows[-1] |= {key: last.row[key] for key in shared} | {"scored_as": last.row["name"]}
            for row in export_rows:
                row["parent"] = stage_rows[-1]["parent"]
        references = self._add_speeds(first, reference_of) if self._config.speed else []
        by_name = {row["name"]: row for row in (*original_rows, *stage_rows)}
        for row in (*stage_rows, *export_rows):
            row["gain"] = None if row["parent"] is None else describe_gain(by_name[row["parent"]], row)
        if references and first.runtime.decodes_slowly and self._has_our_ids(first.runtime):
            first = first._replace(runtime=references[0])
        shown = {"after": last} if first.row is stage_rows[-1] else {"before": first, "after": last}
        # A file that was not run still has a size of its own.
        result = last.row | {key: (shipped_row or last.row)[key] for key in ("name", "bytes")}
        return {
            "originals": original_rows,
            "stages": stage_rows,
            "exports": export_rows,
            "shipped": shipped_row and shipped_row["name"],
            "checks_answers": checks_answers,
            "overall": None if first.row is last.row else describe_gain(first.row, result),
            **self._samples(shown, scorer, math.inf if checks_answers else SHOWN_TOKENS),
            "tensors": [asdict(tensor) for tensor in self._tensors(stages[-1].source)],
        }

    def _add_mistakes(self, result: _Running) -> None:
        task = task_named(result.runtime.task)
        if not (isinstance(task, Classification) and self._has_our_ids(result.runtime)):
            return
        for name, store in self._stores.items():
            assert isinstance(store, ExampleStore)
            gold = scored_examples(store, result.row[name])
            result.row[name] |= mistakes_of(gold, task.infer(result.runtime, gold, result.context))

    def _tensors(self, source: StrPath) -> list[TensorFacts]:
        return inspect_adapter(source) if adapter_in(source) else inspect_tensors(self._open(source))

    def _samples(self, shown: dict[str, _Running], scorer: Scorer, most_tokens: float) -> dict[str, Any]:
        """On conversations, the answers to a few questions of the validation data."""
        answers: list[Row] = []
        if content_of(scorer.store) == "chats":
            for question in questions_in(scorer.items, self._fewest_answers):
                runtimes = [one.runtime for one in shown.values()]
                found = answer_each(runtimes, question, self._tokenizer, most_tokens)
                answers.append(found | dict(zip(shown, found.pop("answers"), strict=True)))
        samples = [
            {"model": row["name"], "prompt": f"{answers[0]['prompt']}\n", "continuation": answers[0][when]}
            if answers
            else self._sample(row, runtime, scorer)
            for when, (row, runtime, _) in shown.items()
        ]
        return {
            "first_sample": samples[0] if len(samples) > 1 else None,
            "sample": samples[-1],
            **({"answers": answers} if answers else {}),
        }

    def _has_our_ids(self, runtime: Runtime) -> bool:
        """An original may have as many tokens as a run that trimmed some and learned others."""
        if isinstance(runtime.codec, Tokenizer):
            return runtime.codec.fingerprint == self._tokenizer.fingerprint
        return runtime.codec.vocab_size >= self._tokenizer.vocab_size  # A converter pads the vocabulary.

    def _add_answers(self, compared: Sequence[_Running], result: _Running, has_trained: bool) -> bool:
        """Of chats. Returns whether exact answers are the job, so that the result has answered all of a split."""
        stores = {name: store for name, store in self._stores.items() if content_of(store) == "chats"}
        judged, checks_answers = "test" if "test" in stores else "valid", False
        for name, store in stores.items():
            assert isinstance(store, ExampleStore)
            log.info("Answering the %sconversations", "test " if name == "test" else "")
            kind, questions = AnswerKind.of(store), questions_in(store.items(), self._config.examples)
            answers = {id(row): Answers(runtime, self._tokenizer, questions) for row, runtime, _ in compared}
            for row, *_ in compared:
                self._fewest_answers = min(self._fewest_answers, kind.affordable(row["parameters"]))
                count = kind.first_round if name == judged else kind.affordable
                answers[id(row)].extend_to(count(row["parameters"]))
            if name == judged and kind.is_checkable:
                checks_answers = answer_the_rest(
                    answers[id(compared[0].row)], answers[id(result.row)], has_trained
                )
            for row, *_ in compared:
                row[name] |= answers[id(row)].scores
        return checks_answers

    def _chat_scores(self, store: ExampleStore, runtime: Runtime, context: int) -> Row:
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
            return asdict(Scorer(store, tokenizer, context, limit)(runtime))

    def _add_divergences(self, compared: Sequence[_Running], scorer: Scorer) -> None:
        """From the first model that has the run's vocabulary, for those that scoring has not given one."""
        alike = [one for one in compared if self._has_our_ids(one.runtime)]
        if len(alike) < 2 or "divergence" in alike[-1].row:
            return
        release_memory()
        if alike[0].runtime.task == "causal":
            context = min(scorer.context, _LONGEST_DIVERGENCE_WINDOW)
            self._score_together(alike, scorer.store, _DIVERGENCE_TOKENS + 1, context, adds_divergence=True)
            return
        first, *others = alike
        reference = Reference(first.runtime, scorer, _DIVERGENCE_TOKENS)
        for row, runtime, _ in others:
            if reference.has_choices_of(runtime):
                row |= reference.distance_of(runtime, first.row["name"])

    def _score_together(
        self, alike: Sequence[_Running], store: Store, limit: int | None, context: int, adds_divergence: bool
    ) -> list[Row]:
        """The scores of causal models with the run's vocabulary, whose one pass also gives their divergence."""
        ids, sizes = running_ids(store), [len(token) for token in self._tokenizer.token_bytes]
        scale = store.text_bytes_per_token_byte if isinstance(store, TokenStore) else 1.0
        passages = []
        for window, seen in text_windows(
            ids, min(len(ids), limit or len(ids)), context, self._tokenizer.bos_id
        ):
            scored = [position >= seen for position in range(len(window) - 1)]
            size = scale * sum(sizes[token] for token in window[1 + seen :])
            passages.append([Passage(window, scored, size)] * len(alike))
        compared = range(1, len(alike) if adds_divergence else 0)
        found = score_passages([one.runtime for one in alike], passages, compared)
        for index in compared:
            alike[index].row["divergence"] = {"from": alike[0].row["name"], **found[index]["divergence"]}
        return [row["scores"] for row in found]

    def _electra_for(self, runtime: Runtime) -> Electra | None:
        """The last that was opened, whose generator tests its exports."""
        if isinstance(runtime, TorchRuntime):
            return runtime.model if isinstance(runtime.model, Electra) else None
        models = [one.runtime for one in self._running if isinstance(one.runtime, TorchRuntime)]
        return self._electra_for(models[-1]) if models else None

    def _sample(self, row: Row, runtime: Runtime, scorer: Scorer) -> dict[str, str]:
        electra = None if isinstance(runtime, TorchRuntime) else self._electra_for(runtime)
        return {"model": row["name"], **task_named(runtime.task).sample(runtime, scorer, electra)._asdict()}

    def _model_row(self, subject: Subject, is_scored: bool) -> Row:
        bundle = self._open(subject.source)
        model = bundle.model
        row: Row = {
            "name": subject.name,
            "parent": subject.parent,
            "task": model.task,
            "parameters": count_parameters(model),
            "sparsity": sparsity(model),
            "bytes": weight_bytes(subject.source),
        }
        if (challenge := micronet_score(model)) is not None:
            row["micronet"] = asdict(challenge)
        row |= subject.facts
        if is_scored:
            if not move_if_it_fits(model, self._device):
                log.info("%s is scored on the CPU, since %s has no room left", subject.name, self._device)
            self._running.append(_Running(row, TorchRuntime(bundle), subject.context))
        return row

    def _export_row(self, export: Row, source: Row, context: int, is_scored: bool) -> Row:
        path, was_run = Path(export["path"]), export["agreement"] is not None
        row = {"name": path.name, "parent": source["name"], **export, "path": path.name, "run": was_run}
        row |= {key: source[key] for key in ("task", "parameters", "sparsity")}
        if is_scored:
            runtime = open_runtime(path, str(self._device), to_score=True)
            self._running.append(_Running(row, runtime, context))
        return row

    def _score(self, name: str) -> None:
        store, limit, running = self._stores[name], self._max_tokens, self._running
        limit = min(OTHER_TOKENS, limit or OTHER_TOKENS) if name == "other" else limit
        # Where nothing was held out, `valid` is the training data, so that split goes unnamed.
        place = "" if name == "valid" else f" on the {name} data"
        log.info("Scoring %s%s", ", ".join(one.row["name"] for one in running), place)
        release_memory()
        # Many stages, or many tokens of a small model, are scored sooner in batches.
        is_plain = all(
            runtime.task == "causal" and not runtime.carries_state and self._has_our_ids(runtime)
            for _, runtime, _ in running
        )
        if is_plain and name == "valid" and isinstance(store, TokenStore) and not self._config.each_stage:
            context = running[-1].context
            found = self._score_together(running, store, limit, context, adds_divergence=True)
            for one, scores in zip(running, found, strict=True):
                perplexity = perplexity_of(scores["loss"])
                one.row[name] = asdict(
                    Scores(**scores, perplexity=perplexity, context=context, stride=context)
                )
            return
        for row, runtime, context in running:
            if name != "other" or runtime.task == "causal":
                row[name] = self._scores(name, limit, runtime, context)

    def _scores(self, name: str, limit: int | None, runtime: Runtime, context: int) -> Row:
        store, replies = self._stores[name], reported_replies(limit)
        if isinstance(store, ExampleStore) and store.content == "chats":
            return self._chat_scores(store, runtime, context)
        if name == "other":
            context = min(context, _LONGEST_OTHER_WINDOW)
        if limit and isinstance(store, ExampleStore) and task_named(runtime.task).quality.better == "higher":
            limit = max(limit, len(store) * self._config.examples // store.count)
        if self._has_our_ids(runtime):
            beams = self._config.beams
            scorer = Scorer(store, self._tokenizer, context, limit, beams=beams, decoded_replies=replies)
            return asdict(scorer(runtime, self._electra_for(runtime)))
        # The original of a trimmed model reads the same data in its own tokens.
        if isinstance(store, ExampleStore) and is_labeled(store.content):
            assert isinstance(runtime.codec, Tokenizer)
            folder = Path(tempfile.mkdtemp(dir=self._scratch)) / "examples"
            own = write_items(folder, store.items(), runtime.codec, context, name)
            limit = limit and limit * len(own) // len(store)
            return asdict(Scorer(own, runtime.codec, context, limit, decoded_replies=replies)(runtime))
        return asdict(score(runtime, self._retokenized(store, limit, runtime.codec), context))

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

    def _add_speeds(self, first: _Running, reference_of: ReferenceExport) -> list[Runtime]:
        """A file is set against the first model in its own runtime, whose speed would otherwise count as a gain.

        Returns the first model in those runtimes.
        """
        files = [one for one in self._running if "format" in one.row]
        alone = self._running if self._config.each_stage or not files else files
        timed = [(row, "speed", runtime) for row, runtime, _ in alone]
        release_memory()
        for row, *_ in files if first not in files else ():
            is_first = (
                row["parent"] == first.row["name"] and "training" in first.row and not self._config.beside
            )
            assert isinstance(first.runtime, TorchRuntime)
            if not is_first and (reference := reference_of(first.runtime.bundle, row["format"])) is not None:
                timed.append((row, "original_speed", reference))
        speeds = time_in_turns([runtime for *_, runtime in timed], _TIMING_SECONDS, first.row["parameters"])
        for (row, key, _), speed in zip(timed, speeds, strict=True):
            if speed is not None:
                row[key] = speed | ({"of": first.row["name"]} if key == "original_speed" else {})
        return [runtime for _, key, runtime in timed if key == "original_speed"]
