"""`shrink`: from a model, some text and a budget to a recipe, and then its run."""

import itertools
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from parelm.compression.quantization.targets import require_half_range
from parelm.core.config import parse
from parelm.core.devices import choose_device
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.data.batch import MODEL_NOUNS, is_annotation
from parelm.data.chat.chatml import with_chat_template
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.data.labeled.annotation import scheme_of
from parelm.data.labeled.encoding import AnnotationEncoder
from parelm.data.labeled.matching import label_names
from parelm.data.sources.finding import require_data
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.registry import check_export, obstacle_to
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_lazily
from parelm.models.io.weight_store import read_whole
from parelm.models.surgery.vocabulary import with_template_of
from parelm.models.weights import count_parameters, weights_of
from parelm.planner.chats import measure_chats
from parelm.planner.encoders import plan_encoder, takes_encoder
from parelm.planner.file_size import FileFormat
from parelm.planner.request import Request
from parelm.planner.sizing import Sizing, choose_size, uncut
from parelm.planner.stages import ModelProfile, TimeBudget, can_try_a_cut, training_cost
from parelm.planner.trials import TRIAL_TOKENS, more_faithful
from parelm.recipes.budget import BudgetConfig
from parelm.recipes.schema import Recipe
from parelm.runner.corpus import is_chat_model, splits_of
from parelm.runner.run import Run, run_recipe
from parelm.runner.run_folder import RunFolder

log = logging.getLogger(__name__)

_FIELDS = ("text_field", "label_field", "pair_field")
_CONTEXT = 512
_SAMPLE_CHARACTERS = 200_000
_SAMPLE_EXAMPLES = 2000
_FEWEST_WINDOWS = 8
_SHORTEST_CONTEXT = 8


def shrink_model(request: Request, out: Path) -> Run:
    folder = RunFolder(out)
    folder.check_usable()
    stored = folder.stored_recipe()
    return run_recipe(plan(request) if stored is None else _resumed(stored, request, out), out)


def _resumed(stored: Recipe, request: Request, out: Path) -> Recipe:
    """A plan depends on timings, so a run keeps the one that it began with."""
    asked = (
        request.model,
        request.budget(),
        request.seed,
        [request.format] if request.format else stored.export,
    )
    if asked != (stored.stages[0].model, stored.budget, stored.seed, stored.export):
        raise UserError(f"{out} holds a run with another model, budget, format or seed. Give a new --out.")
    text = request.data.model_dump(include={"path", "valid", "test", *_FIELDS})
    text |= {key: text[key] or getattr(stored.data, key) for key in _FIELDS}
    return stored.model_copy(update={"device": request.device, "data": stored.data.model_copy(update=text)})


