import pytest
import torch

import parelm
from parelm.core.errors import UserError

from support import tiny


def test_the_embedding_stays_while_the_rest_trains_and_is_free_afterwards():
    model = tiny.model("encoder")
    attachment = parelm.attach(model, ["freeze"], steps=1)
    model.log_probs(model.read(tiny.batch()).hidden)[..., 0].sum().backward()
    attachment.finalize()
    without = [parameter for parameter in model.parameters() if parameter.grad is None]
    assert without == [model.input_table().weight]
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_first_rows_stay_under_weight_decay_while_the_later_ones_learn():
    model = tiny.model()
    before = (table := model.input_table().weight).detach().clone()
    attachment = parelm.attach(model, [{"kind": "freeze", "rows": 100}], steps=1)
    model.log_probs(model.read(tiny.batch()).hidden)[..., 0].sum().backward()
    attachment.step(torch.optim.AdamW(attachment.parameters(), weight_decay=0.5))
    assert (table != before).any(1).tolist() == [row >= 100 for row in range(len(table))]


def test_freezing_everything_is_refused():
    with pytest.raises(UserError, match="all of the parameters"):
        parelm.attach(tiny.model(), [{"kind": "freeze", "targets": "*"}], steps=1)
