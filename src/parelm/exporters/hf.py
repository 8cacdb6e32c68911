"""A plain Hugging Face folder: float32 weights that transformers loads with no parelm installed."""

import functools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parelm.core.tensor_files import save_tensors
from parelm.data.batch import probe_rows
from parelm.data.tokenizers.base import SOURCE_RULES, Tokenizer
from parelm.data.tokenizers.generation import GENERATION, listed
from parelm.data.tokenizers.probes import PROBE_TEXT, shortest_difference, varied_texts
from parelm.exporters.layout import exported
from parelm.exporters.verify import Agreement, compare_logits
from parelm.exporters.verify_tokens import compare_tokens
from parelm.models.hf import auto_class, quiet_transformers
from parelm.models.io.folder import WEIGHTS_FILE, Bundle
from parelm.models.io.origin import ORIGIN, Origin
from parelm.tasks.language.seq2seq import PROBED_TARGET_TOKENS

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3


def write_huggingface(bundle: Bundle, folder: Path) -> None:
    layout = exported(bundle)
    folder.mkdir()
    tensors = {name: weight.parameter.detach().cpu().contiguous() for name, weight in layout.weights.items()}
    tensors |= {name: buffer.cpu().contiguous() for name, buffer in layout.buffers.items()}
    save_tensors(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    write_settings(bundle, layout.config | {"dtype": "float32"}, folder)


def write_settings(bundle: Bundle, config: dict[str, Any], folder: Path) -> None:
    """All but the weights."""
    _as_in_the_source(bundle.tokenizer).save(folder)
    if bundle.model.task == "causal":
        config = config | _token_ids(bundle.tokenizer, config)
    generation = _generation(bundle, config)
    for name, content in (("config.json", config), ("generation_config.json", generation)):
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    if ORIGIN in config:
        (folder / "README.md").write_text(Origin(**config[ORIGIN]).model_card(), encoding="utf-8")


def _as_in_the_source(tokenizer: Tokenizer) -> Tokenizer:
    """With the source's own tokenizer.json rules and class, so that each program reads it as it read the source."""
    settings = {
        key: value for key, value in tokenizer.settings.items() if key not in (GENERATION, SOURCE_RULES)
    }
    if (source := tokenizer.settings.get(SOURCE_RULES)) is None:
        return Tokenizer(tokenizer.backend, settings)
    # A class would fill these with tokens of its own.
    unset = dict.fromkeys(("bos_token", "unk_token", "pad_token"))
    return Tokenizer(tokenizer.with_rules(source["rules"]).backend, unset | settings | source["settings"])


def _token_ids(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, Any]:
    # A model folder of an earlier release has its further end tokens only in its config.
    ends = list(dict.fromkeys([*tokenizer.end_ids, *listed(config.get("eos_token_id"))]))
    ids: dict[str, Any] = {"eos_token_id": ends[0] if len(ends) == 1 else ends}
    if tokenizer.named_bos_id != tokenizer.eos_id:
        ids["bos_token_id"] = tokenizer.named_bos_id
    return ids


def _generation(bundle: Bundle, config: dict[str, Any]) -> dict[str, Any]:
    ours = {key: config[key] for key in ("eos_token_id", "decoder_start_token_id") if key in config}
    generation = {"bos_token_id": config["bos_token_id"]} | bundle.tokenizer.generation | ours
    # Padding rows were never trained against.
    if padding := range(bundle.model.vocab_size, config["vocab_size"]):
        generation["suppress_tokens"] = [*generation.get("suppress_tokens", ()), *padding]
    return generation


def _compare_tokenizers(bundle: Bundle, folder: Path) -> None:
    transformers, ours = quiet_transformers(), bundle.tokenizer.without_dropout()
    automatic = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"add_special_tokens": False, "split_special_tokens": False}
    encode = functools.partial(automatic.encode, **options)
    if type(automatic) is transformers.PreTrainedTokenizerFast:
        compare_tokens(bundle, encode, "transformers")
        return
    # For some architectures AutoTokenizer insists on a class with rules of its own, whatever the folder says.
    texts = (PROBE_TEXT, *varied_texts(ours))
    if (text := next((text for text in texts if encode(text) != ours.encode(text)), None)) is None:
        return
    if SOURCE_RULES not in ours.settings:
        plain = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        compare_tokens(bundle, functools.partial(plain.encode, **options), "transformers")
    log.warning(
        "AutoTokenizer loads this export's tokenizer as a %s, which tokenizes %a differently. "
        "Load it with PreTrainedTokenizerFast",
        type(automatic).__name__,
        shortest_difference(text, ours.encode, encode),
    )


def compare_huggingface(bundle: Bundle, folder: Path) -> Agreement:
    _compare_tokenizers(bundle, folder)
    network = auto_class(bundle.model.task).from_pretrained(folder).eval()

    @torch.no_grad()
    def last_logits(ids: Sequence[int]) -> Tensor:
        if bundle.model.task == "causal":
            return network(input_ids=torch.tensor([ids])).logits[0, -1]
        rows, present = probe_rows(ids)
        if bundle.model.task == "seq2seq":
            targets = torch.tensor([ids[:PROBED_TARGET_TOKENS]] * len(rows))
            return network(input_ids=rows, attention_mask=present, decoder_input_ids=targets).logits[:, -1]
        logits = network(input_ids=rows, attention_mask=present).logits
        return logits.flatten(0, 1) if present is None else logits[present]

    return compare_logits(bundle, last_logits, "transformers", _TOLERANCE)
