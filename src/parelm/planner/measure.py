"""Facts about a model, its data and this machine, from which a plan is made."""

import hashlib
import itertools
import json
import lzma
import math
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import platformdirs
import torch

from parelm.compression.calibration.base import widest_input
from parelm.core.devices import batch_items, thread_count
from parelm.core.errors import UserError
from parelm.core.files import read_json, write_text
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.encoding import Cuts
from parelm.data.chat.quotes import Swapper
from parelm.data.chat.rendering import ChatTemplate, shared_length
from parelm.data.collate import evenly
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.matching import label_names
from parelm.data.labeled.scheme import scheme_of
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.inference.first_token import first_token_id
from parelm.models.base import LanguageModel
from parelm.models.blocks import blocks_of
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.native.transformer import TransformerConfig
from parelm.models.task_model import TaskModel
from parelm.models.weights import count_parameters, weights_of
from parelm.report.answering import SHORT_ANSWER
from parelm.runtimes.pytorch import TorchRuntime
from parelm.training.precision import Precision

WINDOW = 512  # Tokens of running text in a row.
_FEWEST_WINDOWS = 8
_SAMPLE_CHARACTERS = 200_000
_SAMPLE_EXAMPLES = 2000
_SAMPLE_CHATS = 500
# Answers with fewer tokens are as good as labels, and teach too little language for a new width or new tokens.
_LABEL_TOKENS = 16
# If so many of the answers quote their input, the model must learn to copy.
_QUOTING_SHARE = 0.1
# A model that needs more of LZMA's bits finds the text repetitive or foreign, and would hold a student back.
_IN_DOMAIN_SHARE = 2 / 3
# Seconds for a token's forward pass through a parameter, on one core of a recent laptop.
_NOMINAL_PACE = 1.6e-11
# A GPU gets larger batches only while so many steps remain.
_ENOUGH_STEPS = 1000
# Seconds for a step of decoding through a parameter. A CPU waits for its memory there.
_DECODING_PACE = 6e-10
# A guess at what a decoded token costs there. No GPU has timed it.
_GPU_DECODING_PASSES = 25


class Counts(NamedTuple):
    """A model's sizes."""

    parameters: int
    working: (
        int  # The parameters that a token passes through. An embedding that is no head is only looked up.
    )
    in_blocks: int
    widest_input: int
    width: int
    vocabulary: int

    @classmethod
    def of(cls, model: LanguageModel) -> "Counts":
        total, in_blocks = count_parameters(model), sum(map(count_parameters, blocks_of(model)))
        looked_up = model.input_table().weight.numel() if isinstance(model, TaskModel) else 0
        return cls(total, total - looked_up, in_blocks, widest_input(model), model.width, model.vocab_size)

    def with_blocks_of(self, parameters: int) -> "Counts":
        removed = self.in_blocks - parameters
        return self._replace(
            parameters=self.parameters - removed, working=self.working - removed, in_blocks=parameters
        )


def typical_weight(model: LanguageModel) -> float:
    """The median matrix's root mean square. Models differ tenfold in it, and so must their learning rates."""
    matrices = [weight.matrix for weight in weights_of(model).values() if weight.parameter.ndim > 1]
    return float(
        torch.stack([matrix.square().mean().sqrt() for matrix in matrices if matrix.numel()]).median()
    )


@dataclass(frozen=True)
class DataFacts:
    """Of the training data, estimated from a sample."""

    tokens: int  # That a model computes in an epoch.
    row_tokens: int  # Of a window, or of a typical example.
    context: int
    trained_share: float = 1.0  # Of the tokens. In a conversation only the answers have a loss.
    is_chats: bool = False
    has_short_answers: bool = False  # Such as labels, which are too few tokens to learn a language from.
    quotes: bool = False  # Whether many answers quote values from their inputs.
    is_labeled: bool = False
    # That the report answers one by one, whatever its limit on tokens.
    judged_examples: int = 0

    @property
    def answer_tokens(self) -> float:
        return self.trained_share * self.row_tokens

    @property
    def teaches_language(self) -> bool:
        """If not, as with labels or quotes, a model must keep the width in which it learned that."""
        return not (self.has_short_answers or self.quotes)


def with_held_out(facts: DataFacts, splits: dict[str, Split], most: int = 1000) -> DataFacts:
    """Long answers in words cannot be checked, so the report asks for only a few."""
    if facts.is_chats and facts.answer_tokens > SHORT_ANSWER and not facts.quotes:
        return facts
    judged = splits.get("test") or splits["valid"]
    return replace(facts, judged_examples=sum(1 for _ in itertools.islice(judged.records(), most)))


