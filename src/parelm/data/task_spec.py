"""What a task declares for the layers below `tasks/`, and how they find that from its name."""

import functools
from typing import TYPE_CHECKING, TypeGuard

from parelm.core.registry import import_modules

if TYPE_CHECKING:
    from parelm.data.labeled.layout import Layout
    from parelm.models.heads import HeadConfig
    from parelm.models.task_model import TaskModel


class TaskSpec:
    """The base of `Task`. A module of `parelm.tasks` declares its tasks by listing them in `TASKS`."""

    name: str  # Stored files know the task by this. A labeled task's is also its `data.layout`.
    noun: str  # For messages, with its article.
    objective: str  # The kind that trains it on its data alone.
    decodes = False  # Whether it writes text, a token at a time.

    # These are a labeled task's.
    layout: "Layout | None" = None
    head: "type[HeadConfig] | None" = None  # No two tasks share one, as a recipe names the task by its head.
    model_class: "type[TaskModel] | None" = None  # It is needed only where a plain `TaskModel` will not do.

    # These are a language model's.
    text_layout = "text"
    contents: tuple[str, ...] = ()  # The kinds of store that it can learn from.
    reads_masks = False

    @property
    def usual_layout(self) -> str:
        """How its files are read, unless `data.layout` says."""
        return self.text_layout if self.layout is None else self.name


@functools.cache
def task_specs() -> dict[str, TaskSpec]:
    """The tasks are imported on first use. They import every lower layer, so no import may call this."""
    modules = import_modules("parelm.tasks")
    return {task.name: task for module in modules for task in getattr(module, "TASKS", ())}


def spec_of(task: str) -> TaskSpec:
    return task_specs()[task]


def labeled_tasks() -> list[str]:
    return [name for name, spec in task_specs().items() if spec.layout is not None]


def layout_for(task: str | None) -> "Layout":
    assert task is not None
    layout = spec_of(task).layout
    assert layout is not None
    return layout


def head_for(task: str) -> "type[HeadConfig]":
    head = spec_of(task).head
    assert head is not None
    return head


def is_labeled(name: str | None) -> TypeGuard[str]:
    """`name` is that of any task, layout or store's content, as it is for the two functions below."""
    return name is not None and name in task_specs() and spec_of(name).layout is not None


def reads_rows(name: str | None) -> bool:
    return is_labeled(name) and layout_for(name).reads_rows


def takes_plain_text(name: str | None) -> bool:
    return is_labeled(name) and layout_for(name).takes_plain_text
