"""Tells what an adapter makes of its base: a classifier, a tagger, a reranker, an embedder or none of those."""

from typing import Any

from parelm.core.errors import UserError
from parelm.models.hf import task_of
from parelm.models.io.adapter_folder import header_of
from parelm.models.io.fine_tuned.checkpoint import Checkpoint, described_checkpoint
from parelm.models.io.fine_tuned.sentence_modules import Modules, modules_of
from parelm.models.io.hub import json_file, pretrained_settings
from parelm.models.io.peft_folder import HEADS, LANGUAGE_TASKS, read_adapter, read_settings

_OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_TASK_KEYS = ("architectures", "id2label", "problem_type", "pad_token_id", "sentence_transformers")


def adapted_checkpoint(adapter: str, base: str) -> Checkpoint | None:
    own, modules = read_settings(adapter), modules_of(adapter)
    if header_of(adapter) or (own.get("task_type") in LANGUAGE_TASKS and modules.head is None):
        return None
    # peft saves no config, but some people add the one that names their labels.
    saved = json_file(adapter, "config.json")
    settings = pretrained_settings(base) | {key: saved[key] for key in _TASK_KEYS if key in saved}
    trained_as = HEADS.get(own.get("task_type") or "") or (own.get("auto_mapping") or {}).get(
        "base_model_class", ""
    )
    if modules.head is None and "For" in trained_as:
        settings["architectures"] = [trained_as]
    elif modules == Modules():
        modules = modules_of(base)
    if modules.head is None:
        settings["id2label"] = _labels(adapter, settings["id2label"])
    checkpoint = described_checkpoint(adapter, settings, modules)
    if checkpoint is None and own.get("task_type") == "FEATURE_EXTRACTION" and task_of(settings) == "causal":
        raise UserError(
            f"{adapter} adapts a decoder to embed texts, and nothing states its pooling. Save it with "
            "sentence-transformers, whose files do."
        )
    return checkpoint and checkpoint._replace(adapter=adapter)


def _labels(adapter: str, known: dict[Any, str]) -> dict[Any, str]:
    """Only the adapter's own output layer tells how many there are."""
    replaced = read_adapter(adapter).replaced
    count = next((len(replaced[name]) for name in _OUTPUT_LAYERS if name in replaced), len(known))
    return known if count == len(known) else {index: f"LABEL_{index}" for index in range(count)}
