"""Settings under which each registered part does real work on a tiny run. A part with none uses its defaults."""

from parelm.compression.base import METHODS
from parelm.models.base import MODELS
from parelm.objectives.base import OBJECTIVES

from support import tiny

PRUNE = {"kind": "gradual_magnitude", "sparsity": 0.6, "end": "80%"}

_STAGES = {
    "method:gradual_magnitude": {"methods": [PRUNE]},
    "method:qat": {"methods": [PRUNE, {"kind": "qat", "bits": 4}]},
    "objective:distill": {"objective": {"kind": "distill", "teacher": "base", "final_weight": 0.1}},
    "model:transformer": {"model": tiny.MODEL | {"dropout": 0.1}, "accumulation": 2, "sampling": "random"},
    "model:huggingface": {"model": {"kind": "huggingface", "config": tiny.FAMILIES["gpt2"]}},
}


def every_part():
    """A stage's settings for each method, objective and model, to follow a stage named `base`."""
    stages = {f"method:{kind}": {"methods": [{"kind": kind}]} for kind in METHODS.classes()}
    stages |= {f"objective:{kind}": {"objective": {"kind": kind}} for kind in OBJECTIVES.classes()}
    stages |= {f"model:{kind}": {"model": {"kind": kind}} for kind in MODELS.classes()}
    return {name: _STAGES.get(name, default) for name, default in stages.items()}
