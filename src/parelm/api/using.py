"""The functions that open, run and export a model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from parelm.api.arguments import (
    Cache,
    Data,
    Model,
    Switches,
    Tools,
    caching_of,
    episodes_of,
    on_device,
    opened,
    switches_of,
    tools_of,
    warn_of_unused,
)
from parelm.core.config import parse
from parelm.core.errors import warning_afresh
from parelm.core.files import StrPath
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import require_data
from parelm.exporters.registry import Export
from parelm.inference.chat import ANSWER_TOKENS, Chat
from parelm.inference.generate import Sampling
from parelm.models.io.folder import Bundle
from parelm.models.task_model import DialogueModel
from parelm.runner.episodes import find_episodes, predict_replies
from parelm.runner.exporting import check_destination, export_model
from parelm.runner.held_out_tasks import Adaptation
from parelm.runner.in_memory import saving
from parelm.runtimes.caching import with_cache
from parelm.runtimes.opening import open_runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.base import Prediction
from parelm.tasks.language.answers import Asking, predict_answers
from parelm.tasks.registry import task_named


@warning_afresh
def load(model: Model, *, device: str = "cpu", tokenizer: Any = None, base: StrPath | None = None) -> Bundle:
    """Open a model folder, a run folder, or a Hugging Face name, folder or model."""
    with saving() as saved:
        return on_device(saved.on_base(model, base), device, tokenizer)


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
    system: str | None = None,
    tools: Tools | None = None,
    max_tokens: int | None = None,
    chat_template_kwargs: Switches | None = None,
) -> Iterator[Prediction]:
    """Classify, tag, parse, embed, rerank or answer, yielding a prediction for each row, sentence or dialogue in turn.

    `episodes` is a MetaLWOz test specification: the model adapts afresh to each episode's support before it
    replies. With `retrieval`, any model picks one of the support's turns instead. `prompt_name` chooses among
    an embedder's prompts. The last four arguments are for a chat model, which answers greedily.
    """
    source = opened(model, tokenizer)
    fields = {"text_field": text_field, "label_field": label_field, "pair_field": pair_field}
    if episodes is not None or retrieval:
        warn_of_unused(fields | {"prompt_name": prompt_name}, "episodes")
        return predict_replies(*episodes_of(source, data, episodes, retrieval, device, encoding))
    with ExitStack() as files:
        require_data(path := os.fspath(files.enter_context(saving()).data(data)))
        runtime = open_runtime(source, device)
        if isinstance(runtime, TorchRuntime) and isinstance(runtime.model, DialogueModel):
            warn_of_unused(fields | {"prompt_name": prompt_name}, "a dialogue model")
            return predict_replies(runtime.bundle, find_episodes(path, None, encoding), Adaptation())
        options = parse(ReadOptions, fields | {"encoding": encoding}, "options")
        if runtime.task == "causal":
            limit = parse(
                Sampling, {"max_tokens": ANSWER_TOKENS if max_tokens is None else max_tokens}, "options"
            )
            asking = Asking(limit.max_tokens, system, tools_of(tools), switches_of(chat_template_kwargs))
            return _closing(predict_answers(runtime, path, options, asking), files.pop_all())
        for_chats = {"system": system, "tools": tools, "max_tokens": max_tokens}
        warn_of_unused(
            for_chats | {"chat_template_kwargs": chat_template_kwargs}, "a model that does not chat"
        )
        return _closing(
            task_named(runtime.task).predict(runtime, path, options, prompt_name), files.pop_all()
        )


def _closing(predictions: Iterator[Prediction], files: ExitStack) -> Iterator[Prediction]:
    with files:
        yield from predictions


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
    caching = caching_of(cache)
    runtime = with_cache(open_runtime(opened(model, tokenizer), device), caching, to_score=False)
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
    tools: Tools = (),
    chat_template_kwargs: Switches | None = None,
    device: str = "auto",
    tokenizer: Any = None,
    **sampling: Any,
) -> str:
    """The answer to one message, or to the messages of a chat so far, through the model's own template.

    `sampling` takes max_tokens, temperature, top_k, top_p, repetition_penalty and seed.
    """
    settings = parse(Sampling, {"max_tokens": ANSWER_TOKENS} | sampling, "sampling options")
    listed, switches = tools_of(tools) or (), switches_of(chat_template_kwargs)
    session = Chat(open_runtime(opened(model, tokenizer), device), settings, system, listed, switches)
    text = "".join(session.answer(prompt))
    session.warn_if_cut()
    return text


@warning_afresh
def export(
    model: Model,
    out: StrPath,
    *,
    format: str = "gguf",
    weights: str = "f16",
    tokenizer: Any = None,
    base: StrPath | None = None,
) -> Export:
    """Write a GGUF, ONNX or npz file or a Hugging Face or peft folder, reload it in its runtime, and compare.

    `weights` is a file's type for the matrices that are not quantized already: f16, f32, q8_0 or q4_0.
    """
    path = Path(out).expanduser()
    check_destination(path, format, weights)
    with saving() as saved:
        source = opened(saved.on_base(model, base), tokenizer)
        return export_model(source, path, format, weights, may_change=source is not model)
