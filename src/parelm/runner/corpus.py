"""A run's tokenizer and stores of ids, made once and kept in its folder."""

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from parelm.compression.pruning.inherited import is_pruned_elsewhere
from parelm.compression.stack import trains_only_adapters
from parelm.core.errors import UserError, suggest, warn_once
from parelm.core.files import atomic
from parelm.data.batch import TaskName
from parelm.data.chat.chatml import has_template
from parelm.data.collate import content_of
from parelm.data.labeled.matching import matched
from parelm.data.labeled.row_fields import fields_in
from parelm.data.labeled.scheme import (
    InputsConfig,
    Scheme,
    comes_from_checkpoint,
    has_scheme,
    scheme_of,
    with_scheme,
)
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import files_by_split, list_files
from parelm.data.sources.splits import Split, find_splits
from parelm.data.sources.tasks import Pooled, find_tasks, support_and_query
from parelm.data.stores.examples import Store, open_store
from parelm.data.stores.prepared import open_prepared
from parelm.data.stores.summary import describe
from parelm.data.stores.tokens import Writing
from parelm.data.stores.writing import items_in, write_split
from parelm.data.task_spec import is_labeled, layout_for, reads_rows, spec_of, takes_plain_text
from parelm.data.tokenizers.base import MASK, Tokenizer
from parelm.data.tokenizers.pairs import PairsConfig, with_pairs
from parelm.data.tokenizers.training import train_tokenizer
from parelm.models.io.adapter_folder import adapter_in
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import (
    load_for_run,
    load_frozen,
    load_task,
    load_tokenizer,
    own_folder,
)
from parelm.models.io.weight_store import read_whole
from parelm.models.surgery.vocabulary import trim_to, with_template_of
from parelm.recipes.schema import DataConfig, Recipe, StageConfig
from parelm.runner.command import Originals
from parelm.runner.labeling import write_labeled
from parelm.runner.vocabulary import BPE_SAMPLE_CHARACTERS, changed_as, with_template_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Store
    held_out: dict[str, Store]  # `valid`, and `test` if there is one.
    tasks: dict[str, Store]  # Each one's part of `train`.
    held_out_tasks: dict[str, tuple[Store, Store]]  # What to adapt on, and what to score.
    replay: Store | None = None
    unlabeled: Store | None = None

    @classmethod
    def at(cls, places: dict[str, Path]) -> "Corpus":
        """From the folders of the tokenizer and of each split."""
        stores = {name: open_store(path) for name, path in places.items() if name != "tokenizer"}
        tasks, supports, queries = (
            {key.removeprefix(role): stores.pop(key) for key in list(stores) if key.startswith(role)}
            for role in ("tasks/", "supports/", "queries/")
        )
        unseen = {name: (support, queries[name]) for name, support in supports.items()}
        train, replay, unlabeled = (
            stores.pop("train"),
            stores.pop("replay", None),
            stores.pop("unlabeled", None),
        )
        return cls(Tokenizer.load(places["tokenizer"]), train, stores, tasks, unseen, replay, unlabeled)


def is_chat_model(source: str, specializes: bool = False) -> bool:
    """A hub model that `shrink` specializes can be given a template. One of ours may know messages as text."""
    is_from_hub = own_folder(source) is None or adapter_in(source) is not None
    return (specializes and is_from_hub) or has_template(load_tokenizer(source))


def splits_of(
    data: DataConfig, task: TaskName | None = None, takes_chats: Callable[[], bool] | None = None
) -> dict[str, Split]:
    """With `takes_chats`, data of no stated layout is looked at, and may turn out to be conversations."""
    if data.path is None:
        raise UserError("There is no text to train on. Give --data with a file, a folder or a quoted glob.")
    if open_prepared(data.path) is not None:
        raise UserError(f"{data.path} holds prepared shards, and this needs the text. Give that as --data.")
    return find_splits(
        data.path,
        data.valid,
        data.test,
        data.for_task(task),
        data.hold_out,
        None if data.layout else takes_chats,
    )


