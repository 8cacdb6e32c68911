"""`distill` from top to bottom: read the answers, choose the student, plan, run, resume."""

import logging
import re
import time
from pathlib import Path
from typing import Any

from parelm.core.config import parse
from parelm.core.devices import choose_device
from parelm.core.errors import UserError
from parelm.data.collate import evenly
from parelm.data.readers.fields import plain
from parelm.data.readers.records import remembering_records
from parelm.data.sources.finding import require_data
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.task_spec import head_for
from parelm.exporters.registry import check_export
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_task, load_tokenizer
from parelm.models.task_model import with_head
from parelm.planner.answers import Student, choose_student, tagged_file
from parelm.planner.encoders import takes_encoder
from parelm.planner.measure import measure_examples, with_held_out
from parelm.planner.recipe import STUDENT_EXAMPLES, planned_recipe
from parelm.planner.schedule import TRAINING_MINUTES
from parelm.planner.shrink import Plan, Remedy, plan_of, plan_only, shrink_model
from parelm.planner.students import Texts, Tuning, student_job
from parelm.recipes.request import Request, change_of
from parelm.recipes.schema import DataConfig, Recipe
from parelm.runner.command import Originals
from parelm.runner.corpus import Sources, load_outside_model, splits_of
from parelm.runner.run import Run
from parelm.runner.run_folder import RunFolder
from parelm.runner.run_record import TEACHER_FOLDER
from parelm.teacher.labeling import Labeling, teacher_of
from parelm.teacher.material import read_material
from parelm.teacher.provenance import labeler_of

log = logging.getLogger(__name__)

ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
GENERATIVE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The share of a text's words that an English vocabulary holds whole, if it is English.
_LEAST_WHOLE_WORDS = 0.7
_SAMPLE_TEXTS = 2000
# The validation data calibrates the probabilities. With no size it also chooses the student, and so must be larger.
_HELD_OUT, _HELD_OUT_TO_CHOOSE = 0.05, 0.1
_MOST_HELD_OUT = 2000  # Examples.


@remembering_records()
def plan_distillation(request: Request, out: Path) -> Plan:
    if request.teaching is not None:
        labeling = _labeling(request, RunFolder(out))
        if not labeling.has_finished():
            minutes = request.minutes or TRAINING_MINUTES
            return Plan({}, _size_of(request) or 0, minutes, 0, labeling.estimate())
        request = _with_answers(request, labeling)
    request, student = _with_student(request)
    return plan_only(request) if student.task == "causal" else plan_of(_recipe(request, student))


@remembering_records()
def distill_model(request: Request, out: Path) -> Run:
    """`request.model` is empty where the default for the job is wanted."""
    (folder := RunFolder(out)).check_usable()
    if request.teaching is None:
        return _train_student(request, folder, _remedy)
    labeling = _labeling(request, folder)
    if folder.begun and not labeling.has_finished():
        raise UserError(f"{out} holds a run that had no teacher. Give a new --out.")
    with folder.claimed():
        labeling.run()
    try:
        return _train_student(
            _with_answers(request, labeling), folder, lambda *given: f"{_remedy(*given)} {labeling.reuse}"
        )
    except UserError as error:
        if not folder.begun:
            raise
        # Its remedy is a new --out, where the teacher would be paid again.
        raise UserError(f"{error} {labeling.reuse}") from None


def _labeling(request: Request, folder: RunFolder) -> Labeling:
    """What else is wrong with the request is refused here, before any answer is paid for."""
    assert request.teaching is not None
    teacher, data = teacher_of(request.teaching, request.device), request.data
    _size_of(request)
    choose_device(request.device)
    if request.model and not folder.begun:
        load_task(request.model)
    paths = data.model_dump(include={"path", "valid", "test", "unlabeled"}, exclude_none=True)
    for path in paths.values():
        require_data(path)
    if data.path is not None and (tagged := tagged_file(data.path, data)) is not None:
        raise UserError(
            f"{tagged} has a tag for each word, which a teacher cannot give. Leave out --teacher."
        )
    material = read_material(request.teaching, paths, data.for_task("classes"))
    return Labeling(folder.path / TEACHER_FOLDER, material, teacher, request.seed)


def _with_answers(request: Request, labeling: Labeling) -> Request:
    kept = request.data.model_dump(include={"chat_template", "chat_template_kwargs", "tools"})
    return request.model_copy(update={"data": parse(DataConfig, labeling.paths | kept, "data")})


def _size_of(request: Request) -> int | None:
    """A size that cannot be read is refused before anything is loaded. A share needs the model."""
    return None if isinstance(request.size, str) and request.size.strip().endswith("%") else request.amount()


def _train_student(request: Request, folder: RunFolder, remedy: Remedy) -> Run:
    began, out = time.monotonic(), folder.path
    if (stored := folder.stored_recipe()) is not None:
        is_generative = stored.data.layout == "chats"
        if stored.stages[0].head is None and not is_generative:
            raise UserError(f"{out} holds a run that was not made by distill. Give a new --out.")
        typed = {"--text-field": (stored.data.source_field, request.data.text_field)}
        typed["--label-field"] = stored.data.target_field, request.data.label_field
        for flag, (old, new) in typed.items():
            if is_generative and new is not None and plain(new) != plain(old or ""):
                raise UserError(f"{out} holds another run: {change_of(flag, old, new)}. Give a new --out.")
        data = _as_chats(request.data) if is_generative else request.data
        request = request.model_copy(update={"model": request.model or stored.stages[0].model, "data": data})
        return shrink_model(request, out, advise=remedy)
    request, student = _with_student(request)
    if student.task == "causal":
        return shrink_model(request, out, advise=remedy, began=began)
    return shrink_model(request, out, lambda *_: _recipe(request, student), remedy, began)


