"""`predict.py` and `predict.js` for a shipped encoder. They need only ONNX Runtime and a tokenizer."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.scheme import scheme_of
from parelm.models.io.folder import Bundle
from parelm.tasks.headed import extraction

# As BERT splits running text: at spaces, punctuation and Chinese characters.
_PUNCTUATION = r"\p{P}\p{Han}!-\/:-@\[-`\{-~"
_WORDS = {"tags": rf"[{_PUNCTUATION}]|[^\s{_PUNCTUATION}]+", "calls": extraction.WORDS}


def has_scripts(bundle: Bundle) -> bool:
    """A checkpoint's tagger reads whole texts, and transformers' own pipelines run it."""
    encoder = LabeledEncoder(bundle.tokenizer, bundle.context)
    if (task := bundle.model.task) == "classes":
        is_plain = encoder.reads_as_transformers or "pair_field" not in encoder.scheme.fields
        return is_plain and bundle.tokenizer.bos_id is not None and not encoder.scheme.prompt_for()
    return task in _WORDS and not encoder.scheme.from_checkpoint


def write_scripts(bundle: Bundle, folder: Path) -> None:
    """Labels are the user's text, so they go into a file of data, and never into the scripts."""
    tokenizer, task = bundle.tokenizer, bundle.model.task
    encoder = LabeledEncoder(tokenizer, bundle.context)
    settings: dict[str, Any] = {
        "task": task,
        "labels": scheme_of(tokenizer).labels,
        "context": bundle.context,
    }
    if task == "classes":
        pair = tokenizer.backend.encode(*[tokenizer.settings["eos_token"]] * 2)
        first, second = (pair.sequence_ids.index(text) for text in (0, 1))
        settings |= {"frame": tokenizer.frame, "between": pair.ids[first + 1 : second]}
        settings["space"] = "" if encoder.reads_as_transformers else encoder.word_rules["space"]
    else:
        settings |= encoder.word_rules | {"words": _WORDS[task], "number": extraction.NUMBER.pattern}
    (folder / "predict.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
    for name in ("predict.py", "predict.js"):
        (folder / name).write_bytes(
            resources.files("parelm.exporters").joinpath("shipped", name).read_bytes()
        )
    # Without this, Node would follow whichever project the folder is copied into.
    (folder / "package.json").write_text('{"type": "commonjs"}\n', encoding="utf-8")
