"""Starting from other weights: a model's, a state dict, and MEAD's archives."""

import numpy as np
import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.models.io.initial_weights import InitConfig
from parelm.models.io.mead import mead_names

from support import tiny


def started(model, source, **settings):
    fresh = model.config.build(model.vocab_size).eval()
    InitConfig(source=str(source), **settings).apply(fresh, None)
    return fresh


@pytest.mark.parametrize("family", ["own", "encoder", "encoder_decoder"])
@pytest.mark.parametrize(
    "options",
    [
        {"positions": {"kind": "shaw", "k": 3, "values": True}, "norm_placement": "normed_residual"},
        {"positions": "t5", "norm_placement": "post"},
        {
            "positions": "learned",
            "max_length": 128,
            "heads": 1,
            "kv_heads": 1,
            "bare_head": True,
            "head_size": 8,
        },
    ],
    ids=["shaw", "t5", "learned"],
)
def test_an_npz_export_imports_to_the_same_weights(family, options, tmp_path):
    bundle = tiny.bundle(family, **tiny.MEAD | options)
    assert parelm.export(bundle, tmp_path / "a.npz", format="npz").agreement.logit_error < 1e-6
    assert tiny.same_tensors(
        started(bundle.model, tmp_path / "a.npz").state_dict(), bundle.model.state_dict()
    )


def test_the_archive_has_meads_names():
    def layer(attentions, norms):
        parts = [f"{attention}/w_{name}" for attention in attentions for name in "QKVO"]
        parts += ["ffn/expansion", "ffn/squeeze", *(f"ln{number}" for number in range(1, norms + 1))]
        return [
            f"{owner}/{leaf}"
            for owner in (*(f"0/{part}" for part in parts), "ln")
            for leaf in ("weights", "bias")
        ]

    settings = tiny.MEAD | {"layers": 1, "positions": {"kind": "shaw", "values": True}}
    encoder = [
        f"TransformerEncoderStack/{key}"
        for key in (*layer(["attn"], 2), "0/attn/rpr_key", "0/attn/rpr_value")
    ]
    names = mead_names(tiny.model(**settings | {"tie": False}))
    assert set(names) == {f"TLM/{key}" for key in (*encoder, "Embeddings/x/weights", "output/weights")}
    decoder = [*layer(["self_attn", "src_attn"], 3), "0/self_attn/rpr_key", "0/self_attn/rpr_value"]
    rest = [
        *(f"TransformerDecoderStack/{key}" for key in decoder),
        "SrcEmbeddings/x/weights",
        "TgtEmbedding/y/weights",
    ]
    assert set(mead_names(tiny.model("encoder_decoder", **settings))) == {
        f"Seq2Seq/{key}" for key in (*encoder, *rest)
    }
    for placement, after_attention in (("pre", "ln1"), ("post", "ln2")):
        names = mead_names(tiny.model(**settings | {"norm_placement": placement}))
        assert (
            names[f"TLM/TransformerEncoderStack/0/{after_attention}/bias"] == "blocks.0.attention_norm.bias"
        )


def test_a_language_models_archive_starts_an_encoder_only_when_asked(tmp_path):
    bundle = tiny.bundle("encoder", **tiny.MEAD)
    parelm.export(bundle, tmp_path / "lm.npz", format="npz")
    paired = tiny.model("encoder_decoder", bundle.model.vocab_size, **tiny.MEAD)
    with pytest.raises(UserError, match=r"holds a 'TLM'.*init\.into: encoder"):
        started(paired, tmp_path / "lm.npz")
    ids = tiny.batch().inputs
    assert torch.equal(
        started(paired, tmp_path / "lm.npz", into="encoder").encoder(ids).hidden, bundle.model(ids).hidden
    )


