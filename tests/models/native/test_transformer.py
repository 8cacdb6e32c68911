"""The options of our Transformer, as a causal model, an encoder and an encoder-decoder."""

import pytest
import torch
from torch import nn

from parelm.models.base import MODELS
from parelm.training.config import TrainingConfig
from parelm.training.loop import main_group

from support import tiny

every_option = pytest.mark.parametrize("options", tiny.OPTIONS.values(), ids=tiny.OPTIONS)
attending = {name: options for name, options in tiny.OPTIONS.items() if "block" not in options}


@every_option
def test_a_causal_model_sees_no_later_token_and_its_cache_changes_nothing(options):
    model, batch = tiny.model(**options), tiny.batch()
    whole, changed = model(batch.inputs).hidden, batch.inputs.clone()
    changed[:, 7] = (changed[:, 7] + 1) % 50
    differs = (model(changed).hidden - whole).abs().amax((0, 2)) > 1e-6
    assert differs[:9].tolist() == [False] * 7 + [True] * 2
    expected = model.target_log_probs(model(batch.inputs), batch.targets)
    assert torch.allclose(tiny.chunked_log_probs(model, batch, [5, 1, 1, 5]), expected, atol=1e-4)


@every_option
def test_an_encoder_sees_both_ways_and_never_the_padding(options):
    model, ids = tiny.model("encoder", **options), tiny.batch().inputs
    alone = model(ids[:, :7]).hidden
    padded = model(ids, present=(torch.arange(12) < 7).expand(4, -1)).hidden
    assert padded.isfinite().all()
    assert torch.allclose(padded[:, :7], alone, atol=1e-5)
    assert not torch.allclose(model(ids).hidden[:, 6], alone[:, 6], atol=1e-3)


@pytest.mark.parametrize("options", attending.values(), ids=attending)
def test_a_decoder_reads_its_source_but_not_its_padding_with_or_without_the_cache(options):
    model, source, target = (
        tiny.model("encoder_decoder", **options),
        tiny.batch(seed=1).inputs,
        tiny.batch().inputs,
    )
    whole = model(target, model.encode_source(source[:, :7], None)).hidden
    state, parts = model.encode_source(source, (torch.arange(12) < 7).expand(4, -1)), []
    for chunk in target.split([5, 1, 6], 1):
        output = model(chunk, state, remember=True)
        state = output.state
        parts.append(output.hidden)
    assert torch.allclose(torch.cat(parts, 1), whole, atol=1e-4)
    assert not torch.allclose(model(target, model.encode_source(source, None)).hidden, whole, atol=1e-3)
    assert model.encoder.embedding.weight is model.embedding.weight
    assert (model.head.weight is model.embedding.weight) == model.config.tie


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_two_placements_equal_pytorchs_own_layers(placement):
    settings = tiny.MEAD | {"positions": "none", "norm_placement": placement, "layers": 1}
    model, source, target = (
        tiny.model("encoder_decoder", **settings),
        tiny.batch(seed=1).inputs,
        tiny.batch().inputs,
    )

    def copied(layer, block, norms):
        pairs = [
            (layer.self_attn, block.attention),
            (getattr(layer, "multihead_attn", None), block.source_attention),
        ]
        for theirs, ours in pairs[: len(norms) - 1]:
            for part in ("weight", "bias"):
                joined = torch.cat(
                    [getattr(projection, part) for projection in (ours.query, ours.key, ours.value)]
                )
                setattr(theirs, f"in_proj_{part}", nn.Parameter(joined))
            theirs.out_proj = ours.out
        layer.linear1, layer.linear2 = block.ffn.up, block.ffn.down
        for number, name in enumerate(norms, start=1):
            setattr(layer, f"norm{number}", getattr(block, f"{name}_norm"))
        return layer

    options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": placement == "pre"}
    encoder = copied(
        nn.TransformerEncoderLayer(32, 2, 64, **options), model.encoder.blocks[0], ["attention", "ffn"]
    )
    decoder = copied(
        nn.TransformerDecoderLayer(32, 2, 64, **options), model.blocks[0], ["attention", "source", "ffn"]
    )
    states = model.encoder.final_norm(encoder(model.embedding(source)))
    mask = nn.Transformer.generate_square_subsequent_mask(12)
    expected = model.final_norm(decoder(model.embedding(target), states, mask))
    assert torch.allclose(model(target, model.encode_source(source, None)).hidden, expected, atol=1e-5)
    assert isinstance(model.final_norm, nn.Identity) == (placement == "post")


def test_the_third_placement_carries_the_normalized_value():
    model, ids = tiny.model(norm_placement="normed_residual", positions="none", layers=1), tiny.batch().inputs
    block = model.blocks[0]
    block.attention.out.weight.data.zero_()
    x = block.ffn_norm(block.attention_norm(model.embedding(ids)))
    assert torch.allclose(model(ids).hidden, model.final_norm(x + block.ffn(x)), atol=1e-6)


