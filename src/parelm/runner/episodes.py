"""Replies to dialogues, each after adapting afresh to its own support, or retrieved from that."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from parelm.core.config import parse
from parelm.core.errors import UserError
from parelm.core.files import scratch_folder
from parelm.data.collate import Collator
from parelm.data.labeled.dialogues import Episode, read_episodes
from parelm.data.labeled.scheme import Dialogue
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import list_files
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in, write_items
from parelm.data.streams import Examples
from parelm.data.task_spec import spec_of
from parelm.evaluation.dialogue_scores import ReplyScores, score_replies
from parelm.inference.reply import Retriever, reply_to
from parelm.models.io.folder import Bundle
from parelm.models.task_model import DialogueModel
from parelm.objectives.dialogue import Replying
from parelm.runner.held_out_tasks import Adaptation
from parelm.tasks.base import Prediction
from parelm.training.meta.update import InnerLoop, Weights
from parelm.training.precision import Precision


def find_episodes(data: str, specification: Path | None, encoding: str | None = None) -> list[Episode]:
    """With no specification, each dialogue's next turn, and no support."""
    options = parse(ReadOptions, {"layout": "dialogues", "encoding": encoding}, "options")
    dialogues: list[Dialogue] = list(items_in(Split(tuple(list_files(data, options)), options)))
    if specification is None:
        found = [Episode(dialogue, len(dialogue.turns), []) for dialogue in dialogues]
    else:
        by_id: dict[str, Dialogue] = {}
        for dialogue in dialogues:
            if by_id.setdefault(dialogue.id, dialogue) is not dialogue:
                raise UserError(
                    f"{dialogue.place} and {by_id[dialogue.id].place} have one id. Give each its own."
                )
        found = list(read_episodes(specification, by_id))
    if not found:
        raise UserError(f"{specification or data} is empty. Check the path.")
    return found


def _replies(bundle: Bundle, episodes: Sequence[Episode], adaptation: Adaptation | None) -> Iterator[str]:
    """With no `adaptation`, by retrieval."""
    if adaptation is not None and not isinstance(bundle.model, DialogueModel):
        raise UserError(
            f"This is {spec_of(bundle.model.task).noun}, which cannot reply. Give a dialogue model, or --retrieval."
        )
    for target, turn, support in episodes:
        if turn == len(target.turns):
            target = target._replace(
                turns=[*target.turns, ""], speakers=[*target.speakers, 1 - target.speakers[-1]]
            )
        if adaptation is None:
            yield Retriever(bundle, support).reply_to(target, turn)
            continue
        model = bundle.model
        inner_loop = InnerLoop(
            adaptation.inner, model, Replying(adaptation.reply), Precision("fp32", model.device)
        )
        weights = _adapted(bundle, inner_loop, support, adaptation) if support else {}
        yield inner_loop.using(weights, functools.partial(reply_to, bundle, target, turn))


def _adapted(
    bundle: Bundle, inner_loop: InnerLoop, support: list[Dialogue], adaptation: Adaptation
) -> Weights:
    with scratch_folder() as scratch:
        store = write_items(scratch / "support", support, bundle.tokenizer, bundle.context, support[0].place)
        collator = Collator(bundle.model.task, store, bundle.tokenizer)
        stream = Examples(store, collator, adaptation.batch_size, seed=0, at_random=False)
        return inner_loop.adapted(next(stream) for _ in range(adaptation.steps))


def predict_replies(
    bundle: Bundle, episodes: Sequence[Episode], adaptation: Adaptation | None
) -> Iterator[Prediction]:
    for episode, reply in zip(episodes, _replies(bundle, episodes, adaptation), strict=True):
        values = {"dlg_id": episode.target.id, "predict_turn": episode.turn, "response": reply}
        yield Prediction(json.dumps(values, ensure_ascii=False) + "\n", [values])


def score_episodes(bundle: Bundle, episodes: Sequence[Episode], adaptation: Adaptation | None) -> ReplyScores:
    for target, turn, _ in episodes:
        if turn == len(target.turns):
            raise UserError(
                f"{target.place} has no turn {turn} to compare a reply with. Use `parelm predict`."
            )
    return score_replies([episode[:2] for episode in episodes], list(_replies(bundle, episodes, adaptation)))
