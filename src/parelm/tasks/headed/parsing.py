"""A dependency tree for each sentence."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from parelm.data.batch import IGNORED, asking_everywhere, probe_rows
from parelm.data.labeled.scheme import UPOS, Example, Scheme
from parelm.data.labeled.sentences import Trees
from parelm.evaluation.labeled_scores import TreeScores, score_trees
from parelm.inference.labeling import Labeled, Outputs
from parelm.inference.structured_decoding import best_tree
from parelm.models.base import normalized
from parelm.models.heads import ParserConfig
from parelm.runtimes.base import Runtime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import HeadedTask, label_losses, log_probs_of

_ROOT = "root"


class Parsing(HeadedTask):
    name = "trees"
    noun = "a parser"
    layout = Trees()
    head = ParserConfig
    objective = "parse"
    quality = Quality("las", "LAS", "higher", is_share=True)
    columns = (Column("las", "LAS", ".1%", WITH_RECOVERY), Column("uas", "UAS", ".1%"))

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        """The root's one word is labelled `root`, and no other is."""
        found, count = {name: log_probs_of(logits) for name, logits in outputs.items()}, len(example.words)
        words, arcs = np.arange(count), found["arc_logits"][:, : count + 1]
        heads = best_tree(arcs)
        relations = found["logits"][words, heads].copy()
        relations[:, scheme.labels.index(_ROOT)] = np.where(np.equal(heads, 0), np.inf, -np.inf)
        tree = example._replace(heads=heads, labels=[scheme.labels[index] for index in relations.argmax(1)])
        if "tag_logits" in found:
            tree = tree._replace(tags=[UPOS[index] for index in found["tag_logits"].argmax(1)])

        def losses(given: Example) -> list[float]:
            if not given.heads:
                return []
            log_probs = found["logits"][words, given.heads] + arcs[words, given.heads][:, None]
            return label_losses(log_probs, given.labels, scheme)

        return Labeled(tree, losses(example), math.exp(-sum(losses(tree))), "tag_logits" in found)

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> TreeScores:
        return score_trees(gold, found)

    def probe(self, runtime: Runtime, ids: Sequence[int]) -> Tensor:
        """Parts of speech follow the other choices, each set with half of the probability."""
        batch = asking_everywhere(self.name, *probe_rows(ids))
        found = runtime.logits(batch)
        tags = [normalized(found["tag_logits"][batch.targets != IGNORED])] if "tag_logits" in found else []
        return torch.cat([self.head.decisions(found, batch), *tags], 1).log_softmax(1)


TASKS = [Parsing()]
