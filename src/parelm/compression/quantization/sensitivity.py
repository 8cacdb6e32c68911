"""What quantizing each matrix to each format would cost, in nats a token of divergence from the model as it is.

To second order an error E in a layer costs ½·Σ_t (g_t·E·x_t)², where g_t is the gradient on the layer's output
for a token drawn from the model's own prediction. The sum is taken as a product of a factor for the outputs
and one for the inputs (Martens and Grosse, 2015), so one backward pass measures every matrix.
"""

import functools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.calibration.error_feedback import inverse_factor, typical_energy
from parelm.compression.calibration.hessians import require_finite
from parelm.compression.calibration.regression import summed_products
from parelm.compression.pruning.importance import drawn_from
from parelm.data.batch import IGNORED, Batch
from parelm.formats.blocks import BlockFormat
from parelm.layers.linear import linear
from parelm.models.base import LanguageModel, capped, evaluation_mode, normalized
from parelm.models.weights import Weight, dense_parts, head_parameter

_ROWS = 48  # Of each matrix, drawn by their share of the cost.
_RUNTIME_BLOCKS = (32, 256)  # Integer kernels round their inputs too: to 8 bits, in their format's blocks.


@dataclass
class Sensitivity:
    """Sums over tokens, for one matrix."""

    weight: Weight
    rows: Any = 0.0  # Of g², for each output.
    hessian: Any = None  # Of ‖g‖²·x·xᵀ, if it is a linear layer's.
    looked_up: Any = 0.0  # Of the squared gradient on each row, where it is an embedding's or an expert's.
    input_quantization: dict[int, Any] = field(default_factory=lambda: dict.fromkeys(_RUNTIME_BLOCKS, 0.0))
    tokens: int = 0
    first_reader: str | None = None  # The matrix that read the same input before this one, if any did.

    def add(self, inputs: Tensor, input_gradient: Tensor, output_gradient: Tensor) -> None:
        inputs, squares = inputs.flatten(0, -2), output_gradient.flatten(0, -2).square()
        weighted = inputs * squares.sum(1, keepdim=True).sqrt()
        products = summed_products(weighted, weighted)
        self.hessian = products if self.hessian is None else self.hessian.add_(products)
        self.rows = self.rows + nn.functional.pad(
            squares.sum(0), (0, len(self.weight.matrix) - squares.shape[1])
        )
        for block in self.input_quantization:
            if inputs.shape[1] % block == 0:
                sizes = inputs.abs().view(-1, block)
                errors = (sizes.amax(1, keepdim=True) / 127 / 12**0.5).minimum(sizes)
                self.input_quantization[block] += (errors * input_gradient.reshape(-1, block)).square().sum()

    @property
    def _lookup_energy(self) -> float:
        return float(torch.as_tensor(self.looked_up).sum()) / self.weight.inputs

    @property
    def lookup_damping(self) -> float:
        """The damping under which quantizing a tied embedding weighs its two uses as the loss does."""
        return 0.0 if self.hessian is None else self._lookup_energy / typical_energy(self.hessian)

    def costs(self, formats: Iterable[BlockFormat], damping: float) -> dict[BlockFormat, float]:
        """After error feedback, which leaves each input's error the cost 1/U², not its energy."""
        matrix = self.weight.matrix.reshape(-1, self.weight.inputs)
        costs = torch.full_like(matrix[0], self._lookup_energy)
        if self.hessian is not None:
            require_finite(self.hessian, self.weight)
            # Few tokens make inputs look more alike than they are, and error feedback better than it is.
            doubt = len(costs) / (len(costs) + self.tokens) / 2
            energy = self.hessian.diagonal()
            order = energy.argsort(descending=True, stable=True)
            hessian = self.hessian.lerp(energy.diag(), doubt)[order][:, order]
            factor = inverse_factor(hessian, damping + self.lookup_damping, self.weight.name)
            costs[order] = factor.diagonal().to(costs.device) ** -2
        shares = torch.as_tensor(self.looked_up if self.hessian is None else self.rows).cpu().double()
        shares = shares.expand(len(matrix)) + 1e-30
        marks = (torch.arange(_ROWS) + 0.5) / _ROWS * shares.sum()
        sample = matrix[torch.searchsorted(shares.cumsum(0), marks).to(matrix.device)]
        importance = costs / costs.mean().clamp_min(1e-30) + 1e-6

        def cost(number_format: BlockFormat) -> float:
            rounded = number_format.encode(sample, number_format.search_scales(sample, importance)).values()
            total = (rounded - sample).square().mean(0) @ costs + self.input_quantization[number_format.block]
            return float(total) / 2 / max(1, self.tokens)

        return {number_format: cost(number_format) for number_format in formats}


def _own_view(_: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
    """So that layers which read one tensor each get their own gradient on it, even if it is a constant."""
    x = arguments[0]
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def estimate_sensitivities(
    model: LanguageModel, weights: Sequence[Weight], batches: Sequence[Batch]
) -> dict[str, Sensitivity]:
    found: dict[Tensor, Sensitivity] = {weight.parameter: Sensitivity(weight) for weight in weights}
    generator, head = torch.Generator().manual_seed(0), head_parameter(model)
    linears = {
        layer: layer.get_parameter("weight") for layer in model.modules() if dense_parts(layer) is not None
    }
    layers = {
        layer: found[parameter]
        for layer, parameter in linears.items()
        if parameter in found and not found[parameter].weight.is_embedding
    }
    read_by_layers = {sensitivity.weight.name for sensitivity in layers.values()}
    others = [weight.parameter for weight in weights if weight.name not in read_by_layers]
    seen: list[tuple[Sensitivity, Tensor, Tensor]] = []

    def record(sensitivity: Sensitivity, _: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        if output.requires_grad:
            if seen and seen[-1][1].data_ptr() == arguments[0].data_ptr() and seen[-1][0] is not sensitivity:
                sensitivity.first_reader = seen[-1][0].first_reader or seen[-1][0].weight.name
            seen.append((sensitivity, arguments[0], output))

    with ExitStack() as hooks, evaluation_mode(model), torch.enable_grad():
        for layer, sensitivity in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(_own_view))
            hooks.enter_context(layer.register_forward_hook(functools.partial(record, sensitivity)))
        for row in (row for batch in batches for row in batch.rows() if row.scored_tokens):
            seen.clear()
            output = model.read(row)
            hidden = output.hidden[row.targets != IGNORED]
            if (
                plain := model.linear_head()
            ) is not None:  # Detached, to keep a tied embedding's two uses apart.
                hidden = hidden.view_as(hidden)
                logits = linear(hidden, plain.weight.detach(), plain.bias)
                if head is not None and head in found:
                    seen.append((found[head], hidden, logits))
            log_probs = (
                model.predictions(output, row)
                if plain is None
                else normalized(capped(logits, model.logit_cap))
            )
            loss = log_probs.gather(1, drawn_from(log_probs, generator)).sum()
            watched = [tensor for _, *tensors in seen for tensor in tensors]
            gradients = iter(torch.autograd.grad(loss, [*watched, *others], materialize_grads=True))
            for sensitivity, inputs, _ in seen:
                sensitivity.add(inputs.detach(), next(gradients), next(gradients))
            for parameter, gradient in zip(others, gradients, strict=True):
                sensitivity = found[parameter]
                sensitivity.looked_up += sensitivity.weight.as_stack(gradient).square().sum(2).flatten()
            for sensitivity in found.values():
                sensitivity.tokens += len(hidden)
    return {sensitivity.weight.name: sensitivity for sensitivity in found.values()}