def _remedy(request: Request, originals: Originals, report: dict[str, Any]) -> str:
    more = (
        "more examples" if report["stages"][-1]["task"] == "causal" else "more examples or --unlabeled inputs"
    )
    return f"Give a larger --size, more --minutes, or {more}, with a new --out."


def _as_chats(data: DataConfig) -> DataConfig:
    """A table's two fields are then its source and its target."""
    return data.model_copy(update=dict.fromkeys(("text_field", "label_field")))


def _with_student(request: Request) -> tuple[Request, Student]:
    """The request with its model, and with the keys by which that reads the data."""
    data = request.data
    for path in filter(None, (data.path, data.valid, data.test, data.unlabeled)):
        require_data(path)
    _size_of(request)
    is_causal = bool(request.model) and load_task(request.model) == "causal"
    assert data.path is not None
    student = choose_student(data.path, data, generative=request.format == "gguf" or is_causal)
    log.info("%s", student.reason)
    data = data.model_copy(update=student.fields)
    if student.task != "causal":
        if data.chat_template or data.chat_template_kwargs:
            raise UserError(
                f"{student.reason} It has no chat template. Leave that out, or give --format gguf."
            )
        if request.mixture is not None:
            raise UserError(
                f"{request.mixture} is the size of a GGUF file. Give --size in bytes, such as 2MB."
            )
        model = request.model or _default_encoder(splits_of(data, student.task)["train"])
        return request.model_copy(update={"model": model, "data": data}), student
    if request.model and not is_causal:
        raise UserError(f"{student.reason} {request.model} cannot generate. Give a causal --model, or none.")
    if data.unlabeled is not None:
        raise UserError(
            f"{student.reason} It cannot learn from inputs with no answers. Give a --teacher to answer "
            "them, or leave out --unlabeled."
        )
    return request.model_copy(
        update={"model": request.model or GENERATIVE_MODEL, "data": _as_chats(data)}
    ), student


def _default_encoder(train: Split) -> str:
    texts = list(train.texts())
    words = [word for at in evenly(range(len(texts)), _SAMPLE_TEXTS) for word in _words_of(texts[at])]
    tokenizer = load_tokenizer(ENGLISH_ENCODER)
    pieces = tokenizer.encode_batch(words)
    whole = sum(word.isascii() and len(ids) == 1 for word, ids in zip(words, pieces, strict=True))
    if whole >= _LEAST_WHOLE_WORDS * len(words):
        return ENGLISH_ENCODER
    log.info(
        "Only %.0f%% of the words are English, so the encoder is a multilingual one", 100 * whole / len(words)
    )
    return MULTILINGUAL_ENCODER


def _words_of(text: str) -> list[str]:
    """Without links, names of users and such. Any vocabulary holds the shortest words."""
    found = (word.strip(".,;:!?\"'()") for word in text.split()[:200])
    return [word for word in found if re.fullmatch(r"[^\W\d_]{3,}", word) or not word.isascii()]


def _recipe(request: Request, student: Student) -> Recipe:
    size, task = request.amount(), student.task
    head: dict[str, Any] = {"kind": head_for(task).model_fields["kind"].default, "dropout": 0.0}
    head |= {"every_token": True} if task == "tags" else {}
    count = sum(1 for _ in splits_of(request.data, task)["train"].whole().records())
    share = min(_HELD_OUT if size else _HELD_OUT_TO_CHOOSE, float(f"{_MOST_HELD_OUT / count:.2g}"))
    data = request.data.model_dump(exclude={"tokenizer"}) | {"hold_out": share, "context": "auto"}
    sources, original = _starting_point(request, data, head)
    data["context"], train = original.context, sources.splits["train"]
    labeled, everything = (
        measure_examples(list(items_in(split)), original) for split in (train, sources.learned_texts)
    )
    doubts_labels = task == "classes" and labeler_of(request.data.path, request.data) is not None
    texts = Texts(
        sources.learned_texts,
        with_held_out(everything, sources.splits, STUDENT_EXAMPLES),
        has_labels=not doubts_labels,
        has_unlabeled="unlabeled" in sources.splits,
    )
    design = student_job(
        request.model, original, texts, size, lambda _: data, Tuning(head, labeled, doubts_labels)
    )
    design = design._replace(reason=f"{student.reason} {design.reason}")
    return planned_recipe(request, design, request.budget(size or design.size), "onnx")


def _starting_point(request: Request, data: dict[str, Any], head: dict[str, Any]) -> tuple[Sources, Bundle]:
    """The encoder with its new head, made as the run will make it."""
    stage = {"model": request.model, "head": head, "steps": 0}
    recipe, originals = parse(Recipe, {"data": data, "stages": [stage]}, "plan"), Originals()
    tokenizer = (sources := Sources(recipe)).tokenizer(originals)
    body = load_outside_model(recipe, request.model, tokenizer, originals, frozen=False, lazily=False)
    original = Bundle(with_head(body.model, recipe.stages[0].head, tokenizer), tokenizer, recipe.data.context)
    if not takes_encoder(original):
        raise UserError(
            f"{request.model} is no encoder of a known family, such as BERT, RoBERTa or ModernBERT. "
            "Give one of those as --model, or none."
        )
    check_export(original, "onnx")
    return sources, original
