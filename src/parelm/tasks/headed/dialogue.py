"""A dialogue's next turn: writing it, and choosing it among distractors."""

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from parelm.data.collate import evenly
from parelm.data.labeled.dialogues import Dialogues, dialogue_in
from parelm.data.labeled.scheme import scheme_of
from parelm.evaluation.dialogue_scores import DialogueScores, Turn, judge, score_dialogues, turns_of
from parelm.inference.generate import Sampling, detokenized
from parelm.inference.reply import reply_ids, reply_to
from parelm.models.heads import DialogueConfig
from parelm.models.io.folder import Bundle
from parelm.models.native.electra import Electra
from parelm.models.task_model import DialogueModel
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.base import OF_SAMPLING, WITH_RECOVERY, Column, Quality, Sample, Task

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer


class Dialogue(Task):
    name = "dialogues"
    noun = "a dialogue model"
    layout = Dialogues()
    head = DialogueConfig
    model_class = DialogueModel
    objective = "reply"
    decodes = True
    quality = Quality("perplexity", "reply perplexity", "lower")
    columns = (
        Column("perplexity", "reply perplexity", ".2f", WITH_RECOVERY),
        Column("choice_accuracy", "right choices", ".1%"),
        Column("bleu", "BLEU", ".1f"),
    )
    decoding_options = OF_SAMPLING

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> DialogueScores:
        assert isinstance(runtime, TorchRuntime) and isinstance(runtime.model, DialogueModel)
        model, turns = runtime.model, _turns(scorer)
        parts = scorer.of_each_batch(
            runtime, lambda batch, units: list(zip(units, judge(model, batch), strict=True))
        )
        units, judged = zip(*itertools.chain(*parts), strict=True)
        reply = functools.partial(reply_to, Bundle(model, scorer.tokenizer, scorer.context))
        return score_dialogues([turns[unit] for unit in units], judged, turns_to_decode(scorer), reply)

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        assert isinstance(runtime, TorchRuntime)
        dialogue, turn = _turns(scorer)[0]
        history = "".join(f"{said}\n" for said in dialogue.turns[:turn])
        return Sample(history, reply_to(runtime.bundle, dialogue, turn))

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        assert isinstance(runtime, TorchRuntime)
        dialogue = dialogue_in(prompt)
        pieces = detokenized(
            runtime.codec, reply_ids(runtime.bundle, dialogue, len(dialogue.turns) - 1, options)
        )
        return (piece if number else piece.lstrip() for number, piece in enumerate(pieces))


def _turns(scorer: "Scorer") -> list[Turn]:
    """The replies as a dialogue and a turn, in the store's order."""
    return turns_of(scorer.items, scheme_of(scorer.tokenizer))


def turns_to_decode(scorer: "Scorer") -> list[Turn]:
    if not scorer.decoded_replies:
        return []
    turns = _turns(scorer)
    return [turns[unit] for unit in evenly(sorted(scorer.units("dialogues")), scorer.decoded_replies)]


TASKS = [Dialogue()]
