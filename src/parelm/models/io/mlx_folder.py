"""mlx-lm's folder of an adapter, told in peft's terms: adapter_config.json and adapters.safetensors."""

import math
from typing import Any

from torch import Tensor

from parelm.core.errors import UserError

MLX_WEIGHTS, MLX_BASE_KEY = "adapters.safetensors", "model"
FUSE_REMEDY = "Merge it with mlx_lm.fuse --dequantize, and give the result."
_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


def is_mlx(settings: dict[str, Any]) -> bool:
    return "peft_type" not in settings and ("lora_parameters" in settings or "fine_tune_type" in settings)


def as_peft_settings(settings: dict[str, Any], source: str) -> dict[str, Any]:
    kind = settings.get("fine_tune_type") or ("dora" if settings.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise UserError(
            f"{source} is from mlx-lm with fine_tune_type={kind}, and parelm applies only lora and dora. {FUSE_REMEDY}"
        )
    try:
        rank, scale = int(settings["lora_parameters"]["rank"]), float(settings["lora_parameters"]["scale"])
        if not math.isfinite(scale):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"{source} is from mlx-lm, and has no valid rank and scale under lora_parameters. Add those that it had."
        ) from None
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.get(MLX_BASE_KEY),
        "r": rank,
        "lora_alpha": scale * rank,
        "use_dora": kind == "dora",
    }


def as_peft_tensors(tensors: dict[str, Tensor], source: str) -> dict[str, Tensor]:
    """mlx-lm multiplies from the right, so its factors are peft's transposed."""
    renamed = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part not in _PARTS or tensor.ndim > 2:
            raise UserError(
                f"The adapter {source} holds {name}, which is no linear layer's factor. {FUSE_REMEDY}"
            )
        renamed[f"{layer}.{_PARTS[part]}"] = tensor.t()
    return renamed
