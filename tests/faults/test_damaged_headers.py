"""Whatever a stored file's settings are changed to, it is read or refused, and never gives a traceback."""

import json
import random
import shutil
from contextlib import suppress

import pytest
import yaml

import parelm
from parelm.core.errors import RunError, UserError

from support import tiny

ODD_VALUES = [None, -1, 0, 2.5, "", "x", [], [[]], {}, {"kind": 1}, True, 10**12]
TRIALS = 25


def places(value, path=()):
    yield path
    entries = (
        value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    )
    for key, inner in list(entries)[:40]:
        yield from places(inner, (*path, key))


def changed(content, chance):
    *parents, last = chance.choice(list(places(content))[1:])
    owner = content
    for key in parents:
        owner = owner[key]
    if chance.random() < 0.2:
        del owner[last]
    else:
        owner[last] = chance.choice(ODD_VALUES)
    return content


@pytest.fixture(scope="module")
def stored(short_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    recipe = tiny.recipe(steps=1, methods=[{"kind": "qat", "bits": 4}])
    parelm.train(recipe, data=short_text, out=folder / "run")
    parelm.prepare(recipe, data=short_text, out=folder / "shards")
    parelm.prepare(recipe, {"data.layout": "lines"}, data=short_text, out=folder / "lines")
    return folder, recipe


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "run/model/config.json",
        "run/model/tokenizer_config.json",
        "run/model/tokenizer.json",
        "run/run.json",
        "run/recipe.yaml",
        "shards/prepared.json",
        "shards/valid/tokens.json",
        "lines/valid/examples.json",
    ],
)
def test_a_changed_header_is_read_or_refused(name, stored, short_text, tmp_path):
    (original, recipe), chance, faults = stored, random.Random(name), []
    folder = shutil.copytree(original, tmp_path / "copy")
    top = folder / name.partition("/")[0]
    for _ in range(TRIALS):
        text = (original / name).read_text("utf-8")
        content = changed((yaml.safe_load if name.endswith("yaml") else json.loads)(text), chance)
        (folder / name).write_text(json.dumps(content))
        try:
            with suppress(UserError, RunError):
                if name.count("/") == 1 and top.name == "run":
                    parelm.train(recipe, data=short_text, out=top)
                else:
                    parelm.evaluate(folder / "run", short_text if top.name == "run" else top, max_tokens=40)
        except Exception as error:
            faults.append(f"{error!r:.150}")
    assert not faults
