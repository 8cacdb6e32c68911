"""The verbs of the Python interface. The command line is a thin layer over them."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal, cast, overload

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from parelm.compression.attachment import Attachment
from parelm.compression.base import MethodConfig
from parelm.core.clock import Clock
from parelm.core.config import ByteSize, Config, parse
from parelm.core.devices import choose_device
from parelm.core.errors import UserError, suggest, warning_afresh
from parelm.core.files import StrPath, write_text
from parelm.data.labeled.dialogues import Episode
from parelm.data.readers.as_released import reading_leniently
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import require_data
from parelm.data.stores.prepared import Prepared
from parelm.evaluation.dialogue_scores import ReplyScores
from parelm.evaluation.task_scores import AnyScores
from parelm.exporters.registry import Export, check_export, export_bundle
from parelm.inference.chat import ANSWER_TOKENS, Chat
from parelm.inference.generate import Sampling
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_bundle
from parelm.models.record import record_of
from parelm.planner.adapting import adaptation_recipe
from parelm.planner.request import Request
from parelm.planner.running import Plan, plan_only, shrink_model
from parelm.recipes.builtins import builtin_names
from parelm.recipes.loading import RecipeSource, lasting_name, load_recipe
from parelm.recipes.overrides import parse_assignments
from parelm.recipes.schema import Recipe
from parelm.report.comparison import comparison_page
from parelm.runner.episodes import find_episodes, predict_replies, score_episodes
from parelm.runner.held_out_tasks import Adaptation
from parelm.runner.in_memory import Saved, is_path, name_of, saving
from parelm.runner.prepare import prepare_shards
from parelm.runner.run import Run, run_recipe
from parelm.runner.run_folder import RunFolder
from parelm.runtimes.caching import CachingConfig, with_cache
from parelm.runtimes.opening import open_bundle, open_runtime, stored_bytes
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.base import Prediction
from parelm.tasks.comparison import Comparison, Entry, compare_models
from parelm.tasks.registry import task_named
from parelm.tasks.requests import ScoringRequest, score_data
from parelm.training.callbacks import Callback

# A name, a path or a bundle; or a transformers, peft or sentence-transformers model, perhaps paired with its tokenizer.
Model = StrPath | Bundle | nn.Module | tuple[nn.Module, Any]
Data = StrPath | Iterable[Any]  # A path, or strings or records, or a mapping of splits to those.
Cache = int | Mapping[str, Any]  # A neural cache's size, or that with its `theta` and `share`.

_SHORT_RUN_STEPS = 100  # In so few, a built-in recipe's scoring would take longer than its training.
_QUANTIZED_BITS = {"q8_0": 8, "q4_0": 4}
_WEIGHT_TYPES = ("f16", "f32", *_QUANTIZED_BITS)


@warning_afresh
def train(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    out: StrPath,
    data: Data | None = None,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    model: Model | None = None,
    seed: int | None = None,
    device: str | None = None,
    steps: int | None = None,
    save_every: int | None = None,
    processes: int | None = None,
    callbacks: Sequence[Callback] = (),
    label_field: str | None = None,
    pair_field: str | None = None,
    tokenizer: Any = None,
    encoding: str | None = None,
) -> Run:
    """Run a recipe: a built-in name, a YAML file or a dict. The same call again resumes it.

    `overrides` is `{"optimizer.lr": 1e-3}` or `["optimizer.lr=1e-3"]`. Each of `callbacks` is shown every step.
    The rest are `parelm train`'s flags.
    """
    flags = {
        "data.text_field": text_field,
        "data.label_field": label_field,
        "data.pair_field": pair_field,
        "data.encoding": encoding,
        "seed": seed,
        "device": device,
        "fit_steps": steps,
        "checkpoint.every": save_every,
        "parallel.processes": processes,
    }
    with saving(folder := Path(out).expanduser()) as saved:
        loaded = _recipe(
            recipe, overrides, saved.model(model, tokenizer), _text_paths(saved, data, valid, test), flags
        )
    return run_recipe(loaded, folder, callbacks)


@warning_afresh
def adapt(
    model: Model,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    data: Data,
    out: StrPath,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    seed: int | None = None,
    device: str | None = None,
    label_field: str | None = None,
    tokenizer: Any = None,
    encoding: str | None = None,
) -> Run:
    """Fit a copy of a saved model to a few examples. A compressed model keeps its zeros and number formats.

    `overrides` change the recipe that it runs, as for `train`. The same call again resumes it.
    """
    with saving(folder := Path(out).expanduser()) as saved:
        source = lasting_name(os.fspath(saved.model(model, tokenizer)))
        fields = {"text_field": text_field, "label_field": label_field, "encoding": encoding}
        text = {**_text_paths(saved, data, valid, test), **fields}
    load = functools.partial(
        _recipe, overrides=overrides, model=None, paths={}, flags={"seed": seed, "device": device}
    )
    with reading_leniently(RunFolder(folder).began_before_0_7):
        recipe = adaptation_recipe(source, text, folder, load)
    return run_recipe(recipe, folder)


@warning_afresh
def prepare(
    recipe: RecipeSource = "lm",
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    data: Data,
    out: StrPath,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    model: StrPath | None = None,
    workers: int | None = None,
    shard_size: int | str = "100MB",
    label_field: str | None = None,
    encoding: str | None = None,
) -> Prepared:
    """Tokenize data as `recipe` would, into a folder of shards that `train` and `evaluate` take as data."""
    options = parse(_Preparing, {"workers": workers, "shard_size": shard_size}, "options")
    fields = {"data.text_field": text_field, "data.label_field": label_field, "data.encoding": encoding}
    with saving() as saved:
        loaded = _recipe(recipe, overrides, model, _text_paths(saved, data, valid, test), fields)
        return prepare_shards(loaded, Path(out).expanduser(), options.workers, options.shard_size)


class _Preparing(Config):
    workers: Annotated[NonNegativeInt, Field(le=1 << 10)] | None
    shard_size: ByteSize


def _recipe(
    source: RecipeSource,
    overrides: Mapping[str, Any] | Sequence[str],
    model: StrPath | None,
    paths: dict[str, str],
    flags: Mapping[str, Any],
) -> Recipe:
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else parse_assignments(overrides)
    pairs += [(f"data.{key}", path) for key, path in paths.items()]
    pairs += [(key, value) for key, value in flags.items() if value is not None]
    is_short = flags.get("fit_steps") is not None and flags["fit_steps"] <= _SHORT_RUN_STEPS
    if is_short and source in builtin_names() and not any("max_tokens" in key for key, _ in pairs):
        pairs.insert(0, ("report.quick", True))
    return load_recipe(source, pairs, None if model is None else os.fspath(model))


@overload
def shrink(model: Model, *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def shrink(model: Model, *, dry_run: Literal[False] = False, **options: Any) -> Run: ...
@warning_afresh  # type: ignore[misc]  # The overloads only tell the two results apart.
def shrink(
    model: Model,
    *,
    data: Data | None = None,
    size: int | str | None = None,
    out: StrPath | None = None,
    specialize: bool = False,
    minutes: float = 25.0,
    format: str | None = None,
    valid: Data | None = None,
    test: Data | None = None,
    text_field: str | None = None,
    seed: int = 0,
    device: str = "auto",
    label_field: str | None = None,
    layout: str | None = None,
    pair_field: str | None = None,
    prefer: str = "quality",
    max_loss: float | str | None = None,
    keep: bool = False,
    tokenizer: Any = None,
    dry_run: bool = False,
    encoding: str | None = None,
) -> Run | Plan:
    """Plan and run the steps that fit a model into a file of `size`: bytes, `"80MB"`, `"30%"` or `"q4_k_m"`.

    The same call again resumes it. The other arguments are `parelm shrink`'s flags.
    """
    folder = Path("runs", name_of(model)) if out is None else Path(out).expanduser()
    with saving(None if dry_run else folder) as saved:
        fields = {
            "text_field": text_field,
            "label_field": label_field,
            "pair_field": pair_field,
            "layout": layout,
            "encoding": encoding,
        }
        options = {
            "model": lasting_name(os.fspath(saved.model(model, tokenizer))),
            "data": _text_paths(saved, data, valid, test) | fields,
            "prefer": prefer,
            "size": size,
            "max_loss": max_loss,
            "specialize": specialize,
            "minutes": minutes,
            "format": format,
            "seed": seed,
            "device": device,
            "keep": keep,
        }
        request = parse(Request, options, "options")
        return plan_only(request) if dry_run else shrink_model(request, folder)


def _text_paths(saved: Saved, data: Data | None, valid: Data | None, test: Data | None) -> dict[str, str]:
    paths = {"path": saved.data(data), "valid": saved.data(valid, "valid"), "test": saved.data(test, "test")}
    return {key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path is not None}


def _caching(cache: Cache | None) -> CachingConfig | None:
    return (
        None
        if cache is None
        else parse(CachingConfig, cache if isinstance(cache, Mapping) else {"size": cache}, "cache")
    )


def _opened(model: Model, tokenizer: Any = None) -> StrPath | Bundle:
    """A model of another library's becomes a bundle with weights of its own, on the CPU."""
    if tokenizer is None and (is_path(model) or isinstance(model, Bundle)):
        return cast(StrPath | Bundle, model)
    with saving() as saved:
        return load_bundle(saved.model(model, tokenizer))


