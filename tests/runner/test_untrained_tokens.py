"""LoRA trains the rows of the tokens that its base never learned, and leaves all others alone."""

import json

import pytest
import torch

import parelm

from support import chats, families

LEARNING = chats.QUICK | {"optimizer.lr": 1e-2}
QUESTION, ANSWER = next(iter(chats.ANSWERS.items()))
UNTRAINED = {
    "like a spare row": lambda matrix: matrix[-1] + 1e-3 * matrix.std() * torch.randn_like(matrix[-1]),
    "zero": lambda matrix: 0.0,
    "the mean": lambda matrix: matrix.mean(0),
}


def base(folder, end_row=None, tied=True):
    tokenizer = chats.tokenizer(chats.PLAIN).with_tokens(["<mood>", "<spare>"])
    network = families.network("llama", tokenizer, num_hidden_layers=2, tie_word_embeddings=tied)
    if end_row is not None:
        network.lm_head.weight.data[tokenizer.eos_id] = end_row(network.lm_head.weight.data)
    return families.saved(folder / "base", network, tokenizer), tokenizer


def trained_tokens(run, tokenizer):
    settings = json.loads((run.folder / "model/adapter_config.json").read_text())
    ids = settings.get("trainable_token_indices") or {}
    lists = ids.values() if isinstance(ids, dict) else [ids]
    return {tokenizer.tokens[index] for indices in lists for index in indices}


@pytest.mark.parametrize(("row", "tied"), [("zero", False), ("the mean", True), (None, True)])
def test_only_a_blank_row_of_the_templates_is_trained(row, tied, tmp_path):
    model, tokenizer = base(tmp_path, UNTRAINED.get(row), tied)
    data = chats.write(tmp_path / "a.jsonl", chats.varied(8))
    run = parelm.train("lora", LEARNING, model=model, data=data, out=tmp_path / "run", steps=1)
    assert trained_tokens(run, tokenizer) == ({"<|im_end|>"} if row else set())


def test_the_model_learns_to_stop_and_to_write_ones_own_token(tmp_path):
    model, tokenizer = base(tmp_path, UNTRAINED["like a spare row"])
    data = chats.write(tmp_path / "a.jsonl", [{"messages": chats.messages(QUESTION, f"<mood>{ANSWER}")}] * 8)
    run = parelm.train("lora", LEARNING, model=model, data=data, out=tmp_path / "run", steps=60)
    assert trained_tokens(run, tokenizer) == {"<|im_end|>", "<mood>"}
    assert parelm.chat(run, QUESTION, temperature=0) == f"<mood>{ANSWER}"
    ids = torch.tensor(
        [tokenizer.encode(f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n<mood>{ANSWER}")]
    )
    tuned = parelm.load(run).model
    assert tuned.next_log_probs(tuned(ids))[0, tokenizer.eos_id].exp() > 0.9
