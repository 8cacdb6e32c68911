"""Ollama's Modelfile. Its templates are Go's, so the model's own is rendered and written anew from the pieces."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.tokenizers.base import Codec
from parelm.data.tokenizers.generation import sampling_of
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.task_models import suits_ollama
from parelm.exporters.layout import exported
from parelm.models.io.folder import Bundle

log = logging.getLogger(__name__)

_MARK = "\ufdd2"  # A noncharacter, which stands for any message's text.
# Ollama reserves the cache for all of it, which for 262,144 positions is many times a small model's weights.
_LONGEST_CONTEXT = 32_768


class Layout(NamedTuple):
    """What a template writes around the messages' texts."""

    opening: str  # Before the first question, with no system message.
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    prompt: str  # After the last question.


def modelfile_of(bundle: Bundle, file_name: str) -> str:
    """With the context that the GGUF file states. The bundle's own is only the window in which it is scored."""
    if not suits_ollama(bundle):
        return ""
    if bundle.model.task != "causal":  # Ollama then cuts a text where the embedder itself does.
        return f"FROM ./{file_name}\nPARAMETER num_ctx {min(bundle.context, _LONGEST_CONTEXT)}\n"
    return modelfile(bundle.tokenizer, file_name, Decoder.of(exported(bundle)).context)


def modelfile(codec: Codec, file_name: str, context: int) -> str:
    lines = [f"FROM ./{file_name}"]
    if not codec.chat_settings.get("chat_template"):
        lines.append("TEMPLATE {{ .Prompt }}")
    elif (layout := layout_of(codec)) is None:
        log.warning(
            "The chat template has no plain form for Ollama, so the Modelfile leaves Ollama to choose one"
        )
    else:
        lines += [
            "# For plain messages. Tools need a template of your own.",
            f'TEMPLATE """{_go_template(layout)}"""',
        ]
    ends = codec.end_ids
    if codec.chat_settings.get("chat_template"):
        with suppress(UserError):  # A template that renders no answer shows no token that ends one.
            ends = ChatTemplate(codec).end_ids
    stops = [token for token, index in codec.special_tokens.items() if index in ends]
    sampling = sampling_of(codec.generation)
    parameters = [
        *(("stop", f'"{token}"') for token in stops),
        ("num_ctx", min(context, _LONGEST_CONTEXT)),
        # Older releases of Ollama penalize repeats unless they are told not to.
        ("repeat_penalty", codec.generation.get("repetition_penalty") or 1),
        *((key, sampling[key]) for key in ("temperature", "top_k", "top_p") if key in sampling),
    ]
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in parameters)]) + "\n"


def layout_of(codec: Codec) -> Layout | None:
    """None if the template treats turns differently by their place."""
    template = ChatTemplate(codec)

    def between(roles: Sequence[str]) -> list[str]:
        messages = [{"role": role, "content": _MARK} for role in roles]
        try:
            text = template.prompt_text(Conversation("A chat", messages))
        except UserError:
            return []
        if codec.bos_id is not None:  # Ollama's tokenizer adds it.
            text = text.removeprefix(codec.chat_settings.get("bos_token") or "")
        return text.split(_MARK)

    exchange = ["user", "assistant"]
    if len(pieces := between([*exchange, "user"])) != 4:
        return None
    opening, *turns, prompt = pieces
    if between(["user"]) != [opening, prompt] or between([*exchange * 2, "user"]) != [
        opening,
        *turns * 2,
        prompt,
    ]:
        return None
    # Where there is no such role, the system message leads the first question.
    system = between(["system", *exchange, "user"]) or [opening, "\n\n", *turns, prompt]
    if system[2:] != [*turns, prompt]:
        return None
    return Layout(opening, system[0], system[1], turns[0], turns[1], prompt)


def _go_template(layout: Layout) -> str:
    opening, before_system, after_system, before_answer, after_answer, prompt = map(_literal, layout)
    return "".join(
        [
            *(
                "{{ if .System }}",
                before_system,
                "{{ .System }}",
                after_system,
                "{{ else }}",
                opening,
                "{{ end }}",
            ),
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}',
            *('{{ else if eq .Role "assistant" }}', before_answer, "{{ .Content }}", after_answer),
            *("{{ end }}{{ end }}", prompt),
        ]
    )


def _literal(text: str) -> str:
    """Braces would open an action, and quotes could close the template."""
    return re.sub(r'[{"]', lambda found: "{{ " + json.dumps(found[0]).replace('\\"', "\\x22") + " }}", text)