@warning_afresh
def load(model: Model, *, device: str = "cpu", tokenizer: Any = None) -> Bundle:
    """Open a model folder, a run folder, or a Hugging Face name, folder or model."""
    chosen = choose_device(device)
    bundle = open_bundle(_opened(model, tokenizer))
    bundle.model.to(chosen)
    return bundle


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
    if episodes is not None or retrieval:
        return score_episodes(
            *_episodes(_opened(model, tokenizer), data, episodes, retrieval, device, encoding)
        )
    if (max_tokens is not None and max_tokens < 2) or (batch_size is not None and batch_size < 1):
        raise UserError("Scoring needs max_tokens of at least 2 and a batch size of at least 1.")
    fields = {"text_field": text_field, "source_field": source_field, "target_field": target_field}
    request = {
        "options": {
            "layout": layout,
            "reader": reader,
            "encoding": encoding,
            "label_field": label_field,
            "pair_field": pair_field,
            **fields,
        },
        "context": context,
        "stride": stride,
        "max_tokens": max_tokens,
        "separate_windows": separate_windows,
        "batch_size": batch_size,
        "beams": beams,
        "cache": _caching(cache),
    }
    scoring = parse(ScoringRequest, request, "options")
    with saving() as saved:
        return score_data(_opened(model, tokenizer), os.fspath(saved.data(data)), device, scoring)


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

    With `out`, it writes an HTML page there.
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
    if page is not None:
        write_text(page, comparison_page(comparison))
    return comparison