@pytest.mark.parametrize("toeplitz", [False, True])
def test_a_gmlp_block_follows_its_formula_and_starts_position_wise(toeplitz):
    model, ids = (
        tiny.model("encoder", block="gmlp", toeplitz=toeplitz, layers=1, max_length=12),
        tiny.batch().inputs,
    )
    block, x = model.blocks[0], model.embedding(ids)
    u, v = nn.functional.gelu(block.up(block.norm(x))).chunk(2, -1)
    mixing = block.spatial.mixing
    matrix = torch.stack([mixing[11 - row : 23 - row] for row in range(12)]) if toeplitz else mixing
    gate = torch.einsum("ij,bjc->bic", matrix, block.spatial.norm(v)) + block.spatial.bias[:, None]
    assert torch.allclose(model(ids).hidden, model.final_norm(x + block.down(u * gate)), atol=1e-5)

    fresh = model.config.build(50).blocks[0].spatial
    assert fresh.mixing.abs().max() < 1e-3
    mixing.data.zero_()
    block.spatial.bias.data.copy_(fresh.bias)
    assert torch.allclose(model(ids.flip(1)).hidden.flip(1), model(ids).hidden, atol=1e-6)


def test_layer_drop_skips_whole_layers_in_training_only_and_rescales_nothing():
    model, ids = tiny.model(layer_drop=1.0), tiny.batch().inputs
    assert torch.equal(model(ids).hidden, tiny.model()(ids).hidden)
    assert torch.equal(model.train()(ids).hidden, model.final_norm(model.embedding(ids)))
    model = tiny.model(layer_drop=0.25, layers=1).train()
    kept, skipped = model.eval()(ids).hidden, model.final_norm(model.embedding(ids))
    outcomes = [model.train()(ids).hidden for _ in range(200)]
    assert all(torch.equal(outcome, kept) or torch.equal(outcome, skipped) for outcome in outcomes)
    assert 30 < sum(torch.equal(outcome, skipped) for outcome in outcomes) < 70


@pytest.mark.parametrize("key", ["ffn_dropout", "attention_dropout"])
def test_each_dropout_acts_in_training_only(key):
    model, ids = tiny.model(**{key: 0.5}), tiny.batch().inputs
    assert torch.equal(model(ids).hidden, tiny.model()(ids).hidden)
    assert not torch.allclose(model.train()(ids).hidden, tiny.model()(ids).hidden, atol=1e-3)


def test_k_is_set_for_each_layer_and_0_is_none():
    blocks = tiny.model(positions={"kind": "shaw", "k": [3, 0]}).blocks
    assert (blocks[0].attention.relative.keys.shape, blocks[1].attention.relative) == ((7, 16), None)


@pytest.mark.parametrize("kind", ["encoder", "electra"])
def test_gains_start_at_one_and_only_matrices_decay(kind):
    model = MODELS.parse(tiny.OWN[kind] | tiny.MEAD).build(50)
    group = main_group(TrainingConfig(steps=1, optimizer="adamw"), model, False, {})
    decays = {
        parameter: part.defaults["weight_decay"]
        for part in group.optimizers
        for parameter in part.param_groups[0]["params"]
    }
    assert all(decays[parameter] == (0.01 if parameter.ndim > 1 else 0) for parameter in model.parameters())
    assert all(
        (module.weight == 1).all()
        for module in model.modules()
        if isinstance(module, nn.LayerNorm | nn.RMSNorm)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positions": {"kind": "shaw", "k": [1, 2, 3]}}, "3 values, for 2 layers"),
        (
            {"kind": "electra", "generator": {"positions": {"kind": "shaw", "k": [1, 2]}}},
            "2 values, for 4 layers",
        ),
        ({"block": "gmlp", "positions": "alibi"}, "no attention"),
        ({"kind": "encoder_decoder", "block": "gmlp"}, "cannot be made of gmlp"),
        ({"head_size": 5}, "even head_size"),
        ({"bare_head": True}, "heads: 1"),
    ],
)
def test_options_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        MODELS.parse(tiny.MODEL | settings)


@pytest.mark.parametrize(
    ("layers", "reach"), [(1, [32]), (2, [1, 32]), (3, [1, 4, 32]), (5, [1, 4, 32, 0, 0])]
)
def test_by_default_electras_first_layers_look_only_at_their_neighbors(layers, reach):
    positions = MODELS.parse({"kind": "electra", "layers": layers}).positions
    assert (positions.kind, positions.k, positions.window) == ("shaw", reach, True)
    assert (
        MODELS.parse({"kind": "electra", "layers": layers, "positions": "rotary"}).positions.kind == "rotary"
    )
