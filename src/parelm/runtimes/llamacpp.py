"""GGUF files in llama.cpp, through the C interface of llama-cpp-python."""

import ctypes
import importlib.util
import logging
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parelm.core.devices import thread_count
from parelm.core.errors import RunError, UserError
from parelm.core.lazy_tensor import CPU
from parelm.data.chat.rendering import shared_length
from parelm.data.tokenizers.base import Codec
from parelm.models.io.placement import has_room
from parelm.runtimes.base import Runtime

_BATCH = 256  # Tokens a call, and so the most rows of logits that are ever held.
_LONGEST_DEFAULT_CONTEXT = 1024
_LONGEST_TOKEN_BYTES = 1024
CONTEXT_KEY = "parelm.training_context"
# llama.cpp also stops at tokens with certain names, so our files list those at which their source stops.
END_TOKENS_KEY = "parelm.end_tokens"
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p"}
INSTALL_HINT = "Install it with: pip install llama-cpp-python"


class _Entry(NamedTuple):
    token: int
    position: int
    sequence: int
    is_wanted: bool  # Whether the logits after it are.


def llama_cpp_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def _metadata(library: Any, model: Any, key: str) -> str | None:
    length = library.llama_model_meta_val_str(model, key.encode(), None, 0)
    if length < 0:
        return None
    buffer = ctypes.create_string_buffer(length + 1)
    library.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode()


def _load(library: Any, path: Path, gpu: int | None) -> Any:
    settings = library.llama_model_default_params()
    settings.n_gpu_layers = 0 if gpu is None else -1  # That is all of them.
    if gpu is not None:
        settings.split_mode, settings.main_gpu = library.LLAMA_SPLIT_MODE_NONE, gpu
    return library.llama_model_load_from_file(bytes(path), settings)


class LlamaCodec(Codec):
    """It owns the model, which holds the vocabulary, so that it can outlive its runtime."""

    def __init__(self, library: Any, model: Any) -> None:
        weakref.finalize(self, library.llama_model_free, model).atexit = False
        self._library, self._model = library, model
        self._vocab = library.llama_model_get_vocab(model)
        self.eos_id = library.llama_vocab_eos(self._vocab)
        adds_bos = library.llama_vocab_get_add_bos(self._vocab)
        self.bos_id = library.llama_vocab_bos(self._vocab) if adds_bos else None

    @cached_property
    def token_bytes(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(_LONGEST_TOKEN_BYTES)
        pieces = []
        for token in range(self._library.llama_vocab_n_tokens(self._vocab)):
            length = self._library.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, False)
            pieces.append(buffer.raw[: max(0, length)])
        return pieces

    @cached_property
    def generation(self) -> dict[str, Any]:
        library, settings = self._library, dict[str, Any]()
        for key, name in _SAMPLING_KEYS.items():
            if value := _metadata(library, self._model, f"general.sampling.{name}"):
                settings[key] = int(float(value)) if key == "top_k" else float(value)
        if ours := _metadata(library, self._model, END_TOKENS_KEY):
            settings["eos_token_id"] = list(map(int, ours.split()))
        else:
            tokens = range(self.vocab_size)
            settings["eos_token_id"] = [
                token for token in tokens if library.llama_vocab_is_eog(self._vocab, token)
            ]
        count = ctypes.c_int32()
        suppressed = library.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        return settings | {"suppress_tokens": suppressed[: count.value]} if count.value else settings

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(text.encode()) for text in texts]

    def encode_plain(self, text: str, opens: bool) -> list[int]:
        return self._encode(text.encode(), finds_special=False)

    def _token(self, index: int) -> str:
        return str(self._library.llama_vocab_get_text(self._vocab, index).decode(errors="replace"))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        is_control = self._library.llama_vocab_is_control
        return {
            self._token(index): index for index in range(self.vocab_size) if is_control(self._vocab, index)
        }

    @cached_property
    def chat_settings(self) -> dict[str, Any]:
        ids = {"bos_token": self._library.llama_vocab_bos(self._vocab), "eos_token": self.eos_id}
        settings: dict[str, Any] = {key: self._token(index) for key, index in ids.items() if index >= 0}
        usual, for_tools = (
            _metadata(self._library, self._model, f"tokenizer.chat_template{name}")
            for name in ("", ".tool_use")
        )
        return settings | {"chat_template": {"default": usual, "tool_use": for_tools} if for_tools else usual}

    def _encode(self, text: bytes, finds_special: bool = True) -> list[int]:
        ids = (self._library.llama_token * (3 * len(text) + 8))()
        count = self._library.llama_tokenize(
            self._vocab, text, len(text), ids, len(ids), False, finds_special
        )
        return ids[:count]


