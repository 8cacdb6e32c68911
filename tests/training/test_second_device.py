import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.launch
def test_what_runs_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "support.second_device", *map(str, sorted(HERE.parent.glob("*/on_second_device.py")))]
    result = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]


def check_gpu(log, *options):
    """The script's exit status and each job's verdict, with the simulated device in every process."""
    paths = (
        HERE.parent / "support/simulating",
        HERE.parent,
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    )
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [
        HERE.parents[1] / "scripts/check-gpu",
        "--tiny",
        "--device",
        "simulated",
        "--log",
        log,
        *options,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr, log.read_text()[-5000:])
    return result.returncode, dict(line[2:].split(" | ")[:2] for line in result.stdout.splitlines()[2:])


@pytest.mark.launch
def test_check_gpu_passes_there(tmp_path):
    status, verdicts = check_gpu(tmp_path / "log", "--minutes", "30")
    assert (verdicts.pop("nccl"), verdicts.pop("tests")) == ("skipped", "skipped")
    assert verdicts.keys() >= {"shrink-1.7b", "shrink-8b-wide", "distill", "lora", "lm", "resume-shrink"}
    assert set(verdicts.values()) == {"passed"}
    assert status == 0


@pytest.mark.launch
def test_check_gpu_goes_on_past_a_process_that_dies(tmp_path):
    script = """
import os, gpu_check
gpu_check.JOBS["lm"] = lambda check: check._apart(os._exit, 3)
gpu_check.JOBS["lora"] = lambda check: gpu_check.Result(note=check._apart(str, "ran"))
gpu_check.main()
"""
    options = "--tiny", "--device", "cpu", "--jobs", "lm", "lora", "--log", tmp_path / "log"
    command, folder = [sys.executable, "-c", script, *options], HERE.parents[1] / "benchmarks"
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.stdout.splitlines()[2:] == [
        "| lm | FAILED |  |  |  | Its process ended with status 3 |",
        "| lora | passed |  |  |  | ran |",
    ]
    assert result.returncode == 1
