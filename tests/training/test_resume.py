"""A run that is killed and started again ends as an unbroken one does."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest

import parelm

from support import examples, killing, tiny

PARTS = examples.every_part()


def history(folder):
    return [
        (row["stage"], row["step"], row["loss"])
        for split in ("train", "valid")
        for row in tiny.metrics(folder, split)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_kills_in_steps_and_saves_change_no_bit(part, short_text, tmp_path):
    recipe, chance = examples.two_stages(PARTS[part]), random.Random(part)
    short_text = examples.data_for(PARTS[part], short_text, tmp_path)
    assert killing.train_until(None, recipe, short_text, tmp_path / "unbroken")
    resumed_from, extra = set(), 0
    moments = (34, 60) if "meta" in PARTS[part] else (17, 34)  # Its steps draw more batches.
    while not killing.train_until(chance.randint(*moments) + extra, recipe, short_text, tmp_path / "killed"):
        resumed_from.add(max((path.name for path in tmp_path.glob("killed/checkpoints/stage-*")), default=""))
        # Until the first stage has begun, tokenizing starts afresh.
        extra = 0 if (tmp_path / "killed/metrics.jsonl").exists() else extra + 15
    assert any("stage-002" in name and 2 <= int(name[-2:]) <= 10 for name in resumed_from)
    weights = tiny.stored_weights(tmp_path / "killed")
    assert tiny.same_tensors(weights, tiny.stored_weights(tmp_path / "unbroken"))
    assert history(tmp_path / "killed") == history(tmp_path / "unbroken")
    base = tmp_path / "killed/stages/base/model.safetensors"
    assert base.read_bytes() != (tmp_path / "killed/model/model.safetensors").read_bytes()


def test_a_timed_stage_resumes_with_the_time_that_is_left(short_text, tmp_path):
    recipe = tiny.recipe(steps=None, minutes=0.02) | {"checkpoint": {"every": 1}}
    assert not killing.train_until(50, recipe, short_text, tmp_path)
    first_row = tiny.metrics(tmp_path)[0]
    run = parelm.train(recipe, data=short_text, out=tmp_path)
    assert tiny.metrics(tmp_path)[0] == first_row
    assert run.report["stages"][0]["training"]["steps"] == len(tiny.metrics(tmp_path))


@pytest.mark.launch
def test_signals_from_outside_lose_nothing(short_text, tmp_path):
    recipe = examples.two_stages(PARTS["method:qat"], steps=120) | {"checkpoint": {"every": 25}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    out = tmp_path / "stopped"
    command = [
        sys.executable,
        "-m",
        "parelm",
        "train",
        tmp_path / "recipe.yaml",
        "--data",
        short_text,
        "--out",
        out,
    ]
    for number, rows, status in (
        (signal.SIGINT, 20, 130),
        (signal.SIGKILL, 60, -9),
        (signal.SIGTERM, 100, 130),
    ):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            log = out / "metrics.jsonl"
            while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= rows):
                time.sleep(0.002)
            process.send_signal(number)
            message = process.communicate()[1]
        assert process.returncode == status
        assert status != 130 or f"Saved step {tiny.metrics(out)[-1]['step']} of second" in message
    for folder in (out, tmp_path / "unbroken"):
        parelm.train(recipe, data=short_text, out=folder)
    assert tiny.same_tensors(tiny.stored_weights(out), tiny.stored_weights(tmp_path / "unbroken"))
