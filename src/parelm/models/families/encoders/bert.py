"""BERT: a norm follows each sum."""

from parelm.models.families.base import Attention, Family, FeedForward, TaskHead
from parelm.models.families.gguf import Architecture, Gguf, Stored

_NORMS = ("token_embd_norm", "attn_output_norm", "layer_output_norm")
_LINEAR = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down", "cls", "cls.output")
_GELU = ("gelu", "gelu_new", "gelu_pytorch_tanh")


def gguf_of(body: str, norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")) -> Gguf:
    """For a relative whose encoder is named `body`, and whose blocks have those `norms`."""
    return Gguf(
        architectures=(Architecture(name="bert", biases=(*_NORMS, *_LINEAR)),),
        requires={"hidden_act": _GELU, "activation": _GELU, "position_embedding_type": ["absolute", None]},
        norm_eps_key="layer_norm_eps",
        rms_norm=False,
        names=dict(zip((f"{body}.embeddings.LayerNorm", *norms), _NORMS, strict=True)),
        stored={
            f"{body}.embeddings.position_embeddings.weight": Stored("position_embd.weight", float32=False),
            f"{body}.embeddings.token_type_embeddings.weight": Stored("token_types.weight"),
        },
    )


FAMILY = Family(
    title="BERT",
    model_types=("bert",),
    embedding="bert.embeddings.word_embeddings",
    blocks="bert.encoder.layer",
    final_norm=None,
    before_head=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    head="cls.predictions.decoder",
    attention=Attention(
        module="attention.self",
        inputs=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        norm_of_sum="attention.output.LayerNorm",
    ),
    ffn=FeedForward(
        module="intermediate",
        inputs=("intermediate.dense",),
        output="output.dense",
        norm_of_sum="output.LayerNorm",
    ),
    sequence_head=TaskHead(pooling="first", dense="bert.pooler.dense", activation="tanh"),
    token_head=TaskHead(),
    gguf=gguf_of("bert"),
    onnx="bert",
)
