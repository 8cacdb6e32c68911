"""The job for a small student: an encoder's first blocks, distilled from the whole after any tuning."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from parelm.compression.calibration.base import quantizing_bytes
from parelm.compression.pruning.surgeon import block_parameters
from parelm.compression.stack import sharing_weights
from parelm.core.devices import memory_bytes
from parelm.data.labeled.scheme import scheme_of
from parelm.data.sources.splits import Split
from parelm.data.task_spec import spec_of
from parelm.data.tokenizers.trimming import can_trim, needed_tokens, token_counts
from parelm.formats.gguf import Q4_0, Q8_0
from parelm.models.base import LanguageModel
from parelm.models.io.folder import Bundle
from parelm.models.surgery.backbone import Backbone
from parelm.models.surgery.vocabulary import trim_to
from parelm.models.weights import count_parameters, weights_of
from parelm.planner.file_size import FOUR_BITS, UnreachableSize, least_tensor_bytes, overhead_bytes
from parelm.planner.measure import Counts, DataFacts, typical_weight
from parelm.planner.schedule import MEANS, TUNE, Design, Distilling, Job, Pruning, Stage, Student, Training
from parelm.runner.vocabulary import Trim, fitted_to_text

WITHIN = 0.01  # Of the tuned model's score. With no size, the smallest student that comes so near is shipped.
_CHANNELS = Q4_0.block
_MOST_VOCABULARY_SHARE = 0.5  # Of the file.
# Tokens that the texts lack get this share of the file, times the share of a new text's tokens that they will lack.
_SPARE_SHARE = 5.0
_USUAL_SIZE = 4_000_000  # Stands in for the file's there, if none is given.
_ROOM_FOR_BLOCKS = 1.25  # Times their matrices at 4 bits, for all else but the vocabulary.
_ROWS = 32  # In a batch.
_CACHE_SHARE = 0.2  # Of the memory.
_MEANS_WEIGHT = 0.4  # Under a half, so that a teacher that is consistent always prevails.
# By task: the learning rate over the typical weight, that of the head, the rows in a batch, and the objective's keys.
_TUNING: dict[str, tuple[float, float, int, Stage]] = {
    "classes": (2e-3, 5e-3, _ROWS, {"dropout": False, "word_dropout": 0.1}),
    # A tagger must find names that it has not seen, so it must not learn its examples' by heart.
    "tags": (4e-3, 2e-3, _ROWS // 2, {"word_dropout": 0.1}),
    "calls": (5e-3, 5e-3, _ROWS, {"dropout": False}),
}


class Shape(NamedTuple):
    layers: int
    channels: int  # Of each FFN.


_SMALLEST = Shape(1, _CHANNELS)


class Texts(NamedTuple):
    vocabulary: Split | None  # Those that the vocabulary is trimmed to, if it may be.
    facts: DataFacts
    has_labels: bool
    has_unlabeled: bool = False  # Beside those with labels.


class Tuning(NamedTuple):
    head: Stage
    facts: DataFacts  # Of the labeled examples alone.
    doubts_labels: bool = False  # As a classifier does those that a model gave.


def student_job(
    source: str,
    original: Bundle,
    texts: Texts,
    size: int | None,
    data: Callable[[int], Stage],
    tuning: Tuning | None,
) -> Design:
    """`original` has its task's head, which is new if there is a `tuning`. Only then may there be no `size`."""
    trim, bundle = _trimmed(original, texts.vocabulary, size)
    sizes = _Sizes(bundle)
    if size is not None and sizes.of(_SMALLEST) > size:  # Only the tokens that spell words can stay.
        trim, bundle = _trimmed(original, texts.vocabulary, 1)
        sizes = _Sizes(bundle)
    counts, within = Counts.of(bundle.model), WITHIN if size is None else None
    shapes, size, reason = _shapes(sizes, size)
    gptq: Stage = {"kind": "gptq", "targets": sizes.targets}
    if shapes or within is not None:
        gptq["bits"] = 4
    else:
        gptq |= {"size": size - sizes.overhead(sizes.whole.layers), "choices": [Q4_0.name, Q8_0.name]}
    teacher = source if tuning is None else TUNE
    students = tuple(_student(name, shape, sizes, teacher, texts) for name, shape in shapes.items())
    quantizing, distilling = Stage(methods=[gptq]), Distilling(students)
    if tuning is not None:
        quantizing = {"methods": [{"kind": "temperature"}, gptq], "compare_with": TUNE}
        distilling = Distilling(
            students, _tuning(bundle, tuning.head, tuning.facts), tuning.facts.tokens, within
        )
        distilling = _beside_class_means(distilling) if tuning.doubts_labels else distilling
    quantizing["objective"] = spec_of(bundle.model.task).objective
    shipped = students[0].counts if students and within is None else counts
    job = Job(source, counts, shipped, texts.facts, texts.facts.row_tokens, quantizing, distilling=distilling)
    keys = {"tokenizer": {"kind": "model", "trim": trim}}
    reason += f" It keeps {bundle.tokenizer.vocab_size:,} tokens."
    if texts.has_unlabeled and not students:
        reason += " With no student to teach, the unlabeled inputs only choose those."
    return Design(job, size, reason, lambda scored: data(scored) | keys, quantizing_bytes(bundle.model))