def _splits_by_task(data: DataConfig, task: TaskName | None) -> dict[str, Split]:
    """The usual splits, each pooled over the tasks, and then the tasks' own."""
    if data.path is None or open_prepared(data.path) is not None or data.valid or data.test:
        raise UserError(
            "With data.tasks, give --data a folder with a file or subfolder for each task, and no more."
        )
    options = data.for_task(task)
    tasks = find_tasks(data.path, options, data.hold_out)
    if isinstance(data.held_out_tasks, str):
        unseen = find_tasks(data.held_out_tasks, options, data.hold_out)
    else:
        unseen = {name: tasks.pop(name) for name in _names_to_hold_out(list(tasks), data.held_out_tasks)}
    if len(tasks) < 2:
        raise UserError(
            f"{data.path} has fewer than two tasks to train on. Give a folder with a file or subfolder for each."
        )
    log.info("Tasks: %s", ", ".join(tasks))
    pools = {
        name: [task_splits[name] for task_splits in tasks.values() if name in task_splits]
        for name in ("train", "valid", "test")
    }
    splits: dict[str, Split] = {name: Pooled.of(parts) for name, parts in pools.items() if parts}
    splits |= {f"tasks/{name}": task_splits["train"] for name, task_splits in tasks.items()}
    trained_on = {
        file.resolve()
        for task_splits in tasks.values()
        for split in task_splits.values()
        for file in split.files
    }
    for name, unseen_splits in unseen.items():
        if name in tasks or not trained_on.isdisjoint(
            file.resolve() for file in unseen_splits["train"].files
        ):
            raise UserError(f"'{name}' is a task to train on and a held-out one. Move it out of --data.")
        splits |= zip(
            (f"supports/{name}", f"queries/{name}"),
            support_and_query(unseen_splits, data.support),
            strict=True,
        )
    return splits


def _replay_split(recipe: Recipe, path: str, others: dict[str, Split]) -> Split:
    """Read as the data is, unless `shrink` had the model write it."""
    is_written = recipe.budget is not None and recipe.budget.replay > 0
    keys = () if is_written else ("encoding", "text_field", "reader")
    options = ReadOptions(layout="text", **{key: getattr(recipe.data, key) for key in keys})
    return _further_split("data.replay", path, options, others)


def _further_split(key: str, path: str, options: ReadOptions, others: dict[str, Split]) -> Split:
    """More to train on, with nothing that the run is scored on."""
    by_split = files_by_split(path, options)
    if not (files := by_split.pop("train", [])):
        raise UserError(f"{key}: {path} holds only validation or test files. Add a file to train on.")
    if by_split:
        warn_once(f"{key}: the {' and '.join(by_split)} files in {path} are left out", logging.INFO)
    scored = {file.resolve() for name, split in others.items() if name != "train" for file in split.files}
    if both := [file for file in files if file.resolve() in scored]:
        raise UserError(f"{key} would train on {both[0]}, which the run is scored on. Give other text.")
    return Split(tuple(files), options)


def _names_to_hold_out(names: list[str], wanted: int | list[str] | None) -> list[str]:
    """A count takes them by a hash of their names, and leaves two to train on."""
    if isinstance(wanted, int):
        wanted = sorted(
            sorted(names, key=lambda name: zlib.crc32(name.encode()))[: min(wanted, max(0, len(names) - 2))]
        )
    if unknown := [name for name in wanted or () if name not in names]:
        name = unknown[0]
        raise UserError(f"data.held_out_tasks names '{name}', which is no task. {suggest(name, names)}")
    if wanted:
        log.info("Held out: %s", ", ".join(wanted))
    return list(dict.fromkeys(wanted or ()))


def _tasks_of(recipe: Recipe, fine_tuned: bool) -> set[TaskName]:
    """Objectives come first, as they need nothing loaded. What does not fit them is refused later."""
    tasks: set[TaskName] = set()
    for stage in recipe.stages:
        if stage.head is not None:
            tasks.add(stage.head.task)
            continue
        if len(stage.objective.tasks) == 1:
            tasks.update(stage.objective.tasks)
        elif isinstance(stage.model, str) and stage.model not in recipe.stage_names:
            with suppress(UserError):  # A run that has finished no longer needs that model.
                tasks.add(load_task(stage.model, fine_tuned))
        if stage.model is not None and not isinstance(stage.model, str):
            tasks.add(stage.model.task())
    return tasks


