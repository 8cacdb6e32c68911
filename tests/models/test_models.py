import pytest
import torch
import transformers

import parelm
from parelm.core.errors import UserError
from parelm.models.families.base import Logits

from support import tiny

families = pytest.mark.parametrize("family", ["own", *tiny.FAMILIES, *tiny.STATEFUL])


@families
def test_the_cache_gives_what_one_pass_gives(family):
    model, ids = tiny.model(family), tiny.batch().inputs
    state, parts = None, []
    for chunk in ids.split([5, 1, 1, 5], dim=1):
        output = model(chunk, state, remember=True)
        state = output.state
        parts.append(output.hidden)
    assert torch.allclose(torch.cat(parts, 1), model(ids).hidden, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"tie": False, "kv_heads": 2, "rope_base": 500.0}])
def test_our_transformer_equals_transformers_llama(settings):
    model, ids = tiny.model(**settings), tiny.batch().inputs
    config, names = model.huggingface_layout()
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).eval()
    llama.load_state_dict(
        {names[name]: parameter for name, parameter in model.named_parameters()}, strict=False
    )
    assert torch.allclose(model.log_probs(model(ids).hidden), llama(ids).logits.log_softmax(-1), atol=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_hugging_face_folder_loads_with_its_own_names_and_logits(family, tmp_path):
    tokenizer = tiny.tokenizer()
    config = transformers.AutoConfig.for_model(**tiny.FAMILIES[family], vocab_size=tokenizer.vocab_size)
    network = tiny.scramble(transformers.AutoModelForCausalLM.from_config(config))
    network.save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    model, ids = parelm.load(tmp_path).model, tiny.batch().inputs
    assert dict(model.named_parameters()).keys() == dict(network.named_parameters()).keys()
    assert torch.allclose(model.log_probs(model(ids).hidden), network(ids).logits.log_softmax(-1), atol=1e-5)


def test_an_architecture_that_rescales_its_logits_under_an_unknown_key_is_refused(tmp_path):
    tokenizer = tiny.tokenizer()
    settings = tiny.FAMILIES["llama"] | {"model_type": "granitemoe", "logits_scaling": 4.0}
    config = transformers.AutoConfig.for_model(**settings, vocab_size=tokenizer.vocab_size)
    tiny.scramble(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    assert parelm.load(tmp_path).model.family is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("parelm.models.hf.USUAL_LOGITS", Logits())
        with pytest.raises(UserError, match="plain linear head"):
            parelm.load(tmp_path)
