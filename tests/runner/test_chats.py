"""Conversations in, and a model out that answers through its own template, in every command."""

import json

import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.data.tokenizers.base import Tokenizer

from support import chats, tiny

QUESTION, ANSWER = next(iter(chats.ANSWERS.items()))
LEARNING = chats.QUICK | {"optimizer.lr": 5e-3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("chats")
    chats.checkpoint(made / "instruct", dtype=torch.bfloat16)
    chats.checkpoint(made / "base", template=None)
    chats.write(made / "pairs.jsonl", chats.records(50))
    chats.write(made / "varied.jsonl", chats.varied(40))
    return made


@pytest.fixture(scope="module")
def tuned(folder):
    settings = LEARNING | {"export": ["onnx", "gguf"]}
    return parelm.train(
        "chat",
        settings,
        model=folder / "instruct",
        data=folder / "pairs.jsonl",
        out=folder / "tuned",
        steps=50,
    )


def assert_answers_in_llama_cpp(path):
    from llama_cpp import Llama

    model = Llama(str(path), verbose=False, n_threads=1, n_threads_batch=1, n_ctx=128)
    for question, answer in chats.ANSWERS.items():
        (choice,) = model.create_chat_completion(chats.messages(question), temperature=0, max_tokens=12)[
            "choices"
        ]
        assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


@pytest.mark.llama
def test_a_model_tuned_on_messages_answers_and_stops_in_llama_cpp(tuned):
    assert_answers_in_llama_cpp(tuned.folder / "model.gguf")


@pytest.mark.slow
@pytest.mark.llama
@pytest.mark.parametrize("recipe", ["chat", "lora"])
def test_a_base_model_tuned_on_instructions_with_no_input_ships_with_chatml(recipe, folder, tmp_path):
    rows = [
        {"instruction": question, "input": "", "output": answer} for question, answer in chats.ANSWERS.items()
    ]
    data, settings = chats.write(tmp_path / "a.jsonl", rows * 25), LEARNING | {"export": "gguf"}
    run = parelm.train(recipe, settings, model=folder / "base", data=data, out=tmp_path / "run", steps=50)
    assert_answers_in_llama_cpp(run.folder / "model.gguf")


def test_a_prompt_that_has_its_begin_token_gets_no_second():
    bundle = tiny.bundle("llama")
    backend, begin = bundle.tokenizer.backend, bundle.tokenizer.settings["eos_token"]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        f"{begin} $A", None, [(begin, bundle.tokenizer.eos_id)]
    )
    bundle.tokenizer = Tokenizer(backend, bundle.tokenizer.settings)
    texts = {parelm.generate(bundle, lead + "The mill", max_tokens=8, temperature=0) for lead in ("", begin)}
    assert len(texts) == 1
    assert texts != {""}


def test_the_report_shows_answers_before_and_after(tuned):
    (original,), (stage,) = tuned.report["originals"], tuned.report["stages"]
    assert (original["valid"]["exact_match"], stage["valid"]["exact_match"], stage["valid"]["stopped"]) == (
        0,
        1,
        1,
    )
    shown = tuned.report["answers"][0]
    assert shown["before"] != shown["after"] == shown["reference"] == chats.ANSWERS[shown["prompt"]]
    assert shown["after"] in (tuned.folder / "report.html").read_text("utf-8")


FILES = ["model", "model.onnx", pytest.param("model.gguf", marks=pytest.mark.llama)]


@pytest.mark.parametrize("name", FILES)
def test_eval_gives_the_loss_on_answers_exact_match_and_stops(name, tuned, tmp_path):
    rows = [chats.messages(QUESTION, ANSWER), chats.messages(QUESTION, "Nobody <|im_end|> does.")]
    scores = parelm.evaluate(
        tuned.folder / name, chats.write(tmp_path / "a.jsonl", [{"messages": m} for m in rows])
    )
    assert (scores.answers, scores.exact_match, scores.stopped) == (2, 0.5, 1)
    bundle, losses = parelm.load(tuned), []
    theirs = transformers.AutoTokenizer.from_pretrained(tuned.folder / "data/tokenizer")
    for question, answer in rows:
        prompt = theirs.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(
            [*prompt, *theirs.encode(answer["content"], split_special_tokens=True), theirs.eos_token_id]
        )
        losses.append(
            -bundle.model.target_log_probs(bundle.model(ids[None, :-1]), ids[None, 1:])[0, len(prompt) - 1 :]
        )
    assert (scores.tokens, scores.loss) == pytest.approx(
        (sum(map(len, losses)), torch.cat(losses).mean().item()), 0.01
    )


