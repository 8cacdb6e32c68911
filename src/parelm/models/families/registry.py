"""Finds the family files. A module with a `FAMILY` joins by being in this package."""

import functools
from collections.abc import Mapping
from typing import Any

from parelm.core.registry import import_modules
from parelm.models.families.base import Family

CODE_HOME = "code_home"  # Our own key in a config: the folder or hub name that has the model's class.


@functools.cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    found = [
        module.FAMILY for module in import_modules("parelm.models.families") if hasattr(module, "FAMILY")
    ]
    return {model_type: family for family in found for model_type in family.model_types}


def family_of(config: Mapping[str, Any]) -> Family | None:
    """None too for a model that brings its own code, which may do anything under a known name."""
    return None if CODE_HOME in config else families().get(config["model_type"])
