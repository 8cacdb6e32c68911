"""Compares an export, reloaded in its runtime, with the model that it was made from."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parelm.data.tokenizers.probes import PROBE_TEXT
from parelm.exporters.verify_tokens import MismatchError, compare_tokens
from parelm.models.heads import IMPOSSIBLE
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.io.weight_store import reads_on_demand
from parelm.models.weights import weights_of
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.registry import task_named

_LENGTHS = (1, 2, 5, 17, 40, 96)
_LONGEST_WINDOW = 1024
_LEAST_ROOM = 256  # In llama.cpp.


@dataclass(frozen=True)
class Agreement:
    runtime: str
    lengths: list[int]
    logit_error: float  # The worst, over the lengths, relative to the spread of the logits.
    divergence: float  # The mean KL divergence from the original, in nats.


def compare_logits(
    bundle: Bundle,
    last_logits: Callable[[Sequence[int]], Tensor],
    runtime: str,
    tolerance: float,
    shortest: int = 1,
    longest: int | None = None,
    pooled: bool = False,
) -> Agreement:
    """Each length must keep to the tolerance. With `pooled`, which suits noise, their root mean square must."""
    reference = TorchRuntime(bundle)
    ids = bundle.tokenizer.encode(PROBE_TEXT) or [bundle.tokenizer.eos_id]
    lengths = _lengths(bundle, len(ids), shortest, longest)
    ids *= math.ceil(lengths[-1] / len(ids))
    differences, spreads, divergences = [], [], []
    for length, expected in zip(lengths, _expected_logits(reference, ids, lengths), strict=True):
        actual = last_logits(ids[:length])[..., : expected.shape[-1]].float().log_softmax(-1)
        # Both rule some choices out, such as a word as its own head, and those must not count in the spread.
        possible = (expected > IMPOSSIBLE / 2) | (actual > IMPOSSIBLE / 2)
        differences.append((actual - expected)[possible].std())
        spreads.append(expected[possible].std().clamp_min(task_named(bundle.model.task).least_spread))
        divergences.append((expected.exp() * (expected - actual)).sum(-1).mean())
    errors = torch.stack(differences) / torch.stack(spreads)
    judged = worst = float(errors.max())
    if any(weight.is_experts for weight in weights_of(bundle.model).values()):
        # The least difference can send a token to another expert, so there a few lengths may be far off.
        judged = worst = float(errors.median())
    elif pooled:
        judged = float(torch.stack(differences).norm() / torch.stack(spreads).norm())
    if not judged <= tolerance:
        raise MismatchError(
            f"In {runtime} the logits differ from the original's by {judged:.2%} of their spread, and "
            f"{tolerance:.2%} is allowed. Nothing was exported. Please report this with the model's config.json."
        )
    return Agreement(runtime, lengths, worst, max(0.0, float(torch.stack(divergences).mean())))


def _expected_logits(reference: TorchRuntime, ids: list[int], lengths: list[int]) -> list[Tensor]:
    """In one pass for a causal model that may be large, unless its RoPE depends on the length."""
    rope = _config_of(reference.bundle).get("rope_parameters") or {}
    is_pretrained = isinstance(reference.model, HuggingFaceModel) and reference.task == "causal"
    # A long window has too many logits to be worth holding, unless each pass reads the weights anew.
    at_once = reads_on_demand(reference.model) or (is_pretrained and lengths[-1] <= _LENGTHS[-1])
    if at_once and rope.get("rope_type") not in ("longrope", "dynamic"):
        return list(reference.window_logits(ids[: lengths[-1]])[torch.tensor(lengths) - 1])
    return [task_named(reference.task).probe(reference, ids[:length]) for length in lengths]


def _lengths(bundle: Bundle, tokens: int, shortest: int, longest: int | None) -> list[int]:
    """With one past a sliding window, unless that is very long."""
    lengths = {min(length, tokens, bundle.context) for length in _LENGTHS if length >= shortest}
    window = _config_of(bundle).get("sliding_window")
    if window and max(lengths) <= window <= _LONGEST_WINDOW:
        lengths.add(min(window + max(8, window // 8), bundle.model.max_context or 2 * window))
    lengths = {length for length in lengths if length >= min(shortest, tokens, bundle.context)} or {shortest}
    return sorted({min(length, longest or length) for length in lengths})


def _config_of(bundle: Bundle) -> dict[str, Any]:
    return bundle.model.config.config if isinstance(bundle.model, HuggingFaceModel) else {}


def compare_runtime(
    bundle: Bundle,
    runtime: Runtime,
    tolerance: float,
    shortest: int = 1,
    longest: int | None = None,
    pooled: bool = False,
    compares_tokens: bool = True,
) -> Agreement:
    if compares_tokens:
        compare_tokens(bundle, runtime.codec.encode, runtime.name)
    rope = _config_of(bundle).get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < _LEAST_ROOM:
        # llama.cpp takes the long factors by the room that it has, and transformers by the tokens that it has read.
        shortest = rope["original_max_position_embeddings"] + 2
    probe = functools.partial(task_named(runtime.task).probe, runtime)
    return compare_logits(bundle, probe, runtime.name, tolerance, shortest, longest, pooled)


class SourceComparison:
    """For a file that was made from another tool's file of the `original`, which runs in `source`."""

    def __init__(self, original: Bundle, source: Runtime) -> None:
        self._original, self._source, self._seen = original, source, dict[int, tuple[Tensor, Tensor]]()

    def compare_source(self, tolerance: float) -> Agreement:
        return self._compare(self._original, lambda ids: self._before(ids)[1], tolerance)

    def compare(self, bundle: Bundle, runtime: Runtime, tolerance: float) -> Agreement:
        """From the source to the file, the logits must change as they do from the original to the `bundle`.

        So where the runtime computes a family otherwise than transformers does, the file is not blamed.
        """

        def changed(ids: Sequence[int]) -> Tensor:
            original, source = self._before(ids)
            return original + _log_probs_like(original, runtime, ids) - source

        return self._compare(bundle, changed, tolerance)

    def _compare(
        self, bundle: Bundle, last_logits: Callable[[Sequence[int]], Tensor], tolerance: float
    ) -> Agreement:
        return compare_logits(bundle, last_logits, self._source.name, tolerance, shortest=2, pooled=True)

    def _before(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The original's log-probabilities and the source's. All probes are beginnings of one text."""
        if len(ids) not in self._seen:
            original = TorchRuntime(self._original).last_logits(ids, 1)[0]
            self._seen[len(ids)] = original, _log_probs_like(original, self._source, ids)
        return self._seen[len(ids)]


def _log_probs_like(like: Tensor, runtime: Runtime, ids: Sequence[int]) -> Tensor:
    """A converter may pad the vocabulary, or leave out its last tokens, which then have the values of `like`."""
    own = task_named(runtime.task).probe(runtime, ids)[: len(like)].clamp_min(IMPOSSIBLE).log_softmax(-1)
    return torch.cat([own, like[len(own) :]])
