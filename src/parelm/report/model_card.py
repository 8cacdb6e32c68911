"""The README.md of a shipped folder: the hub's header, and the run's measured figures."""

from pathlib import Path
from typing import Any

import yaml

from parelm.models.io.origin import Origin
from parelm.report.headlines import headlines
from parelm.report.summary import findings_of, table_of
from parelm.tasks.registry import task_named


def model_card(origin: Origin | None, report: dict[str, Any]) -> str:
    task = task_named(report["stages"][-1]["task"])
    header = {} if origin is None else origin.header()
    header |= {
        "pipeline_tag": task.pipeline_tag,
        "tags": ["parelm", *(row["format"] for row in report["exports"])],
    }
    columns = table_of(report)
    rows = [
        [title.replace("\n", " ") for title in columns],
        ["---"] * len(columns),
        *zip(*columns.values(), strict=True),
    ]
    made_from = "" if origin is None else f" from {origin.name}"
    text = "\n\n".join(
        [
            f"This is {task.noun}, made{made_from} with parelm. The table has each step from the original to the file.",
            *headlines(report),
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
            "\n".join(f"- {line}" for line in findings_of(report)),
        ]
    )
    for row in report["originals"]:  # The card is published, and a folder's path is nobody else's business.
        if Path(row["name"]).is_absolute():
            text = text.replace(row["name"], Path(row["name"]).name)
    return f"---\n{yaml.safe_dump(header)}---\n\n{text}\n"
