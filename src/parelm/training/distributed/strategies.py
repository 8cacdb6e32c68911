"""Chooses how a stage is shared, and refuses the pairings that cannot work."""

import torch

from parelm.core.errors import UserError
from parelm.core.group import Group
from parelm.models.base import LanguageModel
from parelm.models.native.transformer import Transformer
from parelm.models.record import record_of
from parelm.training.config import TrainingConfig
from parelm.training.distributed.base import Parallel, ParallelConfig
from parelm.training.distributed.data_parallel import DDP, FSDP, ByTask
from parelm.training.distributed.hogwild import Hogwild


def check_parallel(
    config: ParallelConfig, processes: int, stage: TrainingConfig, model: LanguageModel
) -> None:
    """`model` is as the stage finds it."""
    if processes == 1 or stage.steps == 0:
        return
    if stage.meta is not None:
        if config.kind != "ddp":
            raise UserError(
                f"Each task needs a whole model to adapt, which {config.kind} cannot give. Set parallel.kind=ddp."
            )
        return
    if stage.batch_size < processes:
        raise UserError(
            f"batch_size is {stage.batch_size}, and is divided among {processes} processes. Raise it to at "
            "least that, lowering accumulation to match."
        )
    if stage.precondition and config.kind != "ddp":
        raise UserError(
            f"precondition needs whole matrices that no other process updates, which {config.kind} cannot give. "
            "Set parallel.kind=ddp."
        )
    if config.kind == "hogwild" and (stage.methods or record_of(model).quantized):
        name = stage.methods[0].kind if stage.methods else "quantization"
        raise UserError(f"Hogwild's workers would undo each other's {name}. Set parallel.kind=ddp.")
    if config.kind == "fsdp":
        for method in stage.methods:
            if not method.works_sharded():
                raise UserError(
                    f"{method.kind} needs the whole model on one device, as it is set. Set parallel.kind=ddp, "
                    "or give it a stage of 0 steps."
                )
        if model.skips_parameters or any(parameter.ndim == 0 for parameter in model.parameters()):
            raise UserError(
                "FSDP needs every batch to use every parameter, and none to be a lone number, which rules out "
                "layer_drop, an adaptive softmax and a neural cache. Set parallel.kind=ddp."
            )


def share_stage(
    config: ParallelConfig, stage: TrainingConfig, model: LanguageModel, group: Group, device: torch.device
) -> Parallel:
    """Puts the model on the device, or its share of it."""
    if group.size == 1 or stage.steps == 0:
        return Parallel(model.to(device), group)
    if config.kind == "fsdp":
        return FSDP(model, group, device)
    if stage.meta is not None:
        return ByTask(model.to(device), group)
    if config.kind == "hogwild":
        return Hogwild(model.to(device), group)
    all_ours = all(
        type(part).__module__.startswith("parelm.") for part in (model, stage.objective, *stage.methods)
    )
    uses_all = all_ours and isinstance(model, Transformer) and not model.skips_parameters
    return DDP(model.to(device), group, may_skip=not uses_all)
