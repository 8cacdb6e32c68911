"""A model that was tuned on calls, in llama-server and in Ollama."""

import json

import pytest
import transformers

import parelm
from parelm.data.chat.chatml import fitted_to_chats
from parelm.data.chat.conversations import conversations_in
from parelm.data.chat.rendering import chatml
from parelm.data.chat.template_text import LEARNED_TOOLS
from parelm.exporters.gguf.modelfile import modelfile

from support import chats, jobs, servers
from support.mock_teacher import TOOLS as FUNCTIONS

TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [jobs.call("weather", {"city": "Oslo"}), jobs.call("book", {"people": 3})]
RESULTS = [{"role": "tool", "content": "rain"}, {"role": "tool", "content": "done"}]
CALLED = [*chats.messages("a"), {"role": "assistant", "content": "", "tool_calls": CALLS}, *RESULTS]
CONVERSATIONS = [
    chats.messages("a"),
    [{"role": "system", "content": "S"}, *chats.messages("a", "b", "c")],
    CALLED,
    [*CALLED, {"role": "assistant", "content": "b"}, *chats.messages("c")],
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return chats.checkpoint(tmp_path_factory.mktemp("chat") / "model", max_position_embeddings=2048)


@pytest.mark.ollama
@pytest.mark.parametrize("form", ["chatml", "added", "learned"])
def test_ollama_renders_what_transformers_renders(form, ollama, original, tmp_path):
    """Ollama writes JSON without spaces, and a schema's keys in an order of its own."""
    tokenizer = chats.tokenizer(chatml(chats.tokenizer())) if form == "chatml" else chats.tokenizer()
    examples = conversations_in(jobs.call_chats(1)[0], "")
    tokenizer = fitted_to_chats(tokenizer, examples, LEARNED_TOOLS if form == "learned" else {})
    parelm.export(original, tmp_path / "model.gguf")
    ollama.create(form, jobs.write(tmp_path / "Modelfile", modelfile(tokenizer, "model.gguf", 2048)))
    theirs = transformers.AutoTokenizer.from_pretrained(original)
    theirs.chat_template = tokenizer.settings["chat_template"]

    def lines(text):
        return [json.loads(line) if line.startswith("{") else line for line in text.split("\n")]

    for messages in CONVERSATIONS:
        for tools in (TOOLS, None):
            request = {"model": form, "messages": messages, "tools": tools, "stream": False}
            reply = servers.post(f"{ollama.url}/api/chat", request | {"_debug_render_only": True})
            wanted = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
            assert lines(reply["_debug_info"]["rendered_template"]) == lines(wanted)


@pytest.mark.llama
@pytest.mark.ollama
@pytest.mark.server
def test_both_servers_return_a_specialists_calls(ollama, original, tmp_path):
    """The calls of `book` have their arguments in another order than its schema."""
    rows = [row | {"tools": TOOLS} for row in jobs.call_chats(400)]
    for call in (call for row in rows for call in row["messages"][-1].get("tool_calls", ())):
        call["function"]["arguments"] = dict(reversed(call["function"]["arguments"].items()))
    data = jobs.write(tmp_path / "calls.jsonl", rows)
    keys = {
        "data.chat_template_kwargs": LEARNED_TOOLS,
        "data.tokenizer": {"kind": "model", "fixed_parts": True},
    }
    keys |= {"steps": 400, "optimizer.lr": 3e-3, "swap_values": 0.5, "export": ["gguf"], "batch_size": 8}
    run = parelm.train("chat", model=original, data=data, out=tmp_path / "run", overrides=chats.QUICK | keys)
    gguf, texts = run.folder / "model.gguf", ["weather in Lima now", "buy rice please", "hello there 5"]
    texts.append("book 12 seats outdoors at Lima")
    ours = [one.examples[0].get("tool_calls", []) for one in parelm.predict(gguf, texts, tools=TOOLS)]
    names = [[call["function"]["name"] for call in calls] for calls in ours]
    assert names == [["weather"], ["buy"], [], ["book"]]
    assert list(ours[-1][0]["function"]["arguments"]) == ["people", "outside", "city"]
    ollama.create("specialist", run.folder / "dist/Modelfile")
    with servers.llama_server(gguf) as url:
        for root in (url, f"{ollama.url}/v1"):
            assert [servers.calls(root, "specialist", text, TOOLS) for text in texts] == [
                [call["function"] for call in calls] for calls in ours
            ]
