import json

import pytest

import parelm

from support import families


@pytest.mark.parametrize(("for_generation", "ends"), [([0, 263], [0, 263]), ([263], [0])])
def test_an_ordinary_end_token_is_kept_if_it_was_chosen_and_else_named(
    for_generation, ends, tmp_path, caplog
):
    source, _ = families.checkpoint(tmp_path, num_hidden_layers=1, eos_token_id=263)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": for_generation}))
    assert list(parelm.load(source).tokenizer.end_ids) == ends
    assert ("leftover default" in caplog.text) == (263 not in ends)
