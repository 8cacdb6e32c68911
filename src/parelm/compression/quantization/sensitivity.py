"""What quantizing each matrix to each format would cost, in nats a token of divergence from the model as it is.

To second order an error E in a layer costs ½·Σ_t (g_t·E·x_t)², where g_t is the gradient on the layer's output
for a token drawn from the model's own prediction. The sum is taken as a product of a factor for the outputs
and one for the inputs (Martens and Grosse, 2015), so one backward pass measures every matrix.

In a causal model one token, an attention sink, can cost a layer a hundred times as much as all others together.
Error feedback can cancel most of that, so such outliers are handed to GPTQ and not paid for in bits.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.calibration.blockwise import Call, run_block
from parelm.compression.calibration.error_feedback import diagonal_blocks, typical_energy, upper_factor
from parelm.compression.calibration.hessians import require_finite
from parelm.compression.calibration.regression import Gram
from parelm.compression.pruning.importance import drawn_from
from parelm.core.allocator import SMALL_PROCESS, release_memory
from parelm.core.background import on_threads
from parelm.core.lazy_tensor import loaded
from parelm.core.progress import ProgressBar
from parelm.data.batch import IGNORED, Batch
from parelm.formats.blocks import BlockFormat, Weighting
from parelm.layers.linear import linear
from parelm.models.base import LanguageModel, capped, evaluation_mode, normalized
from parelm.models.blocks import hidden_of, wrapped_forward
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight, dense_parts, head_parameter

# Each matrix is tried on so many rows, and runs of inputs, drawn by their share of the cost.
_ROWS, _RUNS, _RUN = 64, 4, 256
_TOKENS_AT_ONCE = 512
# The width of the Hessian's diagonal blocks, for few tokens and for more. Leaving out the feedback between such blocks
# saves most of the time.
_NARROW_BLOCK, _WIDE_BLOCK = 1024, 2048
# For q4_1 and q5_1, llama.cpp holds the sum of each 32 inputs in float16. Other text may give larger ones.
_LARGEST_INPUT_SUM = torch.finfo(torch.float16).max / 8
_RUNTIME_BLOCKS = (32, 256)  # Integer kernels round their inputs too: to 8 bits, in their format's blocks.
_OUTLIER_FACTOR, _OUTLIER_QUANTILE = 8.0, 0.9  # A token is one if it costs so many times that quantile.
_OUTLIER_DIRECTIONS = 8
_EFFECTIVE_SHARE = (
    0.5  # Of the tokens, as a sample size. They share passages, and a few have most of the weight.
)
_UNCANCELED_SHARE = 0.05  # Of an outlier's excess. Another text's sinks are not quite the same.


@dataclass
class Sensitivity:
    """Sums over tokens, for one matrix."""

    weight: Weight
    outliers: list[Tensor] | None = None  # Rows of ‖g‖·x that `hessian` leaves out, if it may leave out any.
    rows: Any = 0.0  # Of g², for each output.
    gram: Gram = field(default_factory=Gram)  # Of ‖g‖²·x·xᵀ, if it is a linear layer's.
    looked_up: Any = 0.0  # Of the squared gradient on each row, where it is an embedding's or an expert's.
    input_quantization: dict[int, Any] = field(default_factory=lambda: dict.fromkeys(_RUNTIME_BLOCKS, 0.0))
    largest_input_sum: float = 0.0
    tokens: int = 0
    first_reader: str | None = None  # The matrix that read the same input before this one, if any did.

    def add(self, inputs: Tensor, input_gradient: Tensor, output_gradient: Tensor) -> None:
        inputs, squares = inputs.flatten(0, -2), output_gradient.flatten(0, -2).square()
        if self.outliers is not None:
            effects = squares.sum(1)
            excess = _excess_share(effects * inputs.square().sum(1))
            self.outliers.append(inputs[excess > 0] * (effects * excess)[excess > 0, None].sqrt())
            squares = squares * (1 - (1 - _UNCANCELED_SHARE) * excess)[:, None]
        weighted = inputs * squares.sum(1, keepdim=True).sqrt()
        self.gram.add(weighted)
        self.rows = self.rows + nn.functional.pad(
            squares.sum(0), (0, len(self.weight.matrix) - squares.shape[1])
        )
        if inputs.shape[1] % 32 == 0:
            self.largest_input_sum = max(
                self.largest_input_sum, float(inputs.reshape(-1, 32).sum(1).abs().max())
            )
        for block in self.input_quantization:
            if inputs.shape[1] % block == 0:
                sizes = inputs.abs().view(-1, block)
                errors = (sizes.amax(1, keepdim=True) / 127 / 12**0.5).minimum(sizes)
                self.input_quantization[block] += (errors * input_gradient.reshape(-1, block)).square().sum()

    @functools.cached_property
    def hessian(self) -> Tensor | None:
        return self.gram.total() if self.gram.tokens else None

    def outlier_directions(self) -> Tensor | None:
        """R, on the CPU. Adding Rᵀ·R times its typical energy to a Hessian gives the outliers their weight."""
        if not self.outliers or self.hessian is None or not len(rows := torch.cat(self.outliers).cpu()):
            return None
        _, sizes, directions = torch.linalg.svd(
            rows / typical_energy(self.hessian) ** 0.5, full_matrices=False
        )
        return (sizes[:, None] * directions)[:_OUTLIER_DIRECTIONS].contiguous()

    @property
    def _lookup_energy(self) -> float:
        return float(torch.as_tensor(self.looked_up).sum()) / self.weight.inputs

    @property
    def lookup_damping(self) -> float:
        """The damping under which quantizing a tied embedding weighs its two uses as the loss does."""
        return 0.0 if self.hessian is None else self._lookup_energy / typical_energy(self.hessian)

    @property
    def _doubt(self) -> float:
        """The share of the inputs' correlations that other text will not have, so that error feedback cannot use it."""
        inputs = self.weight.inputs
        if self.weight.is_embedding:  # A head's inputs lie in few directions, whatever the text.
            return inputs / (inputs + self.tokens) / 2
        return inputs / (inputs + _EFFECTIVE_SHARE * self.tokens)

    def costs(self, formats: Iterable[BlockFormat], damping: float) -> dict[BlockFormat, float]:
        """After error feedback, which leaves each input's error the cost V², not its energy."""
        matrix = (
            self.weight.matrix.view(-1, self.weight.inputs) if self.weight.is_experts else self.weight.matrix
        )
        costs = torch.full((self.weight.inputs,), self._lookup_energy, device=matrix.device)
        if self.hessian is not None:
            require_finite(self.hessian, self.weight)
            for start, block in diagonal_blocks(self.hessian):
                energy, hessian = block.diagonal(), block * (1 - self._doubt)
                hessian.diagonal().copy_(energy)
                order = energy.argsort(descending=True, stable=True)
                factor = upper_factor(hessian, damping + self.lookup_damping, self.weight.name, order)
                costs[start + order] = factor.diagonal().to(costs.device) ** 2
        shares = torch.as_tensor(self.looked_up if self.hessian is None else self.rows).expand(len(matrix))
        sample, counted = matrix[_drawn(shares, _ROWS).to(matrix.device)], costs
        if len(costs) % _RUN == 0 and len(costs) > _RUNS * _RUN:
            totals = costs.view(-1, _RUN).sum(1).clamp_min(1e-30)
            runs = _drawn(totals, _RUNS).to(matrix.device)
            sample, costs = sample.view(_ROWS, -1, _RUN)[:, runs].flatten(1), costs.view(-1, _RUN)[runs]
            counted, costs = (costs / totals[runs, None] * (totals.sum() / _RUNS)).flatten(), costs.flatten()
        importance = costs / costs.mean().clamp_min(1e-30) + 1e-6

        def cost(number_format: BlockFormat) -> float:
            if (
                number_format.has_offset
                and number_format.block == 32
                and self.largest_input_sum > _LARGEST_INPUT_SUM
            ):
                return math.inf
            weighting = Weighting.without_feedback(importance, number_format.group)
            rounded = number_format.search(sample, weighting).values().to(sample.device)
            total = (rounded - sample).square().mean(0) @ counted + self.input_quantization[
                number_format.block
            ]
            return float(total) / 2 / max(1, self.tokens)

        formats = list(formats)
        return dict(zip(formats, on_threads(cost, formats), strict=True))