def plan(request: Request) -> Recipe:
    began, device = time.monotonic(), choose_device(request.device)
    require_data(request.data.path or "")
    bundle = load_lazily(request.model)
    task = bundle.model.task
    if takes_encoder(bundle):
        return plan_encoder(request, bundle, device, began)
    if request.prefer == "speed":
        raise UserError(
            f"--prefer speed is for a Hugging Face encoder with a head, and this is {MODEL_NOUNS[task]}"
            f"{' with another body' * is_annotation(task)}. Leave it out, and give a smaller --size for a faster model."
        )
    takes_chats = (lambda: is_chat_model(request.model, request.specialize)) if task == "causal" else None
    splits = splits_of(request.data, task if is_annotation(task) else None, takes_chats)
    train = splits["train"].as_trained(bundle.tokenizer)
    holds_chats = train.options.layout == "chats"
    if holds_chats:
        tokenizer = with_chat_template(bundle.tokenizer)
        bundle = replace(with_template_of(bundle, tokenizer), tokenizer=tokenizer)
    elif not (is_annotation(task) or (task == "causal" and train.is_running_text)):
        raise UserError(
            "shrink plans for a task model, or for a causal model and text or conversations. Give any other to its own "
            "recipe, as in: parelm train mlm --model MODEL 'methods=[{kind: gptq, size: 20MB}]' steps=0 export=onnx"
        )
    for weight in weights_of(bundle.model).values():  # Now, for sizing zeroes them.
        if weight.is_compressible:
            require_half_range(weight)
    budget, file_format = request.budget(), _file_format(bundle, request.format)
    if file_format == "onnx":
        read_whole(bundle.model)
    if is_annotation(task):
        (text_tokens, row_tokens, tokenizing_seconds), context = (
            _measure_examples(train, bundle),
            bundle.context,
        )
    elif holds_chats:
        (text_tokens, row_tokens, tokenizing_seconds), context = measure_chats(train, bundle), bundle.context
    else:
        text_tokens, tokenizing_seconds = _measure_text(train, bundle.tokenizer)
        row_tokens = context = min(
            _CONTEXT, bundle.context, max(_SHORTEST_CONTEXT, text_tokens // _FEWEST_WINDOWS)
        )
    original = ModelProfile.measured(request.model, bundle.model, row_tokens, device, holds_chats)
    cost = training_cost(original, text_tokens, budget)
    sizing = choose_size(
        bundle,
        budget.size,
        file_format,
        train if request.specialize else None,
        cost,
        holds_chats and request.specialize,
    )
    if sizing.cut and file_format == "gguf" and not request.specialize:
        sizing = _cut_or_fewer_bits(bundle, original, sizing, budget, train)
    # The run reads the text once for its tokens, and once before that if it trims the vocabulary.
    spent = time.monotonic() - began + tokenizing_seconds * (1 if sizing.trim is None else 2)
    time_budget = TimeBudget(original, sizing, budget, text_tokens, 60 * request.minutes - spent)
    values: dict[str, Any] = {
        "seed": request.seed,
        "device": request.device,
        "data": request.data.model_dump()
        | train.options.model_dump(include=set(_FIELDS))
        | ({"layout": "chats"} if holds_chats else {})
        | {"context": context, "tokenizer": {"kind": "model", "trim": sizing.trim}},
        "stages": time_budget.stages(file_format),
        "export": [file_format],
        "budget": budget,
        "report": {"max_tokens": time_budget.scored_tokens},
    }
    log.info(
        "Plan for %s: %s; %s of %s parameters and %s of %s tokens stay",
        format_bytes(budget.size),
        ", then ".join(stage["name"] for stage in values["stages"]),
        *(f"{count:,}" for count in (count_parameters(version.model) for version in (sizing.bundle, bundle))),
        *(f"{version.tokenizer.vocab_size:,}" for version in (sizing.bundle, bundle)),
    )
    return parse(Recipe, values, "plan")


def _cut_or_fewer_bits(
    bundle: Bundle, original: ModelProfile, cut: Sizing, budget: BudgetConfig, train: Split
) -> Sizing:
    whole = uncut(bundle, "gguf")
    if whole.least > budget.size:
        return cut
    if not can_try_a_cut(original, bundle.model, TRIAL_TOKENS, budget):
        log.info("There is no time or memory to try a cut, let alone train one, so the model keeps its shape")
        return whole
    if train.options.layout == "chats":
        template = ChatTemplate(bundle.tokenizer)
        texts = [
            text
            for chat in itertools.islice(items_in(train), _SAMPLE_EXAMPLES)
            for text in template.texts(chat)
        ]
    else:
        texts = [piece.text for piece in train.first(_SAMPLE_CHARACTERS).pieces()]
    ids = list(itertools.chain.from_iterable(bundle.tokenizer.encode_batch(texts)))
    return more_faithful(bundle, [whole, cut], budget.size, ids)


def _file_format(bundle: Bundle, asked: FileFormat | None) -> FileFormat:
    if asked is not None or is_annotation(bundle.model.task):
        check_export(bundle, asked or "onnx")
        return asked or "onnx"
    if (no_gguf := obstacle_to(bundle, "gguf")) is None:
        return "gguf"
    if (no_onnx := obstacle_to(bundle, "onnx")) is None:
        log.info("The file will be ONNX. %s", no_gguf)
        return "onnx"
    raise UserError(
        f"{no_gguf} {no_onnx} It can still be quantized and scored, into a model folder: "
        "parelm train lm --model MODEL --data DATA --out OUT steps=0 'methods=[{kind: gptq, size: SIZE}]'"
    )


def _measure_text(text: Split, tokenizer: Tokenizer) -> tuple[int, float]:
    """Its tokens, and the seconds that tokenizing takes, both estimated from its beginning."""
    sample = [piece.text for piece in text.first(_SAMPLE_CHARACTERS).pieces()]
    scale = sum(len(piece.text) for piece in text.pieces()) / max(1, sum(map(len, sample)))
    began = time.monotonic()
    tokens = sum(map(len, tokenizer.encode_batch(sample)))
    return int(tokens * scale), (time.monotonic() - began) * scale


def _measure_examples(data: Split, bundle: Bundle) -> tuple[int, int, float]:
    """The tokens of all and of a typical one, and the seconds that tokenizing takes, from a sample."""
    examples = list(items_in(data))
    if unknown := set(label_names(list(items_in(data.whole())), bundle.model.task)) - set(
        scheme_of(bundle.tokenizer).labels
    ):
        raise UserError(
            f"{data} has the label '{min(unknown)}', which the model lacks. Give its own data, or adapt it first."
        )
    sample = [examples[index]._replace(labels=()) for index in evenly(range(len(examples)), _SAMPLE_EXAMPLES)]
    scale, began = len(examples) / len(sample), time.monotonic()
    tokens = sum(
        len(example.columns["x"])
        for example in AnnotationEncoder(bundle.tokenizer, bundle.context).examples(sample)
    )
    return int(tokens * scale), tokens // len(sample), (time.monotonic() - began) * scale