class _Comparing(Config):
    max_tokens: PositiveInt
    reading: ReadOptions


@warning_afresh
def predict(
    model: Model,
    data: Data,
    *,
    text_field: str | None = None,
    label_field: str | None = None,
    episodes: StrPath | None = None,
    retrieval: bool = False,
    device: str = "auto",
    pair_field: str | None = None,
    prompt_name: str | None = None,
    tokenizer: Any = None,
    encoding: str | None = None,
) -> Iterator[Prediction]:
    """Classify, tag, parse, embed, rerank or reply, yielding a prediction for each row, sentence or dialogue in turn.

    `episodes` is a MetaLWOz test specification: the model adapts afresh to each episode's support before it
    replies. With `retrieval`, any model picks one of the support's turns instead. `prompt_name` chooses among
    an embedder's prompts.
    """
    source = _opened(model, tokenizer)
    if episodes is not None or retrieval:
        return predict_replies(*_episodes(source, data, episodes, retrieval, device, encoding))
    with ExitStack() as files:
        require_data(path := os.fspath(files.enter_context(saving()).data(data)))
        runtime = open_runtime(source, device)
        if runtime.task == "dialogues":
            assert isinstance(runtime, TorchRuntime)
            return predict_replies(runtime.bundle, find_episodes(path, None, encoding), Adaptation())
        fields = {"text_field": text_field, "label_field": label_field, "pair_field": pair_field}
        options = parse(ReadOptions, fields | {"encoding": encoding}, "options")
        return _closing(
            task_named(runtime.task).predict(runtime, path, options, prompt_name), files.pop_all()
        )


def _closing(predictions: Iterator[Prediction], files: ExitStack) -> Iterator[Prediction]:
    with files:
        yield from predictions


