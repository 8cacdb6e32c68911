"""Settings under which each registered part does real work on a tiny run. A part with none uses its defaults."""

from pathlib import Path
from typing import get_args

from parelm.compression.base import METHODS
from parelm.models.base import MODELS
from parelm.objectives.base import OBJECTIVES
from parelm.training.meta.config import MetaConfig

from support import labelled, tiny

SCHEDULE = Path(__file__).with_name("schedule.yaml")
PRUNE = {"kind": "gradual_magnitude", "sparsity": 0.6, "end": "80%"}
PRUNE_FIRST = PRUNE | {"end": 0}  # Before any step, so that rounding cannot tip a weight over the threshold.
PRUNE_STAGE = {"name": "prune", "steps": 20, "methods": [PRUNE], "optimizer": {"lr": 3e-3}}
QAT_STAGE = {"name": "quantize", "steps": 3, "methods": [{"kind": "qat", "bits": 4}]}

GPT2 = tiny.FAMILIES["gpt2"] | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)
CACHED = tiny.STATEFUL["micronet"] | {"cache": {"size": 20}, "dropout": 0.1}

_STAGES = {
    "method:cache_search": {"model": CACHED, "methods": ["cache_search"]},
    "method:calibrated_pruning": {
        "methods": [{"kind": "calibrated_pruning", "sparsity": 0.5, "tokens": 256}]
    },
    "method:gptq": {"methods": [{"kind": "gptq", "size": "19kB", "tokens": 256}]},
    "method:structured": {
        "methods": [{"kind": "structured", "layers": 0.5, "heads": 0.5, "ffn": 0.5, "tokens": 64}]
    },
    "method:distiller": {
        "model": CACHED,
        "methods": [{"kind": "distiller", "file": str(SCHEDULE), "rename": "micronet", "epoch_steps": 2}],
    },
    "method:gradual_gates": {
        "methods": [{"kind": "gradual_gates", "sparsity": 0.6, "l1": 0.01, "start": 3, "freeze": True}]
    },
    "method:hard_concrete": {
        "model": tiny.STATEFUL["sru"],
        "methods": [{"kind": "hard_concrete", "sparsity": 0.5}],
    },
    "method:hebbian": {"model": CACHED, "methods": [{"kind": "hebbian", "limit": 20}]},
    "method:l0_projection": {
        "methods": [
            {
                "kind": "l0_projection",
                "targets": "*.ffn",
                "start": 2,
                "end": "90%",
                "every": 2,
                "remember": True,
            },
            {
                "kind": "l0_projection",
                "targets": "*.attention",
                "start": 2,
                "end": "90%",
                "accumulate": True,
                "rate": 0.2,
            },
        ]
    },
    "method:lora": {"methods": [{"kind": "lora", "rank": 4, "dropout": 0.1}], "optimizer": {"lr": 0.01}},
    "method:range_qat": {
        "methods": [PRUNE, {"kind": "range_qat", "bits": 5, "activation_bits": 6, "decay": 0.9}]
    },
    "objective:distill_top_k": {
        "model": CACHED,
        "objective": {"kind": "distill_top_k", "teacher": "base", "k": 5},
    },
    **{f"model:{kind}": {"model": settings | {"dropout": 0.1}} for kind, settings in tiny.STATEFUL.items()},
    "method:gradual_magnitude": {"methods": [PRUNE]},
    "method:moving_average": {
        "methods": ["moving_average", PRUNE, {"kind": "qat", "bits": 4}],
        "optimizer": {"kind": "muon", "lr": 0.01, "layer_decay": 0.5},
        "schedule": {"kind": "slanted", "unfreeze": 2, "momentum": {"cool_down": 1, "warm_up": 1}},
        "clip_value": 0.01,
    },
    "method:weight_penalty": {
        "methods": [{"kind": "weight_penalty", "l1": 1e-3, "l2": 0.01}],
        "accumulation": 2,
    },
    "rule:reptile": {
        "meta": {"kind": "reptile", "tasks": 1},
        "methods": [{"kind": "weight_penalty", "l2": 0.01}, PRUNE],
    },
    "method:qat": {"methods": [PRUNE, {"kind": "qat", "bits": 4}]},
    "objective:distill": {
        "objective": {"kind": "distill", "teacher": "base", "final_weight": 0.1, "hidden_weight": 1},
        "validation": {"every": 3, "at_start": True},
    },
    "model:transformer": {"model": tiny.MODEL | {"dropout": 0.1}, "accumulation": 2, "sampling": "random"},
    "model:huggingface": {"model": {"kind": "huggingface", "config": GPT2}},
    "model:encoder": {"model": tiny.OWN["encoder"] | tiny.OPTIONS["gmlp"] | {"layer_drop": 0.3}},
    "objective:masked": {"model": tiny.OWN["encoder"] | tiny.OPTIONS["shaw"], "methods": [PRUNE]},
    "model:electra": {"model": tiny.OWN["electra"] | {"positions": "rotary"}, "accumulation": 2},
    "objective:electra": {"model": tiny.OWN["electra"] | {"share_embeddings": False, "dropout": 0.1}},
    "model:encoder_decoder": {"model": tiny.OWN["encoder_decoder"] | {"positions": "t5", "dropout": 0.1}},
    "objective:seq2seq": {
        "model": tiny.OWN["encoder_decoder"],
        "objective": {"kind": "seq2seq", "label_smoothing": 0.1},
        "sampling": "random",
    },
    "model:bilstm": {"model": tiny.OWN["bilstm"] | {"alternating": True, "highway": True, "dropout": 0.1}},
    "model:task_model": {
        "head": labelled.HEADS["roles"],
        "objective": {"kind": "distill", "teacher": "base", "hidden_weight": 1},
        "methods": [PRUNE, "qat"],
    },
    "objective:classify": {"head": labelled.HEADS["classes"], "accumulation": 2},
    "objective:multi_label": {"head": labelled.VALUE_HEADS["label_sets"]},
    "objective:regress": {"head": labelled.VALUE_HEADS["numbers"]},
    "objective:embed": {"head": labelled.VALUE_HEADS["embeddings"]},
    "objective:rerank": {"head": labelled.VALUE_HEADS["rankings"]},
    "objective:distill_encoder": {
        "head": labelled.HEADS["tags"],
        "objective": {"kind": "distill_encoder", "teacher": "base", "weight": 0.5},
    },
    "method:class_means": {
        "head": labelled.HEADS["classes"],
        "methods": [{"kind": "class_means", "tokens": 256}],
    },
    "method:temperature": {"head": labelled.HEADS["classes"], "methods": ["temperature"]},
    "method:surgeon": {
        "head": labelled.HEADS["classes"],
        "methods": [{"kind": "surgeon", "keep": 0.7, "tokens": 256}],
    },
    "objective:tag": {
        "head": labelled.HEADS["tags"],
        "objective": {"kind": "tag", "average": "sentences", "label_smoothing": 0.1},
    },
    "objective:parse": {"model": tiny.OWN["bilstm"], "head": labelled.PARSER | {"predicts_tags": True}},
    "objective:reply": {
        "head": labelled.HEADS["dialogues"],
        "objective": {"kind": "reply", "history_weight": 1},
    },
}
_ADVERSARY = {"weight": "ramp", "every": 2, "filters": 8}
_COMBINED = {
    "with:adversary": {
        "model": tiny.OWN["bilstm"],
        "head": labelled.PARSER,
        "meta": {"kind": "maml", "tasks": 3, "inner": "sgd", "adversary": _ADVERSARY},
    },
    "with:bottleneck": {
        "head": labelled.PARSER | {"bottleneck": labelled.BOTTLENECK | {"tasks": ["mill"]}},
        "meta": {"kind": "reptile", "tasks": 3, "adversary": _ADVERSARY | {"loss": "reversed"}},
    },
    "with:lora": {"methods": [{"kind": "lora", "rank": 4}, PRUNE_FIRST, "qat"], "optimizer": {"lr": 0.01}},
    "with:dialogues": {"head": labelled.HEADS["dialogues"], "meta": {"kind": "first_order_maml", "tasks": 3}},
}