@pytest.mark.parametrize("name", FILES)
def test_chat_answers_from_any_file(name, tuned):
    result = CliRunner().invoke(
        app, ["chat", str(tuned.folder / name), "--prompt", QUESTION, "--temperature", "0"]
    )
    assert (result.exit_code, result.stdout) == (0, f"{ANSWER}\n")


def test_chat_keeps_the_history_and_drops_its_oldest_turns_when_it_must(folder):
    model, options = str(folder / "instruct"), ["--temperature", "0", "--max-tokens", "6", "--system", "Hm."]
    result = CliRunner().invoke(
        app, ["chat", model, "--json", *options], input="Who?\n\nWhat?\n" + "And?\n" * 4
    )
    history = json.loads(result.stdout)["messages"]
    assert [message["content"] for message in history[1:4:2]] == ["Who?", "What?"]
    asked = {"temperature": 0, "max_tokens": 6}
    assert parelm.chat(model, history[:4], **asked) == history[4]["content"]
    assert parelm.chat(model, "What?", system="Hm.", **asked) != history[4]["content"]
    assert "oldest turns" in result.stderr
    assert "cut at 6 tokens" in result.stderr


def test_a_run_says_what_it_read_cut_and_trains(folder, tmp_path, caplog):
    long = [chats.messages("Who?", "Me.", "Why?", tiny.story(20)), chats.messages(tiny.story(20), "No.")]
    short = [chats.messages(f"Is it {number}?", "No.") for number in range(28)]
    data = chats.write(tmp_path / "a.jsonl", [{"messages": turns} for turns in long + short])
    settings = chats.QUICK | {"data.layout": None}
    with caplog.at_level("INFO", "parelm"):
        parelm.train("lm", settings, model=folder / "instruct", data=data, out=tmp_path / "run", steps=1)
    for said in ("30 as messages", "1 were cut at a turn and 1 skipped", "assistant\n[[Me.<|im_end|>]]"):
        assert said in caplog.text