def _episodes(
    model: StrPath | Bundle,
    data: Data,
    specification: StrPath | None,
    retrieval: bool,
    device: str,
    encoding: str | None,
) -> tuple[Bundle, list[Episode], Adaptation | None]:
    if specification is None:
        raise UserError("Retrieval answers from each episode's support. Give --episodes.")
    with saving() as saved:
        require_data(path := os.fspath(saved.data(data)))
        episodes = find_episodes(path, Path(specification).expanduser(), encoding)
    bundle, recorded = (
        (model, None) if isinstance(model, Bundle) else (load(model, device=device), Adaptation.of(model))
    )
    bundle.model.eval()
    return bundle, episodes, None if retrieval else recorded or Adaptation()


@warning_afresh
def stream(
    model: Model,
    prompt: str = "",
    *,
    device: str = "auto",
    tokenizer: Any = None,
    cache: Cache | None = None,
    **sampling: Any,
) -> Iterator[str]:
    """Continue `prompt`, yielding text as it is made. Other kinds of model translate it or fill its masks.

    `sampling` takes max_tokens, temperature, top_k, top_p, repetition_penalty, seed and echo; and for an
    encoder-decoder, beams and length_penalty.
    """
    settings = parse(Sampling, sampling, "sampling options")
    caching = _caching(cache)
    runtime = with_cache(open_runtime(_opened(model, tokenizer), device), caching, to_score=False)
    return task_named(runtime.task).answer(runtime, prompt, settings)


def generate(model: Model, prompt: str = "", *, device: str = "auto", **sampling: Any) -> str:
    """As `stream`, but returns the whole continuation."""
    return "".join(stream(model, prompt, device=device, **sampling))


@warning_afresh
def chat(
    model: Model,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    system: str | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    device: str = "auto",
    tokenizer: Any = None,
    **sampling: Any,
) -> str:
    """The answer to one message, or to the messages of a chat so far, through the model's own template.

    `sampling` takes max_tokens, temperature, top_k, top_p, repetition_penalty and seed.
    """
    settings = parse(Sampling, {"max_tokens": ANSWER_TOKENS} | sampling, "sampling options")
    session = Chat(open_runtime(_opened(model, tokenizer), device), settings, system, tools)
    text = "".join(session.answer(prompt))
    session.warn_if_cut()
    return text


@warning_afresh
def export(
    model: Model, out: StrPath, *, format: str = "gguf", weights: str = "f16", tokenizer: Any = None
) -> Export:
    """Write a GGUF, ONNX or npz file or a Hugging Face or peft folder, reload it in its runtime, and compare.

    `weights` is a file's type for the matrices that are not quantized already: f16, f32, q8_0 or q4_0.
    """
    path = Path(out).expanduser()
    if weights not in _WEIGHT_TYPES:
        raise UserError(f"Unknown weight type '{weights}'. {suggest(weights, _WEIGHT_TYPES)}")
    if format in ("gguf", "onnx", "npz") and path.suffix.lower() != f".{format}":
        raise UserError(f"The file is known by its extension. Write to {path.stem}.{format}.")
    if format in ("hf", "npz", "peft") and weights in _QUANTIZED_BITS:
        raise UserError(f"The {format} format holds float32 weights. Leave --weights out, or export to gguf.")
    if path.exists() and not (format in ("hf", "peft") and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Delete it, or export to another name.")
    bundle = open_bundle(
        _opened(model, tokenizer), to_read=format == "gguf" and weights not in _QUANTIZED_BITS
    )
    check_export(bundle, format)
    if weights in _QUANTIZED_BITS:
        bundle = _quantized(copy.deepcopy(bundle) if bundle is model else bundle, _QUANTIZED_BITS[weights])
    return export_bundle(bundle, format, path, half=weights != "f32")


def _quantized(bundle: Bundle, bits: int) -> Bundle:
    quantized = list(record_of(bundle.model).quantized)
    if quantized:
        raise UserError(f"The model is already quantized ({quantized[0]}, for one). Leave --weights out.")
    attach(bundle.model, [{"kind": "qat", "bits": bits}], steps=0).finalize()
    return bundle


@warning_afresh
def attach(
    model: nn.Module,
    methods: Sequence[dict[str, Any] | MethodConfig],
    *,
    steps: int,
    steps_per_epoch: float | None = None,
) -> Attachment:
    """Apply methods, written as in a recipe, to any module during `steps` steps of your own loop.

    Attach before you make the optimizer, because some methods replace layers.
    """
    if steps < 0:
        raise UserError(f"steps is {steps}. Give the number of optimizer steps that you will take.")
    return Attachment(model, methods, Clock(steps, steps_per_epoch or max(1, steps)))
