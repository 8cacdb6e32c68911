"""Gets a teacher's answer to each input into a folder of the run, from wherever that has got to."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parelm.core.errors import RunError, UserError
from parelm.core.files import flush, shell_line
from parelm.core.progress import ProgressBar
from parelm.data.chat.conversations import Conversation
from parelm.data.collate import evenly
from parelm.data.labeled.prompts import Prompt, read_prompts
from parelm.data.readers.options import ReadOptions
from parelm.teacher import writing
from parelm.teacher.base import Question, Reply, Teacher
from parelm.teacher.job import BadAnswer, in_form_of
from parelm.teacher.journal import Journal, Row
from parelm.teacher.local import LocalTeacher
from parelm.teacher.material import Material, Teaching, key_of, unseen
from parelm.teacher.provenance import ANSWERS, HEADER, TEACHER_FORMAT

log = logging.getLogger(__name__)

_MOST_SCORED = 1000  # Held-out examples that the teacher answers.
_MOST_WRITTEN = 3  # Times a group's quota. A teacher may never give some label.
_ROUND = 256  # Inputs. A teacher that cannot do the job is found out after so many.
_BYTES_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = {"labels": 10, "calls": 50, "json": 50, "text": 200}
_USUAL_INPUT = "word " * 16  # Stands for one that is still to be written.


def teacher_of(teaching: Teaching, device: str) -> Teacher:
    """Nothing is sent or loaded yet."""
    source = teaching.teacher.strip()
    if re.match(r"https?://", source, re.IGNORECASE):
        from parelm.teacher.server import ServerTeacher  # Its client takes most of a second to import.

        return ServerTeacher(source, teaching.teacher_model)
    if not Path(source).expanduser().exists() and re.match(r"\w+://|[^/\s]+:\d+(/|$)", source):
        raise UserError("Begin a server's address with http:// or https://, as in http://localhost:8080/v1.")
    if not Path(source).expanduser().exists() and re.search(r"^[./~]|\.gguf$", source, re.IGNORECASE):
        raise UserError(f"There is no model at {source}. Check --teacher.")
    if teaching.teacher_model is not None:
        raise UserError("--teacher-model names one of a server's models. Give its URL as --teacher.")
    return LocalTeacher(source, device)


class Labeling:
    def __init__(self, folder: Path, material: Material, teacher: Teacher, seed: int) -> None:
        self._folder, self._material, self._job = folder, material, material.job
        self._teacher, self._seed, self._header = teacher, seed, folder / HEADER
        self._answers, self._written, self._rejected, self._scored = (
            Journal(folder / name) for name in (ANSWERS, "inputs.jsonl", "rejected.jsonl", "scored.jsonl")
        )
        self._quotas = writing.quotas(self._job, len(material.inputs) + len(self._job.examples))
        self._asked = {
            "--teacher": teacher.identity,
            "--task": self._job.task,
            "--labels": sorted(self._job.labels),
            "--tools": list(self._job.tools),
            "The data": material.fingerprint(),
        }

    @property
    def paths(self) -> dict[str, str]:
        """Of the student's data, by the keys of `data`."""
        held_out = {name: self._folder / f"{name}.jsonl" for name in self._material.held_out}
        return {key: str(path.absolute()) for key, path in ({"path": self._answers.path} | held_out).items()}

    @property
    def reuse(self) -> str:
        flags = (
            word for key, path in self.paths.items() for word in (f"--{key.replace('path', 'data')}", path)
        )
        return f"To train from the teacher's answers without asking again: {shell_line('parelm', 'distill', *flags)}"

    def has_finished(self) -> bool:
        """Refuses another job. Once all is answered, the answers are the user's to correct or delete."""
        if not self._header.is_file():
            return False
        with TEACHER_FORMAT.reading(self._header, f"Give a new --out. {self.reuse}") as header:
            changed = [flag for flag, value in self._asked.items() if header["asked"][flag] != value]
        if changed:
            raise UserError(
                f"{changed[0]} has changed since the teacher began its answers in {self._folder}. Repeat that "
                f"command, or give a new --out. {self.reuse}"
            )
        return "summary" in header

    def estimate(self) -> dict[str, Any]:
        """Of what is still to be asked, if every answer is good. Tokens are reckoned from bytes."""
        inputs = self._open_inputs()
        questions = [self._job.question(prompt) for prompt in (*inputs, *self._open_held_out())]
        # Until they are answered, the inputs count as evenly spread over the topic.
        on_topic = [group for group in self._job.groups if not self._job.is_off_topic(group)]
        expected = Counter(dict.fromkeys(on_topic, len(inputs) // max(1, len(on_topic))))
        requests = [question for _, question in self._writing_requests(expected)]
        written = writing.AT_A_TIME * len(requests)
        questions += [self._job.question(_prompt(_USUAL_INPUT))] * written + requests
        sent = sum(len(message["content"].encode()) for one in questions for message in one.messages)
        answers = len(questions) - written // writing.AT_A_TIME
        return {
            "requests": len(questions),
            "written_inputs": written,
            "prompt_tokens": sent // _BYTES_PER_TOKEN,
            "answer_tokens": answers * _USUAL_ANSWER_TOKENS[self._job.kind]
            + written * len(_USUAL_INPUT) // _BYTES_PER_TOKEN,
            "address": self._teacher.address,
        }

    def run(self) -> None:
        if self.has_finished():
            return
        for journal in (self._answers, self._written, self._rejected, self._scored):
            journal.repair()
        self._answer(self._open_inputs(), self._answers, "labeling")
        while requests := self._writing_requests(Counter()):
            self._write(requests)
            if not (inputs := self._open_inputs()):
                break
            self._answer(inputs, self._answers, "labeling")
        self._check_answers()
        self._answer(self._open_held_out(), self._scored, "scoring the teacher")
        self._begin()
        flush(self._answers.path)
        summary = self._summary()
        TEACHER_FORMAT.write(self._header, {"asked": self._asked, "summary": summary})
        log.info(
            "The teacher answered %d inputs, and %d are left out. You can read and correct its answers in %s",
            *(summary["answered"], summary["left_out"], self._answers.path),
        )

    def _begin(self) -> None:
        """Only the first answer ties the folder to a job, so that a wrong teacher can simply be corrected."""
        if not self._header.is_file():
            for name, prompts in self._material.held_out.items():
                Journal(self._folder / f"{name}.jsonl").write(map(self._material.row, prompts))
            if self._answers.is_empty:
                self._answers.write(map(self._material.row, self._job.examples))
            TEACHER_FORMAT.write(self._header, {"asked": self._asked})

    def _read(self, journal: Journal) -> list[Prompt]:
        if journal.is_empty:
            return list(self._job.examples) if journal is self._answers else []
        found = read_prompts(journal.path, ReadOptions(layout="classes"))
        return [in_form_of(self._job, prompt) for prompt, _ in found]

    def _failures(self) -> dict[int, list[Row]]:
        failures = defaultdict(list)
        for row in self._rejected.rows():
            failures[key_of(Prompt(Conversation("", row["messages"])))].append(row)
        return failures

    def _unanswered(self, prompts: Sequence[Prompt], journal: Journal) -> list[Prompt]:
        left_out = {key for key, rows in self._failures().items() if len(rows) > 1}
        return unseen(prompts, left_out | set(map(key_of, self._read(journal))))

    def _all_inputs(self) -> list[Prompt]:
        written = [_prompt(text) for row in self._written.rows() for text in row["inputs"]]
        held_out = (prompt for own in self._material.held_out.values() for prompt in own)
        return unseen([*self._material.inputs, *written], set(map(key_of, [*held_out, *self._job.examples])))

    def _open_inputs(self) -> list[Prompt]:
        return self._unanswered(self._all_inputs(), self._answers)

    def _held_out(self) -> list[Prompt]:
        prompts = self._material.held_out.get(self._material.judged or "", [])
        return [prompts[at] for at in evenly(range(len(prompts)), _MOST_SCORED)]

    def _open_held_out(self) -> list[Prompt]:
        return self._unanswered(self._held_out(), self._scored)

    def _answer(self, prompts: list[Prompt], journal: Journal, title: str) -> None:
        """A bad answer is asked for once more, with its fault."""
        failures, done = self._failures(), 0
        has_good_answer = len(self._read(self._answers)) > len(self._job.examples)

        def take(prompt: Prompt, reply: Reply) -> None:
            nonlocal done, has_good_answer
            try:
                if reply.fault is not None:
                    raise BadAnswer(reply.fault)
                answered = prompt._replace(answer=self._job.answer_in(reply.text))
            except BadAnswer as fault:
                said = reply.text.encode(errors="replace").decode()
                row = {"messages": prompt.conversation.messages, "reply": said, "fault": str(fault)}
                self._rejected.append(row)
                failures[key_of(prompt)].append(row)
                if len(failures[key_of(prompt)]) == 1:
                    again.append(prompt)
                    return
            else:
                journal.append(self._material.row(answered, self._teacher.name))
                has_good_answer = True
            progress.advance_to(done := done + 1)

        def question(prompt: Prompt) -> Question:
            earlier = [(row["reply"], row["fault"]) for row in failures[key_of(prompt)]]
            return self._job.question(prompt, *earlier[:1])

        with ProgressBar(title, "input", 0, len(prompts)) as progress:
            # Later rounds grow, since each ends by waiting for its slowest answer.
            while prompts:
                count, again = max(_ROUND, done), list[Prompt]()
                some, prompts = prompts[:count], prompts[count:]
                self._ask(some, list(map(question, some)), take)
                self._ask(list(again), list(map(question, again)), take)
                if not has_good_answer:
                    self._check_answers()

    def _ask(
        self, subjects: list[Any], questions: list[Question], take: Callable[[Any, Reply], None]
    ) -> None:
        def receive(number: int, reply: Reply) -> None:
            self._begin()
            take(subjects[number], reply)

        if questions:
            self._teacher.ask(questions, receive)

    def _writing_requests(self, expected: Counter[str | None]) -> list[tuple[str | None, Question]]:
        known = defaultdict(list)
        for prompt in self._read(self._answers):
            known[self._job.group_of(prompt.answer)].append(prompt.text)
        asked, requests = Counter(row["for"] for row in self._written.rows()), []
        for group, quota in self._quotas.items():
            wanted = math.ceil((quota - len(known[group]) - expected[group]) / writing.AT_A_TIME)
            last = min(asked[group] + wanted, math.ceil(_MOST_WRITTEN * quota / writing.AT_A_TIME))
            # With nothing else to go by, the inputs that there are show the job.
            shown = known[group] or (
                [] if self._job.description else [one.text for one in self._material.inputs]
            )
            for number in range(asked[group], last):
                requests.append((group, writing.question_for(self._job, group, number, shown, self._seed)))
        return requests

    def _write(self, requests: list[tuple[str | None, Question]]) -> None:
        done = 0

        def take(group: str | None, reply: Reply) -> None:
            nonlocal done
            self._written.append({"for": group, "inputs": writing.inputs_in(reply.text)})
            progress.advance_to(done := done + 1)

        log.info("The teacher writes about %d inputs", writing.AT_A_TIME * len(requests))
        with ProgressBar("writing inputs", "request", 0, len(requests)) as progress:
            self._ask([group for group, _ in requests], [question for _, question in requests], take)

    def _check_answers(self) -> None:
        if len(self._read(self._answers)) > len(self._job.examples):
            return
        if faults := Counter(row["fault"] for row in self._rejected.rows()):
            raise RunError(
                f"None of the teacher's answers can be used, mostly since {faults.most_common(1)[0][0]}. They are "
                f"in {self._rejected.path}. Give a larger teacher or a clearer --task, with a new --out."
            )
        if not self._job.examples:
            raise RunError("The teacher wrote no usable inputs. Give some as --unlabeled, with a new --out.")

    def _summary(self) -> Row:
        inputs, answered = set(map(key_of, self._all_inputs())), set(map(key_of, self._read(self._answers)))
        summary: Row = {
            "answered": len(inputs & answered),
            "written": len(inputs) - len(self._material.inputs),
            "left_out": len(inputs - answered),
        }
        if held_out := self._held_out():
            given = {key_of(prompt): _spelled(prompt) for prompt in self._read(self._scored)}
            right = sum(given.get(key_of(prompt)) == _spelled(prompt) for prompt in held_out)
            summary[str(self._material.judged)] = {"score": right / len(held_out), "examples": len(held_out)}
        return summary


def _prompt(text: str) -> Prompt:
    return Prompt(Conversation("An input that the teacher wrote", [{"role": "user", "content": text}]))


def _spelled(prompt: Prompt) -> Any:
    """JSON has one type of number."""
    return json.dumps(json.loads(json.dumps(prompt.answer), parse_int=float), sort_keys=True)
