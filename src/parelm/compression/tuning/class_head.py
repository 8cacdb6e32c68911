"""Two one-shot fits of a task model's head: to the class means before training, and of its temperature after."""

import functools
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.compression.base import METHODS, MethodConfig, MethodSetting
from parelm.compression.calibration.base import CalibratedConfig
from parelm.core.errors import UserError
from parelm.data.batch import IGNORED
from parelm.layers.products import approximate_products
from parelm.models.base import evaluation_mode
from parelm.models.heads import Labeller
from parelm.models.pooling import COSINE_SCALE
from parelm.models.task_model import TaskModel

_FACTORS = torch.logspace(-2, 2, 41, base=2).tolist()  # The inverse temperatures that are tried.
_SHIFTS = torch.linspace(-3, 3, 25).tolist()


def _labeling(model: nn.Module, kind: str) -> TaskModel:
    if not (
        isinstance(model, TaskModel)
        and isinstance(model.head, Labeller)
        and model.config.head.outputs == "softmax"
    ):
        raise UserError(f"{kind} is for a classifier, a tagger or an extractor. Drop it.")
    return model


@METHODS.register
class ClassMeansConfig(CalibratedConfig):
    """Each label's logit starts as a scaled cosine to the mean state of its examples, so the model starts out as a
    nearest-mean classifier, and no random head's gradient disturbs the encoder."""

    kind: str = "class_means"
    """Starts a new classifier head as a scaled cosine to the mean state of each label's examples."""

    def rehearse(self, model: nn.Module) -> None:
        _labeling(model, self.kind)

    @torch.no_grad()
    @approximate_products()
    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        task_model = _labeling(model, self.kind)
        layer, norms = task_model.head.labels, []
        sums = torch.zeros_like(layer.weight)
        with evaluation_mode(model):
            for batch in self.batches(model, setting):
                scored = batch.targets != IGNORED
                states = task_model.read(batch).hidden[scored]
                sums.index_add_(0, batch.targets[scored], functional.normalize(states, dim=1))
                norms.append(states.norm(dim=1))
        # A label that the sample lacks starts as the mean of all, which is near enough to win once it is learned.
        sums[~sums.any(1)] = sums.sum(0)
        layer.weight.copy_(functional.normalize(sums, dim=1) * (COSINE_SCALE / torch.cat(norms).mean()))
        layer.bias.zero_()


@METHODS.register
class TemperatureConfig(MethodConfig):
    """Temperature scaling (Guo et al., 2017) on the validation data. It is folded into the head.

    A tagger is also too ready to answer O for names that it has not seen, so that label's bias is fitted too.
    """

    acts_at_once: ClassVar[bool] = True
    kind: str = "temperature"
    """Temperature scaling on the validation data (Guo et al., 2017), with a tagger's bias for `O`. It runs at the
    start of its stage, so put it in a stage after the training."""

    def rehearse(self, model: nn.Module) -> None:
        _labeling(model, self.kind)

    @torch.no_grad()
    def apply(self, model: nn.Module, setting: MethodSetting) -> None:
        task_model = _labeling(model, self.kind)
        if setting.validation_examples is None:
            raise UserError(f"{self.kind} needs validation data, so it runs only as part of a recipe.")
        logits, targets = [], []
        with evaluation_mode(model):
            for batch in setting.validation_examples():
                scored = batch.targets != IGNORED
                logits.append(task_model.logits(batch)["logits"][scored].cpu())
                targets.append(batch.targets[scored].cpu())
        labels, layer = task_model.config.labels, task_model.head.labels
        outside = labels.index("O") if task_model.task == "tags" and "O" in labels else None
        factor, shift = best_scaling(torch.cat(logits), torch.cat(targets), outside)
        layer.bias[outside or 0] += shift
        for parameter in layer.parameters():
            parameter.mul_(factor)


def best_scaling(logits: Tensor, targets: Tensor, shifted: int | None = None) -> tuple[float, float]:
    """The factor on all logits, and what is first added to that of one label, for the least cross-entropy.

    As in Platt scaling the targets are smoothed by 1/(n + 2), or a few right answers would ask for certainty.
    """
    smoothing, direction = 1 / (len(targets) + 2), torch.eye(logits.shape[1])[shifted or 0]

    def loss(factor: float, shift: float) -> float:
        scaled = (logits + shift * direction) * factor
        return float(functional.cross_entropy(scaled, targets, label_smoothing=smoothing))

    factor, shift = 1.0, 0.0
    for shifts in [[0.0]] if shifted is None else [_SHIFTS] * 2:  # Each in turn, with the other held.
        shift = min(shifts, key=functools.partial(loss, factor))
        factor = min(_FACTORS, key=functools.partial(loss, shift=shift))
    return factor, shift
