import shutil
from types import SimpleNamespace

import pytest
import torch

import parelm
from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.data.sources.splits import Split
from parelm.data.stores.tokens import write_store
from parelm.data.streams import RandomWindows
from parelm.objectives.cross_entropy import Labels
from parelm.objectives.distillation.teacher_cache import TeacherCache, write_teacher_cache
from parelm.objectives.distillation.top_k import TopKConfig, TopKDistill, soft_targets

from support import examples, tiny
from support import foreign_tokenizers as foreign


class Stored:
    def __init__(self, ids, probs):
        self.rows = lambda *_: (ids, probs)


def offline(stored, **settings):
    return TopKDistill(TopKConfig(cache="unused", **settings), stored, Clock(10))


@pytest.fixture
def batch():
    found = tiny.batch()
    return Batch(found.inputs, found.targets, torch.zeros(4))


@pytest.mark.parametrize("family", ["own", "micronet"])
def test_no_weight_or_a_teacher_sure_of_the_gold_word_gives_the_plain_loss(family, batch):
    model = tiny.model(family)
    plain = Labels()(model, batch, None).terms["label_loss"].total
    expected = [plain, *torch.autograd.grad(plain, list(model.parameters()))]
    sure, vague = (
        Stored(batch.targets[..., None], torch.ones(4, 12, 1)),
        Stored(torch.randint(50, (4, 12, 5)), torch.rand(4, 12, 5)),
    )
    for objective in (offline(sure, weight=0.7), offline(vague, weight=0)):
        loss = objective(model, batch, None).terms["mixed_loss"].total
        torch.testing.assert_close(
            [loss, *torch.autograd.grad(loss, list(model.parameters()))], expected, atol=1e-4, rtol=1e-4
        )


def test_the_cache_helps_the_labels_and_not_the_soft_term(batch):
    model = tiny.model("micronet", cache={"size": 9})
    terms = offline(Stored(batch.targets[..., None], torch.ones(4, 12, 1)))(model, batch, None).terms
    assert torch.allclose(terms["label_loss"].total, Labels()(model, batch, None).terms["label_loss"].total)
    model.cache = None
    assert torch.allclose(terms["teacher_loss"].total, Labels()(model, batch, None).terms["label_loss"].total)


@pytest.mark.parametrize(
    ("support", "gold", "expected"),
    [
        ("gold_and_head", 2, {1: 1}),
        ("gold_and_head", 11, {1: 0.8, 15: 0.2}),
        ("gold", 11, {15: 1}),
        ("gold", 40, {40: 1}),  # No word of the teacher's is left, so the gold word takes all.
        ("all", 40, {1: 0.8, 15: 0.2}),
    ],
)
def test_the_teachers_words_are_filtered_by_cluster_and_renormalized(support, gold, expected):
    ids, probs = soft_targets(
        tiny.model("micronet"),
        torch.tensor([gold]),
        torch.tensor([[1, 15]]),
        torch.tensor([[0.4, 0.1]]),
        support,
    )
    assert {
        word: prob for word, prob in zip(ids[0].tolist(), probs[0].tolist(), strict=True) if prob
    } == pytest.approx(expected)


