"""GPT-2: learned positions, layer norms, and fused queries, keys and values."""

from parelm.models.families.base import Attention, Family, FeedForward
from parelm.models.families.gguf import Architecture, Gguf, Stored

BIASES = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm")
FAMILY = Family(
    title="GPT-2",
    model_types=("gpt2",),
    embedding="transformer.wte",
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attention=Attention(module="attn", inputs=("attn.c_attn",), output="attn.c_proj", norm_before="ln_1"),
    ffn=FeedForward(
        module="mlp", inputs=("mlp.c_fc",), output="mlp.c_proj", norm_before="ln_2", width_key="n_inner"
    ),
    gguf=Gguf(
        architectures=(Architecture(name="gpt2", biases=BIASES, fused=True),),
        requires={
            "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
        },
        norm_eps_key="layer_norm_epsilon",
        rms_norm=False,
        stored={"transformer.wpe.weight": Stored("position_embd.weight")},
    ),
    onnx="gpt2",
)
