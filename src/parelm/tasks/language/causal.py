"""The next token, in running text, in separate lines or in the answers of conversations."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from parelm.data.batch import IGNORED, Batch
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import content_of
from parelm.data.stores.examples import ExampleStore
from parelm.data.stores.tokens import TokenStore
from parelm.evaluation.chat_scores import ChatScores, answer_scores, attempts, questions_in, scored_losses
from parelm.evaluation.perplexity import Scores, perplexity_of, score
from parelm.evaluation.task_scores import mean_of
from parelm.inference.generate import Sampling, generate_text, with_model_defaults
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.tasks.base import OF_SAMPLING, Column, Quality, Sample, Task

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer

_PROMPT_TOKENS = 12
_SAMPLE_TOKENS = 40
_SHORT_SAMPLE_TOKENS = 24


class Causal(Task):
    name = "causal"
    noun = "a causal model"
    objective = "causal"
    contents = ("text", "sequences", "chats")
    decodes = True
    pipeline_tag = "text-generation"
    quality = Quality("bits_per_byte", "bits/byte", "lower")
    columns = (
        Column("bits_per_byte", "bits/byte", ".4f", ("before_recovery", "valid")),
        Column("perplexity", "perplexity", ".2f", ("valid",)),
        Column("bits_per_byte", "bits/byte", ".4f", ("test",)),
        Column("perplexity", "perplexity", ".2f", ("test",)),
        Column("answers", "answers given", ","),
        Column("exact_match", "exact answers", ".1%", agreement_title="same answer"),
        Column("parsed", "JSON that parses", ".1%"),
        Column("stopped", "answers that stop", ".1%"),
    )
    decoding_options = OF_SAMPLING

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> Scores:
        if isinstance(store := scorer.store, TokenStore):
            return score(
                runtime,
                store,
                scorer.context,
                None,
                scorer.max_tokens,
                False,
                scorer.batch_size,
                scorer.group,
            )
        return self._chats(scorer, runtime) if content_of(store) == "chats" else _lines(scorer, runtime)

    def _chats(self, scorer: "Scorer", runtime: Runtime) -> ChatScores:
        tried = []
        if scorer.decoded_replies:
            conversations = [scorer.items[unit] for unit in sorted(scorer.units(self.name))]
            template = ChatTemplate(runtime.codec, scorer.tokenizer)
            questions = questions_in(conversations, scorer.decoded_replies)
            tried = attempts(runtime, template, questions)
        return ChatScores(**vars(_lines(scorer, runtime)), **answer_scores(tried))

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        store = scorer.store
        ids = store.columns[0][0] if isinstance(store, ExampleStore) else store.ids[:_PROMPT_TOKENS]
        prompt = scorer.tokenizer.decode(ids[: min(_PROMPT_TOKENS, runtime.context)].tolist())
        sampling = Sampling(
            max_tokens=_SHORT_SAMPLE_TOKENS if runtime.decodes_slowly else _SAMPLE_TOKENS, seed=0
        )
        return Sample(prompt, "".join(generate_text(runtime, prompt, sampling)))

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        return generate_text(runtime, prompt, with_model_defaults(options, runtime.codec))

    def probe(self, runtime: Runtime, ids: Sequence[int]) -> Tensor:
        """The last token goes in alone, so that the cache is compared too."""
        runtime.reset(len(ids))
        if len(ids) > 1:
            runtime.feed(ids[:-1])
        return runtime.feed(ids[-1:])


def _lines(scorer: "Scorer", runtime: Runtime) -> Scores:
    def work(batch: Batch) -> tuple[Tensor, Tensor]:
        return scored_losses(runtime, batch), batch.targets[batch.targets != IGNORED]

    losses, targets = scorer.over_batches(runtime, work)
    size = max(1, np.take([len(token) for token in runtime.codec.token_bytes], targets.numpy()).sum())
    loss = mean_of(losses)
    bits = loss * len(losses) / math.log(2) / float(size)
    return Scores(loss, perplexity_of(loss), bits, len(losses), scorer.context, scorer.context)


TASKS = [Causal()]
