"""`shrink`'s plan: from a model, some text and a budget to a recipe."""

import itertools
import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from parelm.compression.quantization.targets import require_half_range
from parelm.core.config import parse
from parelm.core.devices import choose_device
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.data.batch import MODEL_NOUNS, TaskName, is_annotation
from parelm.data.chat.chatml import with_chat_template
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.data.labeled.annotation import scheme_of
from parelm.data.labeled.encoding import AnnotationEncoder
from parelm.data.labeled.matching import label_names
from parelm.data.sources.finding import require_data
from parelm.data.sources.python_reference import write_python_reference
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.tokenizers.base import Tokenizer
from parelm.inference.opening import opening_id
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_lazily
from parelm.models.io.weight_store import read_whole
from parelm.models.surgery.vocabulary import trim_to, with_template_of
from parelm.models.weights import count_parameters, weights_of
from parelm.planner.chats import measure_chats
from parelm.planner.encoders import plan_encoder, takes_encoder
from parelm.planner.file_size import (
    CHOICES,
    FileFormat,
    UnreachableSize,
    choose_format,
    fast_choices,
    fast_four_bits_and_up,
    least_tensor_bytes,
)
from parelm.planner.model_profile import ModelProfile
from parelm.planner.request import Request
from parelm.planner.shape_search import SEARCH_TOKENS, search_shape
from parelm.planner.sizing import Sizing, choose_size, uncut
from parelm.planner.stages import (
    TimeBudget,
    can_try_a_cut,
    seconds_to_search,
    trainable_parameters,
    training_cost,
)
from parelm.planner.teacher import knows_text
from parelm.planner.trials import TRIAL_TOKENS, more_faithful
from parelm.recipes.budget import BudgetConfig
from parelm.recipes.schema import Recipe
from parelm.runner.corpus import is_chat_model, splits_of
from parelm.runner.vocabulary import fitted_to_text
from parelm.runtimes.pytorch import TorchRuntime

log = logging.getLogger(__name__)

FIELDS = ("text_field", "label_field", "pair_field")
_CONTEXT = 512
_SAMPLE_CHARACTERS = 200_000
_SAMPLE_EXAMPLES = 2000
_FEWEST_WINDOWS = 8
_SHORTEST_CONTEXT = 8


def plan(request: Request, began: float | None = None) -> Recipe:
    """Its size is an amount by now. With no data, the recipe has none either, and says how much is to be written."""
    began, device = time.monotonic() if began is None else began, choose_device(request.device)
    if request.data.path is not None:
        require_data(request.data.path)
    bundle = load_lazily(request.model)
    if request.data.path is None:
        require_writer(request, bundle.model.task)
        with tempfile.TemporaryDirectory(prefix="parelm-") as scratch:
            # Any text shows the shapes and the pace.
            data = request.data.model_copy(
                update={"path": str(write_python_reference(Path(scratch))), "layout": "text"}
            )
            return _plan(request.model_copy(update={"data": data}), bundle, device, began, writes_text=True)
    if takes_encoder(bundle):
        return plan_encoder(request, bundle, device, began)
    return _plan(request, bundle, device, began)


def require_writer(request: Request, task: TaskName) -> None:
    if task != "causal":
        raise UserError(f"This is {MODEL_NOUNS[task]}, which cannot write its own text. Give --data.")
    if request.specialize:
        raise UserError("--specialize learns from your text. Give --data.")
    if given := [key for key in ("layout", "encoding", *FIELDS) if getattr(request.data, key) is not None]:
        raise UserError(f"--{given[0].replace('_', '-')} describes data, and there is none. Give --data.")


