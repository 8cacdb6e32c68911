"""A teacher behind an OpenAI-compatible server. The `openai` package retries what may pass."""

import itertools
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import openai

from parelm.core.errors import RunError, UserError, suggest
from parelm.teacher.base import CUT, Question, Receiver, Reply, Teacher

log = logging.getLogger(__name__)

KEY_VARIABLE = "OPENAI_API_KEY"
REQUESTS_AT_ONCE = 8
_RETRIES = 5  # The waits between them add up to about 15 seconds, unless the server asks for others.
_REFUSED = (400, 413, 415, 422, 501)  # It is the request that is at fault, and not the moment.
_RATE_LIMIT = 429
_LONGEST_CAUSE = 300  # Characters.
_PROBE = Question([{"role": "user", "content": "Say OK."}], max_tokens=0)  # It is sent with no parameters.


def address_of(url: str) -> str:
    """The error never shows the URL, which may hold a key."""
    try:
        parts = urlsplit(url.strip())
        is_plain = bool(parts.hostname) and parts.port != 0 and not (parts.query or "@" in parts.netloc)
    except ValueError:
        is_plain = False
    if not is_plain:
        raise UserError(
            "Give --teacher the server's /v1 root, such as http://localhost:8080/v1, with no password or query. "
            f"A key goes in {KEY_VARIABLE}."
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/chat/completions')}"


class ServerTeacher(Teacher):
    def __init__(self, url: str, model: str | None) -> None:
        self._address, self._key = address_of(url), os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self._named, self.address, self.identity = model, self._address, f"a server's {model or 'model'}"
        self._left_out: frozenset[str] = frozenset()  # The parameters that the server refuses.
        self._has_answered = False

    @cached_property
    def _client(self) -> openai.OpenAI:
        """A redirect would send the text elsewhere, and so would a proxy, unless it is encrypted."""
        direct = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=self._address.startswith("https")
        )
        return openai.OpenAI(
            base_url=self._address, api_key=self._key or "none", max_retries=_RETRIES, http_client=direct
        )

    @property
    def name(self) -> str:
        return self._model.replace("\\", "/").rpartition("/")[2]  # llama-server's may be a path.

    @cached_property
    def _model(self) -> str:
        if self._named is not None:
            return self._named
        try:
            models = [model.id for model in self._client.with_options(max_retries=2).models.list().data]
        except openai.APIError as error:
            raise self._fatal(error) or RunError(f"{self._address} failed: {self._cause(error)}") from None
        except (AttributeError, TypeError, ValueError):
            raise self._no_api() from None
        if len(models) != 1:
            listed = suggest("", map(self._without_key, models[:30])) if models else "It lists none."
            raise UserError(f"Name one of the models of {self._address} with --teacher-model. {listed}")
        return models[0]

    def ask(self, questions: Sequence[Question], receive: Receiver) -> None:
        """The first request goes alone, so that a wrong key, model or address costs no other."""
        numbers, lock, stop = iter(range(len(questions))), threading.Lock(), threading.Event()

        def work(some: Iterator[int]) -> None:
            try:
                while not stop.is_set() and (number := next(some, None)) is not None:
                    reply = self._reply(questions[number])
                    with lock:
                        receive(number, reply)
            except BaseException:
                stop.set()
                raise

        if not self._has_answered:
            log.info("The task, some examples and the inputs go to %s, and nowhere else", self._address)
            work(iter([next(numbers)]))
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            try:
                for worker in [pool.submit(work, numbers) for _ in range(REQUESTS_AT_ONCE)]:
                    worker.result()
            finally:
                stop.set()  # The requests in flight are paid for, so their answers are still saved.

    def _reply(self, question: Question) -> Reply:
        """A failure counts against an input only if the server still answers another request."""
        try:
            return self._in_any_form(question)
        except openai.APIError as error:
            if fatal := self._fatal(error):
                raise fatal from None
            cause, status = self._cause(error), getattr(error, "status_code", None)
            if status != _RATE_LIMIT:
                with suppress(openai.APIError):
                    self._completed(_PROBE, {})
                    return Reply("", f"the server answered {cause}")
        if status in _REFUSED and not self._has_answered:
            raise UserError(f"{self._address} refused the first request: {cause}. Check --teacher-model.")
        raise RunError(
            f"{self._address} keeps failing: {cause}. The same command again goes on from the answers that have "
            "arrived."
        )

    def _in_any_form(self, question: Question) -> Reply:
        """A server that refuses the request gets it again, without as few of its optional parameters as will do."""
        optional = {
            name: value for name, value in _parameters(question).items() if name not in self._left_out
        }
        # Once it has answered, only a new schema can be what it refuses.
        doubtful = [name for name in optional if name == "response_format" or not self._has_answered]
        forms = [
            form for count in range(len(doubtful) + 1) for form in itertools.combinations(doubtful, count)
        ]
        for left_out in forms:
            try:
                reply = self._completed(
                    question, {name: optional[name] for name in optional.keys() - left_out}
                )
                break
            except openai.APIError as error:
                status = getattr(error, "status_code", None)
                # llama-server fails so on a schema that it cannot turn into a grammar.
                is_refusal = status in _REFUSED or (status == 500 and not (self._has_answered or left_out))
                if not is_refusal or left_out == forms[-1]:
                    raise
        if not self._has_answered:
            self._has_answered, self._left_out = True, frozenset(left_out)
            if "response_format" in left_out:
                log.info("The server takes no JSON schema, so the teacher is asked for plain text")
        return reply

    def _completed(self, question: Question, parameters: dict[str, Any]) -> Reply:
        client = self._client if self._has_answered else self._client.with_options(max_retries=3)
        model = self._model
        try:
            messages: Any = question.messages
            choice = client.chat.completions.create(model=model, messages=messages, **parameters).choices[0]
            text = self._without_key(choice.message.content or "")
        except (AttributeError, LookupError, TypeError, ValueError):
            return Reply("", "it is no chat completion")
        return Reply(text, CUT if choice.finish_reason == "length" else None)

    def _fatal(self, error: openai.APIError) -> UserError | None:
        """What no other request could escape."""
        status, cause = getattr(error, "status_code", 0), self._cause(error)
        if status in (401, 403):
            remedy = "Check" if self._key else "Set"
            return UserError(f"{self._address} refused the key: {cause}. {remedy} {KEY_VARIABLE}.")
        if status in (404, 405):
            return UserError(
                f"{self._address} has no such model or path: {cause}. Check --teacher-model, and that --teacher "
                "ends with /v1."
            )
        if 300 <= status < 400:
            return UserError(
                f"{self._address} redirects, and your text goes nowhere else. Give the final address."
            )
        is_unreachable = isinstance(error, openai.APIConnectionError) and not self._has_answered
        if is_unreachable:
            return UserError(
                f"Cannot reach {self._address}: {cause}. Check the address, and that it is running."
            )
        return None

    def _no_api(self) -> UserError:
        return UserError(f"{self._address} does not answer as OpenAI's API does. Give the server's /v1 root.")

    def _cause(self, error: openai.APIError) -> str:
        body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        said = " ".join(str(body or error.__cause__ or error.message).split())
        status = f"{error.status_code}, " if isinstance(error, openai.APIStatusError) else ""
        return status + self._without_key(said)[:_LONGEST_CAUSE].rstrip(".")

    def _without_key(self, text: str) -> str:
        """A short one, such as `ollama`, is no secret, and may well be a word of an answer."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _parameters(question: Question) -> dict[str, Any]:
    """In the order in which they are given up."""
    parameters: dict[str, Any] = {}
    if question.schema is not None:
        schema = {"name": "answer", "schema": question.schema, "strict": bool(question.choices)}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    return parameters | {
        "temperature": 0.0 if question.seed is None else 0.9,
        "max_tokens": question.max_tokens,
    }
