"""GGUF embedders and rerankers in llama.cpp, which pools each text as the file says."""

import base64
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
from torch import Tensor
from torch.nn import functional

from parelm.core.devices import thread_count
from parelm.core.errors import RunError, UserError
from parelm.core.files import StoredFormat
from parelm.core.lazy_tensor import CPU
from parelm.data.batch import Batch, TaskName, real_tokens
from parelm.data.tokenizers.base import Codec, Tokenizer
from parelm.models.heads import Logits, decisions
from parelm.runtimes.base import Runtime
from parelm.runtimes.llamacpp import LlamaRuntime

TASK_KEY = "parelm.task"
_TASK_FORMAT = StoredFormat("parelm-gguf-task", 1)
_ROOM_STEP = 256  # Tokens.


def task_header(task: TaskName, normalizes: bool, tokenizer: Tokenizer) -> str:
    """What parelm needs beyond llama.cpp's keys. Texts are cut and paired by the source's own tokenizer."""
    packed = base64.b85encode(zlib.compress(tokenizer.backend.to_str().encode())).decode()
    header = {
        "task": task,
        "normalizes": normalizes,
        "tokenizer_config": tokenizer.settings,
        "tokenizer": packed,
    }
    return json.dumps(_TASK_FORMAT.stamp(header))


def open_gguf(
    path: Path, exact: bool = False, like: Runtime | None = None, device: torch.device = CPU
) -> LlamaRuntime:
    """Another tool's embedder or reranker needs the runtime of a model that it is `like`."""
    runtime = LlamaRuntime(path, exact, device)
    pooling = runtime.metadata(f"{runtime.metadata('general.architecture')}.pooling_type")
    if (like.task if like else "causal") == "causal" and pooling in (None, "0"):
        return runtime
    del runtime
    return PooledRuntime(path, exact, like)


class _CheckedTokenizer(Tokenizer):
    """The source's, except that `encode` is llama.cpp's own, so that an export's check compares the two."""

    def __init__(self, source: Tokenizer, own: Codec) -> None:
        super().__init__(source.backend, source.settings)
        self._own = own

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self._own.encode_batch(texts)


class PooledRuntime(LlamaRuntime):
    decodes_rows = False

    def __init__(self, path: Path, exact: bool, like: Runtime | None) -> None:
        super().__init__(path, exact)
        if (stored := self.metadata(TASK_KEY)) is not None:
            header = _TASK_FORMAT.check(json.loads(stored), path)
            definition = zlib.decompress(base64.b85decode(header["tokenizer"])).decode()
            source = Tokenizer(tokenizers.Tokenizer.from_str(definition), header["tokenizer_config"])
            self.task, self._normalizes = header["task"], header["normalizes"]
        elif like is not None and like.task in ("embeddings", "rankings"):
            source, self.task, self.context, self._normalizes = like.tokenizer, like.task, like.context, False
        else:
            raise UserError(
                f"{path} is an embedder or a reranker that parelm did not write, or is compared with a model that "
                "is none. Compare it with its original: parelm compare ORIGINAL FILE"
            )
        self._path, self.codec = path, _CheckedTokenizer(source, self.codec)
        self.max_context = self._library.llama_model_n_ctx_train(self._model)

    def predictions(self, batch: Batch) -> Tensor:
        return decisions(self.logits(batch), batch, self.task)

    def logits(self, batch: Batch) -> Logits:
        """[rows, texts, width]: a row's text or pair, and then its passage if an embedder is given one."""
        sides = []
        for ids, present in ((batch.inputs, batch.present), (batch.source, batch.source_present)):
            if ids is not None:
                rows = zip(ids, real_tokens(ids, present), strict=True)
                sides.append(torch.stack([self._pooled(row[real].tolist()) for row, real in rows]))
        found = torch.stack(sides, 1)
        if self.task == "rankings" and found.shape[2] == 2:  # The probabilities of yes and no.
            found = found[..., :1].log() - found[..., 1:].log()
        return {"logits": functional.normalize(found, dim=2) if self._normalizes else found}

    def _pooled(self, ids: list[int]) -> Tensor:
        """One text at a time, since llama.cpp's attention costs the square of a whole batch's tokens."""
        library = self._library
        if len(ids) > self._room:
            self._open_session(_ROOM_STEP * -(-len(ids) // _ROOM_STEP))
        if memory := library.llama_get_memory(self._session):  # An encoder has none.
            library.llama_memory_clear(memory, False)
        tokens = (library.llama_token * len(ids))(*ids)
        if status := library.llama_decode(self._session, library.llama_batch_get_one(tokens, len(ids))):
            raise RunError(f"llama.cpp failed to read a text, with status {status}.")
        width = library.llama_model_n_cls_out if self.task == "rankings" else library.llama_model_n_embd_out
        return torch.tensor(library.llama_get_embeddings_seq(self._session, 0)[: width(self._model)])

    def _open_session(self, room: int) -> None:
        library = self._library
        self._close_session()
        settings = library.llama_context_default_params()
        settings.embeddings = True
        settings.n_ctx = settings.n_batch = settings.n_ubatch = room  # A text must be pooled in one piece.
        settings.n_threads = settings.n_threads_batch = thread_count()
        settings.flash_attn_type = library.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if self._exact:
            settings.type_k = settings.type_v = library.GGML_TYPE_F32
        if self.task == "rankings":  # Other tools leave that to the server's flag.
            settings.pooling_type = library.LLAMA_POOLING_TYPE_RANK
        self._session = library.llama_init_from_model(self._model, settings)
        if not self._session:
            raise RunError(f"llama.cpp could not make room for {room} tokens.")
        if library.llama_pooling_type(self._session) == library.LLAMA_POOLING_TYPE_NONE:
            raise UserError(
                f"{self._path} states no pooling, so it gives no vector for a text. Convert it again."
            )
        self._room = room
