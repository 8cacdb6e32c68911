"""peft's folder of a LoRA adapter: adapter_config.json and adapter_model.safetensors."""

import json
import math
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from parelm.core.errors import UserError
from parelm.core.tensor_files import save_tensors
from parelm.layers.lora import Factors
from parelm.models.io.hub import json_file, pretrained_file
from parelm.models.io.mlx_folder import FUSE_REMEDY, MLX_WEIGHTS, as_peft_settings, as_peft_tensors, is_mlx

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_REMEDY = "Merge it with peft's merge_and_unload(), save the result, and give that."
_PREFIX = "base_model.model."
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
_PARTS = re.compile(
    r"(?P<layer>.+)\.(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|"
    rf"{re.escape(_TOKEN_ROWS)})"
)
# Applied here, or told by the tensors, or of no consequence once it is trained. Any other setting must be off.
_UNDERSTOOD = frozenset(
    "peft_type peft_version auto_mapping base_model_name_or_path revision task_type inference_mode r lora_alpha "  # noqa: SIM905
    "lora_dropout target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out bias use_rslora "
    "use_dora rank_pattern alpha_pattern modules_to_save trainable_token_indices init_lora_weights eva_config "
    "megatron_core qalora_group_size runtime_config ensure_weight_tying".split()
)
# The others, such as PiSSA, subtract their start from the base, and the adapter fits only that changed base.
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
# For each task type that has a head, how the names of transformers' classes for it end.
HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
LANGUAGE_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")


@dataclass
class Adapter:
    """By the names of a transformers model's layers."""

    factors: dict[str, Factors] = field(default_factory=dict)
    magnitudes: dict[str, Tensor] = field(default_factory=dict)  # DoRA's.
    token_rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)
    replaced: dict[str, Tensor] = field(default_factory=dict)  # Whole parameters: biases and modules_to_save.
    in_embeddings: set[str] = field(default_factory=set)  # Layers whose factors give [width, tokens].
    remedy: str = MERGE_REMEDY  # For one that cannot be applied here.

    def renamed(self, name_of: Callable[[str], str | None]) -> "Adapter":
        """With a new name for each layer. Those that get none are left out."""

        def moved(entries: dict[str, Any]) -> dict[str, Any]:
            return {name: entry for layer, entry in entries.items() if (name := name_of(layer))}

        replaced = {}
        for parameter, values in self.replaced.items():
            layer, _, key = parameter.rpartition(".")
            if name := name_of(layer):
                replaced[f"{name}.{key}"] = values
        in_embeddings = set(filter(None, map(name_of, self.in_embeddings)))
        factors, magnitudes, token_rows = moved(self.factors), moved(self.magnitudes), moved(self.token_rows)
        return Adapter(factors, magnitudes, token_rows, replaced, in_embeddings, self.remedy)


def read_settings(source: str) -> dict[str, Any]:
    if is_mlx(settings := json_file(source, ADAPTER_CONFIG)):
        return as_peft_settings(settings, source)
    if (kind := settings.get("peft_type")) != "LORA":
        raise UserError(
            f"{source} is an adapter of the kind {kind}, and parelm applies only LORA. {MERGE_REMEDY}"
        )
    unknown = [key for key, value in settings.items() if value and key not in _UNDERSTOOD]
    if settings.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
        unknown.append("init_lora_weights")
    if settings.get("task_type") not in (None, "FEATURE_EXTRACTION", *LANGUAGE_TASKS, *HEADS):
        unknown.append("task_type")
    if unknown:
        raise UserError(
            f"The adapter {source} sets {unknown[0]}={settings[unknown[0]]}, which parelm does not "
            f"apply. {MERGE_REMEDY}"
        )
    return settings


def weights_file(source: str) -> Path:
    for name in (ADAPTER_WEIGHTS, "adapter_model.bin", MLX_WEIGHTS):
        if (path := pretrained_file(source, name)) is not None:
            return path
    expected = MLX_WEIGHTS if is_from_mlx(source) else ADAPTER_WEIGHTS
    raise UserError(f"{source} has {ADAPTER_CONFIG} but no {expected}. Copy or save the adapter again.")


def is_from_mlx(source: str) -> bool:
    return is_mlx(json_file(source, ADAPTER_CONFIG))


def read_tensors(source: str) -> dict[str, Tensor]:
    path = weights_file(source)
    try:
        tensors = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read {path}: {str(error)[:200]}. Copy or save the adapter again.") from None
    if not tensors or not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"{path} is empty, or has values that are not finite. Save the adapter again.")
    return {name.removeprefix(_PREFIX): tensor.float() for name, tensor in tensors.items()}


def read_adapter(source: str) -> Adapter:
    settings, tensors, adapter = read_settings(source), read_tensors(source), Adapter()
    if is_from_mlx(source):
        tensors, adapter.remedy = as_peft_tensors(tensors, source), FUSE_REMEDY
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if ".original_module." in name:  # That is what a saved module stands in for.
            continue
        if match := _PARTS.fullmatch(name):
            parts[match["layer"]][match["part"].removesuffix(".weight")] = tensor
        else:
            adapter.replaced[re.sub(r"\.(token_adapter|base_layer|modules_to_save)\b", "", name)] = tensor
    try:
        for layer, found in parts.items():
            _add_layer(adapter, layer, found, settings)
    except (KeyError, TypeError, StopIteration) as error:
        raise UserError(f"The adapter {source} is incomplete at {layer}: {error!r}. Save it again.") from None
    return adapter


def _add_layer(adapter: Adapter, layer: str, found: dict[str, Tensor], settings: dict[str, Any]) -> None:
    if _TOKEN_ROWS in found:
        tokens = settings["trainable_token_indices"]
        if isinstance(tokens, dict):  # A head that is tied to the embedding need not be named.
            tokens = next(
                (ids for name, ids in tokens.items() if layer.endswith(name)), next(iter(tokens.values()))
            )
        adapter.token_rows[layer] = list(tokens), found[_TOKEN_ROWS]
        return
    stem = "lora_embedding" if "lora_embedding_A" in found else "lora"
    a, b = found[f"{stem}_A"], found[f"{stem}_B"]
    patterns = settings.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    scale = next(own, settings["lora_alpha"]) / (math.sqrt(len(a)) if settings.get("use_rslora") else len(a))
    adapter.factors[layer] = Factors(a, b, scale)
    if stem == "lora_embedding":
        adapter.in_embeddings.add(layer)
    if settings.get("use_dora"):
        adapter.magnitudes[layer] = found["lora_magnitude_vector"]


def write_adapter(adapter: Adapter, folder: Path, settings: dict[str, Any]) -> None:
    """Of factors on linear layers, and rows of tokens. `settings` says what they apply to."""
    tensors = {f"{layer}.{_TOKEN_ROWS}": rows for layer, (_, rows) in adapter.token_rows.items()}
    shapes = {}
    for layer, (a, b, scale) in adapter.factors.items():
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        alpha = round(scale * len(a), 10)
        shapes[layer] = len(a), int(alpha) if alpha.is_integer() else alpha
    rank, alpha = Counter(shapes.values()).most_common(1)[0][0]
    others = {layer: shape for layer, shape in shapes.items() if shape != (rank, alpha)}
    config = {
        "peft_type": "LORA",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "rank_pattern": {layer: shape[0] for layer, shape in others.items()},
        "alpha_pattern": {layer: shape[1] for layer, shape in others.items()},
        **settings,
    }
    if adapter.token_rows:
        config["trainable_token_indices"] = {
            layer: tokens for layer, (tokens, _) in adapter.token_rows.items()
        }
    stored = {_PREFIX + name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_tensors(stored, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
