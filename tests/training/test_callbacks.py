import pytest

import parelm
from parelm.core.errors import UserError

from support import tiny


def after_four(progress):
    return progress.step == 4


def test_callbacks_see_every_step_and_can_end_a_stage(text, tmp_path):
    seen = []
    recipe = tiny.recipe({"name": "next", "steps": 2}, steps=50, validation={"every": 3})
    run = parelm.train(
        recipe, {"callbacks": f"{__name__}:after_four"}, data=text, out=tmp_path, callbacks=[seen.append]
    )
    assert [(progress.stage, progress.step) for progress in seen] == [
        (row["stage"], row["step"]) for row in tiny.metrics(tmp_path)
    ]
    assert [progress.values["loss"] for progress in seen] == [row["loss"] for row in tiny.metrics(tmp_path)]
    assert [progress.validation is not None for progress in seen[:4]] == [False, False, True, False]
    assert [run.report["stages"][0]["training"][key] for key in ("steps", "kept_step")] == [4, 4]
    with pytest.raises(UserError, match="no function"):
        parelm.train(recipe, {"callbacks": "math:pi"}, data=text, out=tmp_path / "other")
