"""Finds the task files. A module with `TASKS` joins by being in this package."""

import functools

from parelm.core.registry import import_modules
from parelm.tasks.base import Task


@functools.cache
def tasks() -> dict[str, Task]:
    return {
        task.name: task for module in import_modules("parelm.tasks") for task in getattr(module, "TASKS", ())
    }


def task_named(name: str) -> Task:
    return tasks()[name]
