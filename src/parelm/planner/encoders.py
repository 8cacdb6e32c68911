"""`shrink` for a Hugging Face encoder with a head: from a size, some minutes and any texts to a recipe."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from parelm.compression.calibration.base import widest_input
from parelm.compression.quantization.targets import require_half_range
from parelm.core.config import parse
from parelm.core.devices import memory_bytes
from parelm.core.errors import UserError
from parelm.core.units import format_bytes
from parelm.data.batch import reads_rows, retrieves
from parelm.data.collate import evenly
from parelm.data.labeled.annotation import comes_from_checkpoint, scheme_of
from parelm.data.labeled.encoding import AnnotationEncoder
from parelm.data.labeled.matching import has_labels, label_names, matched
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import list_files
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.exporters.registry import check_export
from parelm.models.blocks import blocks_of
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.task_model import TaskModel
from parelm.models.weights import count_parameters, weights_of
from parelm.planner.encoder_sizing import EncoderShape, choose_shape
from parelm.planner.model_profile import ModelProfile
from parelm.planner.request import Request
from parelm.planner.stages import PROGRAM_BYTES
from parelm.recipes.budget import Estimate
from parelm.recipes.schema import DataConfig, Recipe
from parelm.runner.corpus import splits_of
from parelm.tasks.registry import task_named

log = logging.getLogger(__name__)

Stage = dict[str, Any]

_SAMPLE_EXAMPLES = 2000
_MOST_HELD_OUT = 0.1
_PLANNED_SHARE = 0.93  # Of the time. The rest covers errors in the estimates.
# The shares of the time for the steps beside training, and their passes through the model for each token.
_SCORING_SHARE, _CUTTING_SHARE, _ROUNDING_SHARE = 0.08, 0.24, 0.06
_CUTTING_PASSES, _ROUNDING_PASSES, _TRAINING_PASSES = 6.5, 6.0, 3.8
_SHARE_OF_EACH_CUT, _NARROWING_PASSES = 0.17, 14.0  # Where the width is cut first.
_RANKING_PASSES = 2.5  # For each input of the widest layer, whatever the tokens.
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 32_768  # To calibrate on, and to score.
# The second for each parameter, which is loaded and traced.
_SECONDS_OF_ANY_RUN, _FILE_SECONDS = (10.0, 0.6e-6)
_FEWEST_SCORED = 30  # Examples.
_TIMED_TOKENS = 1500  # By the report.
_STEP_TOKENS, _FEWEST_ROWS, _FEWEST_STEPS, _MOST_STEPS = 384, 4, 10, 4000
_MOST_EPOCHS = 20
_SHARE_OF_EPOCHS_UNCUT = 0.25  # Calibrated quantization leaves little to recover.
_TEACHER_WEIGHT = 0.8  # Beside labels.
_HIDDEN_WEIGHT = 15.0  # Hidden states teach at every token, so their gradient is far steadier than a label's.
_BYTES_FOR_A_PARAMETER = 20  # The original, the student and its optimizer, or the report's models.
_CACHE_SHARE = 0.2  # Of the memory.
# AdamW's learning rate, relative to the typical weight. More undoes what the cut has fitted.
_REBUILDING_LR, _TUNING_LR = 1e-3, 4e-4


def takes_encoder(bundle: Bundle) -> bool:
    model = bundle.model
    return (
        isinstance(model, TaskModel)
        and (reads_rows(model.task) or model.task == "tags")
        and isinstance(model.body, HuggingFaceModel)
        and model.body.family is not None
    )


@dataclass(frozen=True)
class _Texts:
    data: DataConfig  # With the fields and the labels settled.
    train: Split
    tokens: int
    row_tokens: int  # Of a typical example.
    has_labels: bool
    scored_splits: int


def plan_encoder(request: Request, bundle: Bundle, device: torch.device, began: float) -> Recipe:
    check_export(bundle, request.format or "onnx")
    for weight in weights_of(bundle.model).values():  # Now, for sizing zeroes them.
        if weight.is_compressible:
            require_half_range(weight)
    budget, texts = request.budget(), _read_texts(request, bundle)
    original = ModelProfile.measured(request.model, bundle.model, texts.row_tokens, device)
    shape = choose_shape(bundle, budget, texts.train)
    schedule = _Schedule(original, bundle, shape, texts, 60 * request.minutes - (time.monotonic() - began))
    stages = schedule.stages()
    estimate = Estimate(
        size=shape.size,
        minutes=round(request.minutes - schedule.unused_seconds / 60, 1),
        memory=PROGRAM_BYTES
        + _BYTES_FOR_A_PARAMETER * count_parameters(bundle.model)
        + schedule.cached_bytes,
    )
    # A query needs other passages to be told from, also where there is time to score only a few.
    least_held_out = _MOST_HELD_OUT / 2 if retrieves(bundle.model.task) else 0.0
    data = {
        "context": bundle.context,
        "hold_out": min(
            _MOST_HELD_OUT, max(least_held_out, float(f"{schedule.scored_tokens / texts.tokens:.2g}"))
        ),
        "tokenizer": {"kind": "model", "trim": "used" if shape.trims else None},
    }
    if texts.has_labels and not comes_from_checkpoint(bundle.tokenizer):
        del data["hold_out"]  # The usual share is the one that its own training held out.
    values: dict[str, Any] = {
        "seed": request.seed,
        "device": request.device,
        "data": texts.data.model_dump() | data,
        "stages": stages,
        "export": ["onnx"],
        "budget": budget.model_copy(update={"estimate": estimate}),
        "report": {"max_tokens": schedule.scored_tokens},
    }
    log.info(
        "Plan for %s: %s; %.0f%% of the blocks' weights stay; it learns from %s",
        format_bytes(budget.size),
        ", then ".join(stage["name"] for stage in values["stages"]),
        100 * shape.keep,
        "the original and the labels" if texts.has_labels else "the original alone",
    )
    return parse(Recipe, values, "plan")


def _read_texts(request: Request, bundle: Bundle) -> _Texts:
    task, scheme = bundle.model.task, scheme_of(bundle.tokenizer)
    data = request.data.model_copy(update={"labeled_by": request.model, "hold_out": 0.05})
    fields = _as_trained(data, bundle).model_dump(include={"text_field", "label_field", "pair_field"})
    data = data.model_copy(update=fields)
    splits = splits_of(data, task)
    wholes = dict.fromkeys(split.files for split in (splits["train"], *splits.values()))
    found = [matched(list(items_in(Split(files, splits["train"].options))), scheme) for files in wholes]
    for files, examples in zip(wholes, found, strict=True):
        if unknown := sorted(set(label_names(examples, task)) - set(scheme.labels)):
            if request.data.label_field is not None or not scheme.from_checkpoint:
                raise UserError(
                    f"{files[0]} has the label '{unknown[0]}', which the model lacks. Give its own data, "
                    "or adapt it first."
                )
            log.warning(
                "%s has the label '%s', which the model lacks, so only the texts are used",
                files[0],
                unknown[0],
            )
            data = data.model_copy(update={"ignore_labels": True})
            break
    examples = found[0]
    if len(examples) < 2 * _FEWEST_ROWS:
        raise UserError(
            f"{splits['train']} holds {len(examples)} text(s). Give at least some hundreds, one to a line or a row."
        )
    sample = [examples[index]._replace(labels=()) for index in evenly(range(len(examples)), _SAMPLE_EXAMPLES)]
    rows = AnnotationEncoder(bundle.tokenizer, bundle.context).examples(sample)
    length = sum(len(row.columns["x"]) + len(row.columns.get("y", ())) for row in rows) / len(rows)
    return _Texts(
        data,
        Split(splits["train"].files, data.for_task(task)),
        tokens=int(length * len(examples)),
        row_tokens=math.ceil(length),
        has_labels=has_labels(examples) and not data.ignore_labels,
        scored_splits=len(splits) - 1,
    )


def _as_trained(data: DataConfig, bundle: Bundle) -> ReadOptions:
    options = data.for_task(bundle.model.task)
    return Split(tuple(list_files(data.path or "", options)), options).as_trained(bundle.tokenizer).options


class _Schedule:
    """Each step takes its share of the seconds, and distillation takes what remains."""

    def __init__(
        self, original: ModelProfile, bundle: Bundle, shape: EncoderShape, texts: _Texts, seconds: float
    ) -> None:
        self._original, self._shape, self._texts = original, shape, texts
        self._seconds = self._left = _PLANNED_SHARE * seconds
        self._model, self.cached_bytes = bundle.model, 0
        self._pass = original.throughput.seconds(original.parameters, 1)  # Of a token through the original.
        self._left -= _SECONDS_OF_ANY_RUN + _FILE_SECONDS * count_parameters(bundle.model)
        self._left -= _TIMED_TOKENS * self._pass * (1 + 3 * shape.keep)
        # The original labels and is scored, and so are two stages and the file. Validation adds three passes.
        passes = texts.scored_splits * (2 + 2.5 * shape.keep) + 3 * shape.keep
        self.scored_tokens = self._tokens(_SCORING_SHARE, passes, _FEWEST_SCORED * texts.row_tokens)

    @property
    def unused_seconds(self) -> float:
        return self._left + self._seconds * (1 / _PLANNED_SHARE - 1)

    def _tokens(self, share: float, passes: float, fewest: int = 0) -> int:
        """Those that a share of the time pays for."""
        affordable = int(share * self._seconds / (passes * self._pass))
        tokens = max(_FEWEST_TOKENS, fewest, min(_MOST_TOKENS, self._texts.tokens, affordable) // 256 * 256)
        self._left -= min(tokens, self._texts.tokens) * passes * self._pass
        return tokens

    def stages(self) -> list[Stage]:
        keep, source = self._shape.keep, self._original.source
        self._left -= keep * self._original.cpu_throughput.quantizing(
            self._model, count_parameters(self._model)
        )
        tokens = self._tokens(_ROUNDING_SHARE if keep < 1 else 0.25, keep * _ROUNDING_PASSES)
        gptq = {"kind": "gptq", **self._shape.formats, "tokens": tokens}
        rounding: Stage = {
            "name": "round",
            "objective": task_named(self._model.task).objective,
            "methods": [gptq],
            "steps": 0,
            "batch_size": 1,
        }
        if keep == 1:
            recovery = self._distillation(_TUNING_LR) if "size" in gptq else {"steps": 0}
            later = (
                [] if recovery.get("steps") == 0 else [{"name": "recover", "methods": ["freeze"], **recovery}]
            )
            return [rounding | {"model": source}, *later]
        cuts = self._cuts()
        training = self._distillation(_TUNING_LR + (_REBUILDING_LR - _TUNING_LR) * (1 - keep))
        if training.get("steps") == 0:
            log.warning("No time is left to train in 'cut', so the model will be poorer. Raise --minutes")
        return [{"name": "cut", "model": source, "methods": cuts, **training}, rounding]

    def _cuts(self) -> list[Stage]:
        shape = self._shape
        # An embedding that has lost channels must learn too.
        cuts: list[Stage] = [] if shape.width_cut else [{"kind": "freeze"}]
        share = _SHARE_OF_EACH_CUT if shape.width_cut else _CUTTING_SHARE
        if shape.width_cut:
            tokens = self._tokens(share, _NARROWING_PASSES)
            cuts.append({"kind": "structured", "width": shape.width_cut, "tokens": tokens})
        if shape.keep < shape.left_by_width_cut:
            one_pass = self._original.cpu_throughput.seconds(self._original.parameters, 1)
            self._left -= widest_input(self._model) * _RANKING_PASSES * one_pass
            tokens = self._tokens(share, _CUTTING_PASSES)
            cuts.append({"kind": "surgeon", "keep": shape.keep / shape.left_by_width_cut, "tokens": tokens})
        return cuts

    def _distillation(self, lr: float) -> Stage:
        """For all the time that is left, unless the texts are used up sooner."""
        texts, original = self._texts, self._original
        if self._left < -(1 - _PLANNED_SHARE) * self._seconds:
            log.warning(
                "Even the shortest plan takes about %.1f minutes more than were given", -self._left / 60
            )
        affordable = self._left / self._pass / (1 + _TRAINING_PASSES * self._shape.keep)
        useful = int(_MOST_EPOCHS * texts.tokens * (1 if self._shape.keep < 1 else _SHARE_OF_EPOCHS_UNCUT))
        rows = max(
            _FEWEST_ROWS, round(max(_STEP_TOKENS, min(affordable, useful) / _MOST_STEPS) / texts.row_tokens)
        )
        rows = max(1, min(rows, texts.tokens // texts.row_tokens // 2))
        if affordable < _FEWEST_STEPS * rows * texts.row_tokens:
            return {"steps": 0, "batch_size": 1}
        # Steps make the run repeatable, where they are sure to fit the time.
        length: Stage = {"minutes": max(0.01, round(self._left / 60 * min(1.0, useful / affordable), 2))}
        if useful < affordable / 2:
            length = {"steps": max(_FEWEST_STEPS, useful // (rows * texts.row_tokens))}
        self._left *= 1 - min(1.0, useful / affordable)
        cache = (
            int(_CACHE_SHARE * memory_bytes(torch.device("cpu"))) if affordable > texts.tokens / 2 else None
        )
        compares_states = not self._shape.width_cut
        self.cached_bytes = compares_states * min(
            cache or 0, 2 * texts.tokens * len(blocks_of(self._model)) * self._model.width
        )
        objective = {
            "kind": "distill_encoder",
            "teacher": original.source,
            "weight": _TEACHER_WEIGHT if texts.has_labels else 1.0,
            "hidden_weight": _HIDDEN_WEIGHT * compares_states,
            "cache": cache,
        }
        # A few hundred verdicts are too noisy to choose among steps, so they only show the way.
        validation = {"every": "60%", "max_tokens": self.scored_tokens, "keep_best": False}
        return {
            "objective": objective,
            **length,
            "batch_size": rows,
            "optimizer": {
                "kind": "adamw",
                "lr": float(f"{lr * original.typical_weight:.2g}"),
                "weight_decay": 0.0,
            },
            "validation": validation,
        }
