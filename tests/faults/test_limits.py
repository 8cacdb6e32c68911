"""Hostile files are refused quickly, in a process that may hold little memory, and no file can run code."""

import bz2
import gzip
import json
import lzma
import pickle
import subprocess
import sys
import zipfile

import pyarrow
import pytest
import torch
from pyarrow import parquet
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.data.readers.decoding import zstd
from parelm.data.sources.splits import find_splits
from parelm.recipes.loading import load_recipe
from parelm.runner import memory

from support import tiny

# The cap is counted from what the imports have taken.
READ_UNDER_A_CAP = """
import resource, sys, psutil
from parelm.core.errors import UserError
from parelm.data.sources.splits import find_splits
from parelm.recipes.loading import load_recipe
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (400 << 20)] * 2)
for path in sys.argv[1:]:
    try:
        print(load_recipe(path) if ".yaml" in path else find_splits(path))
    except UserError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    megabyte = gzip.compress(b"word " * 200_000, mtime=0)
    aliases = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    # Those of 260 MB stay under the limit on decompression, and would still exceed the cap if they were held.
    files = {
        "endless.txt.gz": (megabyte * 4000, "over 500 times its size"),
        "line.jsonl.gz": (gzip.compress('{"text": "é'.encode()) + megabyte * 260, "line 1 is over 64 MiB"),
        "record.json.gz": (gzip.compress('[{"text": "é'.encode()) + megabyte * 260, "line 1 is over 64 MiB"),
        "deep.jsonl": (b'{"a":' * 200_000, "nested too deeply"),
        "deep.json": (b'[{"a":' * 200_000, "nested too deeply"),
        "aliases.yaml": (aliases.encode(), "over 100,000 values"),
        "loop.yaml": (b"stages: &a [*a]", "50 levels"),
        "deep.yaml": (b"[" * 1000, "50 levels"),
        "long.yaml.gz": (gzip.compress("é".encode()) + megabyte * 260, "over 1 MiB"),
    }
    for suffix, compress in ((".bz2", bz2.compress), (".xz", lzma.compress), (".zst", zstd.compress)):
        files[f"line.csv{suffix}"] = compress("wörd ".encode() * 200_000) * 1000, "line 1 is over 64 MiB"
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.txt", "w") as file,
    ):
        for _ in range(270):
            file.write(bytes(1 << 20))
    files["a.zip"] = b"", "over 500 times its size"
    command = [sys.executable, "-c", READ_UNDER_A_CAP, *(tmp_path / name for name in files)]
    lines = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=120
    ).stdout.splitlines()
    for line, (name, (_, message)) in zip(lines, files.items(), strict=True):
        assert name in line
        assert message in line


def test_a_parquet_file_whose_dictionary_stands_for_gigabytes_is_refused(tmp_path):
    repeats = pyarrow.DictionaryArray.from_arrays([0] * 10_000, ["word " * 80_000])
    parquet.write_table(pyarrow.table({"text": repeats}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(UserError, match="over 500 times its size"):
        find_splits(str(tmp_path / "a.parquet"))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.slow
def test_no_recipe_schedule_weights_or_model_runs_code(text, tmp_path):
    proof, folder = tmp_path / "ran", tmp_path / "hf"
    (tmp_path / "a.yaml").write_text(f"stages: !!python/object/apply:open ['{proof}', w]")
    (tmp_path / "a.pth").write_bytes(pickle.dumps(Touch(proof), protocol=2))
    parelm.export(tiny.bundle("gpt2"), folder, format="hf")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch(proof)}, folder / "pytorch_model.bin")

    def with_code_of_its_own():
        (folder / "own.py").write_text(f"open({str(proof)!r}, 'w')")
        mapped = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": mapped}))
        parelm.load(folder)

    for attempt in (
        lambda: load_recipe(tmp_path / "a.yaml"),
        lambda: load_recipe(tiny.recipe(methods=[{"kind": "distiller", "file": str(tmp_path / "a.yaml")}])),
        lambda: parelm.train(tiny.recipe(init=str(tmp_path / "a.pth")), data=text, out=tmp_path / "run"),
        lambda: parelm.load(folder),
        with_code_of_its_own,
    ):
        with pytest.raises(UserError):
            attempt()
        assert not proof.exists()


OWN_CODE = """
import transformers

class Config(transformers.GPT2Config):
    model_type = "own"

class Model(transformers.GPT2LMHeadModel):
    config_class = Config
"""


def test_a_models_own_code_runs_only_by_the_flag_also_once_it_is_trained_further(text, tmp_path):
    folder, run, bundle = tmp_path / "models--own", tmp_path / "run", tiny.bundle("gpt2")
    parelm.export(bundle, folder, format="hf")
    (folder / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))

    def loss(model):
        arguments = ["eval", str(model), "--data", str(text), "--max-tokens", "200", "--json"]
        allowed = CliRunner().invoke(app, [*arguments, "--trust-remote-code"], catch_exceptions=False)
        refused = CliRunner().invoke(app, arguments)
        assert (refused.exit_code, "add --trust-remote-code" in refused.stderr) == (2, True)
        return json.loads(allowed.stdout)["loss"]

    assert loss(folder) == pytest.approx(parelm.evaluate(bundle, text, max_tokens=200).loss)
    with parelm.trust_remote_code():
        parelm.train(tiny.recipe(optimizer={"lr": 0.01}), model=folder, data=text, out=run)
        with pytest.raises(UserError, match="an export cannot hold"):
            parelm.export(run, tmp_path / "again", format="hf")
    assert loss(run) < loss(folder)


def test_a_model_beyond_the_memory_is_refused_before_it_is_built(text, tmp_path):
    with pytest.raises(UserError, match=r"weights alone take .* GB"):
        parelm.train(tiny.recipe(), {"model.width": 1 << 16, "model.layers": 400}, data=text, out=tmp_path)


@pytest.mark.parametrize(("rows", "warns"), [(4, False), (64, True)])
def test_a_batch_that_cannot_fit_is_warned_of(rows, warns, text, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(memory, "memory_bytes", lambda _: 1 << 20)
    parelm.train(tiny.recipe(batch_size=rows, steps=1), data=text, out=tmp_path)
    assert ("Lower batch_size" in caplog.text) == warns
