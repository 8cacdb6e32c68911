import pytest
import torch

from parelm.core.clock import Clock
from parelm.core.errors import RunError
from parelm.training import checkpoints as module
from parelm.training.checkpoints import CheckpointConfig, Checkpoints


def saved(folder, *steps, **settings):
    checkpoints = Checkpoints(folder, CheckpointConfig(**settings), 1)
    for step in steps:
        checkpoints.save(step, {"step": step, "weights": [torch.full((100,), float(step))]})
    return checkpoints


def test_only_the_newest_are_kept(tmp_path):
    assert saved(tmp_path, 1, 2, 9, 10).load_newest().state["weights"][0][0] == 10
    assert [path.name[-2:] for path in sorted(tmp_path.iterdir())] == ["09", "10"]


@pytest.mark.parametrize("name", ["state.safetensors", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: data.replace(b"@", b"A").replace(b'p": 2', b'p": 3')]
)
def test_a_damaged_checkpoint_is_skipped_with_a_message(tmp_path, caplog, name, damage):
    checkpoints = saved(tmp_path, 1, 2)
    file = max(tmp_path.iterdir()) / name
    file.write_bytes(damage(file.read_bytes()))
    assert checkpoints.load_newest().state["step"] == 1
    assert "000000002, which is damaged" in caplog.text


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, 1, keep=1)

    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(module, "save_tensors", fill_the_disk)
    with pytest.raises(RunError, match=r"No space left.*resume"):
        saved(tmp_path, 2, keep=1)
    assert checkpoints.load_newest().state["step"] == 1
    assert len(list(tmp_path.iterdir())) == 1


def test_no_checkpoint_holds_non_finite_weights(tmp_path):
    checkpoints = saved(tmp_path, 1)
    with pytest.raises(RunError, match="not finite"):
        checkpoints.save(2, {"weights": torch.tensor([1, torch.nan])})
    assert checkpoints.load_newest().state["step"] == 1


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"every": 4}, [4, 8]),
        ({"per_epoch": 2}, [3, 5, 8, 10]),
        ({"per_epoch": 99}, range(1, 11)),
        ({}, []),
    ],
)
def test_when_a_checkpoint_is_due(tmp_path, settings, steps):
    checkpoints = saved(tmp_path, **settings)
    assert [step for step in range(1, 11) if checkpoints.due(Clock(10, 5, step=step))] == list(steps)


def test_a_checkpoint_is_overdue_after_its_minutes(tmp_path):
    assert [saved(tmp_path, minutes=minutes).overdue for minutes in (1e-12, 5, None)] == [True, False, False]