@pytest.mark.slow
def test_packing_passes_and_prepared_shards_change_no_loss_and_all_tokens_do(folder, tmp_path):
    source, data = folder / "instruct", folder / "varied.jsonl"
    shards = parelm.prepare("chat", chats.QUICK, model=source, data=data, out=tmp_path / "shards")

    def losses(name, data, **settings):
        settings |= chats.QUICK | {"batch_size": 24, "logging.every": 1, "report.max_tokens": 2}
        run = parelm.train("chat", settings, model=source, data=data, out=tmp_path / name, steps=1)
        return tiny.metrics(run.folder)[0]["loss"], tiny.metrics(run.folder, "valid")[0]["loss"]

    packed = losses("packed", shards, sampling="random")
    assert losses("padded", data, sampling="random", pack=False) == pytest.approx(packed, rel=1e-5)
    assert losses("all", data, sampling="random", train_on="all")[0] != pytest.approx(packed[0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["chat", "lora"])
def test_a_run_that_is_interrupted_ends_as_an_unbroken_one(recipe, folder, tmp_path):
    def run(name, callbacks=()):
        settings = LEARNING | {"checkpoint.every": 2, "activation_checkpointing": True}
        options = {
            "model": folder / "base",
            "data": folder / "varied.jsonl",
            "steps": 6,
            "callbacks": callbacks,
        }
        return parelm.train(recipe, settings, out=tmp_path / name, **options)

    def kill(progress):
        if progress.step == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("killed", [kill])
    first, second = (next(run(name).folder.glob("model/*.safetensors")) for name in ("killed", "unbroken"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.launch
@pytest.mark.parametrize("recipe", ["chat", "lora"])
def test_two_ranks_train_as_one_does(recipe, folder, tmp_path):
    options = {"model": folder / "instruct", "data": folder / "varied.jsonl", "steps": 3}
    settings = LEARNING | {"batch_size": 31}  # Enough for several passes.
    one, two = (parelm.train(recipe, settings, out=tmp_path / str(n), processes=n, **options) for n in (1, 2))
    assert two.report["stages"][0]["valid"]["loss"] == pytest.approx(
        one.report["stages"][0]["valid"]["loss"], 1e-4
    )


def test_a_run_that_began_on_messages_as_text_resumes_so(folder, tmp_path, monkeypatch):
    def run(callbacks=()):
        settings = chats.QUICK | {"data.context": 16, "checkpoint.every": 1}
        options = {"model": folder / "instruct", "data": folder / "varied.jsonl", "steps": 3}
        return parelm.train("lm", settings, out=tmp_path, callbacks=callbacks, **options)

    def kill(progress):
        if progress.step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(
            "parelm.data.sources.splits.with_detected_layout", lambda _, options, __: options
        )
        with pytest.raises(KeyboardInterrupt):
            run([kill])
    assert "answers" not in run().report


def test_adapt_learns_answers(folder, tmp_path):
    settings = {"optimizer.lr": 5e-3, "steps": 50, "report.speed": False, "report.max_tokens": 64}
    run = parelm.adapt(folder / "instruct", settings, data=folder / "pairs.jsonl", out=tmp_path)
    assert parelm.chat(run, QUESTION, temperature=0) == ANSWER


@pytest.mark.slow
@pytest.mark.llama
@pytest.mark.parametrize(("source", "specialize"), [("instruct", False), ("base", True)])
def test_shrink_works_on_rendered_chats(source, specialize, folder, tmp_path):
    run = parelm.shrink(
        folder / source,
        data=chats.write(tmp_path.with_suffix(".jsonl"), chats.varied(12)),
        size="52kB",
        specialize=specialize,
        out=tmp_path,
    )
    cut, file = run.report["stages"][0], run.report["exports"][0]
    assert (cut["name"], file["bytes"] <= 52_000, file["valid"]["answers"] > 0) == ("prune", True, True)
    assert cut["training"]["steps"] > 0
    assert ("teacher_loss" in tiny.metrics(tmp_path)[0]) != specialize
    assert b"<|im_start|>assistant" in (tmp_path / "model.gguf").read_bytes()


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": "A: Who sees it? B: Me."},
        {"messages": ["Who sees it?", "Me."]},
        {"messages": [{"speaker": "Zoë", "text": "Me."}]},
    ],
)
def test_messages_that_are_no_chats_are_still_scored_as_text(record, folder, tmp_path):
    assert isinstance(
        parelm.evaluate(folder / "instruct", chats.write(tmp_path / "a.jsonl", [record] * 9)), parelm.Scores
    )


def test_settings_for_running_text_and_a_base_model_keep_messages_as_text(folder, tmp_path):
    data = folder / "varied.jsonl"
    assert parelm.evaluate(folder / "instruct", data, context=64, stride=32).stride == 32
    for model, settings in (("instruct", {"fresh_starts": 0.5}), ("base", {})):
        settings |= chats.QUICK | {"data.context": 16}
        run = parelm.train("lm", settings, model=folder / model, data=data, out=tmp_path / model, steps=1)
        assert (run.folder / "data/train/tokens.json").is_file()


@pytest.mark.slow
def test_shrink_is_told_that_records_with_a_text_are_chats(folder, tmp_path):
    rows = [
        {"instruction": question, "output": answer, "text": question + answer}
        for question, answer in chats.ANSWERS.items()
    ]
    data = chats.write(tmp_path / "a.jsonl", rows * 10)
    run = parelm.shrink(
        folder / "instruct", data=data, size="1MB", minutes=0.05, layout="chats", out=tmp_path / "run"
    )
    assert (run.folder / "data/train/examples.json").is_file()
