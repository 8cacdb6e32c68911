"""Changes of shape that methods make to a model, as plain data from which a folder is rebuilt without pickle."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.layers.activation_quantizer import ActivationQuantizer, quantize_output
from parelm.layers.adaptive import Cluster
from parelm.layers.factorized import FactorizedLinear, SelectiveLinear
from parelm.layers.gates import Gateable
from parelm.layers.linear import Linear
from parelm.models.surgery.backbone import NARROWED, Backbone
from parelm.models.weights import dense_parts


def describe_structure(model: nn.Module) -> list[dict[str, Any]]:
    """In the order of the modules, so that a parent is rebuilt before what is inside it."""
    edits: list[dict[str, Any]] = []
    for name, module in model.named_modules():
        if isinstance(module, Gateable) and module.gate is not None:
            raise UserError(
                f"{name} still has its gate. Call finalize() before you save or export the model."
            )
        if hasattr(module, NARROWED):
            edits.append({"module": name, "edit": "narrowed", "shape": list(getattr(module, NARROWED))})
        elif isinstance(module, FactorizedLinear | SelectiveLinear):
            edit = "factorized" if isinstance(module, FactorizedLinear) else "selective"
            edits.append({"module": name, "edit": edit, "components": module.components})
        elif isinstance(module, Cluster) and module.widen is not None:
            edits.append({"module": name, "edit": "cluster", "components": module.components})
        elif isinstance(module, ActivationQuantizer):
            edits.append({"module": name.rpartition(".")[0], "edit": "quantized_output", **module.settings})
    return edits


def rebuild_structure(model: nn.Module, edits: list[dict[str, Any]]) -> None:
    """Give a newly built model the described shapes. The values in them are still to be loaded."""
    for edit in edits:
        module = model.get_submodule(edit["module"])
        if edit["edit"] == "quantized_output":
            quantize_output(module, ActivationQuantizer(edit["bits"], edit["mode"], edit["decay"]))
        elif edit["edit"] == "narrowed":
            Backbone(model).prune_block(module, *map(torch.arange, edit["shape"]))
        elif isinstance(module, Gateable):
            module.fold((torch.arange(module.components) < edit["components"]).float())
        elif (dense := dense_parts(module)) is not None:
            model.set_submodule(edit["module"], _replacement(edit["edit"], edit["components"], *dense))
        else:
            raise ValueError(f"{edit['module']} cannot be {edit['edit']}")


def _replacement(edit: str, components: int, matrix: Tensor, bias: Tensor | None) -> Gateable:
    outputs, inputs = matrix.shape
    last = Linear.holding(torch.zeros(outputs, components), bias)
    if edit == "factorized":
        return FactorizedLinear(Linear.holding(torch.zeros(components, inputs)), last)
    if edit == "selective":
        return SelectiveLinear(last)
    raise ValueError(f"'{edit}' is no edit that this release knows")
