"""A SetFit model is an embedder with a pickled classifier after it."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.core.trust import trusts_remote_code
from parelm.data.batch import TaskName
from parelm.models.io.hub import json_file, pretrained_file

HEAD_FILE = "model_head.pkl"
_REMEDY = "To use its encoder under a new head, run: parelm train classify --model MODEL"


class SetFitHead(NamedTuple):
    task: TaskName
    labels: list[str]
    weight: Tensor  # [labels, width]
    bias: Tensor
    normalizes: bool  # Whether it reads vectors of length 1.


def setfit_head(source: str) -> SetFitHead | None:
    if (path := pretrained_file(source, HEAD_FILE)) is None:
        return None
    if not trusts_remote_code():
        raise UserError(
            f"{source} is a SetFit classifier. Its head, {HEAD_FILE}, is a pickle, which can run any code as it "
            "loads. If you trust it, add --trust-remote-code."
        )
    import joblib

    try:
        # scikit-learn warns of every pickle from another release.
        with warnings.catch_warnings(action="ignore"):
            head = joblib.load(path)
    except ModuleNotFoundError as error:
        raise UserError(f"The SetFit head {path} needs the package {error.name}. Install it.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"Cannot read the SetFit head {path}: {error!r}. Save the model again.") from None
    try:
        task, classes, weight, bias = _linear_form(head)
    except (AttributeError, ValueError):
        raise UserError(
            f"The SetFit head of {source} is a {type(head).__name__} that is not one linear layer under a softmax "
            f"or sigmoids, which parelm does not support. {_REMEDY}"
        ) from None
    settings = json_file(source, "config_setfit.json")
    names = dict(enumerate(settings.get("labels") or ()))  # They stand for classes that are numbers.
    labels = [str(names.get(label, label)) for label in classes]
    tensors = (torch.tensor(values, dtype=torch.float32) for values in (weight, bias))
    return SetFitHead(task, labels, next(tensors), next(tensors), bool(settings.get("normalize_embeddings")))


def _linear_form(head: Any) -> tuple[TaskName, list[Any], np.ndarray, np.ndarray]:
    """Its task, classes, matrix and bias. Raises AttributeError or ValueError for a head that has none."""
    if isinstance(head, torch.nn.Module):
        return _of_differentiable(head)
    parts = getattr(head, "estimators_", [head])  # One for each label, if a text may have several.
    weight = np.concatenate([part.coef_ for part in parts])
    bias = np.concatenate([np.broadcast_to(part.intercept_, len(part.coef_)) for part in parts])
    is_multi_label = parts != [head] and getattr(head, "multilabel_", True)
    if not is_multi_label and len(weight) == 1:
        weight, bias = np.concatenate([0 * weight, weight]), np.concatenate([0 * bias, bias])
    # Other estimators have coefficients too, so its own probabilities decide, on vectors that it is unsure of.
    vectors = (np.random.default_rng(0).normal(size=(8, len(weight))) - bias) @ np.linalg.pinv(weight).T
    logits, wanted = torch.from_numpy(vectors @ weight.T + bias), head.predict_proba(vectors)
    if isinstance(wanted, list):
        wanted = np.stack([of_label[:, 1] for of_label in wanted], 1)
    if not np.allclose(logits.sigmoid() if is_multi_label else logits.softmax(1), wanted, atol=1e-4):
        raise ValueError
    if is_multi_label:
        return "label_sets", list(range(len(weight))), weight, bias
    return "classes", head.classes_.tolist(), weight, bias


def _of_differentiable(head: Any) -> tuple[TaskName, list[Any], np.ndarray, np.ndarray]:
    weight = head.linear.weight.detach().numpy()
    bias = np.zeros(len(weight)) if head.linear.bias is None else head.linear.bias.detach().numpy()
    temperature = head.temperature + head.eps
    task = "label_sets" if head.multitarget else "classes"
    return task, list(range(len(weight))), weight / temperature, bias / temperature