class Sources:
    """What a recipe reads: text that is still to be tokenized, prepared shards, or both."""

    def __init__(self, recipe: Recipe, began_as_text: bool = False) -> None:
        """A run that `began_as_text` goes on so, even if its data would now be read as conversations."""
        self._recipe, self._tasks = recipe, _tasks_of(recipe, not began_as_text)
        data = recipe.data
        self.prepared = None if data.path is None else open_prepared(data.path)
        task = next((task for task in sorted(self._tasks) if spec_of(task).usual_layout != "text"), None)
        if is_labeled(task) and len(self._tasks) > 1:
            nouns = " and ".join(spec_of(task).noun for task in sorted(self._tasks))
            raise UserError(f"The recipe has {nouns}, which read unlike data. Give each a run of its own.")
        if self.prepared is not None and is_labeled(task) and not has_scheme(self.prepared.tokenizer, task):
            raise UserError(
                f"{data.path} was not prepared for {spec_of(task).noun}. Give `prepare` this --recipe."
            )
        if data.tasks:
            self.splits = _splits_by_task(data, task)
        elif self.prepared is None:
            asks_for_text = any(
                stage.fresh_starts or stage.sampling == "contiguous" for stage in recipe.stages
            )
            detects = self._tasks <= {"causal"} and not (began_as_text or asks_for_text)
            self.splits = splits_of(data, task, self._takes_chats if detects else None)
        else:
            named = {name: path for name, path in (("valid", data.valid), ("test", data.test)) if path}
            options = data.for_task(task)
            if content_of(self.prepared.stores["train"]) == "chats":
                options = options.model_copy(update={"layout": "chats"})
            elif options.layout == "chats":
                raise UserError(
                    f"{data.path} was not prepared as conversations. Give `prepare` this --recipe."
                )
            self.splits = {
                name: Split(tuple(list_files(path, options)), options) for name, path in named.items()
            }
        if data.replay is not None:
            if self._tasks - {"causal"}:
                raise UserError("data.replay is for a causal model. Drop it.")
            replay = _replay_split(recipe, data.replay, self.splits)
            self.splits["replay"] = replace(replay, options=replay.options.under_rules(data.rules))
        elif recipe.budget is not None and recipe.budget.replay:
            raise UserError("This plan replays text that has not been written. Give some as data.replay.")
        if data.unlabeled is not None:
            if self.prepared is not None or not takes_plain_text(task):
                raise UserError(
                    "data.unlabeled is for the files of a classifier, a tagger or an extractor. Drop it."
                )
            options = self.splits["train"].options.model_copy(update={"ignore_labels": True})
            self.splits["unlabeled"] = _further_split("data.unlabeled", data.unlabeled, options, self.splits)
        self._ready = {} if self.prepared is None else self.prepared.stores

    def _takes_chats(self) -> bool:
        data, sources = self._recipe.data, self._recipe.outside_models()
        with suppress(UserError):  # A run that has finished no longer needs that model.
            return data.chat_template is not None or any(is_chat_model(source) for source in sources[:1])
        return True

    @property
    def learned_texts(self) -> Split:
        """The training split, with any unlabeled inputs."""
        train, unlabeled = self.splits["train"], self.splits.get("unlabeled")
        return train if unlabeled is None else Pooled.of([train, unlabeled])

    def fingerprints(self) -> dict[str, str]:
        ready = {name: store.checksum for name, store in self._ready.items()}
        return ready | {name: split.fingerprint() for name, split in self.splits.items()}

    def tokenize(self, folder: Path, writing: Writing, originals: Originals | None = None) -> dict[str, Path]:
        """Whatever `folder` lacks. Returns the places from which `Corpus.at` opens it."""
        places = {name: store.folder for name, store in self._ready.items()}
        places |= {name: folder / name for name in ("tokenizer", *self.splits)}
        if not places["tokenizer"].is_dir():
            made = self.tokenizer(originals or Originals())
            with atomic(places["tokenizer"]) as draft:
                draft.mkdir()
                made.save(draft)
        tokenizer = Tokenizer.load(places["tokenizer"])
        # A context that was not typed is already all that the model has.
        if self._recipe.budget is None and "context" in self._recipe.data.model_fields_set:
            writing = replace(writing, context_setting="data.context, up to the model's positions")
        swaps = any(stage.swap_values for stage in self._recipe.stages)  # That needs the text too.
        for name, split in self.splits.items():
            is_whole = name in ("train", "valid", "test")
            if not places[name].is_dir() and is_whole and is_labeled(split.options.layout):
                write_labeled(places[name], split, tokenizer, self._recipe, writing, name != "train")
            elif not places[name].is_dir():
                own = replace(writing, quiet=name.startswith("tasks/"))  # Those are parts of `train`.
                write_split(
                    places[name], split, tokenizer, self._recipe.data.context, own, name != "train" or swaps
                )
        if "train" in self.splits:
            log.info("%s", describe(self.splits["train"], open_store(places["train"])))
        holds_nothing_out = "train" in self.splits and self.splits["train"] == self.splits["valid"]
        sizes = ", ".join(
            f"{name} {len(open_store(places[name])):,}"
            for name in self._ready | self.splits
            if "/" not in name and not (name == "valid" and holds_nothing_out)
        )
        log.info("Tokens: %s; vocabulary %s", sizes, f"{tokenizer.vocab_size:,}")
        return places

    def tokenizer(self, originals: Originals) -> Tokenizer:
        data = self._recipe.data
        masks = [MASK] if any(spec_of(task).reads_masks for task in self._tasks) else []
        holds_chats = self.prepared is None and self.splits["train"].options.layout == "chats"
        given = [key for key in ("chat_template", "chat_template_kwargs") if getattr(data, key)]
        if given and not holds_chats:
            raise UserError(f"data.{given[0]} is for conversations that are still to be tokenized. Drop it.")
        if self.prepared is not None:
            log.info("The tokenizer is that of %s, whatever the recipe says", self.prepared.folder)
            return self._with_mask(self.prepared.tokenizer, masks)
        train = self.splits["train"]
        if not train.options.is_paired and data.pairs != PairsConfig():
            raise UserError("data.pairs is for an encoder-decoder's sources and targets. Drop it.")
        tokenizer = self._pretrained_tokenizer(self.learned_texts, originals)
        if tokenizer is None:
            most = BPE_SAMPLE_CHARACTERS if data.tokenizer.kind in ("auto", "bpe") else None
            sources = train.texts_by_record(most, data.inputs.words == "tags")
            tokenizer = train_tokenizer(
                data.tokenizer, sources, [*masks, *data.pairs.tokens], guarded=not train.options.before_0_8
            )
            tokenizer = with_template_for(tokenizer, train, data) if holds_chats else tokenizer
        tokenizer = self._with_mask(tokenizer, masks) if masks else tokenizer
        if is_labeled(train.options.layout):
            return self._with_scheme(tokenizer, train.options.layout)
        if data.inputs != InputsConfig():
            raise UserError("data.inputs is for a parser or a dialogue model. Drop it.")
        return with_pairs(tokenizer, data.pairs, data.context) if train.options.is_paired else tokenizer

    def _with_scheme(self, tokenizer: Tokenizer, layout: str) -> Tokenizer:
        """Labels come from all that is learned from, and never from what is only scored."""
        learned = (
            split for name, split in self.splits.items() if name == "train" or name.startswith("supports/")
        )
        others = (tokenizer, *(load_tokenizer(source, layout) for source in self._recipe.outside_models()))
        inherited = next((scheme_of(other) for other in others if has_scheme(other, layout)), None)
        scheme, labels = inherited or Scheme(layout=layout), set[str]()
        # A checkpoint that labels the data has all the labels that count.
        if not (layout_for(layout).retrieves or (scheme.from_checkpoint and self._recipe.data.labeled_by)):
            for split in learned:
                labels.update(layout_for(layout).output_names(matched(list(items_in(split)), scheme), scheme))
        train = self.splits["train"]
        fields = fields_in(train.files[0], train.options) if reads_rows(layout) else None
        return with_scheme(tokenizer, layout, self._recipe.data.inputs, labels, inherited, fields)

    def _with_mask(self, tokenizer: Tokenizer, masks: list[str]) -> Tokenizer:
        """A model that is already trained has no row for a new token, but may have gained this one before."""
        if tokenizer.mask_id is not None:
            return tokenizer
        if sources := self._recipe.outside_models():
            gained_mask = load_tokenizer(sources[0]).tokens[tokenizer.vocab_size :] == [MASK]
            masks = [MASK] if gained_mask else []
        return tokenizer.with_tokens(masks)

    def _pretrained_tokenizer(self, train: Split, originals: Originals) -> Tokenizer | None:
        config = self._recipe.data.tokenizer
        source = config.source or next(iter(self._recipe.outside_models()), None)
        if config.kind == "model" and source is None:
            raise UserError(
                "data.tokenizer.kind is 'model', but no model is named. Give data.tokenizer.source."
            )
        if config.kind not in ("auto", "model") or source is None:
            if config.changes_vocabulary:
                raise UserError(
                    "data.tokenizer.trim, learn, spaces_last and fixed_parts change a model's tokenizer. For a "
                    "new one, set vocab_size."
                )
            return None
        if config.kind == "model" and config.vocab_size is not None:
            raise UserError(
                f"{source} brings its own tokenizer, so drop data.tokenizer.vocab_size, or use trim."
            )
        if config.lowercase:
            raise UserError(f"{source} brings its own tokenizer, so drop data.tokenizer.lowercase.")
        # A checkpoint may read text by rules of its own, as an embedder that lower-cases does.
        task = train.options.layout if is_labeled(train.options.layout) else None
        tokenizer = originals.tokenizer(source, task).with_tokens(config.extra_tokens or ())
        if train.options.layout == "chats":
            tokenizer = with_template_for(tokenizer, train, self._recipe.data)
        return changed_as(config, tokenizer, train)


