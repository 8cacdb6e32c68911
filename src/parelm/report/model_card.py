"""The README.md of a shipped folder. It is published, so it holds no path and none of the user's examples."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from parelm.models.io.origin import Origin
from parelm.report.headlines import headlines
from parelm.report.result_table import result_table
from parelm.report.summary import result_of
from parelm.tasks.registry import task_named

_SHOWN_LABELS = 30
_PURPOSES = {
    "text-generation": "It continues a text.",
    "text-classification": "It reads a text, and gives it labels or scores.",
    "token-classification": "It reads a text, and tags each word.",
    "sentence-similarity": "It turns a text into a vector, so that texts of like meaning lie near each other.",
    "text-ranking": "It scores how well a passage answers a query.",
}


def model_card(
    origin: Origin | None,
    report: dict[str, Any],
    usage: dict[str, str],
    is_chat_model: bool = False,
    labels: Sequence[str] = (),
    license_files: Sequence[str] = (),
) -> str:
    """`usage` has the commands that run it from its folder, by what they need."""
    task = task_named(report["stages"][-1]["task"])
    header = {} if origin is None else origin.header()
    header |= {"tags": ["parelm", *(row["format"] for row in report["exports"])]}
    header |= {"pipeline_tag": task.pipeline_tag} if task.pipeline_tag else {}
    made_from = "" if origin is None else f" from {_as_text(next(iter(origin.base_models), origin.name))}"
    about = [f"This is {'a chat model' if is_chat_model else task.noun}, made{made_from} with parelm."]
    about.append(
        "It answers in a conversation." if is_chat_model else _PURPOSES.get(task.pipeline_tag or "", "")
    )
    if report.get("checks_answers") and report["learned_from_data"]:
        is_json = result_of(report)[report["verdict"]["split"]].get("parsed") is not None
        about.append(
            f"It was made for one job, whose answers are {'JSON or tool calls' if is_json else 'short'}."
        )
    if labels:
        more = f", and {len(labels) - _SHOWN_LABELS:,} more" if len(labels) > _SHOWN_LABELS else ""
        about.append(f"Its labels are {', '.join(map(_as_text, labels[:_SHOWN_LABELS]))}{more}.")
    sections = [
        " ".join(filter(None, about)),
        "## Results",
        "\n".join(f"- {line}" for line in headlines(report)),
        _table(result_table(report)),
        "## Run it",
        *(f"{lead}, from this folder:\n\n```\n{command}\n```" for lead, command in usage.items()),
        *_license(origin, license_files),
    ]
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(sections) + "\n"


def _table(columns: dict[str, list[str]]) -> str:
    rows = [list(map(_as_text, row)) for row in (columns, *zip(*columns.values(), strict=True))]
    rows.insert(1, ["---", *["--:"] * (len(columns) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _license(origin: Origin | None, files: Sequence[str]) -> list[str]:
    sentences = []
    if origin is not None and origin.license:
        sentences.append(f"The base model's license is {_as_text(origin.license_name or origin.license)}.")
    if files:
        sentences.append(f"Its terms came with it, in {', '.join(map(_as_text, files))}.")
    return ["## License", " ".join(sentences)] if sentences else []


def _as_text(text: str) -> str:
    """On one line, and with nothing that Markdown would take for markup, a link or a table's border."""
    return re.sub(r"[\\`*\[\]<>|&~$@:]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
