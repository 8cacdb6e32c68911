"""What the user gives a teacher: the job, some examples, inputs with no answers, and examples to hold out."""

import csv
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from parelm.core.config import Config
from parelm.core.errors import UserError
from parelm.data.chat.chatml import has_one_set_of_tools
from parelm.data.labeled.prompts import Prompt, read_prompts
from parelm.data.readers.fields import LABELS, plain
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import files_by_split, list_files
from parelm.data.sources.holding_out import from_all_over, text_key
from parelm.tasks.headed.extraction import call_in
from parelm.teacher.job import Job, in_form_of, job_of
from parelm.teacher.journal import Row
from parelm.teacher.provenance import LABELER

_FEWEST_TO_HOLD_OUT = 8  # Examples. With fewer, all are needed to show the job.
_MOST_HELD_OUT = 500
_NO_CALL = "None of my tools can do that."


def _listed(labels: Any) -> list[str]:
    parts = (
        next(csv.reader([" ".join(labels.split())], skipinitialspace=True))
        if isinstance(labels, str)
        else labels
    )
    return list(dict.fromkeys(filter(None, (str(part).strip() for part in parts or ()))))


class Teaching(Config):
    teacher: str
    teacher_model: str | None = None
    task: str | None = None
    labels: Annotated[list[str], BeforeValidator(_listed)]
    tools: list[dict[str, Any]] | None = None


def key_of(prompt: Prompt) -> int:
    """Within one process."""
    return text_key(*(message["content"] for message in prompt.conversation.messages))


@dataclass(frozen=True)
class Material:
    job: Job  # With the examples that are not held out.
    inputs: list[Prompt]
    held_out: dict[str, list[Prompt]]
    labelers: dict[int, str]  # Of the examples that an earlier teacher answered, by their keys.
    no_call: str  # What a generative student says then.
    is_tabular: bool  # Whether each is a text with a label.

    @property
    def judged(self) -> str | None:
        """The split on which the teacher is scored. Free text is neither right nor wrong."""
        names = (name for name in ("test", "valid") if name in self.held_out and self.job.kind != "text")
        return next(names, None)

    def row(self, prompt: Prompt, labeler: str | None = None) -> Row:
        """As `distill --data` reads it."""
        answer, marked = prompt.answer, {LABELER: labeler or self.labelers.get(key_of(prompt))}
        if self.is_tabular:
            return {"text": prompt.text, "label": answer} | marked
        said: Row = {"content": json.dumps(answer, ensure_ascii=False) if self.job.kind == "json" else answer}
        if self.job.kind == "calls":
            call = {"content": "", "tool_calls": [{"type": "function", "function": answer}]}
            said = {"content": self.no_call} if answer is None else call
        return {"messages": [*prompt.conversation.messages, {"role": "assistant"} | said]} | marked

    def fingerprint(self) -> str:
        parts = [self.job.examples, self.inputs, *self.held_out.values()]
        said = [[(prompt.conversation.messages, prompt.answer) for prompt in part] for part in parts]
        return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def read_material(teaching: Teaching, paths: dict[str, str], options: ReadOptions) -> Material:
    """`paths` are by the keys of `data`. A row of the data that has no answer is an input."""
    if teaching.labels and teaching.tools:
        raise UserError("An answer is a label or a tool call. Give --labels or --tools, and not both.")
    found, marked, are_labels = _read(paths, options)
    examples = found.pop("train", [])
    inputs = found.pop("inputs")
    everything = [*examples, *inputs, *(prompt for own in found.values() for prompt in own)]
    task, tools = (teaching.task or "").strip() or None, teaching.tools or _tools_in(everything, teaching)
    if not (task or teaching.labels or tools or everything):
        raise UserError("The teacher has no job. Give --task, --labels or --tools, or examples as --data.")
    job = job_of(task, teaching.labels, tools, examples or [*found.get("valid", ())], are_labels)
    system = _shared_system(everything) if job.kind != "text" or task else None
    job = replace(job, task="\n\n".join(filter(None, [system, task])) or None)

    def prepared(prompts: Sequence[Prompt]) -> list[Prompt]:
        bare = [_without_system(prompt) if system else prompt for prompt in prompts]
        return [prompt if prompt.answer is None else in_form_of(job, prompt) for prompt in bare]

    in_words = Counter(
        str(one.answer)
        for one in examples
        if job.kind == "calls" and not (in_form_of(job, one).answer or call_in(one.answer))
    )
    labelers = {key_of(prepared([prompt])[0]): name for prompt, name in marked}
    examples, inputs = prepared(examples), prepared(inputs)
    held_out = {name: prepared(own) for name, own in found.items()}
    if not held_out and (test := _to_hold_out(job, [one for one in examples if key_of(one) not in labelers])):
        held_out["test"] = test
    taken = {key_of(prompt) for own in held_out.values() for prompt in own}
    examples = [example for example in examples if key_of(example) not in taken]
    everything = [*examples, *inputs, *(prompt for own in held_out.values() for prompt in own)]
    return Material(
        replace(job, examples=examples),
        unseen(inputs, taken | set(map(key_of, examples))),
        held_out,
        labelers,
        max(in_words, key=in_words.__getitem__, default=_NO_CALL),
        job.kind == "labels" and all(len(prompt.conversation.messages) == 1 for prompt in everything),
    )


