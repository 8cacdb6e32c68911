"""The demo: `compress`, scaled down, on the reference text that ships with Python."""

import json
from pathlib import Path
from pydoc_data.topics import topics

DEMO_OVERRIDES = {
    "data.tokenizer.vocab_size": 1024,
    "data.context": 128,
    "teacher.model": {"kind": "transformer", "layers": 4, "width": 128, "heads": 4, "dropout": 0.1},
    "teacher.steps": 400,
    "student.model": {"kind": "transformer", "layers": 2, "width": 96, "heads": 3},
    "student.steps": 400,
    "prune.steps": 80,
    "quantize.steps": 40,
    "batch_size": 8,
    "export": ["onnx", "gguf"],
}


def write_demo_text(folder: Path) -> Path:
    """Topics repeat each other's paragraphs, and a repeat in the held-out end would flatter every score."""
    seen: set[str] = set()
    path = folder / "python-reference.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for topic in topics.values():
            paragraphs = [paragraph for paragraph in topic.split("\n\n") if paragraph not in seen]
            seen.update(paragraphs)
            file.write(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")
    return path
