"""What each kind of model makes of a prompt: a continuation, a target, a reply, labels or filled masks."""

import logging
import re
from collections.abc import Iterator

import torch

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, MODEL_NOUNS, Batch, is_annotation
from parelm.data.labeled.annotation import Example
from parelm.data.labeled.dialogues import dialogue_in
from parelm.data.masking import require_mask_token
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.pairs import Framing
from parelm.inference.beam_search import BEAMS, beam_search
from parelm.inference.generate import Sampling, check_prompt, detokenized, generate_text, with_model_defaults
from parelm.inference.predict import annotate_examples
from parelm.inference.reply import reply_ids
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime

log = logging.getLogger(__name__)

_OF_SAMPLING = {"temperature", "top_k", "top_p", "repetition_penalty"}
_OF_SEARCH = {"beams", "length_penalty"}


def answer(runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
    changed = set(options.model_dump(exclude_defaults=True)) - (
        {"temperature"} if not options.temperature else set()
    )
    unused = {"causal": _OF_SEARCH, "dialogues": _OF_SEARCH, "seq2seq": _OF_SAMPLING}.get(
        runtime.task, _OF_SAMPLING | _OF_SEARCH
    )
    if useless := changed & unused:
        raise UserError(
            f"This is {MODEL_NOUNS[runtime.task]}, which has no use for {min(useless)}. Leave it out."
        )
    if runtime.task == "causal":
        return generate_text(runtime, prompt, with_model_defaults(options, runtime.codec))
    assert isinstance(runtime.codec, Tokenizer)
    if not prompt.strip():
        raise UserError(f"This is {MODEL_NOUNS[runtime.task]}, which needs text to work on. Give --prompt.")
    if runtime.task == "dialogues":
        return _reply(runtime, prompt, options)
    if is_annotation(runtime.task):
        return iter([_labelled(runtime, prompt)])
    if runtime.task == "seq2seq":
        return iter([_target(runtime, runtime.codec, prompt, options)])
    return iter([(_filled if runtime.task == "masked" else _marked)(runtime, runtime.codec, prompt).strip()])


def _reply(runtime: Runtime, history: str, options: Sampling) -> Iterator[str]:
    assert isinstance(runtime, TorchRuntime)
    dialogue = dialogue_in(history)
    pieces = detokenized(runtime.codec, reply_ids(runtime.bundle, dialogue, len(dialogue.turns) - 1, options))
    return (piece if number else piece.lstrip() for number, piece in enumerate(pieces))


def _labelled(runtime: Runtime, prompt: str) -> str:
    if runtime.task not in ("classes", "tags"):
        raise UserError(
            f"This is {MODEL_NOUNS[runtime.task]}, which reads a file of columns. Use `parelm predict`."
        )
    words = [prompt.strip()] if runtime.task == "classes" else prompt.split()
    labels = annotate_examples(runtime, [Example("The prompt", words)])[0].found.labels
    return (
        labels[0] if runtime.task == "classes" else "\n".join(map("\t".join, zip(words, labels, strict=True)))
    )


def _target(runtime: Runtime, tokenizer: Tokenizer, prompt: str, options: Sampling) -> str:
    framing = Framing(tokenizer, runtime.context)
    sources, shortened = framing.sources([prompt.strip()])
    if shortened:
        log.warning(
            "The prompt is too long, and the model reads only its last %d tokens", framing.source_length
        )
    beams = options.beams or BEAMS
    (path,) = beam_search(runtime, sources, framing, options.max_tokens, beams, options.length_penalty)
    return tokenizer.decode(path).strip()


def _framed(runtime: Runtime, tokenizer: Tokenizer, ids: list[int]) -> torch.Tensor:
    ids = ids if tokenizer.bos_id is None else [tokenizer.bos_id, *ids, tokenizer.eos_id]
    check_prompt(runtime, ids)
    return torch.tensor([ids])


def _filled(runtime: Runtime, tokenizer: Tokenizer, prompt: str) -> str:
    mask = require_mask_token(tokenizer)
    # A mask stands for a token with its space.
    first, *rest = tokenizer.encode_batch(re.split(rf" ?{re.escape(tokenizer.tokens[mask])}", prompt))
    if not rest:
        raise UserError(f"This model fills in masks. Put {tokenizer.tokens[mask]} in the prompt.")
    ids = _framed(runtime, tokenizer, first + [index for part in rest for index in (mask, *part)])
    ids[ids == mask] = runtime.predictions(Batch(ids, ids.masked_fill(ids != mask, IGNORED))).argmax(1)
    return tokenizer.decode(ids[0].tolist())


def _marked(runtime: Runtime, tokenizer: Tokenizer, prompt: str) -> str:
    ids = _framed(runtime, tokenizer, tokenizer.encode(prompt))
    flags = runtime.predictions(Batch(ids, ids)).argmax(1).tolist()
    pieces = (tokenizer.token_bytes[index] for index in ids[0].tolist())
    marked = (
        re.sub(rb"\S+", rb"[\g<0>]", text) if flag else text for text, flag in zip(pieces, flags, strict=True)
    )
    return b"".join(marked).decode(errors="replace")
