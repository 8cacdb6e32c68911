"""The scripts in examples/ run, on tiny models."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from support import chats, encoders

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def printed_by(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "0.01"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_chat_model_for_ollama(printed_by, tmp_path):
    named = re.search(r"-f (\S+)", printed_by("chat_for_ollama.py", chats.checkpoint(tmp_path / "model")))[1]
    assert "<|im_start|>assistant" in (tmp_path / named).read_text("utf-8")


@pytest.mark.slow
def test_a_classifier_for_a_server(printed_by, tmp_path):
    texts = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
    lines = printed_by(
        "classifier_for_a_server.py", texts, encoders.checkpoint(tmp_path / "model", "classes")
    )
    assert [line.split("\t")[0] in encoders.CLASSES for line in lines.splitlines()] == [True] * 3


@pytest.mark.slow
def test_an_embedder(printed_by, tmp_path):
    texts = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
    line = printed_by("embedder.py", texts, encoders.checkpoint(tmp_path / "model", "embeddings"))
    assert float(line.split()[-1]) > 0.8
