import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from scipy import stats


@pytest.fixture
def scores(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("paired").Scores()


def add(scores, arm, values, steps=100):
    for seed, value in values.items():
        scores.add(arm, seed, value, steps)


def test_the_interval_is_that_of_a_paired_t_test_by_seed(scores):
    add(scores, "method", {0: 1.0, 1: 5.0, 2: 9.0})
    add(scores, "control", {2: 9.5, 0: 1.4, 1: 5.6})
    found = scores.difference("method", "control")
    expected = stats.ttest_rel([1.0, 5.0, 9.0], [1.4, 5.6, 9.5]).confidence_interval(0.95)
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(expected))
    assert scores.beats("method", "control")[0]
    assert scores.beats("control", "method", higher=True)[0]
    assert not scores.beats("method", "control", by=0.3)[0]


@pytest.mark.parametrize(
    ("seeds", "others", "steps", "message"),
    [
        ((0, 1), (0, 1), 100, "at least 3"),
        ((0, 1, 2), (0, 1, 3), 100, "same seeds"),
        ((0, 1, 2), (0, 1, 2), 99, "steps"),
    ],
)
def test_an_unfair_comparison_is_refused(scores, seeds, others, steps, message):
    add(scores, "method", dict.fromkeys(seeds, 1.0))
    add(scores, "control", dict.fromkeys(others, 2.0), steps)
    with pytest.raises(ValueError, match=message):
        scores.difference("method", "control")


def test_an_interrupted_case_goes_on_after_what_it_has_measured(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    harness, script = importlib.import_module("harness"), tmp_path / "step.py"

    def measure():
        bench = harness.Bench(tmp_path, tmp_path)
        return [bench.run(name, sys.executable, script, name) for name in ("first", "second")]

    script.write_text("import sys; print('early'); sys.exit(sys.argv[1] == 'second')")
    with pytest.raises(subprocess.CalledProcessError):
        measure()
    script.write_text("import time; held = b'x' * 200_000_000; time.sleep(0.5); print('late')")
    first, second = measure()
    assert (first.output, second.output) == ("early\n", "late\n")
    assert first.gigabytes < 0.2 < second.gigabytes
