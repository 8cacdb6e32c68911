"""What embedders and rerankers share: they are scored a query at a time."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from parelm.data.collate import evenly
from parelm.data.labeled.queries import by_query
from parelm.data.labeled.scheme import Example
from parelm.tasks.headed.base import RowTask

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer


class RetrievalTask(RowTask):
    def some_of(self, examples: Sequence[Example], share: float) -> list[Example]:
        """A query keeps all its passages."""
        groups = by_query(examples)
        return [
            pair
            for index in evenly(range(len(groups)), math.ceil(share * len(groups)))
            for pair in groups[index]
        ]

    def scored_pairs(self, scorer: "Scorer") -> list[Example]:
        return self.some_of(scorer.items, (scorer.max_tokens or len(scorer.store)) / len(scorer.store))
