"""How far an export that was quantized on the way is from the model as it came."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor

from parelm.data.batch import asking_everywhere, probe_rows
from parelm.data.tokenizers.probes import PROBE_TEXT
from parelm.runtimes.base import Runtime
from parelm.tasks.headed.base import RowTask
from parelm.tasks.kl import Divergences
from parelm.tasks.registry import task_named

_TOKENS, _WINDOW, _SHORT_WINDOW = 512, 128, 32


@dataclass(frozen=True)
class Distance:
    """A model whose outputs are no probabilities has one of the last two, in place of the two before."""

    predictions: int
    nats: float | None = None  # The mean KL divergence from the source.
    same_top_choice: float | None = None
    cosine: float | None = None  # Of an embedder's vectors.
    mean_difference: float | None = None  # Of a reranker's or a regression model's scores.


class Source:
    """Holds a model's predictions for a fixed text, so that the model itself may then be changed."""

    def __init__(self, runtime: Runtime) -> None:
        prose = " ".join(topics["objects"].split())
        ids = runtime.codec.encode(f"{PROBE_TEXT}{prose}")[:_TOKENS]
        length = min(runtime.context, _WINDOW if runtime.task == "causal" else _SHORT_WINDOW)
        first = [] if runtime.codec.bos_id is None or length < 2 else [runtime.codec.bos_id]
        step = length - len(first)
        self._windows = [first + ids[start : start + step] for start in range(0, max(1, len(ids) - 1), step)]
        self._task = task_named(runtime.task)
        self._log_probs = [_log_probs(runtime, window) for window in self._windows]
        self._outputs = self._outputs_of(runtime) if isinstance(self._task, RowTask) else None

    def _outputs_of(self, runtime: Runtime) -> Tensor:
        batches = (asking_everywhere(runtime.task, *probe_rows(window)) for window in self._windows)
        return torch.cat([runtime.logits(batch)["logits"] for batch in batches])

    def distance_of(self, runtime: Runtime) -> Distance:
        if self._outputs is not None and isinstance(self._task, RowTask):
            closeness = self._task.closeness(self._outputs, self._outputs_of(runtime))
            if closeness is not None:
                return Distance(len(self._outputs), **closeness)
        divergences = Divergences()
        for window, wanted in zip(self._windows, self._log_probs, strict=True):
            divergences.add(wanted, _log_probs(runtime, window))
        summary = divergences.summary()
        return Distance(summary.tokens, summary.nats, summary.same_top_token)


@torch.no_grad()
def _log_probs(runtime: Runtime, ids: list[int]) -> Tensor:
    logits = (
        runtime.window_logits(ids)
        if runtime.task == "causal"
        else task_named(runtime.task).probe(runtime, ids)
    )
    return logits.reshape(-1, logits.shape[-1]).float().log_softmax(-1)
