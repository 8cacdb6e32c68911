"""Text that a causal model writes itself. It is as broad as what the model learned from, which no one corpus is."""

import math

import torch
from torch import Tensor

from parelm.core.devices import memory_bytes
from parelm.core.errors import RunError, UserError
from parelm.core.progress import ProgressBar
from parelm.data.batch import IGNORED, Batch
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate, shared_length
from parelm.data.tokenizers.base import Codec
from parelm.inference.opening import opening_id
from parelm.models.base import LanguageModel, evaluation_mode
from parelm.models.blocks import blocks_of
from parelm.models.io.folder import Bundle
from parelm.models.weights import count_parameters
from parelm.runtimes.pytorch import TorchRuntime

ROW_TOKENS, _BATCH_TOKENS = 128, 2048
_CACHE_BYTES, _MEMORY_SHARE, _MOST_ROWS = (1e9, 2e9), 1 / 3, 256


def openings_of(codec: Codec, first_id: int) -> list[list[int]]:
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


def rows_at_once(model: LanguageModel, length: int = ROW_TOKENS) -> int:
    """Each step reads all the weights, so as many as the keys and values leave room for."""
    row_bytes = 8 * max(1, len(blocks_of(model))) * model.width * length
    parameters, (least, usual) = count_parameters(model), _CACHE_BYTES
    room = min(max(least, min(parameters, usual), parameters / 2), _MEMORY_SHARE * memory_bytes(model.device))
    return max(1, min(_MOST_ROWS, int(room / row_bytes)))


@torch.no_grad()
def write_rows(bundle: Bundle, tokens: int, seed: int, length: int = ROW_TOKENS) -> Tensor:
    """[rows, length] on the CPU, drawn from the model's own distribution. The rows take its openings in turn.

    A row goes on past an end token, as the model's training text did.
    """
    with evaluation_mode(model := bundle.model):
        openings = openings_of(bundle.tokenizer, opening_id(TorchRuntime(bundle)))
    length = min(length + max(map(len, openings)) - 1, bundle.context)
    ids = torch.full((math.ceil(tokens / length), length), -1)
    for index, row in enumerate(ids):
        opening = openings[index % len(openings)][:length]
        row[: len(opening)] = torch.tensor(opening)
    generator = torch.Generator().manual_seed(seed)
    batches = ids.tensor_split(math.ceil(len(ids) / rows_at_once(model, length)))
    with evaluation_mode(model), ProgressBar("writing", "token", 0, ids.numel()) as progress:
        done = 0
        for batch in batches:
            state = None
            for position in range(1, length):
                output = model(batch[:, position - 1 : position].to(model.device), state, remember=True)
                state, drawn = output.state, _drawn(model.next_log_probs(output), generator)
                batch[:, position] = torch.where(batch[:, position] < 0, drawn, batch[:, position])
                progress.advance_to(done + len(batch) * (position + 1))
            done += batch.numel()
    return ids


def as_batches(rows: Tensor) -> list[Batch]:
    targets = rows.roll(-1, 1).index_fill_(1, rows.new_tensor([-1]), IGNORED)
    count = max(1, _BATCH_TOKENS // rows.shape[1])
    return list(map(Batch, rows.split(count), targets.split(count)))


def _drawn(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """By the inverse of the cumulative distribution, which takes one random number a row."""
    running = log_probs.exp().cumsum(1)
    if not running[:, -1].isfinite().all():
        raise RunError("The model's predictions are not finite. Check it with `parelm eval`.")
    points = torch.rand(len(running), 1, generator=generator).to(running) * running[:, -1:]
    return torch.searchsorted(running, points, right=True)[:, 0].clamp_max(running.shape[1] - 1).cpu()
