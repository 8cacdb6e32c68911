"""What retrieval data may lack: queries for passages, and wrong passages for queries."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from parelm.data.labeled.scheme import RELEVANT, Example

CANDIDATES = 5  # Passages for a query that comes with no wrong ones.
_MADE_CANDIDATES = 3
_POOL = 1000  # Queries that look for wrong passages among each other's.
_WORDS_FOR_A_QUERY = 40  # Of a passage.
_QUERY_WORDS = 4, 12
_KEPT_WORDS = 0.8
_K1, _B = 1.2, 0.75
_SPACELESS = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"  # Kana, Han and Thai, where a character is the unit.
_TERM = re.compile(rf"[{_SPACELESS}]|[^\W{_SPACELESS}]+")
_WORD = re.compile(rf"[{_SPACELESS}]\s*|[^\s{_SPACELESS}]+\s*")


class Bm25:
    """Robertson's Okapi BM25."""

    def __init__(self, passages: Sequence[str]) -> None:
        counts = [Counter(_TERM.findall(passage.lower())) for passage in passages]
        typical = max(1.0, sum(count.total() for count in counts) / len(counts))
        self._passages, self._postings = passages, defaultdict[str, dict[int, float]](dict)
        for index, count in enumerate(counts):
            saturation = _K1 * (1 - _B + _B * count.total() / typical)
            for term, times in count.items():
                self._postings[term][index] = times * (_K1 + 1) / (times + saturation)

    def ranked(self, query: str) -> list[str]:
        scores = [0.0] * len(self._passages)
        for term in _TERM.findall(query.lower()):
            holders = self._postings.get(term, {})
            rarity = math.log(1 + (len(scores) - len(holders) + 0.5) / (len(holders) + 0.5))
            for index, weight in holders.items():
                scores[index] += rarity * weight
        return [self._passages[index] for index in sorted(range(len(scores)), key=lambda at: -scores[at])]


def made_queries(passage: str) -> Iterator[str]:
    """Short runs of its words with some left out, as in the inverse cloze task (Lee et al., 2019)."""
    words, chance = _WORD.findall(passage), random.Random(passage)
    for _ in range(math.ceil(len(words) / _WORDS_FOR_A_QUERY)):
        length = min(len(words), chance.randint(*_QUERY_WORDS))
        start = chance.randint(0, len(words) - length)
        kept = [word for word in words[start : start + length] if chance.random() < _KEPT_WORDS]
        yield "".join(kept or words[:1]).strip()


def with_short_texts(texts: Sequence[Example]) -> list[Example]:
    """Each text once, and queries made from the long ones, since an embedder will be given both."""
    found: dict[str, Example] = {}
    for example in texts:
        for text in example.words:
            is_long = len(_WORD.findall(text)) > _WORDS_FOR_A_QUERY
            for part in (text, *(made_queries(text) if is_long else ())):
                found.setdefault(part, Example(example.place, [part]))
    return list(found.values())


def by_query(pairs: Sequence[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.words[0]].append(pair)
    return list(groups.values())


def with_candidates(examples: Sequence[Example]) -> list[Example]:
    """Pairs. A lone passage gets queries, and a query with no wrong passage gets those that BM25 ranks highest."""
    passages = {example.words[0]: example for example in examples if len(example.words) == 1}
    made = [
        Example(example.place, [query, passage])
        for passage, example in passages.items()
        for query in made_queries(passage)
    ]
    groups = by_query([*(example for example in examples if len(example.words) == 2), *made])
    pools = math.ceil(len(groups) / _POOL)
    found = []
    for number in range(pools):
        pool = groups[number * len(groups) // pools : (number + 1) * len(groups) // pools]
        index = Bm25(list(dict.fromkeys(pair.words[1] for group in pool for pair in group)))
        for group in pool:
            found += [*group, *_wrong_passages(group, index)]
    return found


def _wrong_passages(group: list[Example], index: Bm25) -> list[Example]:
    place, (query, _), labels, *_ = group[0]
    if any(float(pair.labels[0]) < RELEVANT for pair in group if pair.labels) or (
        len(group) > 1 and not labels
    ):
        return []
    own, count = {pair.words[1] for pair in group}, (CANDIDATES if labels else _MADE_CANDIDATES) - 1
    wrong = [passage for passage in index.ranked(query) if passage not in own][:count]
    return [Example(place, [query, passage], labels and ["0.0"]) for passage in wrong]
