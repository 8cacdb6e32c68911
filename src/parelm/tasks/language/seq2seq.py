"""A source's target."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import probe_rows
from parelm.data.stores.examples import ExampleStore
from parelm.data.tokenizers.pairs import Framing
from parelm.evaluation.perplexity import perplexity_of
from parelm.evaluation.task_scores import TargetScores, losses_and_hits, mean_of
from parelm.inference.beam_search import BEAMS, beam_search
from parelm.inference.generate import Sampling
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.tasks.base import OF_SEARCH, Column, Quality, Sample, Task

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer

PROBED_TARGET_TOKENS = 12
_SOURCES_AT_ONCE = 64
_PARTS = 10  # Of the pairs. The spread of their scores gives BLEU's interval.
_T_95 = 2.262  # Student's t for so many.


class Seq2Seq(Task):
    name = "seq2seq"
    noun = "an encoder-decoder"
    objective = "seq2seq"
    text_layout = "pairs"
    contents = ("pairs",)
    decodes = True
    quality = Quality("bleu", "BLEU", "higher")
    columns = (
        Column("loss", "target loss", ".4f", ("before_recovery", "valid")),
        Column("bleu", "BLEU", ".1f"),
        Column("chrf", "chrF", ".1f"),
    )
    decoding_options = OF_SEARCH

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> TargetScores:
        losses, _ = scorer.over_batches(runtime, lambda batch: losses_and_hits(runtime, batch))
        pairs, loss = len(scorer.units(self.name)), mean_of(losses)
        scores = TargetScores(loss, perplexity_of(loss), len(losses), pairs)
        if scorer.beams is None:
            return scores
        import sacrebleu

        found, references = _decoded(scorer, runtime, pairs, scorer.beams)
        bleu = sacrebleu.BLEU(force=True)
        parts = [
            bleu.corpus_score(found[start::_PARTS], [references[start::_PARTS]]).score
            for start in range(_PARTS if pairs >= 2 * _PARTS else 0)
        ]
        return replace(
            scores,
            bleu=bleu.corpus_score(found, [references]).score,
            chrf=sacrebleu.corpus_chrf(found, [references]).score,
            beams=scorer.beams,
            bleu_margin=_T_95 * statistics.stdev(parts) / _PARTS**0.5 if parts else None,
        )

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        assert isinstance(scorer.store, ExampleStore)
        source = scorer.tokenizer.decode(scorer.store.columns[0][0].tolist()).strip()
        return Sample(f"{source}\n", _decoded(scorer, runtime, 1, BEAMS)[0][0])

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        framing = Framing(runtime.tokenizer, runtime.context)
        sources, shortened = framing.sources([prompt.strip()])
        if shortened:
            raise UserError(
                f"The prompt is longer than the {framing.source_length} tokens that the model reads. "
                "Give it a part at a time."
            )
        beams = options.beams or BEAMS
        (path,) = beam_search(runtime, sources, framing, options.max_tokens, beams, options.length_penalty)
        return iter([runtime.codec.decode(path).strip()])

    def probe(self, runtime: Runtime, ids: Sequence[int]) -> Tensor:
        runtime.begin_targets(*probe_rows(ids))
        return [runtime.extend_targets(torch.tensor([token, token])) for token in ids[:PROBED_TARGET_TOKENS]][
            -1
        ]


def _decoded(scorer: "Scorer", runtime: Runtime, pairs: int, beams: int) -> tuple[list[str], list[str]]:
    """The model's targets for the first sources, and the references."""
    store, tokenizer = scorer.store, scorer.tokenizer
    assert isinstance(store, ExampleStore)
    (sources, targets), framing = store.columns, Framing(tokenizer, scorer.context)
    order, found = np.argsort(sources.lengths[:pairs], kind="stable").tolist(), [""] * pairs
    longest = min(framing.target_length, 2 * store.longest)  # Ends a model that repeats itself.
    for start in range(0, pairs, _SOURCES_AT_ONCE):
        numbers = order[start : start + _SOURCES_AT_ONCE]
        paths = beam_search(
            runtime, [sources[number].tolist() for number in numbers], framing, longest, beams
        )
        for number, path in zip(numbers, paths, strict=True):
            found[number] = tokenizer.decode(path).strip()
    stored = (tokenizer.decode(targets[number].tolist()).strip() for number in range(pairs))
    references = itertools.islice(store.references() or stored, pairs)
    return found, list(map(str.lower, references) if tokenizer.lowercases else references)


TASKS = [Seq2Seq()]
