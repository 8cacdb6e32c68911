"""The job for a Hugging Face model with a head: its vocabulary, its shape, and how it is trained."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from parelm.compression.base import Phase
from parelm.compression.calibration.base import quantizing_bytes
from parelm.compression.pruning.structured import StructuredConfig
from parelm.compression.pruning.surgeon import block_parameters, least_parameters
from parelm.compression.quantization.gptq import GptqConfig
from parelm.compression.stack import phase_reached, sharing_weights
from parelm.core.errors import UserError
from parelm.data.labeled.matching import has_labels, label_names, matched
from parelm.data.labeled.scheme import comes_from_checkpoint, scheme_of
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import list_files
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.task_spec import head_for, layout_for, takes_plain_text
from parelm.data.tokenizers.trimming import can_trim
from parelm.formats.gguf import Q4_0, Q8_0
from parelm.models.blocks import blocks_of
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.surgery.backbone import Backbone
from parelm.models.surgery.vocabulary import trim_to
from parelm.models.task_model import Embedder, TaskModel
from parelm.models.weights import weights_of
from parelm.planner.file_size import CHOICES, FOUR_BITS, UnreachableSize, fast_choices, overhead_bytes
from parelm.planner.measure import Counts, DataFacts, measure_examples, typical_weight, with_held_out
from parelm.planner.schedule import Design, Job, Pruning, Training
from parelm.planner.students import Texts, student_job, teacher_cache_bytes
from parelm.recipes.budget import BudgetConfig
from parelm.recipes.request import FIELDS, FileFormat, Request
from parelm.recipes.schema import DataConfig
from parelm.runner.corpus import splits_of
from parelm.runner.vocabulary import fitted_to_text
from parelm.tasks.registry import task_named

log = logging.getLogger(__name__)

_EIGHT_BITS = Q8_0.byte_cost(1, 32) / 32
# Pruning goes this much further than it must, for the most sensitive matrices' sake.
_ROOM_FOR_EIGHT_BITS = 1.15
# Where the embedding leaves room for less than this share of the blocks, the width shrinks.
_NARROWING_BELOW = 0.05
# With so small a share of its blocks' weights, and so many tokens, a model is better trained on than repaired.
_RETRAINED_BELOW, _FEWEST_TO_RETRAIN = 0.25, 50_000
_WIDTH_SHARES = (0.33, 0.5, 0.66, 0.75)  # To remove.
# Of the texts. A student learns only what the rest cover.
_MOST_HELD_OUT = 0.1
# If more of the labels are unknown to the model, they are for another task.
_MOST_SLIPS = 0.1
_FEWEST_ROWS = 4
# A bound for short texts. On others the minutes end first.
_MOST_EPOCHS = 20


def takes_encoder(bundle: Bundle) -> bool:
    model = bundle.model
    return (
        isinstance(model, TaskModel)
        and takes_plain_text(model.task)
        and isinstance(model.body, HuggingFaceModel)
        and model.body.family is not None
    )


class Examples(NamedTuple):
    data: DataConfig  # With the fields and the labels settled.
    train: Split
    facts: DataFacts
    has_labels: bool


def read_examples(request: Request, bundle: Bundle) -> Examples:
    task, scheme = bundle.model.task, scheme_of(bundle.tokenizer)
    data = request.data.model_copy(update={"labeled_by": request.model, "hold_out": 0.05})
    fields = _as_trained(data, bundle).model_dump(include=set(FIELDS))
    data = data.model_copy(update=fields)
    splits = splits_of(data, task)
    wholes = dict.fromkeys(split.files for split in (splits["train"], *splits.values()))
    found = [
        matched(list(items_in(Split(files, splits["train"].options))), scheme, keep_unlabeled=True)
        for files in wholes
    ]
    for files, examples in zip(wholes, found, strict=True):
        if not (unknown := set(label_names(examples, task)) - set(scheme.labels)):
            continue
        if request.data.label_field is not None or not scheme.from_checkpoint:
            raise UserError(
                f"{files[0]} has the label '{min(unknown)}', which the model lacks. Give its own data, "
                "or adapt it first."
            )
        labeled = [example for example in examples if example.labels]
        # A few are slips, and the run takes their rows for unlabeled. More are the labels of another task.
        if sum(not unknown.isdisjoint(example.labels) for example in labeled) > _MOST_SLIPS * len(labeled):
            log.warning(
                "%s has the label '%s', which the model lacks, so only the texts are used",
                files[0],
                min(unknown),
            )
            data = data.model_copy(update={"ignore_labels": True})
            break
    examples = found[0]
    if len(examples) < 2 * _FEWEST_ROWS:
        raise UserError(
            f"{splits['train']} holds {len(examples)} text(s). Give at least some hundreds, one to a line or a row."
        )
    train = Split(splits["train"].files, data.for_task(task))
    facts = with_held_out(measure_examples(examples, bundle), splits)
    return Examples(data, train, facts, has_labels(examples) and not data.ignore_labels)


def _as_trained(data: DataConfig, bundle: Bundle) -> ReadOptions:
    options = data.for_task(bundle.model.task)
    return Split(tuple(list_files(data.path or "", options)), options).as_trained(bundle.tokenizer).options


@dataclass(frozen=True)
class EncoderShape:
    keep: float  # The share of the blocks' matrices.
    size: int  # The most that its file takes.
    formats: dict[str, Any]  # The keys of `gptq` that choose them.
    fixed: int  # The bytes of all but the blocks' matrices.
    trims: bool = False
    width: float = 0.0  # The share of the width that goes.
    left_by_narrowing: float = 1.0  # Of the blocks' matrices.


class _TooSmall(Exception):
    def __init__(self, least: int) -> None:
        self.least = least


def encoder_job(
    source: str, original: Bundle, examples: Examples, budget: BudgetConfig, file_format: FileFormat
) -> Design:
    model, facts, counts = original.model, examples.facts, Counts.of(original.model)
    shape = choose_shape(original, budget, examples.train, file_format)

    def data(scored_tokens: int) -> dict[str, Any]:
        keys = examples.data.model_dump() | {"context": original.context}
        keys["tokenizer"] = {"kind": "model", "trim": "used" if shape.trims else None}
        # For a model that we trained, the usual share is the one that its own training held out.
        if not examples.has_labels or comes_from_checkpoint(original.tokenizer):
            # A query needs other passages to be told from, also where there is time to score only a few.
            least = _MOST_HELD_OUT / 2 if layout_for(model.task).retrieves else 0.0
            keys["hold_out"] = min(_MOST_HELD_OUT, max(least, float(f"{scored_tokens / facts.tokens:.2g}")))
        return keys

    is_deep = shape.keep < _RETRAINED_BELOW and not shape.width and budget.prefer == "quality"
    is_deep &= Backbone(model).body.task != "causal"  # A student's head is an encoder's.
    if is_deep and facts.tokens >= _FEWEST_TO_RETRAIN and head_for(model.task).outputs == "softmax":
        texts = Texts(examples.train if budget.specialize else None, facts, examples.has_labels)
        with suppress(UnreachableSize):  # Pruning heads too goes lower.
            return student_job(source, original, texts, budget.size, data, tuning=None)
    student = counts.with_blocks_of(round(shape.keep * counts.in_blocks))
    quantizing = {
        "objective": task_named(model.task).objective,
        "methods": [{"kind": "gptq", **shape.formats}],
    }
    job, reason = (
        Job(source, counts, student, facts, facts.row_tokens, quantizing),
        "It fits by quantization alone.",
    )
    held = quantizing_bytes(model)
    if shape.keep < 1:
        cache = teacher_cache_bytes()
        training = _distillation(source, original, shape, examples, cache)
        job = replace(job, pruning=_pruning(shape), training=training)
        held += 0 if shape.width else min(cache, 2 * facts.tokens * len(blocks_of(model)) * model.width)
        teachers = "the original and the labels" if examples.has_labels else "the original alone"
        reason = f"It is pruned to the {shape.keep:.0%} of its blocks' weights that fit, and learns from {teachers}."

    return Design(job, shape.size, reason, data, held)


def _pruning(shape: EncoderShape) -> tuple[Pruning, ...]:
    # An embedding that has lost channels must learn too.
    first = Pruning({"kind": "freeze"}, passes=0, share=0)
    if shape.width:
        first = Pruning({"kind": "structured", "width": shape.width}, passes=14, share=0.17)
    if shape.keep >= shape.left_by_narrowing:
        return (first,)
    surgeon = {"kind": "surgeon", "keep": shape.keep / shape.left_by_narrowing}
    return first, Pruning(surgeon, passes=6.5, share=0.17 if shape.width else 0.24)


def _distillation(
    source: str, original: Bundle, shape: EncoderShape, examples: Examples, cache: int
) -> Training:
    objective = {
        "kind": "distill_encoder",
        "teacher": source,
        "weight": 0.8 if examples.has_labels else 1.0,
        # Hidden states teach at every token, so their gradient is far steadier than a label's.
        "hidden_weight": 0.0 if shape.width else 15.0,
        "cache": cache,
    }
    # The learning rate is relative to the typical weight. A higher one undoes what pruning has refitted.
    lr = (4e-4 + 6e-4 * (1 - shape.keep)) * typical_weight(original.model)
    return Training(
        {
            "objective": objective,
            "optimizer": {"kind": "adamw", "lr": float(f"{lr:.2g}"), "weight_decay": 0.0},
        },
        _MOST_EPOCHS,
        step_tokens=384,
        fewest_rows=_FEWEST_ROWS,
        teacher_parameters=Counts.of(original.model).working,
        # A few hundred verdicts are too noisy to choose among steps, so they only show the way.
        validation={"every": "60%", "keep_best": False, "at_start": False},
    )


def choose_shape(bundle: Bundle, budget: BudgetConfig, train: Split, file_format: FileFormat) -> EncoderShape:
    """Quantization alone if that is enough; then trimming, if allowed; then pruning."""
    if budget.specialize and not can_trim(bundle.tokenizer):
        raise UserError(
            "This model's tokenizer cannot lose tokens, so --specialize can do nothing. Leave it out."
        )
    whole, pruned = (_gguf_shape, _gguf_shape) if file_format == "gguf" else (_shape_for, _widest_shape)
    if budget.specialize:
        with suppress(_TooSmall):
            if (shape := whole(bundle, budget)).keep == 1:
                return shape
        copied = replace(bundle, model=sharing_weights(bundle.model))
        bundle = trim_to(copied, fitted_to_text(bundle.tokenizer, train, "used"))
    try:
        return replace(pruned(bundle, budget), trims=budget.specialize)
    except _TooSmall as error:
        hint = " --specialize can go lower, by dropping the tokens that the texts do not use."
        if phase_reached(bundle.model) > Phase.RESTRUCTURE:
            hint = (
                " A pruned or quantized model cannot be pruned again, so to go lower start from its original."
            )
        elif budget.specialize or not can_trim(bundle.tokenizer):
            hint = ""
        if file_format == "gguf" and _can_prune(bundle.model):
            hint += " --format onnx may go lower, by pruning."
        raise UnreachableSize.naming(file_format, budget.size, error.least, hint) from None


def _gguf_shape(bundle: Bundle, budget: BudgetConfig) -> EncoderShape:
    """It is only quantized, since llama.cpp cannot run blocks that pruning has given unlike shapes."""
    overhead = overhead_bytes(bundle, "gguf")
    choices = fast_choices() if budget.prefer == "speed" else CHOICES["gguf"]
    costs = [options.values() for options in GptqConfig(choices=choices).candidates(bundle.model).values()]
    if (least := overhead + sum(map(min, costs))) > budget.size:
        raise _TooSmall(least)
    size = min(budget.size, overhead + sum(map(max, costs)))
    return EncoderShape(1.0, size, {"size": budget.size - overhead, "choices": choices}, overhead)


def _widest_shape(bundle: Bundle, budget: BudgetConfig) -> EncoderShape:
    """The full width, unless the embedding would fill the file. Then the widest that leaves the blocks half of it."""
    shape, least, model = None, 0, bundle.model
    try:
        shape = _shape_for(bundle, budget)
    except _TooSmall as error:
        least = error.least
    # The room goes to more weights in the blocks, so the narrower model is the slower.
    is_cramped = shape is None or (shape.keep < _NARROWING_BELOW and budget.prefer == "quality")
    # A small ELECTRA's embedding has a width of its own, so a narrower stream would gain nothing there.
    follows_width = model.input_table().weight.shape[1] == Backbone(model).body.width
    if is_cramped and follows_width and not isinstance(model, Embedder) and _can_prune(model):
        for width in _WIDTH_SHARES:
            if shape is not None and (
                2 * shape.fixed <= budget.size or shape.keep >= shape.left_by_narrowing
            ):
                break
            try:
                narrow = replace(bundle, model=sharing_weights(model))
                StructuredConfig(width=width).rehearse(narrow.model)
                share = block_parameters(Backbone(narrow.model)) / block_parameters(Backbone(model))
                found = _shape_for(narrow, budget)
                shape = replace(found, keep=share * found.keep, width=width, left_by_narrowing=share)
            except _TooSmall as error:
                least = error.least
            except UserError:  # The family cannot have that width.
                continue
    if shape is None:
        raise _TooSmall(least)
    return shape


def _shape_for(bundle: Bundle, budget: BudgetConfig) -> EncoderShape:
    """Both formats run on one kernel, so speed comes from spending the room on fewer weights of eight bits."""
    model, overhead = bundle.model, overhead_bytes(bundle, "onnx")
    backbone, weights = Backbone(model), weights_of(model)
    in_blocks = {parameter for block in backbone.blocks for parameter in block.parameters()}
    quantized = [weights[name] for name in GptqConfig(choices=[Q4_0.name]).candidates(model)]
    whole = sum(weight.parameter.numel() for weight in quantized if weight.parameter in in_blocks)
    # Every text goes through the small layers after the blocks, which calibration sees few tokens of.
    outside = {
        weight.name: Q4_0 if weight.is_embedding else Q8_0
        for weight in quantized
        if weight.parameter not in in_blocks
    }
    fixed = overhead + sum(form.byte_cost(*weights[name].matrix.shape) for name, form in outside.items())
    room, can_prune = budget.size - fixed, _can_prune(model) and whole == block_parameters(backbone)
    least = least_parameters(backbone) if can_prune else whole
    if room < least * FOUR_BITS:
        raise _TooSmall(fixed + math.ceil(least * FOUR_BITS))
    if budget.prefer == "speed":
        kept = room / _EIGHT_BITS
    else:
        kept = whole if room >= whole * FOUR_BITS else room / FOUR_BITS / _ROOM_FOR_EIGHT_BITS
    if budget.prefer == "speed" and kept < whole and not can_prune:
        log.warning("This model cannot be pruned, so --prefer speed changes nothing")
    formats = {
        "size": budget.size - overhead,
        "choices": [Q4_0.name, Q8_0.name],
        "per_tensor": {name: form.name for name, form in outside.items()},
    }
    keep = min(1.0, max(kept, least + 0.5) / whole)
    if keep * whole * _EIGHT_BITS <= room + 1 and can_prune:  # Then there is no sensitivity to estimate.
        formats = {"bits": 8, "per_tensor": formats["per_tensor"]}
    return EncoderShape(keep, min(budget.size, fixed + math.ceil(keep * whole * _EIGHT_BITS)), formats, fixed)


def _can_prune(model: torch.nn.Module) -> bool:
    try:
        Backbone.for_pruning(model)
    except UserError:
        return False
    return phase_reached(model) <= Phase.RESTRUCTURE
