"""What a classifier must beat: TF-IDF of words and characters, with a linear SVM."""

from collections.abc import Sequence

from parelm.data.collate import evenly
from parelm.data.labeled.scheme import Example

NAME = "TF-IDF + SVM"
_FEATURES = 5000  # Of each kind.
_MOST_CHARACTERS = 5_000_000  # To learn from, which takes about half a minute.


class BagOfWords:
    def __init__(self, examples: Sequence[Example]) -> None:
        # They take a second to import.
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_pipeline, make_union
        from sklearn.svm import LinearSVC

        share = _MOST_CHARACTERS / max(1, sum(len(text) for example in examples for text in example.words))
        examples = [examples[at] for at in evenly(range(len(examples)), max(1, int(share * len(examples))))]
        shared = {"max_features": _FEATURES, "sublinear_tf": True}
        features = make_union(
            TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", **shared),
            TfidfVectorizer(ngram_range=(2, 5), analyzer="char_wb", **shared),
        )
        self._model = make_pipeline(features, LinearSVC(C=0.5, random_state=0))
        self._model.fit(_texts(examples), [example.labels[0] for example in examples])
        self.examples, self.parameters = len(examples), int(self._model[-1].coef_.size)

    def labels(self, examples: Sequence[Example]) -> list[str]:
        return self._model.predict(_texts(examples)).tolist()


def _texts(examples: Sequence[Example]) -> list[str]:
    return ["\n".join(example.words) for example in examples]
