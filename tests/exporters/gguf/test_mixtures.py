"""The sizes behind llama.cpp's names are those of its quantizer's files."""

import ctypes

import pytest

import parelm
from parelm.exporters.gguf.mixtures import mixture_size

from support import families

# Those that it makes with no importance matrix, and in the same types.
NAMES = ["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq3_m", "q4_k_s", "q4_k_m", "q4_1", "q5_k_m", "q6_k", "q8_0"]
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 8}


@pytest.mark.slow
@pytest.mark.llama
@pytest.mark.parametrize(
    "shape",
    [
        WIDE | {"num_key_value_heads": 1, "tie_word_embeddings": False},
        WIDE | {"hidden_size": 96, "num_key_value_heads": 2, "tie_word_embeddings": True},
    ],
)
def test_a_names_size_is_that_of_llama_cpps_file(shape, tmp_path):
    import llama_cpp

    bundle = parelm.load(families.checkpoint(tmp_path / "source", **shape)[0])
    original, made = tmp_path / "f16.gguf", tmp_path / "made.gguf"
    parelm.export(bundle, original)
    for name in NAMES:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name.upper()}"), 1
        assert not llama_cpp.llama_model_quantize(bytes(original), bytes(made), ctypes.byref(settings))
        assert mixture_size(bundle, name) == pytest.approx(made.stat().st_size, abs=64), name
