import pytest
import yaml

from parelm.core.errors import UserError
from parelm.recipes.builtins import builtin_names
from parelm.recipes.loading import load_recipe
from parelm.recipes.overrides import parse_assignments


def compress(*assignments, model=None):
    return load_recipe("compress", parse_assignments(assignments), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", builtin_names())
def test_a_resolved_recipe_reads_back_the_same(name):
    recipe = load_recipe(name)
    assert load_recipe(yaml.safe_load(yaml.safe_dump(recipe.model_dump(mode="json")))) == recipe


def test_overrides_reach_the_top_one_stage_or_all():
    recipe = compress(
        "data.context=32",
        "clip=0.5",
        "student.optimizer.lr=1e-3",
        "stages.2.methods.0.ffn=25%",
        "quantize.methods.qat.bits=8",
    )
    assert (recipe.data.context, {stage.clip for stage in recipe.stages}) == (32, {0.5})
    assert (recipe.stages[0].optimizer.lr, recipe.stages[1].optimizer.lr) == (None, 0.001)
    assert (recipe.stages[2].methods[0].ffn, recipe.stages[3].methods[0].bits) == (0.25, 8)


def test_a_new_length_replaces_the_old():
    stage = compress("teacher.minutes=2").stages[0]
    assert (stage.steps, stage.minutes) == (None, 2)


def test_model_keys_go_only_to_stages_with_a_model():
    assert [stage.model and stage.model.layers for stage in compress("model.layers=1").stages] == [
        1,
        1,
        None,
        None,
    ]


def test_an_override_does_not_leak_through_a_yaml_alias(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "stages:\n- {model: {kind: transformer}, steps: 1, optimizer: &shared {lr: 1e-2}}\n"
        "- {steps: 1, optimizer: *shared}"
    )
    recipe = load_recipe(tmp_path / "r.yaml", [("stages.1.optimizer.lr", 0.5)])
    assert [stage.optimizer.lr for stage in recipe.stages] == [0.01, 0.5]


def test_a_named_model_brings_its_tokenizer():
    recipe = load_recipe("shakespeare-char", model="some/model")
    assert (recipe.stages[0].model, recipe.data.tokenizer.kind) == ("some/model", "model")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stpes=3", "Did you mean 'steps'"),
        ("teacher.model.widht=3", r"stages\.0\.model: unknown key 'widht'. Did you mean 'width'"),
        ("prune.methods.0.kind=gradual_magnitud", "Did you mean 'gradual_magnitude'"),
        ("prune.methods.0.ffn=50", r"methods\.0\.ffn: Input should be less than 1, but got 50"),
        ("stages.9.steps=1", "no item '9'"),
        ("teacher.model.heads=7", "multiple of twice the 7 heads"),
        ("student.objective.teacher=quantize", "has not run by then"),
        ("student.name=teacher", "two stages are named"),
        ("teacher.name=../up", "name: .* use only letters"),
        ("teacher.steps=null", "length as steps, or else"),
        ("teacher.model=null", "first stage needs a model"),
        ("export=[gguf", "not valid YAML"),
        ("steps", "KEY=VALUE"),
        ("prune.methods=[{kind: 'no_such_module:Thing'}]", "cannot import"),
        ("prune.methods=[{kind: 'os:getcwd'}]", "subclass of parelm.MethodConfig"),
    ],
)
def test_a_fault_is_named_with_its_remedy(assignment, message):
    with pytest.raises(UserError, match=message):
        compress(assignment)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2", "line 2.*given twice"),
        ("- a", "not a recipe"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")