def every_part():
    """A stage's settings for each method, objective, model and meta-learning rule, to follow a stage named `base`."""
    stages = {f"method:{kind}": {"methods": [{"kind": kind}]} for kind in METHODS.classes()}
    stages |= {f"objective:{kind}": {"objective": {"kind": kind}} for kind in OBJECTIVES.classes()}
    stages |= {f"model:{kind}": {"model": {"kind": kind}} for kind in MODELS.classes()}
    stages |= {
        f"rule:{kind}": {"meta": {"kind": kind, "tasks": 3}}
        for kind in get_args(MetaConfig.model_fields["kind"].annotation)
    }
    return {name: _STAGES.get(name, default) for name, default in stages.items()} | _COMBINED


def two_stages(stage, steps=14, batch_size=4):
    """A recipe in which `stage` follows a short one named `base`."""
    second = {"name": "second", "steps": steps, "batch_size": batch_size, "validation": {"every": 3}, **stage}
    paired = stage.get("model", {}).get("kind") == "encoder_decoder"
    recipe = tiny.recipe(
        second, model=tiny.OWN["encoder_decoder" if paired else "own"] | {"dropout": 0.2}, steps=3
    )
    if "head" in stage:
        recipe = labelled.recipe(labelled.LAYOUTS[stage["head"]["kind"]], second, head=stage["head"], steps=3)
    recipe["data"]["layout"] = "halves" if paired else None
    recipe["data"]["tasks"] = "meta" in stage
    return recipe | {"checkpoint": {"every": 2}}


def data_for(stage, text, folder):
    if "head" in stage:
        write = labelled.write_tasks if "meta" in stage else labelled.write
        return write(labelled.LAYOUTS[stage["head"]["kind"]], folder / "labelled", 24)
    return tiny.write_tasks(folder / "tasks") if "meta" in stage else text
