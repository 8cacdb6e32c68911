import pytest
import yaml

import parelm
from parelm.core.errors import UserError
from parelm.models.record import record_of, sparsity
from parelm.recipes.loading import load_recipe

from support import examples, tiny, training


def schedule(file=examples.SCHEDULE, **settings):
    return {"kind": "distiller", "file": str(file), "rename": "micronet", "epoch_steps": 2, **settings}


def test_policies_act_at_the_start_of_their_epochs():
    model = tiny.model("micronet")
    masks, history = record_of(model).masks, []
    loop = training.trainer(model, methods=[schedule()], steps=12)
    for _ in loop.steps():
        history.append(
            [
                int((~masks[name]).sum()) if name in masks else 0
                for name in ("blocks.1.ffn.down.weight", "vocabulary.clusters.2.bias")
            ]
        )
    # Epochs 1, 3 and 5 of the sparsity schedule give 0.05, 0.6625 and 0.75 of 768 weights.
    assert history == [[0, 0], [38, 0], [38, 0], [38, 10], [38, 10]] + [[508, 10]] * 4 + [[576, 10]] * 3
    loop.methods.finalize()
    quantized = record_of(model).quantized
    assert quantized["blocks.0.attention.out.weight"].format.name == "int9-symmetric-rows"
    assert "blocks.1.attention.out.weight" not in quantized


def test_a_run_holds_the_methods_and_so_no_longer_needs_the_file():
    (stage,) = load_recipe(
        tiny.recipe(methods=[schedule(epoch_steps=None, rename={"layers.*.qkv.weight": "h.*.attn"})])
    ).stages
    assert [method.kind for method in stage.methods] == ["gradual_magnitude"] * 3 + ["range_qat"]
    assert (stage.methods[0].targets[0], stage.methods[0].end) == ("h.0.attn", "6 epochs")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layers.0.qkv", "layers.0.qvk", "'layers.0.qvk.weight' matches no parameter"),
        ("AutomatedGradualPruner", "SplicingPruner", "unsupported class SplicingPruner"),
        ("final_sparsity", "final_sparcity", "Did you mean 'final_sparsity'"),
        ("instance_name: layers", "instance_name: layer", "Did you mean 'layers'"),
        ("epochs: [2]", "epochs: [2, 3, 9]", "equal steps"),
        ("version: 1", "regularizers: {a: {class: L1Regularizer}}", "Remove its regularizers"),
    ],
)
def test_what_distiller_would_ignore_is_refused(old, new, message, tmp_path):
    (tmp_path / "s.yaml").write_text(examples.SCHEDULE.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        parelm.attach(tiny.model("micronet"), [schedule(tmp_path / "s.yaml")], steps=12)


@pytest.mark.data
@pytest.mark.parametrize("overall", [0.239, 0.358, 0.477])
def test_micronets_own_schedules_give_their_published_sparsity(overall, real_data):
    folder = real_data / "formats/distiller"
    pruning = folder / f"distiller_prune{overall}.yaml"
    model = load_recipe("micronet-full").stages[1].model.build(267_735)
    training.compress(
        model, schedule(pruning, epoch_steps=1000), schedule(folder / "distiller_quantize.yaml"), steps=2
    )
    record, pruners = record_of(model), yaml.safe_load(pruning.read_text())["pruners"].values()
    reached = sorted(float((~mask).float().mean()) for mask in record.masks.values())
    assert reached == pytest.approx(sorted(pruner["final_sparsity"] for pruner in pruners), abs=1e-3)
    assert sparsity(model) == pytest.approx(overall, abs=0.002)
    assert {quantized.format.bits for quantized in record.quantized.values()} == {9}
    assert record.masks.keys() <= record.quantized.keys()
