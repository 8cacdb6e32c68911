"""Finds the license files of the model that a run began from. Most licenses require that they be passed on."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from parelm.core.errors import UserError
from parelm.models.io.adapter_folder import adapter_in, base_of
from parelm.models.io.hub import explaining_failures, locate
from parelm.models.io.peft_folder import ADAPTER_CONFIG
from parelm.recipes.schema import Recipe
from parelm.runner.run_folder import RunFolder

log = logging.getLogger(__name__)

_NAMES = ("LICENSE*", "LICENCE*", "COPYING*", "NOTICE*", "USE_POLICY*")


def license_files(recipe: Recipe) -> list[Path]:
    """One of each name, from the nearest model that has it."""
    found: dict[str, Path] = {}
    for source in _starting_models(recipe):
        for folder in _folders(source, set()):
            for file in sorted(folder.iterdir()):
                if file.is_file() and any(fnmatch(file.name.upper(), name) for name in _NAMES):
                    found.setdefault(file.name, file)
    return list(found.values())


def _starting_models(recipe: Recipe) -> list[str]:
    return [
        source for source in recipe.outside_models() if any(stage.model == source for stage in recipe.stages)
    ]


def _folders(source: str, seen: set[str]) -> Iterator[Path]:
    """The model's own, and then those of the models that it was made from."""
    if source in seen:
        return
    seen.add(source)
    place, earlier = locate(source), []
    if place.is_folder:
        folder = Path(place.name)
        yield from filter(Path.is_dir, [folder, folder / "dist"])
        with suppress(UserError):  # A run's own originals may be gone by now.
            for run in filter(None, (RunFolder(path).stored_recipe() for path in (folder, folder.parent))):
                earlier += _starting_models(run)
    else:
        yield from _downloaded(source)
    with suppress(UserError):
        if (adapter := adapter_in(source)) is not None:
            with base_of(adapter) as base:
                earlier.append(base)
    for base in earlier:
        yield from _folders(base, seen)


def _downloaded(source: str) -> Iterator[Path]:
    from huggingface_hub import snapshot_download

    place = locate(source)
    # With a file that is always there, since the library warns if nothing matches.
    patterns = [
        "config.json",
        ADAPTER_CONFIG,
        *(case(name) for name in _NAMES for case in (str, str.lower, str.title)),
    ]
    try:
        with explaining_failures(source):
            folder = Path(snapshot_download(place.name, revision=place.revision, allow_patterns=patterns))
    except UserError:
        log.warning(
            "The hub gave no answer on the license of %s. If it has a file, add that to dist/", source
        )
        return
    yield folder