def unseen(prompts: Iterable[Prompt], known: set[int]) -> list[Prompt]:
    """The first of any copies."""
    first: dict[int, Prompt] = {}
    for prompt in prompts:
        first.setdefault(key_of(prompt), prompt)
    return [prompt for key, prompt in first.items() if key not in known]


def _read(
    paths: dict[str, str], options: ReadOptions
) -> tuple[dict[str, list[Prompt]], list[tuple[Prompt, str]], bool]:
    """By split, with `inputs`; the examples that name a teacher; and whether the answers are a column of labels."""
    files: dict[str, list[Path]] = files_by_split(paths["path"], options) if "path" in paths else {}
    files |= {name: list_files(paths[name], options) for name in ("valid", "test") if name in paths}
    found: dict[str, list[Prompt]] = {"inputs": []}
    labelers, are_labels = [], False
    for name, own in files.items():
        for prompt, item in (pair for file in own for pair in read_prompts(file, options)):
            if prompt.answer is None and name != "train":
                raise UserError(
                    f"{item.place} has no answer to score against. Give such inputs as --unlabeled."
                )
            found.setdefault("inputs" if prompt.answer is None else name, []).append(prompt)
            are_labels |= not item.is_chat and not set(LABELS).isdisjoint(map(plain, item.record))
            if labeler := item.record.get(LABELER):
                labelers.append((prompt, str(labeler)))
    if {"path", "unlabeled"} <= paths.keys() and found.keys() == {"inputs"}:
        raise UserError(f"{paths['path']} holds no answers. Name their field with --label-field.")
    if "unlabeled" in paths:
        by_split = files_by_split(paths["unlabeled"], options)
        read = [prompt for file in by_split.get("train", ()) for prompt, _ in read_prompts(file, options)]
        if not read:
            raise UserError(
                f"{paths['unlabeled']} holds no input to train on. Give one on each line, or in each row."
            )
        found["inputs"] += [prompt._replace(answer=None) for prompt in read]
    return found, labelers, are_labels


def _tools_in(prompts: Sequence[Prompt], teaching: Teaching) -> list[dict[str, Any]]:
    with_tools = [prompt.conversation for prompt in prompts if prompt.conversation.tools]
    if teaching.labels or not with_tools:
        return []
    if not has_one_set_of_tools(with_tools):
        raise UserError(
            "The rows differ in their tools, and a teacher is given one set. Give all as --tools."
        )
    return with_tools[0].tools or []


def _shared_system(prompts: Sequence[Prompt]) -> str | None:
    """A system message that all have says the job, and is no part of an input."""
    firsts = {
        (first["role"], first["content"]) for first in (one.conversation.messages[0] for one in prompts)
    }
    role, content = firsts.pop() if len(firsts) == 1 else ("", "")
    return content if role == "system" else None


def _without_system(prompt: Prompt) -> Prompt:
    return prompt._replace(
        conversation=prompt.conversation._replace(messages=prompt.conversation.messages[1:])
    )


def _to_hold_out(job: Job, examples: list[Prompt]) -> list[Prompt]:
    """Half of them, since the teacher supplies what there is to learn from, and only these show what is right."""
    if len(examples) < _FEWEST_TO_HOLD_OUT:
        return []
    # In a file that goes through its labels in turn, every second example would be all of some labels.
    examples = sorted(examples, key=lambda example: str(job.group_of(example.answer)))
    groups = [job.group_of(example.answer) for example in examples]
    chosen = from_all_over(list(map(key_of, examples)), min(len(examples) // 2, _MOST_HELD_OUT), groups)
    return [example for example, is_chosen in zip(examples, chosen, strict=True) if is_chosen]