@torch.no_grad()
def test_rows_line_up_with_targets_and_come_from_carried_state_without_the_neural_cache(tmp_path):
    (tmp_path / "a.txt").write_text(tiny.story(40), "utf-8")
    teacher = tiny.bundle("sru", cache={"size": 9, "share": 0.5})
    teacher.context = 7
    store = write_store(tmp_path / "store", Split((tmp_path / "a.txt",)), teacher.tokenizer)
    write_teacher_cache(tmp_path / "cache", teacher, store, 4)
    window = next(RandomWindows(store.ids, 10, 3, seed=0))
    ids, probs = TeacherCache(tmp_path / "cache", teacher.tokenizer, store, 3).rows(window.starts, 10)
    whole = teacher.model.log_probs(teacher.model(torch.tensor([store.ids.tolist()])).hidden[0]).exp().topk(3)
    positions = window.starts[:, None] + torch.arange(10)
    assert torch.equal(ids, whole.indices[positions])
    assert torch.allclose(probs, whole.values[positions], rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("student", [tiny.MODEL, examples.CACHED], ids=["linear-head", "adaptive"])
def test_with_the_whole_vocabulary_offline_equals_online_with_no_teacher(student, trained, text, tmp_path):
    teacher, cache = shutil.copytree(trained.folder / "model", tmp_path / "teacher"), str(tmp_path / "cache")

    def losses(name, **objective):
        objective |= {"weight": 0.8, "final_weight": 0.3}
        parelm.train(
            tiny.recipe(model=student, objective=objective, sampling="windows", optimizer="sgd"),
            data=text,
            out=tmp_path / name,
        )
        return [
            row[term]
            for row in tiny.metrics(tmp_path / name)
            for term in ("loss", "teacher_loss", "gradient_norm")
        ]

    online = losses("online", kind="distill", teacher=str(teacher))
    losses("making", kind="distill_top_k", teacher=str(teacher), cache=cache, k=999)
    shutil.rmtree(teacher)
    assert losses("offline", kind="distill_top_k", cache=cache, k=999, support="all") == pytest.approx(
        online, rel=1e-3
    )


def test_a_trial_stores_no_cache_and_learns_as_it_would_from_one(trained, text, tmp_path):
    def losses(name, **objective):
        objective |= {"kind": "distill_top_k", "teacher": str(trained.folder), "k": 4}
        parelm.train(tiny.recipe(objective=objective), data=text, out=tmp_path / name, steps=3)
        return [row["teacher_loss"] for row in tiny.metrics(tmp_path / name)]

    assert losses("trial") == pytest.approx(losses("stored", cache=str(tmp_path / "cache")), rel=1e-3)
    assert not list((tmp_path / "trial").rglob("teacher.json"))


def test_a_cache_from_other_data_tokenizer_or_teacher_is_refused(trained, text, tmp_path):
    objective = {"kind": "distill_top_k", "cache": str(tmp_path / "cache"), "k": 4}
    with pytest.raises(UserError, match="no teacher cache"):
        parelm.train(tiny.recipe(objective=objective), data=text, out=tmp_path / "run")
    parelm.train(
        tiny.recipe(objective=objective | {"teacher": str(trained.folder)}), data=text, out=tmp_path / "first"
    )
    for overrides, message in [
        ({"data.hold_out": 0.06, "data.tokenizer.source": str(trained.folder)}, "from other text"),
        ({"data.tokenizer.vocab_size": 300}, "another tokenizer"),
        ({"objective.k": 5}, "holds 4 tokens a row"),
        ({"objective.teacher": str(tmp_path / "first")}, "another teacher"),
    ]:
        with pytest.raises(UserError, match=message):
            parelm.train(tiny.recipe(objective=objective), overrides, data=text, out=tmp_path / "run")


@torch.no_grad()
def test_a_teacher_reads_windows_of_the_given_context_after_the_begin_token_that_it_expects(tmp_path):
    (tmp_path / "a.txt").write_text(tiny.story(10), "utf-8")
    tokenizer = foreign.byte_level(begin="<|start|>")
    teacher = parelm.Bundle(tiny.model("llama", tokenizer.vocab_size), tokenizer, 128)
    store = write_store(tmp_path / "store", Split((tmp_path / "a.txt",)), tokenizer)
    setting = SimpleNamespace(
        train=store,
        tokenizer=tokenizer,
        load_model=lambda _: teacher,
        device="cpu",
        clock=Clock(total=1),
    )
    TopKConfig(teacher="any", k=3, context=8, cache=str(tmp_path / "cache")).build(setting)
    _, probs = TeacherCache(tmp_path / "cache", tokenizer, store, 3).rows(torch.tensor([16]), 8)
    window = torch.tensor([[tokenizer.bos_id, *store.ids[17:24].tolist()]])
    wanted = teacher.model.log_probs(teacher.model(window).hidden).exp().topk(3).values
    assert torch.allclose(probs, wanted, rtol=2e-3)
