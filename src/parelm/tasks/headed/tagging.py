"""A tag for each word: spans such as names, or the roles of a predicate."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from parelm.data.labeled.bio import PREDICATE, as_spans, spans_of
from parelm.data.labeled.layout import Layout
from parelm.data.labeled.running_text import Tags, sentence_in
from parelm.data.labeled.scheme import Example, Scheme, scheme_of, word_starts
from parelm.data.labeled.sentences import Roles
from parelm.evaluation.labeled_scores import SpanScores, score_spans
from parelm.inference.generate import Sampling
from parelm.inference.labeling import Labeled, Outputs
from parelm.inference.structured_decoding import best_tags
from parelm.models.heads import HeadConfig, RoleTaggerConfig, TaggerConfig
from parelm.runtimes.base import Runtime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import HeadedTask, ReadsInWindows, label_losses, log_probs_of


class Tagging(ReadsInWindows):
    name = "tags"
    noun = "a tagger"
    layout: Layout = Tags()
    head: type[HeadConfig] = TaggerConfig
    objective = "tag"
    pipeline_tag = "token-classification"
    quality = Quality("f1", "F1", "higher", is_share=True)
    columns = (
        Column("f1", "F1", ".1%", WITH_RECOVERY, "F1 against original"),
        Column("precision", "span precision", ".1%"),
        Column("recall", "span recall", ".1%"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        """A checkpoint's words each take their likeliest tag, as in transformers."""
        log_probs = log_probs_of(outputs["logits"])
        best = log_probs.argmax(1) if scheme.from_checkpoint else best_tags(log_probs, scheme.labels)
        labels = [scheme.labels[index] for index in best]
        return Labeled(
            example._replace(labels=labels),
            label_losses(log_probs, example.labels, scheme),
            math.exp(-sum(label_losses(log_probs, labels, scheme))),
        )

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> SpanScores:
        return score_spans(gold, found)

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        """Running text also gets its spans, by their characters."""
        found, values = labeled.found, super().as_values(labeled, scheme)
        if not found.text:
            return values
        text, starts = word_starts(found)
        spans = sorted(
            (starts[first], starts[last] + len(found.words[last]), kind)
            for kind, first, last in spans_of(as_spans(found.labels))
        )
        entities = [
            {"label": kind, "text": text[start:end], "start": start, "end": end} for start, end, kind in spans
        ]
        return {"text": text, **values, "entities": entities}

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        is_running = scheme_of(runtime.tokenizer).from_checkpoint
        example = sentence_in(prompt, "The prompt") if is_running else Example("The prompt", prompt.split())
        found = self.infer(runtime, [example])[0].found
        return iter(["\n".join(map("\t".join, zip(found.words, found.labels, strict=True)))])


class RoleTagging(Tagging):
    name = "roles"
    noun = "a role tagger"
    layout = Roles()
    head = RoleTaggerConfig
    if_empty = "Mark each predicate with B-V, or with a 1 in a column of 0s."

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> SpanScores:
        return score_spans(gold, found, left_out=PREDICATE)

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        return HeadedTask._answer(self, runtime, prompt, options)


TASKS = [Tagging(), RoleTagging()]
