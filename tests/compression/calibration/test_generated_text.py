import pytest
import torch

import parelm
from parelm.compression.calibration import generated_text
from parelm.compression.calibration.generated_text import as_batches, generate_rows, prefixes_of
from parelm.core.errors import UserError
from parelm.data.batch import IGNORED
from parelm.runtimes.pytorch import TorchRuntime

from support import chats, tiny


@pytest.mark.parametrize("family", ["own", "gpt2", "sru"])
@torch.no_grad()
def test_tokens_are_as_surprising_as_the_model_expects_its_own_to_be(family, monkeypatch):
    """Greedy text would be less so, and text drawn from a wrong cache more."""
    monkeypatch.setattr(generated_text, "_MOST_ROWS", 100)
    bundle = tiny.bundle(family)
    rows = generate_rows(bundle, 4000, seed=0, length=16)
    log_probs = bundle.model.eval().log_probs(bundle.model(rows[:, :-1]).hidden)
    excess = log_probs.gather(2, rows[:, 1:, None])[..., 0] - (log_probs.exp() * log_probs).sum(2)
    assert rows.shape == (250, 16)
    assert abs(excess.mean()) < 4 * excess.std() / excess.numel() ** 0.5
    assert torch.equal(rows, generate_rows(bundle, 4000, seed=0, length=16))
    assert not torch.equal(rows, generate_rows(bundle, 4000, seed=1, length=16))


@torch.no_grad()
def test_the_keys_and_values_leave_most_of_a_small_devices_memory_free(monkeypatch):
    monkeypatch.setattr(generated_text, "capacity_bytes", lambda _: 600_000)
    model = tiny.model("gpt2").eval()
    ids = torch.zeros(generated_text.rows_at_once(model, model.device, 16), 16).long()
    cache = model(ids, None, remember=True).state
    assert 150_000 < sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) <= 200_000


def test_a_deadline_that_has_passed_still_leaves_the_fewest_tokens(monkeypatch):
    monkeypatch.setattr(generated_text, "_MOST_ROWS", 2)
    assert generate_rows(tiny.bundle(), 400, seed=0, length=4, until=0, fewest=20).shape == (6, 4)


def test_a_chat_model_mostly_writes_from_where_a_user_would():
    tokenizer = chats.tokenizer(chats.PLAIN)
    asking, _, plain = prefixes_of(tokenizer, tokenizer.start_id)
    assert asking == tokenizer.encode("<|im_start|>user\n")
    assert plain == [tokenizer.start_id]


def test_a_model_that_an_end_token_upsets_begins_after_a_line_break(monkeypatch):
    bundle, losses = tiny.bundle(), TorchRuntime.losses
    assert generate_rows(bundle, 4, seed=0, length=4)[0, 0] == bundle.tokenizer.eos_id

    def upset(runtime, inputs, targets):
        return losses(runtime, inputs, targets)[0] + 5 * (inputs[:, :1] == bundle.tokenizer.eos_id), None

    monkeypatch.setattr(TorchRuntime, "losses", upset)
    assert bundle.tokenizer.decode(generate_rows(bundle, 4, seed=0, length=4)[0, :1].tolist()) == "\n"


def test_each_id_but_the_first_is_a_target():
    (batch,) = as_batches(torch.arange(6).view(2, 3))
    assert batch.targets.tolist() == [[1, 2, IGNORED], [4, 5, IGNORED]]


def test_a_model_that_cannot_write_is_refused_before_any_work(text, tmp_path):
    source = tiny.bundle("bert").save(tmp_path / "model")
    plan = tiny.recipe(model=str(source), objective="masked", methods=[{"kind": "gptq", "written_tokens": 9}])
    with pytest.raises(UserError, match="Only a causal model can generate"):
        parelm.train(plan, data=text, out=tmp_path / "run")
