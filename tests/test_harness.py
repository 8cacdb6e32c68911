"""lm-evaluation-harness gets from our model what it gets from its own `hf`."""

import json
from types import SimpleNamespace

import pytest
import transformers

import parelm

from support import chats, families, tiny

pytestmark = pytest.mark.harness


def task(name, rows, tmp_path, **settings):
    path = chats.write(tmp_path / f"{name}.jsonl", rows)
    files = {"data_files": {"test": str(path)}, "cache_dir": str(tmp_path / "cache")}
    return {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **settings}


def multiple_choice(rows, tmp_path):
    fields = {"doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"}
    return task(
        "choice", rows, tmp_path, output_type="multiple_choice", metric_list=[{"metric": "acc"}], **fields
    )


def responses(model, source, tasks, **options):
    import lm_eval.tasks

    import parelm.harness  # noqa: F401

    arguments = {"pretrained": str(source), "max_length": 96} | (
        {"dtype": "float32"} if model == "hf" else {}
    )
    options["task_manager"] = lm_eval.tasks.TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, arguments, tasks, device="cpu", bootstrap_iters=0, **options)
    return {name: [row["filtered_resps"] for row in rows] for name, rows in found["samples"].items()}


def flat(rows):
    return [float(choice[0]) for row in rows for choice in row]


@pytest.mark.parametrize("kind", ["folder", "onnx", pytest.param("gguf", marks=pytest.mark.llama)])
def test_every_kind_of_request_is_answered_as_transformers_answers_it(kind, tmp_path):
    source, _ = families.checkpoint(tmp_path / "source")
    ours = (
        source
        if kind == "folder"
        else parelm.export(source, tmp_path / f"m.{kind}", format=kind, weights="f32").path
    )
    lines = tiny.story(9).replace("\n", " ").split(". ")
    rows = [
        {"query": lines[at], "choices": lines[at + 1 : at + 3], "gold": 0, "text": tiny.story(30, at)}
        for at in range(3)
    ]
    tasks = [
        multiple_choice(rows, tmp_path),
        task(
            "rolling",
            rows,
            tmp_path,
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
        task(
            "writing",
            rows,
            tmp_path,
            output_type="generate_until",
            doc_to_text="query",
            doc_to_target="query",
            generation_kwargs={"until": ["e"], "max_gen_toks": 6, "do_sample": False},
        ),
    ]
    found, wanted = responses("parelm", ours, tasks), responses("hf", source, tasks)
    assert flat(found["choice"]) == pytest.approx(flat(wanted["choice"]), rel=2e-3)
    assert [row[0] for row in found["rolling"]] == pytest.approx(
        [row[0] for row in wanted["rolling"]], rel=2e-3
    )
    assert found["writing"] == wanted["writing"]


def test_the_chat_template_is_applied_as_transformers_applies_it(tmp_path):
    source = chats.checkpoint(tmp_path / "source")
    rows = [{"query": query, "choices": list(chats.ANSWERS.values()), "gold": 0} for query in chats.ANSWERS]
    found, wanted = (
        flat(responses(model, source, [multiple_choice(rows, tmp_path)], apply_chat_template=True)["choice"])
        for model in ("parelm", "hf")
    )
    assert found == pytest.approx(wanted, rel=1e-3)


@pytest.mark.hub
@pytest.mark.data
def test_a_real_model_scores_arc_as_in_transformers(real_data, tmp_path):
    rows = list(map(json.loads, (real_data / "arc-easy/test.jsonl").read_text("utf-8").splitlines()[:5]))
    found, wanted = (
        flat(responses(model, "HuggingFaceTB/SmolLM2-135M", [multiple_choice(rows, tmp_path)])["choice"])
        for model in ("parelm", "hf")
    )
    assert found == pytest.approx(wanted, abs=1e-2)


def test_a_task_that_allows_a_long_answer_keeps_its_prompt(tmp_path):
    from parelm.harness import HarnessModel

    source, _ = families.checkpoint(tmp_path / "source")
    model, prompt = HarnessModel(source, "cpu"), tiny.story(2)
    (answer,) = model.generate_until([SimpleNamespace(args=(prompt, {"max_gen_toks": 2048}))])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    network = transformers.AutoModelForCausalLM.from_pretrained(source)
    wanted = network.generate(ids, max_length=model.max_length, do_sample=False)[0, ids.shape[1] :]
    assert answer == tokenizer.decode(wanted, skip_special_tokens=True)
