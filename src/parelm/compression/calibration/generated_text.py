"""Self-generated text. It is as broad as what the model learned from, which no one corpus is."""

import math
import time
from contextlib import nullcontext

import torch
from torch import Tensor

from parelm.core.devices import batch_items, capacity_bytes, has_fast_bf16, has_fast_int8
from parelm.core.errors import RunError, UserError
from parelm.core.progress import ProgressBar
from parelm.data.batch import IGNORED, Batch
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate, shared_length
from parelm.data.tokenizers.base import Codec
from parelm.inference.first_token import first_token_id
from parelm.layers.linear import int8_copies
from parelm.layers.products import approximate_products
from parelm.models.base import LanguageModel, evaluation_mode
from parelm.models.blocks import blocks_of
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.io.placement import keep_weights
from parelm.models.weights import count_parameters
from parelm.runtimes.pytorch import TorchRuntime

ROW_TOKENS = 64
_BATCH_TOKENS = 2048
_LEAST_CACHE_BYTES = 4e8
_USUAL_CACHE_BYTES = 2e9
_MEMORY_SHARE = 1 / 3
_MOST_ROWS = 256
_LOGIT_COPIES = 3


def prefixes_of(codec: Codec, first_id: int) -> list[list[int]]:
    """How its texts begin. A chat model writes the user's turn as well as the answer (Xu et al., 2024)."""
    plain = [first_id]
    if not codec.chat_settings.get("chat_template"):
        return [plain]
    template = ChatTemplate(codec)
    try:
        prompts = [
            template.prompt_ids(Conversation("A question", [{"role": "user", "content": question}]))
            for question in ("Why?", "1 + 1")
        ]
    except UserError:  # Its template needs more than a question.
        return [plain]
    asking = prompts[0][: shared_length(*prompts)] or plain
    return [asking, asking, plain]


def _decodes_in_int8(model: LanguageModel) -> bool:
    """Without fast bf16, every step would widen all the weights to float32."""
    is_faster = has_fast_int8(model.device) and not has_fast_bf16(model.device)
    return is_faster and count_parameters(model) <= _USUAL_CACHE_BYTES


def _cached_bytes(model: LanguageModel, length: int) -> float:
    """The keys and values of one row."""
    row_bytes = 8.0 * max(1, len(blocks_of(model))) * model.width * length
    config = model.config.config if isinstance(model, HuggingFaceModel) else {}
    if isinstance(key_heads := config.get("num_key_value_heads"), int):
        head_size = config.get("head_dim") or model.width / config["num_attention_heads"]
        row_bytes *= key_heads * head_size / model.width
    return row_bytes


def _row_bytes(model: LanguageModel, length: int) -> float:
    return _cached_bytes(model, length) + 4 * _LOGIT_COPIES * model.vocab_size


def rows_at_once(model: LanguageModel, device: torch.device, length: int = ROW_TOKENS) -> int:
    """Each step reads all the weights, so as many as the keys and values leave room for."""
    parameters = count_parameters(model)
    room = max(_LEAST_CACHE_BYTES, min(parameters, _USUAL_CACHE_BYTES), parameters / 2)
    room = min(room, _MEMORY_SHARE * capacity_bytes(device))
    rows = max(1, min(_MOST_ROWS, int(room / _cached_bytes(model, length))))
    return batch_items(device, rows, _row_bytes(model, length))


def generating_bytes(model: LanguageModel, tokens: int, device: torch.device) -> int:
    """The cache and the logits of one batch."""
    rows = math.ceil(tokens / ROW_TOKENS)
    batches = max(1, math.ceil(rows / rows_at_once(model, device)))
    return int(math.ceil(rows / batches) * _row_bytes(model, ROW_TOKENS))


@torch.no_grad()
def generate_rows(
    bundle: Bundle, tokens: int, seed: int, length: int = ROW_TOKENS, until: float = math.inf, fewest: int = 0
) -> Tensor:
    """[rows, length] on the CPU, drawn from the model's own distribution. The rows take its prefixes in turn.

    A row goes on past an end token, as the model's training text did. Once there are the `fewest` tokens, no more
    rows are begun after the time `until`.
    """
    model = bundle.model
    keep_weights(model, generating_bytes(model, tokens, model.device))
    with evaluation_mode(model):
        prefixes = prefixes_of(bundle.tokenizer, first_token_id(TorchRuntime(bundle)))
    length = min(length + max(map(len, prefixes)) - 1, bundle.context)
    ids = torch.full((math.ceil(tokens / length), length), -1)
    for index, row in enumerate(ids):
        prefix = prefixes[index % len(prefixes)][:length]
        row[: len(prefix)] = torch.tensor(prefix)
    generator, done = torch.Generator().manual_seed(seed), 0
    progress = ProgressBar("generating", "token", 0, ids.numel())
    copies = int8_copies(model) if _decodes_in_int8(model) else nullcontext()
    with evaluation_mode(model), approximate_products(), copies, progress:
        for batch in ids.tensor_split(math.ceil(len(ids) / rows_at_once(model, model.device, length))):
            # Nothing goes to or from the device between two tokens, so that it never waits for the host.
            marks = torch.rand(length - 1, len(batch), 1, generator=generator).to(model.device)
            rows, state, totals = batch.to(model.device), None, []
            for position in range(1, length):
                output = model(rows[:, position - 1 : position], state, remember=True)
                state = output.state
                drawn, total = _drawn(model.next_log_probs(output), marks[position - 1])
                rows[:, position] = torch.where(rows[:, position] < 0, drawn, rows[:, position])
                totals.append(total)
                progress.advance_to(done * length + len(batch) * (position + 1))
            if totals and not torch.stack(totals).isfinite().all():
                raise RunError("The model's predictions are not finite. Check it with `parelm eval`.")
            batch.copy_(rows)
            done += len(batch)
            if done * length >= fewest and time.monotonic() > until:
                break
    return ids[:done]


def as_batches(rows: Tensor) -> list[Batch]:
    targets = rows.roll(-1, 1).index_fill_(1, rows.new_tensor([-1]), IGNORED)
    count = max(1, batch_items(rows.device, _BATCH_TOKENS) // rows.shape[1])
    return list(map(Batch, rows.split(count), targets.split(count)))


def _drawn(log_probs: Tensor, marks: Tensor) -> tuple[Tensor, Tensor]:
    """By the inverse of the cumulative distribution, from a uniform number for each row. Also their total mass."""
    running = log_probs.exp().cumsum(1)
    places = torch.searchsorted(running, marks * running[:, -1:], right=True)
    return places[:, 0].clamp_max(running.shape[1] - 1), running[:, -1].sum()
