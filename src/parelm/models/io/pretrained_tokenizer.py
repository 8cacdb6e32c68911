"""A Hugging Face model's tokenizer, with the settings that come with it."""

from typing import Any

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.hf import (
    quiet_transformers,
    task_of,
)
from parelm.models.io.hub import from_pretrained, pretrained_settings

_TOKENIZER_SETTINGS = ("eos_token", "bos_token", "unk_token", "pad_token", "mask_token", "chat_template")


def pretrained_tokenizer(source: str) -> Tokenizer:
    loaded = from_pretrained(quiet_transformers().AutoTokenizer, source)
    named = {key: getattr(loaded, key, None) for key in _TOKENIZER_SETTINGS}
    if named["eos_token"] is None:  # As in BERT.
        named |= {"eos_token": loaded.sep_token, "bos_token": loaded.cls_token}
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None or named["eos_token"] is None or backend.get_vocab_size(with_added_tokens=False) < 3:
        raise UserError(
            f"{source} has no usable tokenizer. It needs a tokenizer.json, and an end-of-text token."
        )
    settings: dict[str, Any] = {key: value for key, value in named.items() if isinstance(value, str)}
    if task_of(config := pretrained_settings(source)) == "seq2seq":
        start = config.get("decoder_start_token_id") or config.get("pad_token_id") or 0
        usual = {"target_begin": backend.id_to_token(start)}
        settings["pairs"] = usual | loaded.init_kwargs.get("pairs", {})  # An export of ours has its own.
    return Tokenizer(backend, settings)