def _excess_share(costs: Tensor) -> Tensor:
    """Of each token's cost, the share that lies above the limit for an outlier."""
    counted = costs[costs > 0].sort().values  # No gradient reaches a token after the last that is scored.
    if not len(counted):
        return torch.zeros_like(costs)
    limit = _OUTLIER_FACTOR * counted[int(_OUTLIER_QUANTILE * len(counted))]
    return 1 - limit / costs.maximum(limit)


def _drawn(shares: Tensor, count: int) -> Tensor:
    """Indices in proportion to `shares`, at even steps, so that nothing is random."""
    running = (shares.cpu().double() + 1e-30).cumsum(0)
    return torch.searchsorted(running, (torch.arange(count) + 0.5) / count * running[-1])


def _own_view(_: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
    """So that layers which read one tensor each get their own gradient on it, even if it is a constant."""
    x = arguments[0]
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


class _Watcher:
    """Records what the linear layers read and give, and turns gradients on those into sensitivities."""

    def __init__(self, model: LanguageModel, weights: Sequence[Weight], tokens: int) -> None:
        block = _NARROW_BLOCK if tokens < _WIDE_BLOCK else _WIDE_BLOCK
        self.found: dict[Tensor, Sensitivity] = {
            weight.parameter: Sensitivity(weight, [] if model.task == "causal" else None, gram=Gram(block))
            for weight in weights
        }
        self.seen: list[tuple[Sensitivity, Tensor, Tensor]] = []
        self._layers = {
            layer: parameter
            for layer in model.modules()
            if dense_parts(layer) is not None and (parameter := layer.get_parameter("weight")) in self.found
            if not self.found[parameter].weight.is_embedding
        }

    def watching(self) -> ExitStack:
        hooks = ExitStack()
        for layer in self._layers:
            hooks.enter_context(layer.register_forward_pre_hook(_own_view))
            hooks.enter_context(layer.register_forward_hook(self._record))
        return hooks

    def _record(self, layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        if not (output.requires_grad and torch.is_grad_enabled()):
            return
        sensitivity = self.found[self._layers[layer]]
        if self.seen and self.seen[-1][1].data_ptr() == arguments[0].data_ptr():
            last = self.seen[-1][0]
            if last is not sensitivity:
                sensitivity.first_reader = last.first_reader or last.weight.name
        self.seen.append((sensitivity, arguments[0], output))

    def backward(self, output: Tensor, gradient: Tensor | None, source: Tensor | None = None) -> Any:
        """Through what has run since the last call. Returns the gradient on `source`."""
        read_by_layers = set(self._layers.values())
        others = [parameter for parameter in self.found if parameter not in read_by_layers]
        watched = [tensor for _, *tensors in self.seen for tensor in tensors]
        wanted = [*watched, *others, *([] if source is None else [source])]
        gradients = iter(torch.autograd.grad(output, wanted, gradient, allow_unused=True) if wanted else ())
        for sensitivity, inputs, _ in self.seen:
            on_inputs, on_outputs = next(gradients), next(gradients)
            if on_outputs is not None:
                sensitivity.add(inputs.detach(), on_inputs, on_outputs)
        for parameter in others:
            if (on_parameter := next(gradients)) is not None:
                sensitivity = self.found[parameter]
                norms = torch.linalg.vector_norm(sensitivity.weight.as_stack(on_parameter), dim=2)
                sensitivity.looked_up += norms.square().flatten()
        self.seen.clear()
        return next(gradients, None)

    def finished(self, parameters: Iterable[Tensor], tokens: int) -> Iterator[Sensitivity]:
        for parameter in list(parameters):
            if (sensitivity := self.found.pop(parameter, None)) is not None:
                sensitivity.tokens = tokens
                yield sensitivity


class _Pass:
    """Some rows' way through blocks that keep no graph, and are run again one by one for the backward pass."""

    def __init__(self) -> None:
        self.entering: list[Tensor] = []
        self.calls: list[Call] = []
        self.leaving: Tensor | None = None
        self.gradient: Tensor | None = None

    def wrap(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
            # The first keeps its graph, back to the embeddings. An estimate needs no more than 16 bits of the rest.
            self.entering.append(hidden.detach().bfloat16() if self.entering else hidden)
            self.calls.append((arguments, keywords))
            with torch.no_grad():
                output = forward(hidden, *arguments, **keywords)
            self.leaving = hidden_of(output).requires_grad_()
            return output

        return run


def estimate_sensitivities(
    model: LanguageModel, weights: Sequence[Weight], batches: Sequence[Batch]
) -> Iterator[Sensitivity]:
    """Of a known family a block at a time, from the last, so that only one block's Hessians are held."""
    watcher = _Watcher(model, weights, sum(batch.tokens for batch in batches))
    generator = torch.Generator().manual_seed(0)
    backbone = Backbone.if_known(model)
    blocks = [] if backbone is None else backbone.blocks
    passes, tokens = [], 0
    with evaluation_mode(model), watcher.watching():
        with ProgressBar("sensitivity", "pass", 0, len(rows := _in_passes(batches, model.task))) as progress:
            for row in rows:
                release_memory()
                passes.append(one := _Pass())
                with torch.enable_grad(), wrapped_forward(blocks, one.wrap):
                    log_probs = _predictions(model, row, watcher)
                    loss = log_probs.gather(1, drawn_from(log_probs, generator)).sum()
                one.gradient, one.leaving = watcher.backward(loss, None, one.leaving), None
                tokens += len(log_probs)
                del log_probs, loss
                progress.advance_to(len(passes))
        with ProgressBar("sensitivity", "block", 0, len(blocks)) as progress:
            for done, block in enumerate(reversed(blocks), start=1):
                release_memory(above=SMALL_PROCESS)
                with loaded(block.parameters()):
                    for one in passes:
                        entering = one.entering[-1] if done == len(blocks) else one.entering.pop()
                        hidden = entering.detach().float().requires_grad_()
                        with torch.enable_grad():
                            output = run_block(block, hidden, one.calls.pop())
                        one.gradient = watcher.backward(output, one.gradient, hidden)
                    yield from watcher.finished(block.parameters(), tokens)
                progress.advance_to(done)
        for one in passes:
            if one.entering and one.entering[0].requires_grad:
                watcher.backward(one.entering.pop(), one.gradient)
    yield from watcher.finished(watcher.found, tokens)


def _in_passes(batches: Sequence[Batch], task: str) -> list[Batch]:
    """Short rows of a causal model go together, as far as their logits stay small. Any other goes alone."""
    parts = []
    for batch in batches:
        rows, length = batch.inputs.shape
        count = math.ceil(rows / max(1, _TOKENS_AT_ONCE // length)) if task == "causal" else rows
        parts += [batch.part(index, count) for index in range(count)]
    return [part for part in parts if part.scored_tokens]


def _predictions(model: LanguageModel, row: Batch, watcher: _Watcher) -> Tensor:
    output = model.read(row)
    if (plain := model.linear_head()) is None:
        return model.predictions(output, row)
    hidden = output.hidden[row.targets != IGNORED]
    # Detached, to keep a tied embedding's two uses apart.
    logits = linear(hidden, plain.weight.detach(), plain.bias)
    if (head := head_parameter(model)) in watcher.found:
        watcher.seen.append((watcher.found[head], hidden, logits))
    return normalized(capped(logits, model.logit_cap))
