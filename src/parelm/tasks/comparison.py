"""`compare`: several models on the same data, in whichever runtime each needs, set against the first."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.core.files import scratch_folder
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.reading import with_detected_layout
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.data.labeled.scheme import scheme_of
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.splits import Split, find_scoring_split
from parelm.data.stores.tokens import Writing
from parelm.data.stores.writing import items_in, write_split
from parelm.data.task_spec import is_labeled, spec_of, takes_plain_text
from parelm.evaluation.chat_scores import questions_in
from parelm.inference.first_token import first_token_id
from parelm.inference.generate import Sampling, generate_text
from parelm.runtimes.base import Runtime
from parelm.tasks.kl import Reference
from parelm.tasks.numbering import check_numbered_labels
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer
from parelm.tasks.side_by_side import (
    SHOWN_ANSWERS,
    SHOWN_TOKENS,
    Passage,
    answer_each,
    decode_each,
    score_passages,
    time_in_turns,
)

log = logging.getLogger(__name__)

_PASSAGE_CHARACTERS, _CHARACTERS_IN_TOKEN, _LONGEST_PASSAGE = 1200, 4, 1024
_PROMPT_CHARACTERS = 80
_TIMING_SECONDS = 10.0


class Entry(NamedTuple):
    name: str
    bytes: int
    runtime: Runtime


@dataclass(frozen=True)
class Comparison:
    """`models` has a row for each, the original first. Each of `answers` has a prompt, and what each made of it."""

    task: str
    data: str
    models: list[dict[str, Any]]
    answers: list[dict[str, Any]]


def compare_models(
    entries: Sequence[Entry], data: str, options: ReadOptions, max_tokens: int, timed: bool
) -> Comparison:
    original = entries[0].runtime
    for name, _, runtime in entries[1:]:
        if runtime.task != original.task:
            raise UserError(
                f"{name} is {spec_of(runtime.task).noun}, and {entries[0].name} is {spec_of(original.task).noun}. "
                "Compare models of one task."
            )
    if takes_plain_text(original.task):  # Then the data needs no labels.
        options = options.model_copy(update={"labeled_by": entries[0].name})
    split = find_scoring_split(data, options.for_task(original.task))
    if original.task == "causal" and options.layout is None:
        is_chat_model = bool(original.codec.chat_settings.get("chat_template"))
        split = replace(
            split, options=with_detected_layout(split.files, split.options, lambda: is_chat_model)
        )
    runtimes = [entry.runtime for entry in entries]
    measure = _of_causal if original.task == "causal" else _of_task
    scores, answers = measure(runtimes, split, max_tokens)
    rows = [
        {"name": name, "runtime": runtime.name, "bytes": size, **row}
        for (name, size, runtime), row in zip(entries, scores, strict=True)
    ]
    for row in rows:
        for distance in row.keys() & {"divergence", "closeness"}:
            row[distance]["from"] = entries[0].name
    if timed:
        log.info("Timing them in turns")
        for row, speed in zip(rows, time_in_turns(runtimes, _TIMING_SECONDS), strict=True):
            row |= {"speed": speed} if speed else {}
    return Comparison(original.task, str(split), rows, answers)


def _shares_vocabulary(runtime: Runtime, original: Runtime) -> bool:
    """A file may have padding after its last token, and runtimes disagree on which tokens have no text."""
    pairs = list(zip(runtime.codec.token_bytes, original.codec.token_bytes, strict=False))
    sizes = runtime.codec.vocab_size, original.codec.vocab_size
    return min(sizes) > 0.95 * max(sizes) and all(
        ours == theirs or not (ours and theirs) for ours, theirs in pairs
    )


def _of_causal(
    runtimes: Sequence[Runtime], split: Split, max_tokens: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Every model predicts the same bytes, so that different vocabularies do the same work."""
    count = math.ceil(max_tokens * _CHARACTERS_IN_TOKEN / _PASSAGE_CHARACTERS)
    room = min(runtime.max_context or runtime.context for runtime in runtimes)
    if split.options.layout == "chats":
        questions = questions_in(list(items_in(split)), max_tokens // SHOWN_TOKENS or 1)
        chats = [
            (question, [_chat(runtime, question, room) for runtime in runtimes]) for question in questions
        ]
        fitting = [(question, [one for one in each if one]) for question, each in chats if all(each)]
        if len(fitting) < len(chats):
            log.warning(
                "%d of %d answers end after %d tokens, and are left out",
                len(chats) - len(fitting),
                len(chats),
                room,
            )
        encoded = [each for _, each in fitting]
        answers = [
            answer_each(runtimes, fitting[index][0]) for index in evenly(range(len(fitting)), SHOWN_ANSWERS)
        ]
    elif split.is_running_text:
        texts = list(_passages(split, count))
        first_ids = list(map(first_token_id, runtimes))
        encoded = [_fitting(runtimes, first_ids, text, min(room, _LONGEST_PASSAGE)) for text in texts]
        answers = [
            _continuations(runtimes, texts[index]) for index in evenly(range(len(texts)), SHOWN_ANSWERS)
        ]
    else:
        raise UserError(f"{split} holds neither running text nor conversations. Give one of those.")
    if not encoded:
        raise UserError(f"{split} holds nothing that every model can read. Check --data.")
    compared = [
        index for index in range(1, len(runtimes)) if _shares_vocabulary(runtimes[index], runtimes[0])
    ]
    return score_passages(runtimes, encoded, compared), answers


def _passages(split: Split, count: int) -> Iterator[str]:
    """From all over the text, each within one document and cut at spaces."""

    def all_passages() -> Iterator[str]:
        rest = ""
        for piece in split.pieces():
            if piece.opens_document and rest:
                yield rest
            text, start = piece.text if piece.opens_document else rest + piece.text, 0
            while len(text) - start > _PASSAGE_CHARACTERS:
                end = start + _PASSAGE_CHARACTERS
                space = text.rfind(" ", start + _PASSAGE_CHARACTERS // 2, end)
                yield text[start : (start := end if space < 0 else space)]
            rest = text[start:]
        yield rest

    chosen = set(evenly(range(sum(1 for text in all_passages() if text.strip())), count))
    return (text for index, text in enumerate(filter(str.strip, all_passages())) if index in chosen)


def _fitting(runtimes: Sequence[Runtime], first_ids: list[int], text: str, room: int) -> list[Passage]:
    """The beginning of the text that every model has room for, after the token that opens a document."""
    while True:
        each = [
            [first, *runtime.codec.encode_plain(text, opens=True)]
            for runtime, first in zip(runtimes, first_ids, strict=True)
        ]
        if (longest := max(map(len, each))) <= room or len(text) == 1:
            return [Passage(ids, [True] * (len(ids) - 1), len(text.encode())) for ids in each]
        text = text[: max(1, len(text) * (room - 1) // longest)]


def _chat(runtime: Runtime, question: Conversation, room: int) -> Passage | None:
    for ids, trained, _ in ChatTemplate(runtime.codec).rows(question, room):
        answer = runtime.codec.decode(itertools.compress(ids, trained))
        return Passage(ids, list(map(bool, trained[1:])), len(answer.encode()))
    return None


def _continuations(runtimes: Sequence[Runtime], text: str) -> dict[str, Any]:
    room = min(runtime.max_context or runtime.context for runtime in runtimes)
    prompt = text.strip()[: min(_PROMPT_CHARACTERS, room // 2)].rsplit(" ", 1)[0]
    greedy = Sampling(max_tokens=SHOWN_TOKENS, temperature=0)
    return {
        "prompt": prompt,
        "answers": decode_each(runtimes, lambda one: "".join(generate_text(one, prompt, greedy))),
    }


def _of_task(
    runtimes: Sequence[Runtime], split: Split, max_tokens: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Each reads the data in its own tokens. Without labels there is no score, but still a distance."""
    original, rows, samples = runtimes[0], list[dict[str, Any]](), []
    context = min(runtime.context for runtime in runtimes)
    if is_labeled(original.task):
        check_numbered_labels(
            split.as_trained(original.codec), scheme_of(original.tokenizer), lambda: original
        )
    with scratch_folder() as scratch:
        scorers: list[Scorer] = []
        for index, runtime in enumerate(runtimes):
            folder, own = scratch / str(index), split.as_trained(runtime.codec)
            store = write_split(folder, own, runtime.codec, context, Writing(quiet=index > 0))
            limit = max_tokens * len(store) // len(scorers[0].store) if scorers else max_tokens
            scorers.append(Scorer(store, runtime.tokenizer, context, limit))
            rows.append(
                {"scores": asdict(scorers[-1](runtime))} if getattr(store, "has_labels", True) else {}
            )
            samples.append(task_named(runtime.task).sample(runtime, scorers[-1]))
        reference = Reference(original, scorers[0], max_tokens)
        for row, runtime in zip(rows[1:], runtimes[1:], strict=True):
            if runtime.codec.token_bytes == original.codec.token_bytes and reference.has_choices_of(runtime):
                row |= reference.distance_of(runtime, "")
    return rows, [{"prompt": samples[0].prompt, "answers": [sample.continuation for sample in samples]}]