def _shapes(sizes: "_Sizes", size: int | None) -> tuple[dict[str, Shape], int, str]:
    """The students by their stages' names, the most that the file will take, and why."""
    whole = sizes.whole
    if size is None:
        depths = [layers for layers in (1, 2, 4, 8) if layers < whole.layers]
        shapes = {
            f"blocks-{layers}": Shape(layers, min(whole.channels, 2 * sizes.width)) for layers in depths
        }
        listed = ", ".join(map(str, depths))
        reason = (
            f"It gets the first {listed} or all {whole.layers} blocks: the fewest that come within a point."
        )
        return shapes, sizes.of(whole), reason
    if (shape := sizes.deepest_within(size)) == whole:
        return {}, min(size, 2 * sizes.of(whole)), "It fits by quantization alone."
    if shape.layers == whole.layers:
        return (
            {"prune": shape},
            sizes.of(shape),
            f"It keeps the {sizes.share(shape):.0%} of its blocks' weights that fit.",
        )
    reason = f"It keeps the first {shape.layers} of {whole.layers} blocks, with {shape.channels} FFN channels each."
    return {"prune": shape}, sizes.of(shape), reason


def _trimmed(original: Bundle, texts: Split | None, size: int | None) -> tuple[Trim, Bundle]:
    """The tokens that the texts use, and more the more new words they promise, in at most half of the file.

    They also get all the room that the whole blocks leave.
    """
    tokenizer = original.tokenizer
    if texts is None or not can_trim(tokenizer):
        return None, original
    counts = token_counts(tokenizer, texts.texts())
    # The share of tokens that occur once is that of unseen ones in new text (Good, 1953).
    unseen = sum(count == 1 for count in counts.values()) / max(1, counts.total())
    needed = needed_tokens(tokenizer, counts)
    row = FOUR_BITS * original.model.input_table().weight.shape[1]
    spare = _SPARE_SHARE * unseen * (size or _USUAL_SIZE) / row
    tokens = len(needed | {tokenizer.tokens[index] for index in counts}) + round(spare)
    if size is not None:
        left = size - _ROOM_FOR_BLOCKS * FOUR_BITS * Counts.of(original.model).in_blocks
        tokens = int(max(min(tokens, _MOST_VOCABULARY_SHARE * size / row), left / row))
    trimmed = fitted_to_text(tokenizer, texts, trim := max(tokens, len(needed)))
    return trim, trim_to(replace(original, model=sharing_weights(original.model)), trimmed)


class _Sizes:
    """Of the ONNX file of a model's first blocks, at 4 bits."""

    def __init__(self, bundle: Bundle) -> None:
        self.model, backbone = bundle.model, Backbone.for_pruning(bundle.model)
        self.width = backbone.body.width
        self.whole = Shape(len(backbone.blocks), backbone.shape(backbone.blocks[0]).ffn_width)
        # In floats, the position embeddings would take a fifth of a small file.
        positions = backbone.body.position_tables()
        longest = max(positions, key=len, default=None)
        weights = weights_of(bundle.model).values()
        self.targets = ["body", *(weight.name for weight in weights if weight.parameter is longest)]
        overheads, matrices = [], []
        for layers in (1, 2):
            Backbone(first := sharing_weights(bundle.model)).keep_blocks(
                list(range(min(layers, self.whole.layers)))
            )
            overheads.append(overhead_bytes(replace(bundle, model=first), "onnx", self.targets))
            matrices.append(least_tensor_bytes(first, [Q4_0.name], self.targets))
        self._overheads, self._matrices = overheads, matrices
        ffn = backbone.family.ffn
        self._per_channel = backbone.body.width * (len(ffn.inputs) * (1 + ffn.fused) + 1)  # Parameters.
        self._per_block = count_parameters(backbone.blocks[-1])

    def _removed(self, shape: Shape) -> int:
        """The parameters that the blocks which stay lose with their channels."""
        return shape.layers * (self.whole.channels - shape.channels) * self._per_channel

    def overhead(self, layers: int) -> int:
        first, second = self._overheads
        return first + (layers - 1) * (second - first)

    def of(self, shape: Shape) -> int:
        first, second = self._matrices
        removed = self._removed(shape)
        matrices = first + (shape.layers - 1) * (second - first) - math.floor(removed * FOUR_BITS)
        return self.overhead(shape.layers) + matrices

    def deepest_within(self, size: int) -> Shape:
        """As many blocks as fit with an FFN as wide as the model, and then the widest FFN."""
        narrow = min(self.whole.channels, self.width)
        depths = range(self.whole.layers, 0, -1)
        layers = next((layers for layers in depths if self.of(Shape(layers, narrow)) <= size), 1)
        for channels in range(self.whole.channels, 0, -_CHANNELS):
            if self.of(Shape(layers, channels)) <= size:
                return Shape(layers, channels)
        raise UnreachableSize.naming("onnx", size, self.of(_SMALLEST), "")

    def share(self, shape: Shape) -> float:
        """Of the blocks' matrices, which a shape of all blocks keeps. It is rounded down."""
        removed = self._removed(shape)
        return math.floor(1000 * (1 - removed / block_parameters(Backbone(self.model)))) / 1000

    def counts(self, shape: Shape) -> Counts:
        counts = Counts.of(self.model)
        kept = shape.layers * self._per_block - self._removed(shape)
        return counts.with_blocks_of(kept)._replace(widest_input=max(counts.width, shape.channels))

    def pruning(self, shape: Shape) -> tuple[Pruning, ...]:
        """The shares are rounded towards the side on which the method's own rounding undoes it."""
        freezing = Pruning({"kind": "freeze"}, passes=0, share=0)
        if shape.layers == self.whole.layers:
            surgeon = {"kind": "surgeon", "keep": self.share(shape), "tokens": 16_384}
            return freezing, Pruning(surgeon, passes=14, share=0.5)
        method = {
            "kind": "structured",
            "layers": math.ceil(1000 * (1 - shape.layers / self.whole.layers)) / 1000,
            "ffn": math.floor(1000 * (1 - shape.channels / self.whole.channels)) / 1000,
            "keep_first": True,
            "tokens": 8192,
        }
        return freezing, Pruning(method, passes=4, share=0.05)


