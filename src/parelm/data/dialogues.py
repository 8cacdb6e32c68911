"""Reads dialogues, one to a JSON record: MetaLWOz's, Schema-Guided Dialogue's and chat messages."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.annotation import SPEAKERS, Dialogue
from parelm.data.rows import checked_text, choose_field, read_rows

_USERS = ("user", "human", "customer")


def _field(content: Any, usual: tuple[str, ...], place: str) -> Any:
    name = choose_field(list(content), None, usual, place) if isinstance(content, dict) else None
    return None if name is None else content[name]


def read_dialogues(path: Path) -> Iterator[Dialogue]:
    """Plain strings take turns, from the system's, as in MetaLWOz. With no domain given, it is the file's name."""
    name = path.name.partition(".")[0]
    for number, (place, content) in enumerate(read_rows(path), start=1):
        turns = _field(content, ("turns", "messages", "dialogue", "conversations"), place)
        if not isinstance(turns, list) or not turns:
            raise UserError(f'{place} has no turns. Give each dialogue as {{"turns": ["Hello", ...]}}.')
        texts, speakers = zip(*(_turn(turn, index, place) for index, turn in enumerate(turns)), strict=True)
        known_as = _field(content, ("id", "dialogue_id"), place)
        domain = _field(content, ("domain",), place) or name
        yield Dialogue(
            place, f"{name}-{number}" if known_as is None else str(known_as), str(domain), texts, speakers
        )


def _turn(turn: Any, index: int, place: str) -> tuple[str, int]:
    speaker = _field(turn, ("speaker", "role", "from"), place)
    text = _field(turn, ("utterance", "content", "text", "value"), place) if isinstance(turn, dict) else turn
    text = checked_text(text, f"{place}, turn {index}", "the key 'utterance'").strip()
    return text, index % 2 if speaker is None else int(str(speaker).lower() in _USERS)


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
            _field(content, (key,), place) for key in ("target_dlg", "support_dlgs", "predict_turn")
        )
        if target is None or not (isinstance(support, list) and support and isinstance(turn, int)):
            raise UserError(
                f'{place} is no episode. Give {{"target_dlg": ID, "support_dlgs": [ID, ...], "predict_turn": N}}.'
            )
        for name in (str(each) for each in (target, *support) if str(each) not in dialogues):
            raise UserError(
                f"{place} names the dialogue '{name}', which --data does not hold. Give all of them."
            )
        if target in support:
            raise UserError(f"{place}: the target is one of its own support dialogues. Take it out of them.")
        found = dialogues[str(target)]
        if not 0 < turn <= len(found.turns):
            raise UserError(f"{place}: predict_turn must be from 1 to {len(found.turns)}, and is {turn}.")
        yield Episode(found, turn, [dialogues[str(each)] for each in support])