def _plan(
    request: Request, bundle: Bundle, device: torch.device, began: float, writes_text: bool = False
) -> Recipe:
    task = bundle.model.task
    takes_chats = (lambda: is_chat_model(request.model, request.specialize)) if task == "causal" else None
    splits = splits_of(request.data, task if is_annotation(task) else None, takes_chats)
    train = splits["train"].as_trained(bundle.tokenizer)
    holds_chats = train.options.layout == "chats"
    if holds_chats:
        bundle = _ready_for_chats(bundle)
    elif not (is_annotation(task) or (task == "causal" and train.is_running_text)):
        raise UserError(
            "shrink plans for a task model, or for a causal model and text or conversations. Give any other to its own "
            "recipe, as in: parelm train mlm --model MODEL 'methods=[{kind: gptq, size: 20MB}]' steps=0 export=onnx"
        )
    for weight in weights_of(bundle.model).values():  # Now, for sizing zeroes them.
        if weight.is_compressible:
            require_half_range(weight)
    budget, file_format = request.budget(), choose_format(bundle, request.format)
    if file_format == "onnx":
        read_whole(bundle.model)
    if is_annotation(task):
        (text_tokens, row_tokens, tokenizing_seconds), context = (
            _measure_examples(train, bundle),
            bundle.context,
        )
    elif holds_chats:
        text_tokens, row_tokens, tokenizing_seconds, has_short_answers = measure_chats(train, bundle)
        context = bundle.context
    else:
        text_tokens, tokenizing_seconds = _measure_text(train, bundle.tokenizer)
        row_tokens = context = min(
            _CONTEXT, bundle.context, max(_SHORTEST_CONTEXT, text_tokens // _FEWEST_WINDOWS)
        )
    original = ModelProfile.measured(request.model, bundle.model, row_tokens, device, holds_chats)
    if task == "causal" and not holds_chats:
        bundle.model.eval()
        original = replace(
            original, reads_fresh_starts=opening_id(TorchRuntime(bundle)) == bundle.tokenizer.start_id
        )
    learns_answers = holds_chats and has_short_answers and request.specialize
    if task == "causal" and request.specialize and not learns_answers:
        original = replace(original, knows_text=knows_text(bundle, train))
    cost = training_cost(original, text_tokens, budget)
    # What the original knows of the text is worth more than further training. And a short trial of --max-loss must
    # have the shape of the run that it stands for.
    is_bound_by_time = not original.knows_text and budget.max_loss is None
    sizing = choose_size(
        bundle,
        budget.size,
        file_format,
        train if request.specialize else None,
        cost,
        learns_answers,
        budget.prefer == "speed",
        trainable_parameters(original, text_tokens, budget) if is_bound_by_time else None,
    )
    if sizing.cut and file_format == "gguf" and not request.specialize:
        sizing = _cut_or_fewer_bits(bundle, original, sizing, budget, train)
    elif sizing.room is not None and (seconds := seconds_to_search(original, SEARCH_TOKENS, budget)):
        sizing = _best_shape(request, sizing, train, seconds, original)
    # The run reads the text once for its tokens, and before that to trim the vocabulary and to add to it.
    spent = (
        time.monotonic()
        - began
        + tokenizing_seconds * (1 + (sizing.trim is not None) + (sizing.learn is not None))
    )
    time_budget = TimeBudget(original, sizing, budget, text_tokens, 60 * request.minutes - spent)
    own_text = time_budget.write_own_text() if writes_text else 0
    replayed = time_budget.write_replay_text() if budget.replay else 0
    stages = time_budget.stages(file_format, _choices(sizing, budget, file_format))
    estimate = time_budget.estimate(spent, own_text or replayed)
    values: dict[str, Any] = {
        "seed": request.seed,
        "device": request.device,
        "data": request.data.model_dump()
        | train.options.model_dump(include=set(FIELDS))
        | ({"layout": "chats"} if holds_chats else {})
        | ({"path": None, "hold_out": round(time_budget.scored_tokens / own_text, 3)} if own_text else {})
        | ({"replay_share": budget.replay} if replayed else {})
        | {"context": context, "tokenizer": {"kind": "model", "trim": sizing.trim, "learn": sizing.learn}},
        "stages": stages,
        "export": [file_format],
        "budget": budget.model_copy(update={"estimate": estimate}),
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


def _choices(sizing: Sizing, budget: BudgetConfig, file_format: FileFormat) -> list[str]:
    if budget.prefer == "quality":
        # A model that was trained anew loses next to nothing at four bits, so the slower formats would buy nothing.
        fast = fast_four_bits_and_up()
        is_fast = file_format == "gguf" and sizing.rebuilding > 0 and _least_in(fast, sizing) <= budget.size
        return fast if is_fast else CHOICES[file_format]
    if file_format == "onnx":
        log.warning(
            "Both of ONNX Runtime's formats run on one kernel, so here --prefer speed changes nothing"
        )
        return CHOICES[file_format]
    if (needed := _least_in(fast_choices(), sizing)) > budget.size:
        raise UnreachableSize(
            f"In llama.cpp's fastest formats this model takes {format_bytes(needed)} ({needed} bytes). "
            "Raise --size, or leave --prefer speed out."
        )
    return fast_choices()


def _least_in(formats: list[str], sizing: Sizing) -> int:
    return sizing.overhead + least_tensor_bytes(sizing.bundle.model, formats).total


def _cut_or_fewer_bits(
    bundle: Bundle, original: ModelProfile, cut: Sizing, budget: BudgetConfig, train: Split
) -> Sizing:
    whole = uncut(bundle, "gguf")
    if whole.least > budget.size:
        return cut
    if not can_try_a_cut(original, bundle.model, TRIAL_TOKENS, budget):
        log.info("There is no time or memory to try a cut, let alone train one, so the model keeps its shape")
        return whole
    return more_faithful(bundle, [whole, cut], budget.size, _sample_ids(train, bundle.tokenizer))


def _best_shape(
    request: Request, sizing: Sizing, train: Split, seconds: float, original: ModelProfile
) -> Sizing:
    """The trials have no learned tokens, whose rows mean little before training."""
    bundle = load_lazily(request.model)  # Again, since sizing may have zeroed the weights.
    read_whole(bundle.model)
    if train.options.layout == "chats":
        bundle = _ready_for_chats(bundle)
    bundle = trim_to(bundle, fitted_to_text(bundle.tokenizer, train, sizing.trim))
    bundle.model.to(original.device)
    return search_shape(
        sizing, bundle, _sample_ids(train, bundle.tokenizer), seconds, original.reads_fresh_starts
    )


def _ready_for_chats(bundle: Bundle) -> Bundle:
    tokenizer = with_chat_template(bundle.tokenizer)
    return replace(with_template_of(bundle, tokenizer), tokenizer=tokenizer)


def _sample_ids(train: Split, tokenizer: Tokenizer) -> list[int]:
    if train.options.layout == "chats":
        template = ChatTemplate(tokenizer)
        texts = [
            text
            for chat in itertools.islice(items_in(train), _SAMPLE_EXAMPLES)
            for text in template.texts(chat)
        ]
    else:
        texts = [piece.text for piece in train.first(_SAMPLE_CHARACTERS).pieces()]
    return list(itertools.chain.from_iterable(tokenizer.encode_batch(texts)))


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
