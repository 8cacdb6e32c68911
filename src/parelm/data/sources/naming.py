"""Which split a file's name, or its folder's, puts it in."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from parelm.data.readers.decoding import content_name, content_suffix
from parelm.data.readers.fields import SPLIT_WORDS, SPLIT_WORDS_BEFORE_0_8
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import SENTENCE_SUFFIXES
from parelm.data.readers.rows import holds_rows

log = logging.getLogger(__name__)

Words = tuple[str, ...]

# As in test_set, evaldata and hold-out.
_WITH_FILLER = re.compile(
    rf"(?<![^\W\d_])({'|'.join(SPLIT_WORDS)})[-_. ]?(data[-_ ]?set|set|data|split)(?![^\W\d_])"
)
_HELD_OUT = re.compile(r"(hold|held)[-_ ]out")
_EVALUATION = ("eval", "evals", "evaluation")
# These also end the titles of documents, such as child_development.txt.
_ORDINARY_WORDS = ("evaluation", "development", "testing", "validate")


def _known_words(options: ReadOptions) -> dict[str, str]:
    return SPLIT_WORDS_BEFORE_0_8 if options.before_0_8 else SPLIT_WORDS


def _spelled_plainly(name: str, options: ReadOptions) -> str:
    name = name.lower()
    return name if options.before_0_8 else _WITH_FILLER.sub(r"\1", _HELD_OUT.sub(r"\1out", name))


def _words_of(file: Path, options: ReadOptions) -> Words:
    """The name without its extension and its shard numbers."""
    stem = _spelled_plainly(re.sub(r"\.[a-z]+$", "", content_name(file)), options)
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+", "", stem)))


def _last_word(words: Words, options: ReadOptions) -> str | None:
    last = words[-1] if words else None
    return (
        last if last in _known_words(options) and not (last in _ORDINARY_WORDS and len(words) > 1) else None
    )


def names_a_split(path: Path, options: ReadOptions) -> bool:
    return _last_word(_words_of(path, options), options) is not None


def _naming_word(file: Path, root: Path, all_names: set[Words], options: ReadOptions) -> str | None:
    """A folder, the name's last word, or a word in which it differs from a file of another split."""
    known, words = _known_words(options), _words_of(file, options)
    folders = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    for word in (*(_spelled_plainly(folder, options) for folder in folders), _last_word(words, options)):
        if word in known:
            return word
    for at, word in enumerate(words):
        others = (other for other in known if other != word) if word in known else ()
        if any((*words[:at], other, *words[at + 1 :]) in all_names for other in others):
            return word
    return None


def grouped_by_split(files: Sequence[Path], root: Path, options: ReadOptions) -> dict[str, list[Path]]:
    """Beside a file that is named for training, a file of examples is of any split that its name has."""
    known, names = _known_words(options), {file: _words_of(file, options) for file in files}
    all_names = set(names.values())
    words = {file: _naming_word(file, root, all_names, options) for file in files}
    anywhere = {file: next((word for word in names[file] if word in known), None) for file in files}
    has_training_file = any(known.get(words[file] or anywhere[file] or "") == "train" for file in files)
    for file in files:
        if words[file] is None and (word := anywhere[file]) is not None and known[word] != "train":
            has_examples = holds_rows(file) or content_suffix(file) in SENTENCE_SUFFIXES
            if has_training_file and (has_examples or word == names[file][-1]) and not options.before_0_8:
                words[file] = word
            elif has_examples or word not in _ORDINARY_WORDS:
                log.warning("%s counts as training text. If it is not, name it with --valid or --test", file)
    splits = {word: known[word or "train"] for word in words.values()}
    # In train, dev and eval, the last is the test.
    others = {split for word, split in splits.items() if word not in _EVALUATION}
    if "valid" in others and "test" not in others:
        splits |= dict.fromkeys(_EVALUATION, "test")
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(splits[words[file]], []).append(file)
    return groups
