import pytest

import parelm
from parelm.exporters.gguf.go_template import layout_of
from parelm.exporters.gguf.modelfile import modelfile, modelfile_of

from support import chats, tiny

NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + chats.PLAIN
)
NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|im_end|>{% endfor %}"


def test_a_chat_template_becomes_one_of_gos_with_its_default_system_message():
    assert modelfile(chats.tokenizer(), "model.gguf", 8192).splitlines() == [
        "FROM ./model.gguf",
        'TEMPLATE """{{ if .System }}<|im_start|>system',
        "{{ .System }}<|im_end|>",
        "<|im_start|>user",
        "{{ else }}<|im_start|>system",
        "Be kind.<|im_end|>",
        "<|im_start|>user",
        '{{ end }}{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        '{{ else if eq .Role "assistant" }}<|im_end|>',
        "<|im_start|>assistant",
        "{{ .Content }}<|im_end|>",
        "<|im_start|>user",
        "{{ end }}{{ end }}<|im_end|>",
        "<|im_start|>assistant",
        '"""',
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER num_ctx 8192",
        "PARAMETER repeat_penalty 1",
    ]


@pytest.mark.parametrize("name", chats.TEMPLATES)
def test_the_pieces_join_to_what_transformers_renders(name, tmp_path):
    import transformers

    messages = [{"role": "system", "content": "S"}, *chats.messages("a", "b", "c", "d", "e", "f", "g")]
    theirs = transformers.AutoTokenizer.from_pretrained(
        chats.checkpoint(tmp_path, template=chats.TEMPLATES[name])
    )
    _, before, after, answer, question, prompt = layout_of(chats.tokenizer(chats.TEMPLATES[name]))
    turns = "".join(f"{user}{answer}{assistant}{question}" for user, assistant in ("ab", "cd", "ef"))
    rendered = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert f"{before}S{after}{turns}g{prompt}" == rendered


def test_a_system_message_is_not_lost_where_the_template_has_none():
    layout = layout_of(chats.tokenizer(NO_SYSTEM))
    assert (layout.before_system, layout.after_system) == ("<|im_start|>user\n", "\n\n")


def test_a_template_with_no_plain_form_is_left_to_ollama_with_a_warning(caplog):
    assert "TEMPLATE" not in modelfile(chats.tokenizer(NUMBERED), "model.gguf", 512)
    assert "no plain form for Ollama" in caplog.text


def test_a_base_model_is_given_the_prompt_as_it_is():
    assert "TEMPLATE {{ .Prompt }}\n" in modelfile(tiny.tokenizer(), "model.gguf", 512)


@pytest.mark.parametrize(("positions", "stated"), [(512, 512), (8192, 8192), (262_144, 32_768)])
def test_a_hub_model_keeps_its_own_context(positions, stated, tmp_path):
    bundle = parelm.load(chats.checkpoint(tmp_path, max_position_embeddings=positions))
    assert f"PARAMETER num_ctx {stated}\n" in modelfile_of(bundle, "model.gguf")
