"""Loads a Hugging Face checkpoint whole, or says what it leaves out."""

import logging
from pathlib import Path

import torch

from parelm.core.errors import UserError
from parelm.core.trust import trusts_remote_code
from parelm.models.hf import (
    HuggingFaceModel,
    auto_class,
    note_the_codes_home,
    task_of,
)
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import explaining_failures, pretrained_settings
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer

log = logging.getLogger(__name__)

_LONGEST_DEFAULT_CONTEXT = 1024


def load_pretrained(source: str, as_body: bool) -> Bundle:
    tokenizer, task = pretrained_tokenizer(source), task_of(pretrained_settings(source))
    with explaining_failures(source), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A head that is missing starts the same each time.
        network, loading = auto_class(task).from_pretrained(
            source, dtype=torch.float32, trust_remote_code=trusts_remote_code(), output_loading_info=True
        )
    if missing := sorted(loading["missing_keys"]):
        if task != "masked" or any(name.startswith(f"{network.base_model_prefix}.") for name in missing):
            raise UserError(f"{source} has no weights for {missing[0]}. Give a complete language model.")
        if not as_body:
            log.warning(
                "%s has no head for masked tokens, so it gets a new one, which needs training", source
            )
    note_the_codes_home(network, str(Path(source).resolve()) if Path(source).is_dir() else source)
    model = HuggingFaceModel(network, tokenizer.vocab_size)
    model.check_against_network(source)
    context = min(model.max_context or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    return Bundle(model.eval(), tokenizer, context)
