"""Finds the config class of a model, objective or method from the `kind` in a recipe."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any, Generic, TypeVar

from parelm.core.config import Config, expand_bare_kind
from parelm.core.errors import suggest


class PartConfig(Config):
    """The config of a part that recipes choose by name. Subclasses give `kind` its default."""

    kind: str = ""


outside_modules: set[str] = set()  # The user's own and plugins', which a recipe has named.

P = TypeVar("P", bound=PartConfig)
C = TypeVar("C", bound=PartConfig)


class Registry(Generic[P]):
    """The kinds of one part: those defined anywhere in `package`, and the entry points in `group`.

    The group is public and frozen. The package may move.
    """

    def __init__(self, noun: str, base: type[P], *, package: str, group: str) -> None:
        self._noun = noun
        self._base = base
        self._package = package
        self._group = group
        self._classes: dict[str, type[Any]] = {}
        self._discovered = False

    def register(self, config_type: type[C]) -> type[C]:
        self._classes[config_type.model_fields["kind"].default] = config_type
        return config_type

    def classes(self) -> dict[str, type[P]]:
        if not self._discovered:
            import_modules(self._package)
            self._discovered = True
        return dict(self._classes)

    def parse(self, value: Any) -> P:
        """Build a config from a recipe's entry, importing the user's module if the kind is an import path."""
        return self._parse(value, may_import=True)

    def parse_stored(self, value: Any) -> P:
        """Build a config from a stored file, which must never cause an import."""
        return self._parse(value, may_import=False)

    def _parse(self, value: Any, may_import: bool) -> P:
        if isinstance(value, self._base):
            return value
        value = expand_bare_kind(value)
        if not isinstance(value, Mapping) or not isinstance(value.get("kind"), str):
            raise ValueError(f"each {self._noun} needs a 'kind': {', '.join(sorted(self.classes()))}")
        return self._find(value["kind"], may_import).model_validate(value)

    def _find(self, kind: str, may_import: bool) -> type[P]:
        if ":" in kind:
            found = import_path(kind, may_import)
        elif kind in self.classes():
            found = self._classes[kind]
        else:
            plugins = entry_points(group=self._group)
            if kind not in plugins.names:
                known = [*self._classes, *plugins.names]
                raise ValueError(f"unknown {self._noun} '{kind}'. {suggest(kind, known)}")
            outside_modules.add(plugins[kind].module)
            found = plugins[kind].load()
        if not (isinstance(found, type) and issubclass(found, self._base)):
            raise ValueError(f"'{kind}' must name a subclass of parelm.{self._base.__name__}")
        return found


def import_modules(package: str) -> list[ModuleType]:
    """Those in a package and its subpackages."""
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(module.name) for module in found]


def import_path(path: str, may_import: bool = True) -> Any:
    module, _, name = path.partition(":")
    if not may_import and module not in sys.modules:
        raise ValueError(f"'{path}' is defined outside parelm. Import {module} first, if you trust it")
    outside_modules.add(module)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import '{path}': {error}. Install it, or add it to PYTHONPATH") from None
