"""Finds a task by its name. A module with `TASKS` joins by being in this package."""

from parelm.data.task_spec import spec_of, task_specs
from parelm.tasks.base import Task


def task_named(name: str) -> Task:
    task = spec_of(name)
    assert isinstance(task, Task)
    return task


def tasks() -> dict[str, Task]:
    return {name: task_named(name) for name in task_specs()}
