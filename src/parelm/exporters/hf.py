"""A plain Hugging Face folder: float32 weights that transformers loads with no parelm installed."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from parelm.core.tensor_files import save_tensors
from parelm.exporters.layout import exported
from parelm.exporters.verify import TARGET_TOKENS, Agreement, compare_logits, probe_rows
from parelm.exporters.verify_tokens import compare_tokens
from parelm.models.hf import auto_class, quiet_transformers
from parelm.models.io.folder import WEIGHTS_FILE, Bundle

_TOLERANCE = 1e-3


def write_huggingface(bundle: Bundle, folder: Path) -> None:
    layout = exported(bundle)
    folder.mkdir()
    tensors = {name: weight.parameter.detach().cpu().contiguous() for name, weight in layout.weights.items()}
    save_tensors(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    bundle.tokenizer.save(folder)
    keys = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
    generation = {key: layout.config[key] for key in keys if key in layout.config}
    if padding := list(range(bundle.model.vocab_size, layout.config["vocab_size"])):
        generation["suppress_tokens"] = padding  # These rows were never trained against.
    config = layout.config | {"dtype": "float32"}
    for name, content in (("config.json", config), ("generation_config.json", generation)):
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def compare_huggingface(bundle: Bundle, folder: Path) -> Agreement:
    transformers = quiet_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    compare_tokens(bundle, lambda text: tokenizer.encode(text, add_special_tokens=False), "transformers")
    network = auto_class(bundle.model.task).from_pretrained(folder).eval()

    @torch.no_grad()
    def last_logits(ids: Sequence[int]) -> Tensor:
        if bundle.model.task == "causal":
            return network(input_ids=torch.tensor([ids])).logits[0, -1]
        rows, present = probe_rows(ids)
        if bundle.model.task == "seq2seq":
            targets = torch.tensor([ids[:TARGET_TOKENS]] * len(rows))
            return network(input_ids=rows, attention_mask=present, decoder_input_ids=targets).logits[:, -1]
        logits = network(input_ids=rows, attention_mask=present).logits
        return logits.flatten(0, 1) if present is None else logits[present]

    return compare_logits(bundle, last_logits, "transformers", _TOLERANCE)
