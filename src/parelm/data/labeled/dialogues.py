"""Reads dialogues, one to a JSON record: MetaLWOz's, Schema-Guided Dialogue's and chat messages."""

import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.batches import DialogueBatches
from parelm.data.labeled.encoding import Encoded, LabeledEncoder
from parelm.data.labeled.layout import Item, Layout
from parelm.data.labeled.scheme import NO_LABEL, SPEAKERS, Dialogue, Scheme
from parelm.data.readers.fields import CHATS, turns_in, value_of
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import JSON_LINES_SUFFIXES, read_rows

_USERS = ("user", "human", "customer")
_SYSTEMS = ("system", "assistant", "bot", "agent")


class Dialogues(Layout):
    suffixes = ((*JSON_LINES_SUFFIXES, ".parquet"), (".arrow", ".feather"), (".json",), (".txt",))
    example_type = Dialogue
    token_columns = "xy"
    batches = DialogueBatches
    inputs = frozenset({"history", "turns", "speaker", "candidates"})

    def read(self, path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
        """Replies are never written back into the file's own format."""
        return (Item(dialogue.place, [dialogue], lambda _: "") for dialogue in _read_dialogues(path, options))

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Dialogue]) -> list[Encoded]:
        return encoder.dialogues(examples)

    def label_names(self, examples: Sequence[Dialogue]) -> list[str]:
        """The domains, within which distractors are drawn."""
        return sorted({dialogue.domain for dialogue in examples} - {NO_LABEL})

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        return []

    def segments(self, scheme: Scheme) -> int:
        return 1 + len(SPEAKERS)


def _read_dialogues(path: Path, options: ReadOptions) -> Iterator[Dialogue]:
    """Plain strings take turns, from the system's, as in MetaLWOz. With no domain given, it is the file's name."""
    name = path.name.partition(".")[0]
    for number, (place, content) in enumerate(read_rows(path, options), start=1):
        turns = value_of(content, ("turns", "dialogue", *CHATS))
        if not isinstance(turns, list) or not turns:
            raise UserError(f'{place} has no turns. Give each dialogue as {{"turns": ["Hello", ...]}}.')
        who, texts = zip(*turns_in(turns, place), strict=True)
        known_as = value_of(content, ("id", "dialogue_id"))
        domain = value_of(content, ("domain",)) or name
        yield Dialogue(
            place,
            f"{name}-{number}" if known_as is None else str(known_as),
            str(domain),
            texts,
            _speakers(who, path),
        )


def _speakers(names: Sequence[str | None], path: Path) -> tuple[int, ...]:
    """Between two people, the user is the one who begins. Beside the system alone, it is the other."""
    names = [name and unicodedata.normalize("NFKC", name).strip(" .:").lower() for name in names]
    named = [name for name in names if name is not None]
    others = [name for name in named if name not in (*_USERS, *_SYSTEMS)]
    users: Collection[str] = _USERS
    if others == named or (len(set(others)) == 1 and set(named).isdisjoint(_USERS)):
        users = others[:1]
    elif others:
        warn_once(
            f"{path}: the speaker '{others[0]}' counts as the system. If it is the user, name it 'user'"
        )
    return tuple(at % 2 if name is None else int(name in users) for at, name in enumerate(names))


def dialogue_in(prompt: str) -> Dialogue:
    """A turn to a line, which may begin `User:` or `System:`, and an empty one for the reply. The user speaks last."""
    lines = [line.strip() for line in prompt.splitlines() if line.strip()]
    turns, speakers = [], list[int]()
    for index, line in enumerate(lines):
        name, colon, text = line.partition(":")
        named = colon and name.lower() in SPEAKERS
        unnamed = 1 - speakers[-1] if speakers else (len(lines) - index) % 2
        turns.append(text.strip() if named else line)
        speakers.append(SPEAKERS.index(name.lower()) if named else unnamed)
    return Dialogue("The prompt", "", "", [*turns, ""], [*speakers, 1 - speakers[-1] if speakers else 0])


class Episode(NamedTuple):
    target: Dialogue
    turn: int  # The one to predict. In a blind test the dialogue ends before it.
    support: list[Dialogue]


def read_episodes(path: Path, dialogues: Mapping[str, Dialogue]) -> Iterator[Episode]:
    """MetaLWOz's test specification."""
    for place, content in read_rows(path):
        target, support, turn = (
            value_of(content, (key,)) for key in ("target_dlg", "support_dlgs", "predict_turn")
        )
        if target is None or not (isinstance(support, list) and support and isinstance(turn, int)):
            raise UserError(
                f'{place} is no episode. Give {{"target_dlg": ID, "support_dlgs": [ID, ...], "predict_turn": N}}.'
            )
        if unknown := [name for name in map(str, (target, *support)) if name not in dialogues]:
            raise UserError(
                f"{place} names the dialogue '{unknown[0]}', which --data does not hold. Give all of them."
            )
        if target in support:
            raise UserError(f"{place}: the target is one of its own support dialogues. Take it out of them.")
        found = dialogues[str(target)]
        if not 0 < turn <= len(found.turns):
            raise UserError(f"{place}: predict_turn must be from 1 to {len(found.turns)}, and is {turn}.")
        yield Episode(found, turn, [dialogues[str(support_id)] for support_id in support])
