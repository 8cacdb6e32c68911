"""The one sizable text that every Python has: its language reference."""

import json
from pathlib import Path
from pydoc_data.topics import topics


def write_python_reference(folder: Path) -> Path:
    """Topics repeat each other's paragraphs, and a repeat in a held-out end would flatter every score."""
    seen: set[str] = set()
    path = folder / "python-reference.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for topic in topics.values():
            paragraphs = [paragraph for paragraph in topic.split("\n\n") if paragraph not in seen]
            seen.update(paragraphs)
            file.write(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")
    return path
