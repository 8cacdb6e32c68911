from parelm.data.labeled.scheme import Example
from parelm.evaluation.mistakes import mistakes_of
from parelm.inference.labeling import Labeled


def test_abstaining_drops_the_least_sure_and_confusions_come_by_count():
    gold = [Example("", [f"text {number}"], ["a"]) for number in range(20)]
    given = ["b", "c", "c", *["a"] * 17]
    found = [Labeled(Example("", [], [label]), [], number / 20) for number, label in enumerate(given)]
    mistakes = mistakes_of(gold, found)
    assert [tuple(point.values()) for point in mistakes["coverage"]] == [
        (0.95, 17 / 19, 0.05),
        (0.9, 17 / 18, 0.1),
        (0.8, 1, 0.2),
        (0.5, 1, 0.5),
    ]
    assert mistakes["confusions"] == [
        {"label": "a", "predicted": "c", "count": 2, "example": "text 1"},
        {"label": "a", "predicted": "b", "count": 1, "example": "text 0"},
    ]
