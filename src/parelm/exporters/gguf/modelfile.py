"""Ollama's Modelfile."""

import logging
from contextlib import suppress

from parelm.core.errors import UserError
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.tokenizers.base import Codec
from parelm.data.tokenizers.generation import sampling_of
from parelm.exporters.gguf.architecture import Decoder
from parelm.exporters.gguf.go_template import go_template
from parelm.exporters.gguf.task_models import suits_ollama
from parelm.exporters.layout import exported
from parelm.models.io.folder import Bundle

log = logging.getLogger(__name__)

# Ollama reserves the cache for all of it, which for 262,144 positions is many times a small model's weights.
_LONGEST_CONTEXT = 32_768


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
    elif (template := go_template(codec)) is None:
        log.warning(
            "The chat template has no plain form for Ollama, so the Modelfile leaves Ollama to choose one"
        )
    else:
        lines.append(f'TEMPLATE """{template.text}"""')
        if not template.has_tools and ChatTemplate(codec).writes_calls:
            log.warning(
                "Ollama cannot read this chat template's tool calls, so there the model takes no tools. llama-server "
                "can. For a form that both read, train on the calls with --chat-template chatml"
            )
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