class LlamaRuntime(Runtime):
    """With `exact`, keys and values are cached in float32, where llama.cpp's default rounds them to float16.

    It runs on the `device` if this build of llama.cpp has a GPU backend and the file fits, and else on the CPU.
    """

    name = "llama.cpp"
    decodes_rows = True

    def __init__(self, path: Path, exact: bool = False, device: torch.device = CPU) -> None:
        self._model = self._session = None
        self._path, self._exact = path, exact
        if not llama_cpp_installed():
            raise UserError(f"Running a GGUF file needs llama-cpp-python. {INSTALL_HINT}")
        import llama_cpp

        self._library = library = llama_cpp
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        library.llama_backend_init()
        if (
            device.type != "cpu"
            and library.llama_supports_gpu_offload()
            and has_room(path.stat().st_size, device)
        ):
            torch.get_device_module(device).empty_cache()  # llama.cpp cannot use what PyTorch has cached.
            self._model = _load(library, path, device.index or 0)
        self._is_on_gpu = bool(self._model)
        if self._is_on_gpu:
            self.name = f"llama.cpp on {device}"
        else:
            self._model = _load(library, path, None)
        if not self._model:
            raise UserError(f"llama.cpp cannot load {path}. Check that it is a whole GGUF language model.")
        self.codec = LlamaCodec(library, self._model)
        self._vocab_size = library.llama_vocab_n_tokens(library.llama_model_get_vocab(self._model))
        trained = library.llama_model_n_ctx_train(self._model)
        self.context = int(
            _metadata(library, self._model, CONTEXT_KEY) or min(trained, _LONGEST_DEFAULT_CONTEXT)
        )
        has_position_embeddings = library.llama_model_rope_type(self._model) == library.LLAMA_ROPE_TYPE_NONE
        # A file with more positions than its scoring window came from a model that has them, as a limit.
        self.max_context = trained if has_position_embeddings or trained > self.context else None
        self._batch = library.llama_batch_init(_BATCH, 0, 1)
        self._room, self._held = 0, list[int]()
        self._sequences = 1  # That the session has room for.
        self._rows, self._position = list[int](), 0  # The sequences of a batch that go on, and their length.

    def to_time(self) -> Runtime:
        """A file is timed on the CPU, as its original's is."""
        return LlamaRuntime(self._path, self._exact) if self._is_on_gpu else self

    def metadata(self, key: str) -> str | None:
        return _metadata(self._library, self._model, key)

    def reset(self, room: int) -> None:
        self._begin(room, 1)

    def _begin(self, room: int, sequences: int) -> None:
        """The sequences share `room` places in the cache."""
        library = self._library
        if room > self._room or sequences > self._sequences or sequences == 1 < self._sequences:
            self._close_session()
            settings = library.llama_context_default_params()
            settings.n_ctx = max(room, _BATCH)
            settings.n_seq_max, settings.kv_unified = sequences, sequences > 1
            settings.n_batch = settings.n_ubatch = _BATCH
            settings.n_threads = settings.n_threads_batch = thread_count()
            settings.op_offload = self._is_on_gpu  # Else a GPU would read the prompts that are timed.
            # On a CPU its fused attention is slower, and sums in float16.
            settings.flash_attn_type = library.LLAMA_FLASH_ATTN_TYPE_DISABLED
            if self._exact:
                settings.type_k = settings.type_v = library.GGML_TYPE_F32
            self._session = library.llama_init_from_model(self._model, settings)
            if not self._session:
                raise RunError(f"llama.cpp could not make room for {room} tokens.")
            self._room, self._sequences = settings.n_ctx, sequences
        library.llama_memory_clear(library.llama_get_memory(self._session), False)
        self._held = []

    def begin_rows(self, prefix: Sequence[int], rows: int, room: int) -> None:
        library = self._library
        self._begin(len(prefix) + rows * (room - len(prefix)) + _BATCH, rows)
        if prefix:
            self.feed(prefix)
            for row in range(1, rows):
                library.llama_memory_seq_cp(library.llama_get_memory(self._session), 0, row, -1, -1)
        self._rows, self._position, self._held = list(range(rows)), len(prefix), []

    def feed_rows(self, ids: Sequence[Sequence[int]]) -> Tensor:
        length = len(ids[0])
        entries = [
            _Entry(token, self._position + offset, row, offset == length - 1)
            for row, tokens in zip(self._rows, ids, strict=True)
            for offset, token in enumerate(tokens)
        ]
        self._position += length
        return torch.cat(
            [self._run(entries[at : at + _BATCH]).clone() for at in range(0, len(entries), _BATCH)]
        )

    def keep_rows(self, rows: Sequence[int]) -> None:
        library, kept = self._library, [self._rows[row] for row in rows]
        for ended in set(self._rows) - set(kept):
            library.llama_memory_seq_rm(library.llama_get_memory(self._session), ended, -1, -1)
        self._rows = kept

    def feed(self, ids: Sequence[int]) -> Tensor:
        for start in range(0, len(ids), _BATCH):
            logits = self._decode(ids[start : start + _BATCH], every_position=False)
        return logits[0].clone()

    def window_logits(self, ids: Sequence[int]) -> Tensor:
        self.reset(len(ids))
        starts = range(0, len(ids), _BATCH)
        return torch.cat([self._decode(ids[at : at + _BATCH], every_position=True).clone() for at in starts])

    def last_logits(self, ids: Sequence[int], count: int) -> Tensor:
        """What the last sequence began with too is not read again, as the question is for each of its choices."""
        library, first = self._library, len(ids) - count
        kept = shared_length(self._held, ids[:first]) if len(ids) <= self._room else 0
        # A recurrent state cannot be wound back, which the library says.
        if kept and library.llama_memory_seq_rm(library.llama_get_memory(self._session), 0, kept, -1):
            del self._held[kept:]
        else:
            self.reset(len(ids))
        if unread := ids[len(self._held) : first]:
            self.feed(unread)
        starts = range(first, len(ids), _BATCH)
        return torch.cat([self._decode(ids[at : at + _BATCH], every_position=True).clone() for at in starts])

    def losses(self, inputs: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        losses = torch.empty(inputs.shape)
        for row, ids in enumerate(inputs.tolist()):
            self.reset(len(ids))
            for start in range(0, len(ids), _BATCH):
                part = slice(start, start + _BATCH)
                logits = self._decode(ids[part], every_position=True)
                losses[row, part] = torch.nn.functional.cross_entropy(
                    logits, targets[row, part], reduction="none"
                )
        return losses, None

    def _decode(self, ids: Sequence[int], every_position: bool) -> Tensor:
        start, last = len(self._held), len(self._held) + len(ids) - 1
        logits = self._run(
            [_Entry(token, at, 0, every_position or at == last) for at, token in enumerate(ids, start)]
        )
        self._held += ids
        return logits

    def _run(self, entries: Sequence[_Entry]) -> Tensor:
        """A view of llama.cpp's own logits, valid until the next call."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, sequence, is_wanted) in enumerate(entries):
            batch.token[index] = token
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = sequence
            batch.logits[index] = is_wanted
        if status := self._library.llama_decode(self._session, batch):
            raise RunError(f"llama.cpp failed to decode, with status {status}.")
        if not (count := sum(entry.is_wanted for entry in entries) * self._vocab_size):
            return torch.empty(0, self._vocab_size)
        address = ctypes.addressof(self._library.llama_get_logits(self._session).contents)
        logits = np.frombuffer((ctypes.c_float * count).from_address(address), np.float32)
        return torch.from_numpy(logits.reshape(-1, self._vocab_size))

    def _close_session(self) -> None:
        if self._session:
            self._library.llama_free(self._session)
            self._session = None

    def __del__(self) -> None:
        # At exit the library's functions may be gone already, and the memory is about to be.
        if self._model and getattr(self._library, "llama_batch_free", None):
            self._close_session()
            self._library.llama_batch_free(self._batch)