def measure_text(text: Split, bundle: Bundle) -> DataFacts:
    sample = [piece.text for piece in text.first(_SAMPLE_CHARACTERS).pieces()]
    scale = sum(len(piece.text) for piece in text.pieces()) / max(1, sum(map(len, sample)))
    tokens = int(scale * sum(map(len, bundle.tokenizer.encode_batch(sample))))
    context = min(WINDOW, bundle.context, max(_FEWEST_WINDOWS, tokens // _FEWEST_WINDOWS))
    return DataFacts(tokens, context, context)


def measure_chats(data: Split, bundle: Bundle) -> DataFacts:
    """A prefix that all share is computed once in a packed batch, so it does not count."""
    conversations: list[Conversation] = list(items_in(data))
    sample = [conversations[index] for index in evenly(range(len(conversations)), _SAMPLE_CHATS)]
    context = bundle.model.max_context or bundle.context
    template, cuts, rows, answer_tokens = ChatTemplate(bundle.tokenizer), Cuts(context), [], 0
    for conversation in sample:
        found = template.rows(conversation, context)
        cuts.add(conversation, found)
        rows += [row.ids for row in found]
        answer_tokens += sum(sum(row.trained) for row in found)
    # A sample cannot tell the share exactly, so then the run refuses as it tokenizes.
    (cuts.require_most if len(sample) == len(conversations) else cuts.require_some)(str(data))
    if not rows:
        raise UserError(f"{data} has no conversation left to train on. Give more.")
    packs = isinstance(bundle.model, HuggingFaceModel) and bundle.model.packs(max(map(len, rows)))
    shared = shared_length(min(rows), max(rows)) if packs else 0
    tokens = sum(max(1, len(row) - shared) for row in rows)
    return DataFacts(
        tokens * len(conversations) // len(sample),
        tokens // len(rows),
        context,
        min(1.0, max(1, answer_tokens) / tokens),
        is_chats=True,
        has_short_answers=answer_tokens < _LABEL_TOKENS * len(sample),
        quotes=Swapper(sample).swappable_share() >= _QUOTING_SHARE,
    )


def measure_examples(examples: list[Any], bundle: Bundle) -> DataFacts:
    sample = [examples[index]._replace(labels=()) for index in evenly(range(len(examples)), _SAMPLE_EXAMPLES)]
    rows = LabeledEncoder(bundle.tokenizer, bundle.context).examples(sample)
    length = sum(len(row.columns["x"]) + len(row.columns.get("y", ())) for row in rows) / len(sample)
    return DataFacts(int(length * len(examples)), math.ceil(length), bundle.context, is_labeled=True)


def measure_labeled(data: Split, bundle: Bundle) -> DataFacts:
    names = label_names(list(items_in(data.whole())), bundle.model.task)
    if unknown := set(names) - set(scheme_of(bundle.tokenizer).labels):
        raise UserError(
            f"{data} has the label '{min(unknown)}', which the model lacks. Give its own data, or adapt it first."
        )
    return measure_examples(list(items_in(data)), bundle)


@torch.no_grad()
def is_in_domain(original: Bundle, train: Split) -> bool:
    """Whether the model takes far fewer bits a byte than LZMA, which stands for what the text teaches by itself."""
    text, model, length = "\n".join(train.texts(1_000_000)), original.model.eval(), 1000
    first = first_token_id(TorchRuntime(original))
    nats = size = 0.0
    for start in evenly(range(max(1, len(text) // length)), 3):
        own = original.tokenizer.encode(text[start * length : (start + 1) * length])[: original.context - 1]
        ids = torch.tensor([[first, *own]], device=model.device)
        if own:
            nats -= float(model.target_log_probs(model(ids[:, :-1]), ids[:, 1:]).sum())
            size += len(original.tokenizer.decode(own).encode())
    compressed_bits = 8 * len(lzma.compress(text.encode()))
    return nats / math.log(2) * len(text.encode()) < _IN_DOMAIN_SHARE * compressed_bits * size


class Pace(NamedTuple):
    """Seconds for a token's forward pass through a parameter."""

    device: float
    cpu: float  # Where files are written and run. The code search is counted at this pace too.
    batch_tokens: int = 0  # That keep a GPU busy. A CPU is busy with any.

    @property
    def decoding(self) -> float:
        """For one step of a small batch."""
        return _GPU_DECODING_PASSES * self.device if self.batch_tokens else _DECODING_PACE

    def step_tokens(self, tokens: float) -> float:
        """Of so many to train on. A GPU takes as many at once as still leave it enough steps."""
        return min(self.batch_tokens, tokens / _ENOUGH_STEPS)

    @classmethod
    def nominal(cls) -> "Pace":
        """For the estimate of a plan that no timing may enter."""
        return cls(_NOMINAL_PACE / thread_count(), _NOMINAL_PACE / thread_count())

    @classmethod
    def timed(cls, device: torch.device) -> "Pace":
        return cls(_kept_timing(device), _kept_timing(torch.device("cpu")), batch_items(device, on_cpu=0))


def _kept_timing(device: torch.device) -> float:
    """It is taken once for a machine, so that a run makes the plan that its dry run showed."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    machine = platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability()
    key = hashlib.sha256(repr((*machine, name, thread_count(), str(torch.__version__))).encode()).hexdigest()
    path = platformdirs.user_cache_path("parelm") / f"pace-{key[:16]}.json"
    with suppress(UserError, KeyError, TypeError, ValueError):
        if 0 < (seconds := float(read_json(path)["seconds"])) < math.inf:
            return seconds
    seconds = time_a_step(device)
    with suppress(OSError):  # The home folder may be read-only.
        write_text(path, json.dumps({"seconds": seconds}))
    return seconds


def time_a_step(device: torch.device) -> float:
    """A small Transformer's forward and backward pass, in the precision of training. That counts as three passes."""
    with torch.random.fork_rng(devices=[]):
        model = TransformerConfig(layers=2, width=512, heads=8).build(256).to(device)
    ids = torch.zeros(2 if device.type == "cpu" else 32, WINDOW, dtype=torch.long, device=device)
    precision, timings = Precision("auto", device), []
    for _ in range(5):
        began = time.perf_counter()
        with torch.enable_grad(), precision.autocast():
            total = model(ids).hidden.float().square().mean()
            gradients = torch.autograd.grad(total, list(model.parameters()))
        float(gradients[0].sum())  # Reading it waits for a GPU.
        timings.append(time.perf_counter() - began)
    return min(timings) / (3 * ids.numel() * count_parameters(model))
