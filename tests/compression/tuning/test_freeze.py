import pytest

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


def test_freezing_everything_is_refused():
    with pytest.raises(UserError, match="all of the parameters"):
        parelm.attach(tiny.model(), [{"kind": "freeze", "targets": "*"}], steps=1)