def keeps_base_frozen(recipe: Recipe, stage: StageConfig) -> bool:
    """Whether the stage changes nothing of its model but adapters."""
    return (
        trains_only_adapters(stage.methods)
        and stage.head is None
        and not recipe.data.tokenizer.changes_vocabulary
    )


def only_quantizes(stage: StageConfig) -> bool:
    """Whether the stage is one calibrated pass over a model that exists, which needs one block of it at a time."""
    streams = len(stage.methods) == 1 and stage.methods[0].streams_blocks
    return streams and stage.steps == 0 and stage.head is None and stage.init is None


def streams_weights(recipe: Recipe) -> bool:
    """Whether no stage of the run holds a whole model."""
    return all(map(only_quantizes, recipe.stages))


def load_outside_model(
    recipe: Recipe, source: str, tokenizer: Tokenizer, originals: Originals, frozen: bool, lazily: bool
) -> Bundle:
    """A folder or hub model, with the run's chat template, and cut down to its tokenizer if the recipe trims that."""
    is_plain = not comes_from_checkpoint(tokenizer)
    as_body = any(stage.head and stage.model == source for stage in recipe.stages)
    bundle = load_frozen(source) if frozen and is_plain else None
    if lazily and is_plain:
        bundle = originals.open(source, fine_tuned=False)
    elif bundle is None and is_plain and originals.has(source):
        read_whole((bundle := originals.open(source)).model)
    # An adapter would fill the zeros of a pruned base, so there it is merged as it trains.
    elif bundle is None or (
        any(stage.keep_zeros for stage in recipe.stages) and is_pruned_elsewhere(bundle.model)
    ):
        bundle = load_for_run(source, tokenizer, as_body)
    bundle = with_template_of(bundle, tokenizer)
    config = recipe.data.tokenizer
    if config.changes_vocabulary and as_body and bundle.model.task == "masked":
        bundle.model.drop_head()  # It would have a row for each token too.
    return trim_to(bundle, tokenizer, config.gains_tokens) if config.changes_vocabulary else bundle
