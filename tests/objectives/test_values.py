"""The losses on numbers, and the distillation of encoders, against naive loops."""

import copy

import pytest
import torch
from torch.nn import functional

from parelm.core.clock import Clock
from parelm.data.batch import real_tokens
from parelm.data.stores.examples import open_store
from parelm.data.task_spec import spec_of
from parelm.objectives.base import OBJECTIVES, ObjectiveSetting

from support import labelled


def built(config, bundle, folder, teacher=None):
    train, cpu = open_store(folder / "store"), torch.device("cpu")
    setting = ObjectiveSetting(
        Clock(1), cpu, bundle.tokenizer, train, 100, lambda _: teacher, folder, bundle.model.task
    )
    return OBJECTIVES.parse(config).build(setting)


def untrained(layout, folder):
    bundle, batch = labelled.untrained(layout, folder, "bert")
    bundle.model.eval()
    return bundle, batch


def alone(model, ids, present):
    """The mean state of each text, read without padding."""
    return torch.cat(
        [
            model(row[real][None]).hidden.mean(1)
            for row, real in zip(ids, real_tokens(ids, present), strict=True)
        ]
    )


@pytest.mark.parametrize("layout", ["label_sets", "numbers", "rankings"])
def test_a_pointwise_loss_is_that_of_each_row_alone(layout, tmp_path):
    bundle, batch = untrained(layout, tmp_path)
    logits = bundle.model.head.labels(alone(bundle.model, batch.inputs, batch.present))
    chances = logits.sigmoid().where(batch.values == 1, 1 - logits.sigmoid())
    wanted = (logits - batch.values).square() if layout == "numbers" else -chances.log()
    found = built(spec_of(layout).objective, bundle, tmp_path)(bundle.model, batch, None).terms["label_loss"]
    assert found.total.item() == pytest.approx(wanted.mean(1).sum().item(), rel=1e-4)


def test_a_query_picks_its_passage_among_the_others_and_a_copy_is_no_negative(tmp_path):
    bundle, batch = untrained("embeddings", tmp_path)
    assert len(batch.source.unique(dim=0)) == len(batch.source)
    sides = (
        alone(bundle.model, batch.inputs, batch.present),
        alone(bundle.model, batch.source, batch.source_present),
    )
    cosines = functional.cosine_similarity(sides[0][:, None], sides[1], dim=2)
    objective = built("embed", bundle, tmp_path)
    wanted = functional.cross_entropy(20 * cosines, torch.arange(6), reduction="sum").item()
    assert objective(bundle.model, batch, None).terms["label_loss"].total.item() == pytest.approx(
        wanted, rel=1e-4
    )
    assert objective(bundle.model, batch.rows()[0].repeated(2), None).terms["label_loss"].total.item() == 0


@pytest.mark.parametrize("layout", ["classes", "tags", *labelled.VALUE_HEADS])
def test_distillation_is_zero_for_the_teacher_itself_and_its_cache_changes_nothing(layout, tmp_path):
    teacher, batch = untrained(layout, tmp_path)
    config, student = (
        {"kind": "distill_encoder", "teacher": "any", "cache": "1MB"},
        copy.deepcopy(teacher.model).train(),
    )

    def totals(objective, some):
        terms = objective(student, some, None).terms
        return [terms[name].total.item() for name in ("teacher_loss", "hidden_loss")]

    assert totals(built(config, teacher, tmp_path, teacher), batch) == pytest.approx([0, 0], abs=1e-4)
    student.body.bert.encoder.layer[0].output.dense.weight.data *= -1
    fresh, cached = (built(config, teacher, tmp_path, teacher) for _ in range(2))
    assert min(totals(cached, batch)) > 1e-4
    wanted = totals(fresh, batch.part(1, 2))
    teacher.model.read = None  # It must not be asked again.
    assert totals(cached, batch.part(1, 2)) == pytest.approx(wanted, rel=1e-2)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert totals(cached, batch.part(1, 2)) == pytest.approx(wanted, rel=0.1, abs=1e-3)