def teacher_cache_bytes() -> int:
    """For the teacher's outputs."""
    return int(_CACHE_SHARE * memory_bytes(torch.device("cpu")))


def _epochs(facts: DataFacts, steps: int, least: int, most: int, rows: int = _ROWS) -> int:
    """A few examples are read more often, to make up so many steps."""
    return min(most, max(least, round(steps * rows * facts.row_tokens / facts.tokens)))


def _rate(share: float, model: LanguageModel) -> float:
    """Models differ tenfold in the size of their weights, and so must their learning rates."""
    return float(f"{share * typical_weight(model):.2g}")


def _tuning(bundle: Bundle, head: Stage, facts: DataFacts) -> Training:
    task = bundle.model.task
    rate, head_rate, rows, regularizing = _TUNING[task]
    methods: list[Stage] = [{"kind": "freeze"}]
    if task == "classes":
        tokens = 20 * len(scheme_of(bundle.tokenizer).labels) * facts.row_tokens
        methods.insert(0, {"kind": "class_means", "tokens": min(facts.tokens, max(4096, tokens))})
    settings = {
        "head": head,
        "objective": {"kind": spec_of(task).objective, **regularizing},
        "methods": methods,
        "optimizer": {
            "kind": "adamw",
            "lr": _rate(rate, bundle.model),
            "groups": [{"match": ["head"], "lr": head_rate}],
        },
    }
    return Training(
        settings, _epochs(facts, 900, 3, 6, rows), rows * facts.row_tokens, validation=_AT_THE_END
    )


def _beside_class_means(distilling: Distilling) -> Distilling:
    """A model's mistakes are systematic, and tuning would learn them. The class means average them out.

    So those give a part of each target, which decides where the labels of like texts disagree.
    """
    assert distilling.tuning is not None
    settings = dict(distilling.tuning.settings)
    means, *methods = settings["methods"]
    start = {"name": MEANS, "head": settings.pop("head"), "methods": [means]}
    objective = {"kind": "distill_encoder", "teacher": MEANS, "weight": _MEANS_WEIGHT, "temperature": 1.0}
    objective |= {"hidden_weight": 0.0, "token_dropout": 0.1, "cache": teacher_cache_bytes()}
    tuning = replace(distilling.tuning, settings=settings | {"methods": methods, "objective": objective})
    return distilling._replace(tuning=tuning, start=start)


def _student(name: str, shape: Shape, sizes: _Sizes, teacher: str, texts: Texts) -> Student:
    """The more is removed, the faster and the longer the rest must learn."""
    counts, facts = sizes.counts(shape), texts.facts
    # A mild pruning is made up for at once. Training on the same texts again would lose what it knows of others.
    if shape.layers == sizes.whole.layers and not texts.has_unlabeled:
        return Student(name, counts, sizes.pruning(shape))
    removed = 1 - counts.in_blocks / Counts.of(sizes.model).in_blocks
    objective = {
        "kind": "distill_encoder",
        "teacher": teacher,
        "weight": 0.5 if texts.has_labels else 1.0,
        "temperature": 1.0,
        "hidden_weight": 0.0,
        "embedding_weight": 2.0,
        "token_dropout": 0.05,
        "cache": teacher_cache_bytes(),
    }
    optimizer = {"kind": "adamw", "lr": _rate(0.003 + 0.018 * removed**2, sizes.model)}
    epochs = max(3, round(removed * _epochs(facts, 2400, 4, 20)))
    settings = {"objective": objective, "optimizer": optimizer}
    training = Training(settings, epochs, _ROWS * facts.row_tokens, validation=_AT_THE_END)
    return Student(name, counts, sizes.pruning(shape), training)


# Some hundreds of verdicts are too noisy to choose among steps, and the last is the best on average.
_AT_THE_END: dict[str, Any] = {"every": "100%", "keep_best": False, "at_start": False, "max_tokens": "all"}
