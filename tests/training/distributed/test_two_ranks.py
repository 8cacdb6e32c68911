"""Two real processes under DDP, FSDP2 and Hogwild."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.stack import start_methods
from parelm.core.clock import Clock
from parelm.core.errors import Interrupted, RunError, UserError
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.schedules import ScheduleConfig
from parelm.training import checkpoints
from parelm.training.activation_checkpointing import checkpointing_activations
from parelm.training.config import TrainingConfig
from parelm.training.distributed.hogwild import Hogwild

from support import examples, labelled, ranks, shards, tiny

PARTS = examples.every_part()
# Each rank draws its own gates and codes, and tracks its activations' ranges on its own rows.
DIFFER_BY_RANK = ("method:hard_concrete", "method:range_qat", "method:distiller", "with:bottleneck")
DIFFER_BY_RANK += ("objective:embed",)  # Its negatives are the passages of its own rows.
NEED_WHOLE_MODELS = (
    *("cache_search", "calibrated_pruning", "distiller", "gptq", "gradual_gates", "hard_concrete", "hebbian"),
    # As their examples are set.
    *(
        "lora",
        "range_qat",
        "structured",
        "surgeon",
        "class_means",
        "temperature",
        "weight_penalty",
        "distill_top_k",
        "micronet",
        "sru",
        "transformer_xl",
    ),
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    both = ranks.Ranks(tmp_path_factory.mktemp("pair"))
    yield both
    both.close()


def without_chance(value):
    if isinstance(value, dict):
        value = value | {"dropout": 0} if value.get("kind") in labelled.LAYOUTS else value
        return {key: 0 if re.search("drop", key) else without_chance(inner) for key, inner in value.items()}
    return list(map(without_chance, value)) if isinstance(value, list) else value


def shared(recipe, kind):
    return recipe | {"parallel": {"kind": kind}}


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_every_part_gives_one_ranks_gradients_or_is_refused_at_the_start(part, pair, short_text, tmp_path):
    # Five rows do not divide evenly.
    recipe = without_chance(
        examples.two_stages(PARTS[part], steps=12 if "distiller" in part else 6, batch_size=5)
    )
    recipe["stages"][0]["steps"], recipe["checkpoint"] = 2, {}
    short_text = examples.data_for(PARTS[part], short_text, tmp_path)
    expected = ranks.alone(recipe, short_text, tmp_path / "alone")
    for kind in ("ddp", "fsdp"):
        if kind == "fsdp" and (part.partition(":")[2] in NEED_WHOLE_MODELS or "meta" in PARTS[part]):
            with pytest.raises(UserError, match=r"Set parallel\.kind=ddp"):
                pair(ranks.watched_run, shared(recipe, kind), short_text, tmp_path / kind)
            assert not (tmp_path / kind / "metrics.jsonl").exists()
            continue
        places = tmp_path / kind, None, tmp_path / "alone"
        first, second = pair(ranks.watched_run, shared(recipe, kind), short_text, *places)
        for ours, theirs in zip(first, second, strict=True):
            assert all(tiny.same_tensors(ours[key], theirs[key]) for key in ("weights", "masks"))
        assert not tiny.same_tensors(first[0]["weights"], first[-1]["weights"])
        if part not in DIFFER_BY_RANK:
            assert ranks.close(first[0]["gradients"], expected[0]["gradients"])
            assert [step["loss"] for step in first] == pytest.approx(
                [step["loss"] for step in expected], rel=2e-3
            )
            assert parelm.load(tmp_path / kind / "stages/second")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "objective", ["causal", {"kind": "distill", "teacher": "base"}], ids=["labels", "distill"]
)
def test_one_batch_of_8_four_of_2_and_two_ranks_agree_on_lines_of_unequal_length(
    objective, kind, pair, text, tmp_path
):
    def recipe(rows):
        second = {"objective": objective, "steps": 4, "batch_size": rows, "accumulation": 8 // rows}
        found = tiny.recipe(
            second | {"methods": [examples.PRUNE, "qat"], "optimizer": "sgd"}, steps=3, optimizer="sgd"
        )
        return found | {
            "data": found["data"] | {"layout": "lines", "context": 200},
            "activation_checkpointing": rows == 2,
        }

    (tmp_path / "lines.txt").write_text("\n".join(text.read_text("utf-8").splitlines()[:8]), "utf-8")
    (tmp_path / "valid.txt").write_text("The cat sees the town.")
    whole = ranks.alone(recipe(8), tmp_path, tmp_path / "whole")
    split = pair(ranks.watched_run, shared(recipe(2), kind), tmp_path, tmp_path / "split")[0]
    assert ranks.close(split[0]["gradients"], whole[0]["gradients"])
    assert tiny.same_tensors(split[0]["masks"], whole[0]["masks"])


@pytest.mark.launch
def test_three_ranks_with_uneven_and_empty_shards_resume_as_one_rank_trains(short_text, tmp_path):
    model = tiny.MODEL | {"positions": "t5"}  # Its bias matrices have two rows.
    recipe, three = (
        tiny.recipe(model=model, steps=8, methods=[examples.PRUNE_FIRST], optimizer="sgd"),
        ranks.Ranks(tmp_path, 3),
    )
    try:
        stopped(three, ranks.watched_run, shared(recipe, "fsdp"), short_text, tmp_path / "run")
        resumed = three(ranks.watched_run, shared(recipe, "fsdp"), short_text, tmp_path / "run")[2]
    finally:
        three.close()
    assert ranks.close(
        resumed[-1]["weights"], ranks.alone(recipe, short_text, tmp_path / "alone")[-1]["weights"], 1e-4
    )


def tied_masks(group, method):
    torch.manual_seed(group.rank)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    for layer in model:
        nn.init.ones_(layer.weight)
    clock, history = Clock(5), []
    methods = start_methods(model, TrainingConfig(steps=5, methods=method).methods, MethodSetting(clock))
    wrapped, optimizer = (
        nn.parallel.DistributedDataParallel(model),
        torch.optim.SGD(model.parameters(), 1e-12),
    )
    while not clock.finished:
        wrapped(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        clock.advance()
        methods.after_step()
        history.append(torch.cat([layer.weight.flatten() != 0 for layer in model]).tolist())
    return history


@pytest.mark.parametrize(
    "method",
    [
        examples.PRUNE,
        examples.PRUNE | {"scope": "global"},
        {"kind": "l0_projection", "sparsity": 0.6, "start": 0},
    ],
    ids=["tensor", "global", "projection"],
)
def test_ranks_with_other_seeds_and_data_break_ties_alike(method, pair):
    first, second = pair(tied_masks, method)
    assert first == second
    assert sum(first[-1]) in (51, 52)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hogwild"])
@pytest.mark.parametrize("form", ["text", "shards"])
def test_three_unequal_files_end_and_each_token_is_scored_once(form, kind, pair, tmp_path):
    (data := tmp_path / "data").mkdir()
    recipe = tiny.recipe(steps=None, epochs=1.5, validation={"batch_size": 1, "every": "100%"})
    if form == "text":
        for seed, sentences in enumerate((40, 3, 11)):
            (data / f"{seed}.txt").write_text(tiny.story(sentences, seed), "utf-8")
    else:
        shards.write_folder(
            data, "tfrecord", [{"x": [9, row + 1, 4] * (1 + row % 3)} for row in range(23)], (15, 1, 7)
        )
    recipe["data"] |= {"tokenizer": "byte", "hold_out": 0.2}
    pair(ranks.watched_run, shared(recipe, kind), data, tmp_path / "run")
    report = parelm.train(tmp_path / "run/recipe.yaml", out=tmp_path / "run").report
    assert tiny.metrics(tmp_path / "run", "valid")[-1]["loss"] == pytest.approx(
        report["stages"][0]["valid"]["loss"], rel=1e-6
    )


def stopped(run, *arguments):
    with pytest.raises(Interrupted, match="Saved step 5"):
        run(*arguments, 5)


@pytest.mark.sweep
@pytest.mark.parametrize("part", ["method:qat", "model:transformer_xl"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_signal_to_one_rank_stops_both_and_resuming_changes_no_bit(kind, part, pair, short_text, tmp_path):
    stage = PARTS[part] | (
        {"model": PARTS[part]["model"] | {"cutoffs": [], "cluster_widths": None}}
        if "model" in PARTS[part]
        else {}
    )
    recipe = shared(examples.two_stages(stage, steps=10), kind) | {"checkpoint": {}}
    unbroken = pair(ranks.watched_run, recipe, short_text, tmp_path / "unbroken")[0]
    stopped(pair, ranks.watched_run, recipe, short_text, tmp_path / "run")
    resumed = pair(ranks.watched_run, recipe, short_text, tmp_path / "run")[0]
    assert len(resumed) == 5
    assert tiny.same_tensors(resumed[-1]["weights"], unbroken[-1]["weights"])


@pytest.mark.parametrize(
    ("before", "after"), [("fsdp", None), (None, "fsdp"), ("fsdp", "ddp"), ("ddp", None), ("hogwild", None)]
)
def test_a_checkpoint_reopens_in_another_group(before, after, pair, short_text, tmp_path):
    recipe = tiny.recipe(
        steps=8, methods=[] if before == "hogwild" else [examples.PRUNE_FIRST], optimizer="sgd"
    )

    def run(kind, *rest):
        if kind is None:
            return ranks.alone(recipe, short_text, tmp_path / "run", *rest)
        return pair(ranks.watched_run, shared(recipe, kind), short_text, tmp_path / "run", *rest)[0]

    if before == "hogwild":
        with pytest.raises(Interrupted, match="Saved step 4"):
            run(before, 3)
        assert len(run(after)) == 4
        return
    stopped(run, before)
    sizes = [
        sum(tensor.numel() for tensor in load_file(file).values())
        for file in sorted(tmp_path.glob("run/checkpoints/*/*.safetensors"))
    ]
    assert len(sizes) == (1 if before is None else 2)
    assert (min(sizes) > 0.3 * max(sizes)) == (before != "ddp")
    assert ranks.close(
        run(after)[-1]["weights"], ranks.alone(recipe, short_text, tmp_path / "alone")[-1]["weights"], 1e-4
    )


def test_a_damaged_file_of_the_second_rank_is_noticed(pair, short_text, tmp_path):
    recipe = shared(tiny.recipe(steps=8), "fsdp") | {"checkpoint": {"every": 2}}
    stopped(pair, ranks.watched_run, recipe, short_text, tmp_path)
    (file,) = tmp_path.glob("checkpoints/*5/state-1.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert len(pair(ranks.watched_run, recipe, short_text, tmp_path)[0]) == 4


def saving_to_a_full_disk(group, folder):
    def full(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if group.rank:
            patch.setattr(checkpoints, "save_tensors", full)
        checkpoints.Checkpoints(folder, checkpoints.CheckpointConfig(), 1, group).save(
            1, {"a": torch.ones(3)}
        )


def test_a_full_disk_on_one_rank_fails_both_and_leaves_no_checkpoint(pair, tmp_path):
    with pytest.raises(RunError, match=r"In process 1: .*No space left"):
        pair(saving_to_a_full_disk, tmp_path)
    assert not any(tmp_path.iterdir())


class WithOwnHead(parelm.ObjectiveConfig):
    def build(self, setting):
        return OwnHead()


class OwnHead(parelm.Objective):
    def __init__(self):
        self.probe = nn.Parameter(torch.ones(32))

    def parameter_groups(self):
        return {"probe": ParameterGroup({"probe": self.probe}, OptimizerConfig(kind="sgd"), ScheduleConfig())}

    def __call__(self, model, batch, state):
        output = model.read(batch)
        return parelm.Result({"probed": parelm.Term((output.hidden @ self.probe).tanh().sum())}, output)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_what_an_objective_trains_outside_the_model_is_shared_too(kind, pair, short_text, tmp_path):
    recipe = tiny.recipe(objective=f"{__name__}:WithOwnHead", steps=1)
    (ours,), _ = pair(ranks.watched_run, shared(recipe, kind), short_text, tmp_path / "pair")
    assert ranks.close(ours["gradients"], ranks.alone(recipe, short_text, tmp_path / "alone")[0]["gradients"])
    assert "probe/probe" in ours["gradients"]


@pytest.mark.parametrize(
    ("kind", "stage", "message"),
    [
        ("ddp", {"batch_size": 1}, "divided among 2 processes"),
        ("fsdp", {"model": tiny.MODEL | {"layer_drop": 0.1}}, "rules out layer_drop"),
        ("fsdp", {"precondition": 2}, "precondition needs whole matrices"),
        ("hogwild", {"methods": [examples.PRUNE]}, "undo each other's gradual_magnitude"),
    ],
)
def test_what_cannot_be_shared_is_refused(kind, stage, message, pair, short_text, tmp_path):
    with pytest.raises(UserError, match=message):
        pair(ranks.watched_run, shared(tiny.recipe(**stage), kind), short_text, tmp_path)


def test_preconditioned_ranks_end_with_the_weights_of_one(pair, short_text, tmp_path):
    optimizer = {"kind": "sgd", "lr": 1.0, "relative": True}
    recipe = tiny.recipe(precondition=2, short_windows=0.5, optimizer=optimizer, steps=4)
    alone = ranks.alone(recipe, short_text, tmp_path / "alone")
    first, second = pair(ranks.watched_run, recipe, short_text, tmp_path / "two")
    assert tiny.same_tensors(first[-1]["weights"], second[-1]["weights"])
    torch.testing.assert_close(first[-1]["weights"], alone[-1]["weights"])


def test_dropped_layers_that_differ_by_rank_leave_the_weights_alike(pair, short_text, tmp_path):
    first, second = pair(
        ranks.watched_run, tiny.recipe(model=tiny.MODEL | {"layer_drop": 0.5}, steps=8), short_text, tmp_path
    )
    assert tiny.same_tensors(first[-1]["weights"], second[-1]["weights"])


def changed_by_the_second(group):
    model = tiny.model()
    model.register_buffer("seen", torch.zeros((), dtype=torch.long))
    Hogwild(model, group).connect([])
    if group.rank:
        model.embedding.weight.data.fill_(7)
        model.seen.add_(3)
    group.wait()
    return float(model.head.weight.detach().min()), int(model.seen)


def test_hogwild_workers_share_parameters_and_buffers(pair):
    assert pair(changed_by_the_second) == [(7, 3), (7, 3)]


def test_one_hogwild_worker_is_serial_training_and_two_learn_from_their_own_rows(pair, short_text, tmp_path):
    recipe = tiny.recipe(steps=40, batch_size=8, optimizer="adamw")
    serial, one = (
        ranks.alone(shared(recipe, kind), short_text, tmp_path / kind) for kind in ("ddp", "hogwild")
    )
    assert tiny.same_tensors(serial[-1]["weights"], one[-1]["weights"])
    first, second = pair(ranks.watched_run, shared(recipe, "hogwild"), short_text, tmp_path / "two")
    assert first[0]["loss"] != second[0]["loss"]
    alone, together = (
        first[0]["loss"] - tiny.metrics(tmp_path / name, "valid")[-1]["loss"] for name in ("ddp", "two")
    )
    assert together > 0.9 * alone > 0.5
    saved = checkpoints.Checkpoints(tmp_path / "two/checkpoints", checkpoints.CheckpointConfig(), 1)
    assert int(saved.load_newest().state["trainer"]["optimizer/model"]["embedding.weight"]["step"]) == 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "hogwild"])
def test_a_timed_stage_ends_on_one_step_everywhere(kind, pair, short_text, tmp_path):
    first, second = pair(
        ranks.watched_run, shared(tiny.recipe(steps=None, minutes=0.04), kind), short_text, tmp_path
    )
    assert len(first) == len(second) > 1


def test_activation_checkpointing_keeps_fewer_activations():
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()), lambda _: None
        ):
            model(tiny.batch().inputs)
        return sum(sizes)

    model = tiny.model()
    with checkpointing_activations(model):
        fewer = kept(model)
    assert fewer < kept(model) / 4
