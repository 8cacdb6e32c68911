"""An extractor's labels give its calls back."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parelm.data.labeled.scheme import Example, Scheme
from parelm.tasks.headed import extraction
from parelm.tasks.registry import task_named

TASK = task_named("calls")


def example(text, arguments, name="tool"):
    return Example("", [text], TASK.layout.parse_labels({"name": name, "arguments": arguments}, ""))


def answers(examples, learned=None):
    """What a model that gives each example's own targets the highest logits would answer."""
    scheme = Scheme(layout="calls", labels=extraction.learn_labels(learned or examples))
    schema, found = extraction.Schema.of(tuple(scheme.labels)), []
    for one in examples:
        whole, tags, _ = schema.targets(extraction._Text(one.words[0]), json.loads(one.labels[0]))
        logits = np.zeros((1 + len(tags), len(scheme.labels)), np.float32)
        logits[0, whole], logits[np.arange(1, len(logits)), tags] = 20, 20
        found.append(TASK.decode({"logits": logits}, one, scheme))
    return found


def as_json(labels):
    return json.dumps(json.loads(labels[0]), sort_keys=True)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("Fly to New York, not York", {"skip": "York", "to": "New York"}),
        ("Rate it 5 of 5", {"value": 5, "best": 5}),
        ("Run 10km in 1,200 seconds at -3.5 degrees", {"far": 10, "time": 1200, "heat": -3.5}),
        ("Pay 7 euros", {"sum": 7.0}),
        ("Rooms 3-5", {"first": 3, "last": 5}),
        ("Add 3 and 14, then 15", {"terms": [3, 14, 15]}),
        ("Mail bo@x.io and Zoë O'Neil", {"to": ["bo@x.io", "Zoë O'Neil"]}),
        ("我想去北京玩", {"a key with spaces": "北京"}),
        ("Nothing here", {"city": None, "tags": [], "note": ""}),
    ],
)
def test_values_come_back_with_their_types(text, arguments):
    (found,) = answers([wanted := example(text, arguments)])
    assert as_json(found.found.labels) == as_json(wanted.labels)
    assert found.confidence == pytest.approx(1, abs=1e-3)


def test_values_that_are_not_in_the_text_come_from_closed_sets():
    cases = [("hot", {"on": True, "unit": "C"}), ("cold", {"on": False, "unit": 1}), ("any", {"on": None})]
    examples = [example(text, arguments) for text, arguments in cases * 2] + [example("hi", {}, None)]
    assert [as_json(one.found.labels) for one in answers(examples)] == [
        as_json(one.labels) for one in examples
    ]


@given(
    st.lists(
        st.text(st.characters(categories=["L", "N", "P"]), min_size=1), min_size=3, max_size=9, unique=True
    )
)
def test_any_run_of_words_can_be_a_value(words):
    value = " ".join(words[1:-1])
    (found,) = answers([example(" ".join(words), {"value": value})])
    assert json.loads(found.found.labels[0])["arguments"] == {"value": value}


def test_a_value_is_never_invented_and_a_wrong_call_is_not_exact():
    learned = [example(f"go to {city}", {"city": city}) for city in ("Oslo", "Lima")]
    gold = [example("go to Rome", {"city": "Rome"}), example("go home", {"city": "Oslo"})]
    found = answers(gold, learned)
    assert [json.loads(one.found.labels[0])["arguments"] for one in found] == [{"city": "Rome"}, {}]
    scores = TASK.measure(gold, found)
    assert (scores.exact, scores.name_accuracy, scores.argument_f1) == (0.5, 1, pytest.approx(2 / 3))


def test_new_data_adds_arguments_to_a_trained_tool():
    old, new = example("go to Oslo", {"city": "Oslo"}), example("go by bus", {"mode": "bus"})
    scheme = Scheme(layout="calls", labels=extraction.learn_labels([old]))
    (tool,) = extraction.Schema.of(
        tuple(TASK.layout.model_labels(scheme, extraction.learn_labels([new])))
    ).tools.values()
    assert tool["spans"] == ["string city", "string mode"]


def test_a_slip_does_not_make_a_closed_set_of_names():
    learned = [example(f"go to {city}", {"city": city}) for city in ("Oslo", "Lima") * 20]
    (found,) = answers(
        [example("go to Rome", {"city": "Rome"})], [*learned, example("go to oslo", {"city": "Oslo"})]
    )
    assert json.loads(found.found.labels[0])["arguments"] == {"city": "Rome"}
