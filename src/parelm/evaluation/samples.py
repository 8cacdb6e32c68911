"""A model at work on the start of some held-out data, as text for a person to read."""

from typing import Any, NamedTuple

from parelm.data.batch import IGNORED, is_annotation
from parelm.data.stores.examples import ExampleStore
from parelm.evaluation.task_scores import Scorer, electra_of, replaced_by
from parelm.inference.beam_search import BEAMS
from parelm.inference.generate import Sampling, generate_text
from parelm.inference.predict import annotate_examples
from parelm.inference.reply import reply_to
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime

_PROMPT_TOKENS = 12
_SHOWN_TOKENS = 64
_SAMPLE, SHORT_SAMPLE = 80, 24  # Tokens.


class Sample(NamedTuple):
    prompt: str
    continuation: str


def sample_of(runtime: Runtime, scorer: Scorer, electra: Electra | None = None) -> Sample:
    store, tokenizer = scorer.store, scorer.tokenizer
    if is_annotation(runtime.task):
        return _of_task(runtime, scorer.items[0])
    if runtime.task == "replaced":
        return Sample("", _verdicts(runtime, scorer, electra or electra_of(runtime)))
    if runtime.task == "masked":
        return Sample("", _guesses(runtime, scorer))
    ids = store.columns[0][0] if isinstance(store, ExampleStore) else store.ids[:_PROMPT_TOKENS]
    if runtime.task == "seq2seq":
        return Sample(f"{tokenizer.decode(ids.tolist()).strip()}\n", scorer.decoded(runtime, 1, BEAMS)[0][0])
    prompt = tokenizer.decode(ids[: min(_PROMPT_TOKENS, runtime.context)].tolist())
    sampling = Sampling(max_tokens=SHORT_SAMPLE if runtime.decodes_slowly else _SAMPLE, seed=0)
    return Sample(prompt, "".join(generate_text(runtime, prompt, sampling)))


def _of_task(runtime: Runtime, item: Any) -> Sample:
    if runtime.task == "dialogues":
        assert isinstance(runtime, TorchRuntime)
        dialogue, turn = item
        return Sample(
            "".join(f"{said}\n" for said in dialogue.turns[:turn]), reply_to(runtime.bundle, dialogue, turn)
        )
    found = annotate_examples(runtime, [item._replace(labels=())])[0].found
    if runtime.task == "classes":
        return Sample(f"{found.words[0]}\n", found.labels[0])
    notes = [
        f"{label} of {head}" for label, head in zip(found.labels, found.heads, strict=False)
    ] or found.labels
    noted = (
        word if note == "O" else f"[{word}: {note}]" for word, note in zip(found.words, notes, strict=True)
    )
    return Sample("", " ".join(noted))


def _guesses(runtime: Runtime, scorer: Scorer) -> str:
    row, decode = scorer.opening(runtime, 1), scorer.tokenizer.decode
    guesses, parts = iter(runtime.predictions(row).argmax(1).tolist()), []
    for shown, wanted in zip(row.inputs[0, :_SHOWN_TOKENS].tolist(), row.targets[0].tolist(), strict=False):
        if wanted == IGNORED:
            parts.append(decode([shown]))
        elif (guess := next(guesses)) == wanted:
            parts.append(_noted(decode([guess]), ": right"))
        else:
            parts.append(_noted(decode([guess]), f" for {decode([wanted]).strip()}"))
    return "".join(parts).strip()


def _verdicts(runtime: Runtime, scorer: Scorer, electra: Electra) -> str:
    masked, decode = scorer.opening(runtime, 1), scorer.tokenizer.decode
    row = replaced_by(electra, masked)
    columns = (
        row.inputs[0, :_SHOWN_TOKENS],
        masked.targets[0],
        row.targets[0],
        runtime.predictions(row).argmax(1),
    )
    parts = []
    for shown, original, replaced, flagged in zip(*(column.tolist() for column in columns), strict=False):
        if replaced:
            verdict = "caught" if flagged else "missed"
            parts.append(_noted(decode([shown]), f" for {decode([original]).strip()}: {verdict}"))
        else:
            parts.append(_noted(decode([shown]), ": false alarm") if flagged else decode([shown]))
    return "".join(parts).strip()


def _noted(token: str, note: str) -> str:
    """In brackets, with the token's own spaces outside them."""
    before, text, after = token.partition(token.strip() or token) if token else ("", "", "")
    return f"{before}[{text}{note}]{after}"
