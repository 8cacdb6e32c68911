"""The verbs of the Python interface. The command line is a thin layer over them."""

import copy
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from parelm.compression.attachment import Attachment
from parelm.compression.base import MethodConfig
from parelm.core.clock import Clock
from parelm.core.config import parse
from parelm.core.devices import choose_device
from parelm.core.errors import UserError, suggest
from parelm.core.files import StrPath
from parelm.data.splits import find_scoring_split
from parelm.data.store import write_store
from parelm.evaluation.generation import Sampling, generate_text
from parelm.evaluation.opening import ModelSource, open_bundle, open_runtime
from parelm.evaluation.scoring import Scores, check_windows, score
from parelm.exporters.exporting import Export, check_export, export_bundle
from parelm.models.folder import Bundle
from parelm.models.loading import load_bundle
from parelm.models.record import record_of
from parelm.planner.shrinking import Request, shrink_model
from parelm.recipes.loading import RecipeSource, lasting_name, load_recipe
from parelm.recipes.overrides import parse_assignments
from parelm.recipes.runner import Run, run_recipe

_ROUNDED_BITS = {"q8_0": 8, "q4_0": 4}
_WEIGHT_TYPES = ("f16", "f32", *_ROUNDED_BITS)


def train(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    out: StrPath,
    data: StrPath | None = None,
    valid: StrPath | None = None,
    test: StrPath | None = None,
    text_field: str | None = None,
    model: StrPath | None = None,
    seed: int | None = None,
    device: str | None = None,
    steps: int | None = None,
    save_every: int | None = None,
) -> Run:
    """Run a recipe: a built-in name, a YAML file or a dict. The same call again resumes it.

    `overrides` is `{"optimizer.lr": 1e-3}` or `["optimizer.lr=1e-3"]`. The rest are `parelm train`'s flags.
    """
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else parse_assignments(overrides)
    pairs += [(f"data.{key}", path) for key, path in _text_paths(data, valid, test).items()]
    flags = {
        "data.text_field": text_field,
        "seed": seed,
        "device": device,
        "fit_steps": steps,
        "checkpoint.every": save_every,
    }
    pairs += [(key, value) for key, value in flags.items() if value is not None]
    loaded = load_recipe(recipe, pairs, None if model is None else os.fspath(model))
    return run_recipe(loaded, Path(out).expanduser())


def shrink(
    model: StrPath,
    *,
    data: StrPath,
    size: int | str,
    out: StrPath,
    specialize: bool = False,
    minutes: float = 25.0,
    format: str | None = None,
    valid: StrPath | None = None,
    test: StrPath | None = None,
    text_field: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> Run:
    """Plan and run the steps that fit a model into a file of `size`: bytes, `"80MB"` or `"30%"`.

    The same call again resumes it. The other arguments are `parelm shrink`'s flags.
    """
    request = {
        "model": lasting_name(os.fspath(model)),
        "data": {**_text_paths(data, valid, test), "text_field": text_field},
        "size": size,
        "specialize": specialize,
        "minutes": minutes,
        "format": format,
        "seed": seed,
        "device": device,
    }
    return shrink_model(parse(Request, request, "options"), Path(out).expanduser())


def _text_paths(data: StrPath | None, valid: StrPath | None, test: StrPath | None) -> dict[str, str]:
    paths = {"path": data, "valid": valid, "test": test}
    return {key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path is not None}


def load(model: StrPath, *, device: str = "cpu") -> Bundle:
    """Open a model folder, a run folder, or a Hugging Face name or folder."""
    chosen = choose_device(device)
    bundle = load_bundle(model)
    bundle.model.to(chosen)
    return bundle


def evaluate(
    model: ModelSource,
    data: StrPath,
    *,
    context: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    separate_windows: bool = False,
    batch_size: int | None = None,
    text_field: str | None = None,
    device: str = "auto",
) -> Scores:
    """Score a model, or an exported file, on the first `max_tokens` tokens of some text."""
    if (max_tokens is not None and max_tokens < 2) or (batch_size is not None and batch_size < 1):
        raise UserError("Scoring needs max_tokens of at least 2 and a batch size of at least 1.")
    split = find_scoring_split(os.fspath(data), text_field)
    runtime = open_runtime(model, device)
    check_windows(runtime, runtime.context if context is None else context, stride, separate_windows)
    with tempfile.TemporaryDirectory(prefix="parelm-", ignore_cleanup_errors=True) as scratch:
        store = write_store(Path(scratch) / "tokens", split, runtime.codec, max_tokens)
        return score(runtime, store, context, stride, max_tokens, separate_windows, batch_size)


def stream(model: ModelSource, prompt: str = "", *, device: str = "auto", **sampling: Any) -> Iterator[str]:
    """Continue `prompt`, yielding text as it is made.

    `sampling` takes max_tokens, temperature, top_k, top_p, repetition_penalty and seed.
    """
    settings = parse(Sampling, sampling, "sampling options")
    return generate_text(open_runtime(model, device), prompt, settings)


def generate(model: ModelSource, prompt: str = "", *, device: str = "auto", **sampling: Any) -> str:
    """As `stream`, but returns the whole continuation."""
    return "".join(stream(model, prompt, device=device, **sampling))


def export(model: ModelSource, out: StrPath, *, format: str = "gguf", weights: str = "f16") -> Export:
    """Write a GGUF or ONNX file or a Hugging Face folder, reload it in its runtime, and compare.

    `weights` is a file's type for the matrices that are not quantized already: f16, f32, q8_0 or q4_0.
    """
    path = Path(out).expanduser()
    if weights not in _WEIGHT_TYPES:
        raise UserError(f"Unknown weight type '{weights}'. {suggest(weights, _WEIGHT_TYPES)}")
    if format in ("gguf", "onnx") and path.suffix.lower() != f".{format}":
        raise UserError(f"The file is known by its extension. Write to {path.stem}.{format}.")
    if format == "hf" and weights in _ROUNDED_BITS:
        raise UserError(
            "A Hugging Face folder holds float32 weights. Leave --weights out, or export to gguf."
        )
    if path.exists() and not (format == "hf" and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Delete it, or export to another name.")
    bundle = open_bundle(model)
    check_export(bundle, format)
    if weights in _ROUNDED_BITS:
        bundle = _rounded(copy.deepcopy(bundle) if bundle is model else bundle, _ROUNDED_BITS[weights])
    return export_bundle(bundle, format, path, half=weights != "f32")


def _rounded(bundle: Bundle, bits: int) -> Bundle:
    quantized = list(record_of(bundle.model).quantized)
    if quantized:
        raise UserError(f"The model is already quantized ({quantized[0]}, for one). Leave --weights out.")
    attach(bundle.model, [{"kind": "qat", "bits": bits}], steps=0).finalize()
    return bundle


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
