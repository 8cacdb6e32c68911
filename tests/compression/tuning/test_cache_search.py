import pytest

import parelm
from parelm.compression.tuning.cache_search import coordinate_search
from parelm.core.errors import UserError

from support import examples, tiny


def test_the_search_finds_the_minimum_of_a_bowl():
    found = coordinate_search(lambda a, b: (a - 0.154) ** 2 + 50 * (b - 0.0202) ** 2, [0.1, 0.016])
    assert found == pytest.approx([0.154, 0.0202], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", [examples.CACHED, tiny.STATEFUL["sru"]], ids=["trained-cache", "no-cache"])
def test_the_saved_values_are_a_minimum_of_the_validation_loss(model, text, tmp_path):
    (tmp_path / "valid.txt").write_text(
        "The miller doesn't like 12 cafés. " * 3 + tiny.story(20, seed=3), "utf-8"
    )
    search = {"name": "searched", "steps": 0, "methods": [{"kind": "cache_search", "size": 40}]}
    run = parelm.train(
        tiny.recipe(search, model=model), data=text, valid=tmp_path / "valid.txt", out=tmp_path / "run"
    )
    base, searched = (stage["valid"]["loss"] for stage in run.report["stages"])
    bundle = parelm.load(run)
    cache = bundle.model.cache
    assert (searched < base, cache.size) == (True, 40)
    theta, share = cache.theta.item(), cache.share.item()
    for values in ((theta * 1.2, share), (theta * 0.8, share), (theta, share * 1.03), (theta, share * 0.9)):
        cache.assign(*values)
        assert parelm.evaluate(bundle, tmp_path / "valid.txt").loss > searched


def test_a_model_that_cannot_have_a_cache_is_refused(text, tmp_path):
    with pytest.raises(UserError, match="can have a cache"):
        parelm.train(tiny.recipe(methods=["cache_search"]), data=text, out=tmp_path)
