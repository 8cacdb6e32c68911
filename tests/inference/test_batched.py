import pytest

from parelm.exporters.gguf.writer import write_gguf
from parelm.inference.batched import greedy_continuations
from parelm.inference.generate import Sampling, continue_ids
from parelm.models.io.loading import load_bundle
from parelm.runtimes.llamacpp import LlamaRuntime
from parelm.runtimes.pytorch import TorchRuntime

from support import families, tiny


def check_against_one_at_a_time(runtime):
    """With a shared opening, unequal lengths, early ends, more than one batch, and a prompt that fills the window."""
    ids, window = tiny.tokenizer().encode(tiny.story(60)), runtime.max_context or runtime.context
    prompts = [ids[:6] + ids[row : row + 1 + row % 5] for row in range(34)] + [ids[: window - 2]]
    limits, ends = [3 + row % 4 for row in range(35)], set(range(0, 320, 7))
    wanted = [
        list(continue_ids(runtime, prompt, Sampling(max_tokens=limit, temperature=0), ends))
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    assert any(len(found) < limit for found, limit in zip(wanted, limits, strict=True))
    assert greedy_continuations(runtime, prompts, limits, ends) == wanted


@pytest.mark.parametrize("family", ["own", "sru"])
def test_our_models_write_in_a_batch_what_they_write_alone(family):
    check_against_one_at_a_time(TorchRuntime(tiny.bundle(family)))


@pytest.mark.sweep
@pytest.mark.llama
@pytest.mark.parametrize("family", families.DECODERS)
def test_each_family_writes_in_a_batch_what_it_writes_alone(family, tmp_path):
    bundle = load_bundle(families.checkpoint(tmp_path / "model", family)[0])
    check_against_one_at_a_time(TorchRuntime(bundle))
    write_gguf(bundle, tmp_path / "a.gguf", half=False)
    check_against_one_at_a_time(LlamaRuntime(tmp_path / "a.gguf", exact=True))
