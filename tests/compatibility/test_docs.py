"""The examples in the docs run."""

import re
import runpy
from pathlib import Path

import pytest

from parelm.core.yaml_text import parse_yaml
from parelm.recipes.loading import load_recipe

from support import examples, tiny

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language, *pages):
    return [
        block
        for page in pages
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


@pytest.mark.slow
def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("story.txt").write_text(tiny.story(), "utf-8")
    for block in blocks("python", DOCS / "reference/python.md", DOCS / "guides/extending.md"):
        if module := re.match(r"# In (\w+\.py)", block):
            Path(module[1]).write_text(block)
        else:
            exec(block, {})
    assert Path("story.gguf").is_file()
    assert Path("runs/clamped/model").is_dir()


@pytest.mark.parametrize("block", blocks("yaml", *sorted(DOCS.rglob("*.md"))), ids=lambda block: block[:40])
def test_the_recipe_examples_are_valid(block):
    values = parse_yaml(block.replace("schedule.yaml", str(examples.SCHEDULE)), "example")
    recipe = values if "stages" in values else tiny.recipe({"steps": 1, **values}, name="teacher")
    assert len(load_recipe(recipe).stages) > 1


def test_the_table_of_families_is_the_registrys():
    table = runpy.run_path(str(DOCS.parent / "scripts/family_table.py"))["table"]()
    assert table in (DOCS / "reference/families.md").read_text("utf-8"), (
        "paste the output of scripts/family_table.py"
    )