def test_an_archive_that_does_not_fit_or_holds_objects_is_refused(tmp_path):
    with pytest.raises(UserError, match="norm: layer"):
        parelm.export(tiny.bundle(), tmp_path / "a.npz", format="npz")
    bundle = tiny.bundle(**tiny.MEAD | {"positions": {"kind": "shaw", "values": True}})
    parelm.export(bundle, tmp_path / "a.npz", format="npz")
    with pytest.raises(UserError, match=r"Left over: TLM/.*rpr_value"):
        started(tiny.model("own", bundle.model.vocab_size, **tiny.MEAD), tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", x=np.array([{}], object))
    (tmp_path / "c.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:500])
    for name in ("b.npz", "c.npz"):
        with pytest.raises(UserError, match="Cannot read"):
            started(bundle.model, tmp_path / name)


def test_a_state_dict_loads_through_a_name_map(tmp_path):
    model = tiny.model()
    theirs = {
        f"module.{name.replace('blocks.', 'layers.')}": tensor for name, tensor in model.state_dict().items()
    }
    torch.save({"state_dict": theirs | {"module.cached": torch.ones(3)}}, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"Missing: blocks\.0\..* Left over: layers\.0"):
        started(model, tmp_path / "a.pth")
    loaded = started(model, tmp_path / "a.pth", rename={r"^layers\.(\d+)": r"blocks.\1", "^cached$": ""})
    assert tiny.same_tensors(loaded.state_dict(), model.state_dict())
    assert torch.equal(
        started(model, tmp_path / "a.pth", partial=True).embedding.weight, model.embedding.weight
    )


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_shapes_untied_embeddings_and_pickled_objects_are_refused(tmp_path):
    for content, message in (
        (tiny.model(vocab_size=60).state_dict(), r"shape \[60, 32\]"),
        (tiny.model(tie=False).state_dict(), "tie: false"),
        ({"a": Planted(tmp_path / "ran")}, "weights alone"),
    ):
        torch.save(content, tmp_path / "a.pth")
        with pytest.raises(UserError, match=message):
            started(tiny.model(), tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("at", "first_step"), [(None, 1), (4, 5), ("name", 10)])
def test_a_run_starts_at_a_count_with_that_steps_learning_rate_and_batch(at, first_step, text, tmp_path):
    frozen = {"steps": 12, "optimizer": {"kind": "sgd", "lr": 1e-12}}
    whole = parelm.train(tiny.recipe(**frozen), data=text, out=tmp_path / "whole")
    (tmp_path / "old").mkdir()
    torch.save({}, tmp_path / "old/checkpoint-step-9.pth")
    torch.save(parelm.load(whole).model.state_dict(), tmp_path / "old/checkpoint-step-10.pth")
    run = parelm.train(
        tiny.recipe(init={"source": str(tmp_path / "old"), "at": at}, **frozen), data=text, out=tmp_path / "a"
    )
    ours, theirs = (
        [(row["step"], row["lr"], row["loss"]) for row in tiny.metrics(finished.folder)]
        for finished in (run, whole)
    )
    assert ours == [pytest.approx(row, rel=1e-6, abs=0) for row in theirs[first_step - 1 :]]


def test_an_epochs_file_counts_whole_epochs(tmp_path):
    (tmp_path / "checkpoint-epoch-3.pth").touch()
    assert InitConfig(source=str(tmp_path), at="name").done == "3 epochs"


def test_an_encoder_decoder_starts_from_a_masked_model_and_takes_its_tokenizer(text, tmp_path):
    first = parelm.train(tiny.recipe(model=tiny.OWN["encoder"]), data=text, out=tmp_path / "mlm")
    recipe = tiny.recipe(
        model=tiny.OWN["encoder_decoder"], init={"source": str(first.folder), "into": "encoder"}, steps=0
    )
    second = parelm.load(
        parelm.train(recipe, data=tiny.write_pairs(tmp_path / "pairs.tsv"), out=tmp_path / "run")
    )
    ids = tiny.batch().inputs
    assert torch.equal(second.model.encoder(ids).hidden, parelm.load(first).model(ids).hidden)
    assert second.tokenizer.tokens == parelm.load(first).tokenizer.tokens


def test_an_electra_round_trips_and_starts_from_meads_two_files(tmp_path, caplog):
    shape = tiny.MODEL | tiny.MEAD
    generator = {key: value for key, value in shape.items() if key != "kind"} | {"layers": 1}
    bundle = tiny.bundle("electra", **tiny.MEAD, generator=generator, share_embeddings=False)
    model = bundle.model
    parelm.export(bundle, tmp_path / "a.npz", format="npz")
    assert tiny.same_tensors(started(model, tmp_path / "a.npz").state_dict(), model.state_dict())

    with np.load(tmp_path / "a.npz") as archive:
        theirs = {key: archive[key] for key in archive if key.startswith("TLM/")}
    assert np.array_equal(
        theirs["TLM/TransformerEncoderStack/1/attn/w_Q/weights"],
        model.blocks[1].attention.query.weight.detach(),
    )
    np.savez(tmp_path / "checkpoint-discrim-step-5.npz", **theirs)
    parelm.export(
        parelm.Bundle(model.generator, bundle.tokenizer, 128),
        tmp_path / "checkpoint-gen-step-5.npz",
        format="npz",
    )
    found = started(model, tmp_path / "checkpoint-discrim-step-5.npz").state_dict()
    differing = [name for name, values in model.state_dict().items() if not torch.equal(found[name], values)]
    assert (differing, "starts afresh" in caplog.text) == (["detector", "detector_bias"], True)


@torch.no_grad()
def test_learned_and_relative_positions_add_up():
    both = tiny.model(positions={"kind": "shaw", "k": 2, "absolute": "learned"})
    relative, ids = tiny.model(positions={"kind": "shaw", "k": 2}), tiny.batch().inputs
    relative.load_state_dict(both.state_dict(), strict=False)
    placed = both.embedding(ids) + both.position_table.weight[: ids.shape[1]]
    assert torch.allclose(both(ids).hidden, relative.read_embedded(placed, None).hidden, atol=1e-6)
