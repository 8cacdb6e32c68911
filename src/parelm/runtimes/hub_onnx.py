"""Other tools' ONNX files, in the hub's layout: a graph with no tokenizer in it, and a cache of `past_key_values`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError, warn_once
from parelm.core.files import read_json
from parelm.data.task_spec import head_for, is_labeled
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.runtimes.base import Runtime
from parelm.runtimes.onnx import OnnxRuntime, State

_PAST, _PRESENT = "past_key_values.", "present."
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_KNOWN_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "use_cache_branch"}
_LONGEST_DEFAULT_CONTEXT = 1024


class HubOnnxRuntime(OnnxRuntime):
    """`like` is a runtime of the model that the file was made from. It supplies what the file's folder does not."""

    def __init__(self, session: Any, path: Path, like: Runtime | None) -> None:
        self._session, ports = session, session.get_inputs()
        self._inputs = [port.name for port in ports]
        self._all_outputs = [port.name for port in session.get_outputs()]
        folder = next(
            (folder for folder in path.absolute().parents[:2] if (folder / "tokenizer.json").is_file()), None
        )
        config = read_json(folder / "config.json") if folder and (folder / "config.json").is_file() else {}
        is_causal = any(name.startswith(_PAST) for name in self._inputs)
        self.task = "causal" if is_causal or like is None else like.task
        if is_labeled(self.task) or folder is None:
            if like is None or like.name == "llama.cpp":
                raise UserError(
                    f"{path} was not written by parelm, and has no tokenizer.json beside it. Put the model's there, "
                    "or compare it with its original: parelm compare ORIGINAL FILE"
                )
            warn_once(
                f"{path} was not written by parelm, so it is run with the original's tokenizer and settings"
            )
            self.codec, self.context, self.max_context = like.codec, like.context, like.max_context
        else:
            self.codec = pretrained_tokenizer(str(folder))
            self.max_context = config.get("max_position_embeddings") or config.get("n_positions")
            self.context = min(self.max_context or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
        if like is None and not is_causal:
            raise UserError(
                f"{path} was not written by parelm, and is no causal model with a cache. Compare it with its "
                "original: parelm compare ORIGINAL FILE"
            )
        embeds = is_labeled(self.task) and head_for(self.task).outputs == "vector"
        wanted = "sentence_embedding" if embeds else "logits"
        unknown = [name for name in self._inputs if name not in _KNOWN_INPUTS and not name.startswith(_PAST)]
        if unknown or wanted not in self._all_outputs or not (self.task == "causal" or is_labeled(self.task)):
            fault = f"takes '{unknown[0]}'" if unknown else f"gives no '{wanted}' of a causal or a task model"
            raise UserError(
                f"{path} {fault}, so parelm cannot run it. Export the model with `parelm export`."
            )
        self._state = self._empty = {
            port.name: _no_past(port, config, path) for port in ports if port.name.startswith(_PAST)
        }

    def _run(self, ids: Sequence[int], state: State, kept: int) -> tuple[Tensor, State]:
        if not self._empty:  # With no cache, it reads everything again.
            ids, state = [*state.get("ids", np.zeros(0, np.int64)).tolist(), *ids], {}
        seen = next(iter(state.values())).shape[2] if state else 0
        given = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, seen + len(ids)), np.int64),
            "position_ids": np.arange(seen, seen + len(ids), dtype=np.int64)[None],
            "token_type_ids": np.zeros((1, len(ids)), np.int64),
            "use_cache_branch": np.array([seen > 0]),
            **state,
        }
        names = ["logits", *(name.replace(_PAST, _PRESENT) for name in self._empty)]
        logits, *present = self._session.run(names, {name: given[name] for name in self._inputs})
        after = dict(zip(self._empty, present, strict=True)) or {"ids": given["input_ids"][0]}
        return torch.from_numpy(logits[0, -kept:, : self.codec.vocab_size]).float(), after


def _no_past(port: Any, config: dict[str, Any], path: Path) -> np.ndarray:
    _, heads, _, size = port.shape if len(port.shape) == 4 else [None] * 4
    if heads is not None and not isinstance(size, int) and "num_attention_heads" in config:
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if not (isinstance(heads, int) and isinstance(size, int) and port.type in _TYPES):
        raise UserError(
            f"{path} has a cache of an unknown shape, {port.name}. Export the model with `parelm export`."
        )
    return np.zeros((1, heads, 0, size), _TYPES[port.type])
