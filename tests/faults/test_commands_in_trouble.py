"""Each fault loses nothing that was saved, says what to do, and ends with a status other than 0."""

import errno
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.runner.run_folder import RunFolder

from support import killing, labelled, tiny


@pytest.fixture
def train(text, tmp_path):
    (tmp_path / "r.yaml").write_text(json.dumps(tiny.recipe(steps=8) | {"checkpoint": {"every": 2}}))

    def run(*more, data=text):
        arguments = ["train", tmp_path / "r.yaml", "--data", data, "--out", tmp_path / "run", *more]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_fails_the_command_and_the_same_command_then_finishes(
    train, tmp_path, monkeypatch
):
    assert train("export=onnx").exit_code == 0
    expected, flush, failures = tiny.stored_weights(tmp_path / "run"), os.fsync, 0
    for room in range(0, 200, 5):
        shutil.rmtree(tmp_path / "run")
        writes = iter(range(room))

        def filling(descriptor, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            flush(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            result = train("export=onnx")
        if result.exit_code == 0:
            break
        failures += 1
        assert (result.exit_code, "again" in result.stderr) == (1, True)
        assert train("export=onnx").exit_code == 0
        assert tiny.same_tensors(tiny.stored_weights(tmp_path / "run"), expected)
    assert 8 < failures < 40


@pytest.mark.slow
def test_a_kill_during_an_export_leaves_no_file_under_its_name(trained, tmp_path):
    before, path = contents(trained.folder), tmp_path / "model.onnx"
    assert not killing.survives(killing.export_until_compared, trained.folder, path)
    assert not path.exists()
    assert parelm.export(trained, path, format="onnx").agreement
    assert [entry.name for entry in tmp_path.iterdir()] == ["model.onnx"]
    assert contents(trained.folder) == before


def test_a_folder_in_use_other_files_and_changed_data_are_refused_untouched(train, tmp_path):
    assert train().exit_code == 0
    (tmp_path / "other.txt").write_text(tiny.story(seed=1), "utf-8")
    before = contents(tmp_path / "run")
    with RunFolder(tmp_path / "run").claimed():
        results = {"Another run is using": train()}
    results["has changed since"] = train(data=tmp_path / "other.txt")
    assert contents(tmp_path / "run") == before
    (tmp_path / "run/run.json").unlink()
    results["holds other files"] = train()
    assert all(
        outcome.exit_code == 2 and cause in outcome.stderr and "--out" in outcome.stderr
        for cause, outcome in results.items()
    )


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ("", [], "holds no text. Check --data"),
        ("\ufeff", [], "holds no text. Check --data"),
        (tiny.story(12), ["data.context=512"], "too few for one window of 512. Give more text"),
        (tiny.story(), ["model.max_length=8"], "only 8 positions. Set it to 8"),
    ],
    ids=["empty", "mark", "short", "long context"],
)
def test_text_or_a_context_that_cannot_work_is_refused_and_leaves_the_folder_usable(
    content, more, message, train, tmp_path
):
    (tmp_path / "a.txt").write_text(content, "utf-8")
    result = train(*more, data=tmp_path / "a.txt")
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert train().exit_code == 0


class NoSuchModel(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET


def command(*arguments, **environment):
    plain = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    return subprocess.run(
        [sys.executable, "-m", "parelm", *arguments],
        env=plain | environment,
        capture_output=True,
        timeout=300,
    )


@pytest.mark.launch
@pytest.mark.parametrize("reachable", [True, False])
def test_an_unknown_model_or_an_unreachable_hub_is_named(reachable, text, tmp_path):
    """The hub is a server of the test's own. It is unreachable when its port is held and it does not listen."""
    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchModel, bind_and_activate=False) as server:
        server.server_bind()
        if reachable:
            server.server_activate()
            threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        result = command("eval", "nobody/nothing", "--data", text, **hub)
        if reachable:
            server.shutdown()
    assert result.returncode == 2
    assert b"nobody/nothing" in result.stderr
    assert (
        b"The hub has no public model" if reachable else b"Check the name and the network"
    ) in result.stderr
    assert b"Traceback" not in result.stderr


@pytest.mark.launch
def test_accents_in_paths_and_data_survive_an_ascii_locale(tmp_path):
    data, out = tmp_path / "mes données.CSV", tmp_path / "résultat é"
    clean = labelled.text("classes").replace("bread", "bread 🙂")
    data.write_bytes(clean.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "r.yaml").write_text(json.dumps(labelled.recipe("classes", steps=60) | {"export": "onnx"}))
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert command("train", tmp_path / "r.yaml", "--data", data, "--out", out, **locale).returncode == 0
    printed = command("predict", out / "model.onnx", "--data", data, **locale).stdout
    assert printed == labelled.with_right_answers("classes", clean).encode()


@pytest.mark.launch
def test_sigterm_outside_training_clears_up_and_exits_with_130(tmp_path):
    (tmp_path / "a.txt").write_text(tiny.story() * 3000, "utf-8")
    arguments = ["prepare", "--data", tmp_path / "a.txt", "--out", tmp_path / "shards", "data.tokenizer=byte"]
    with subprocess.Popen([sys.executable, "-m", "parelm", *arguments]) as process:
        while process.poll() is None and not (tmp_path / ".shards.partial").exists():
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 130
    assert [entry.name for entry in tmp_path.iterdir()] == ["a.txt"]
