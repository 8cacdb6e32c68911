import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import parelm
from parelm.core.errors import warn_once
from parelm.runtimes.llamacpp import llama_cpp_installed

from support import tiny

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run tests that are marked")


def pytest_collection_modifyitems(config, items):
    """With --all nothing is skipped, so that a missing resource fails."""
    # The longest test goes first, or the other workers would wait for it.
    items.sort(key=lambda item: item.path.name != "test_second_device.py")
    if config.getoption("--all"):
        return
    available = {
        "converter": False,
        "data": "PARELM_DATA" in os.environ,
        "harness": False,
        "hub": False,
        "launch": False,
        "llama": llama_cpp_installed(),
        "node": False,
        "ollama": False,
        "optimum": "PARELM_OPTIMUM" in os.environ,
        "server": False,
        "slow": False,
        "triton": find_spec("triton") is not None,
    }
    begun = set()
    for item in items:
        available["sweep"] = item.function not in begun
        begun.add(item.function)
        for marker, present in available.items():
            if item.get_closest_marker(marker) and not present:
                item.add_marker(pytest.mark.skip(reason=f"marked '{marker}'; see docs/development.md"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    warn_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """So that no test reads or leaves a timing in the user's."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setattr("platformdirs.user_cache_path", lambda _: folder)
        yield


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ["PARELM_DATA"])


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(tiny.story(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def short_text(tmp_path_factory):
    """An epoch is about six steps, so that a short run crosses its end."""
    path = tmp_path_factory.mktemp("short") / "story.txt"
    path.write_text(tiny.story(45), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(text, tmp_path_factory):
    """A finished run, which tests must not change."""
    return parelm.train(tiny.recipe(steps=60), data=text, out=tmp_path_factory.mktemp("trained"))
