"""Groups as users start them: `--processes`, and torchrun."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

import parelm
from parelm.training.distributed.launching import _sharing_this_machine

from support import examples, nodes, tiny


def started(recipe, text, folder):
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    arguments = ["train", folder / "recipe.yaml", "--data", text, "--out", folder / "run"]
    return [str(argument) for argument in arguments]


@pytest.mark.launch
def test_two_local_processes_end_with_one_processs_weights(short_text, tmp_path):
    recipe = tiny.recipe(methods=[examples.PRUNE_FIRST], optimizer="sgd")
    for processes in (1, 2):
        parelm.train(recipe, data=short_text, out=tmp_path / str(processes), processes=processes)
    ours, theirs = (parelm.load(tmp_path / name).model.state_dict() for name in "21")
    assert all(ours[name].allclose(theirs[name], atol=1e-5) for name in theirs)
    assert len(list(tmp_path.glob("2/checkpoints/*/state*.safetensors"))) == 2


@pytest.mark.launch
@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("worker", signal.SIGKILL, 1, "Failed: Process 1 was killed by signal 9"),
        ("rank-zero", signal.SIGKILL, -9, ""),
        ("rank-zero", signal.SIGINT, 130, "Saved step"),
    ],
)
def test_a_hogwild_run_that_loses_a_process_fails_and_leaves_no_orphan(
    victim, number, status, message, short_text, tmp_path
):
    recipe = tiny.recipe(steps=100_000) | {"parallel": {"kind": "hogwild", "processes": 2}}
    command = [sys.executable, "-m", "parelm", *started(recipe, short_text, tmp_path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as rank_zero:
        try:
            nodes.wait_for_rows(tmp_path / "run", 5, rank_zero)
            (worker,) = psutil.Process(rank_zero.pid).children()
            (worker if victim == "worker" else rank_zero).send_signal(number)
            errors = rank_zero.communicate(timeout=60)[1]
        finally:
            rank_zero.kill()
    assert (rank_zero.returncode, message in errors, "Traceback" in errors) == (status, True, False)
    assert nodes.ends(worker)


@pytest.mark.launch
def test_two_nodes_outlive_a_killed_worker_with_the_weights_of_an_unbroken_run(short_text, tmp_path):
    recipe = examples.two_stages(examples.every_part()["method:qat"], steps=150) | {
        "checkpoint": {"every": 20}
    }
    first, second = nodes.run_on_two_nodes(
        started(recipe, short_text, tmp_path), tmp_path / "run", kill_after=70
    )
    with _sharing_this_machine(2):  # A thread each, as under torchrun.
        unbroken = parelm.train(recipe, data=short_text, out=tmp_path / "unbroken", processes=2)
    assert tiny.same_tensors(tiny.stored_weights(tmp_path / "run"), tiny.stored_weights(unbroken.folder))
    assert "second: resuming from step" in first + second
    assert (first + second).count("report.html and report.json are in") == 1
