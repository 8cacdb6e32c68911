"""What quantizing each matrix to each format would cost, in nats a token of divergence from the model as it is.

To second order an error E in a layer costs ½·Σ_t (g_t·E·x_t)², where g_t is the gradient on the layer's output
for a token drawn from the model's own prediction. The sum is taken as a product of a factor for the outputs
and one for the inputs (Martens and Grosse, 2015), so one backward pass measures every matrix.

In a causal model one token, an attention sink, can cost a layer a hundred times as much as all others together.
Error feedback can cancel most of that, so such outliers are handed to GPTQ and not paid for in bits.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parelm.compression.calibration.blockwise import Call, is_chain, run_block
from parelm.compression.calibration.error_feedback import diagonal_blocks, typical_energy, upper_factor
from parelm.compression.calibration.hessians import require_finite
from parelm.compression.calibration.regression import Gram
from parelm.compression.pruning.importance import drawn_from
from parelm.core.allocator import SMALL_PROCESS, release_memory
from parelm.core.background import on_threads
from parelm.core.devices import batch_items, repeatable_attention
from parelm.core.lazy_tensor import loaded
from parelm.core.progress import ProgressBar
from parelm.data.batch import IGNORED, Batch
from parelm.formats.blocks import BlockFormat, Weighting
from parelm.layers.linear import linear
from parelm.layers.widening import looked_up
from parelm.models.base import LOGIT_BYTES, LanguageModel, capped, evaluation_mode, normalized
from parelm.models.blocks import blocks_of, hidden_of, wrapped_forward
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.placement import keep_weights
from parelm.models.surgery.backbone import Backbone
from parelm.models.weights import Weight, count_parameters, dense_parts, head_parameter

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
# Of the tokens, as a sample size. They share passages, and a few have most of the weight.
_EFFECTIVE_SHARE = 0.5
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
    largest_input_sum: Any = 0.0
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
            self.largest_input_sum = (
                inputs.reshape(-1, 32).sum(1).abs().max().clamp_min(self.largest_input_sum)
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
        if not self.outliers or self.hessian is None:
            return None
        rows = torch.cat(self.outliers).cpu() / typical_energy(self.hessian) ** 0.5
        if not len(rows):
            return None
        _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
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
        """After error feedback, which leaves each input's error the cost V², not its energy.

        The sample is small enough for the CPU's kernel to be the faster.
        """
        matrix = (
            self.weight.matrix.view(-1, self.weight.inputs) if self.weight.is_experts else self.weight.matrix
        )
        costs = torch.full((self.weight.inputs,), self._lookup_energy)
        if self.hessian is not None:
            require_finite(self.hessian, self.weight)
            for start, block in diagonal_blocks(self.hessian):
                energy, hessian = block.diagonal(), block * (1 - self._doubt)
                hessian.diagonal().copy_(energy)
                order = energy.argsort(descending=True, stable=True)
                factor = upper_factor(hessian, damping + self.lookup_damping, self.weight.name, order)
                costs[start + order.cpu()] = factor.diagonal().cpu() ** 2
        shares = torch.as_tensor(self.looked_up if self.hessian is None else self.rows).expand(len(matrix))
        sample, counted = matrix[_drawn(shares, _ROWS).to(matrix.device)].cpu(), costs
        if len(costs) % _RUN == 0 and len(costs) > _RUNS * _RUN:
            totals = costs.view(-1, _RUN).sum(1).clamp_min(1e-30)
            runs = _drawn(totals, _RUNS)
            sample, costs = sample.view(_ROWS, -1, _RUN)[:, runs].flatten(1), costs.view(-1, _RUN)[runs]
            counted, costs = (costs / totals[runs, None] * (totals.sum() / _RUNS)).flatten(), costs.flatten()
        importance = costs / costs.mean().clamp_min(1e-30) + 1e-6
        overflows = float(self.largest_input_sum) > _LARGEST_INPUT_SUM
        of_inputs = {block: torch.as_tensor(total).cpu() for block, total in self.input_quantization.items()}

        def cost(number_format: BlockFormat) -> float:
            if number_format.has_offset and number_format.block == 32 and overflows:
                return math.inf
            weighting = Weighting.without_feedback(importance, number_format.group)
            rounded = number_format.search(sample, weighting).values()
            total = (rounded - sample).square().mean(0) @ counted + of_inputs[number_format.block]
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


def _block_width(tokens: int) -> int:
    return _NARROW_BLOCK if tokens < _WIDE_BLOCK else _WIDE_BLOCK


@dataclass
class _Seen:
    """What has run since the last backward pass."""

    layers: list[tuple[Sensitivity, Tensor, Tensor]] = field(default_factory=list)  # With inputs and outputs.
    rows: list[tuple[Sensitivity, Tensor, Tensor]] = field(default_factory=list)  # With their ids and values.


class _Watcher:
    """Records what the linear layers read and give, and turns gradients on those into sensitivities."""

    def __init__(self, model: LanguageModel, weights: Sequence[Weight], tokens: int) -> None:
        self.found: dict[Tensor, Sensitivity] = {
            weight.parameter: Sensitivity(
                weight, [] if model.task == "causal" else None, gram=Gram(_block_width(tokens))
            )
            for weight in weights
        }
        self.seen = _Seen()
        self._layers = {
            layer: parameter
            for layer in model.modules()
            if dense_parts(layer) is not None and (parameter := layer.get_parameter("weight")) in self.found
            if not self.found[parameter].weight.is_embedding
        }
        self._tables = [table for table in _tables_by_row(model) if table.weight in self.found]

    def watching(self) -> ExitStack:
        hooks = ExitStack()
        for layer in self._layers:
            hooks.enter_context(layer.register_forward_pre_hook(_own_view))
            hooks.enter_context(layer.register_forward_hook(self._record))
        for table in self._tables:
            hooks.enter_context(table.register_forward_hook(self._look_up, prepend=True))
        return hooks

    def _look_up(self, table: nn.Module, arguments: tuple[Any, ...], _: Tensor) -> Tensor:
        """Only the rows that are used get a gradient. That of the whole table could take gigabytes."""
        assert isinstance(table, nn.Embedding)
        ids, places = arguments[0].flatten().unique(return_inverse=True)
        rows = table.weight.detach()[ids].float().requires_grad_()
        self.seen.rows.append((self.found[table.weight], ids, rows))
        if table.padding_idx is not None:  # As in the layer itself, that row gets none.
            rows = torch.where(ids[:, None] == table.padding_idx, rows.detach(), rows)
        return looked_up(table, arguments[0], nn.functional.embedding(places, rows))

    def _record(self, layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        if not (output.requires_grad and torch.is_grad_enabled()):
            return
        sensitivity = self.found[self._layers[layer]]
        if self.seen.layers and self.seen.layers[-1][1].data_ptr() == arguments[0].data_ptr():
            last = self.seen.layers[-1][0]
            if last is not sensitivity:
                sensitivity.first_reader = last.first_reader or last.weight.name
        self.seen.layers.append((sensitivity, arguments[0], output))

    def take(self) -> _Seen:
        seen, self.seen = self.seen, _Seen()
        return seen

    def backward(
        self, seen: _Seen, outputs: Mapping[Tensor, Tensor], sources: Sequence[Tensor] = ()
    ) -> dict[Tensor, Tensor]:
        """From the gradients on some outputs, through what was `seen`, to those on the `sources` that have any."""
        read_by_layers = set(self._layers.values())
        others = [parameter for parameter in self.found if parameter not in read_by_layers]
        watched = [tensor for _, *tensors in seen.layers for tensor in tensors]
        wanted = [*watched, *(rows for *_, rows in seen.rows), *others, *sources]
        if not (wanted and outputs):
            return {}
        gradients = iter(
            torch.autograd.grad(list(outputs), wanted, list(outputs.values()), allow_unused=True)
        )
        for sensitivity, inputs, _ in seen.layers:
            on_inputs, on_outputs = next(gradients), next(gradients)
            if on_outputs is not None:
                sensitivity.add(inputs.detach(), on_inputs, on_outputs)
        for sensitivity, ids, _ in seen.rows:
            if (on_rows := next(gradients)) is not None:
                squares = torch.linalg.vector_norm(on_rows, dim=1).square()
                sensitivity.looked_up += squares.new_zeros(len(sensitivity.weight.parameter)).index_copy_(
                    0, ids, squares
                )
        for parameter in others:
            if (on_parameter := next(gradients)) is not None:
                sensitivity = self.found[parameter]
                norms = torch.linalg.vector_norm(sensitivity.weight.as_stack(on_parameter), dim=2)
                sensitivity.looked_up += norms.square().flatten()
        return {source: found for source, found in zip(sources, gradients, strict=True) if found is not None}

    def finished(self, parameters: Iterable[Tensor], tokens: int) -> Iterator[Sensitivity]:
        for parameter in list(parameters):
            if (sensitivity := self.found.pop(parameter, None)) is not None:
                sensitivity.tokens = tokens
                yield sensitivity


def _tensors_in(value: Any) -> list[Tensor]:
    """Those that could have a gradient."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors_in(part)]


class _Pass:
    """Some rows' way through blocks that keep no graph, and are run again one by one for the backward pass.

    A block may be given more than the hidden states: an embedding of its own, or a mapping in which an earlier block
    left its keys and values. The gradients on those wait until the turn of whatever made them.
    """

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher
        self._before = _Seen()  # What ran before the blocks.
        self._entering: list[Tensor] = []
        self._calls: list[Call] = []
        self._leaving: list[Tensor] = []
        self._gradient: Tensor | None = None  # On the hidden states.
        self._waiting: dict[Tensor, Tensor] = {}

    def wrap(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
            self._before = self._before if self._entering else self._watcher.take()
            # The first keeps its graph, back to the embeddings. An estimate needs no more than 16 bits of the rest.
            self._entering.append(hidden.detach().bfloat16() if self._entering else hidden)
            self._calls.append(call := (arguments, keywords))
            given = set(_tensors_in(call))
            with torch.no_grad():
                output = forward(hidden, *arguments, **keywords)
            for shared in set(_tensors_in(call)) - given:
                shared.requires_grad_()
            self._leaving = [hidden_of(output).requires_grad_()]
            return output

        return run

    def back_through_head(self, loss: Tensor) -> None:
        found = self._watcher.backward(self._watcher.take(), {loss: torch.ones_like(loss)}, self._leaving)
        self._gradient, self._leaving = next(iter(found.values()), None), []

    def back_through(self, block: nn.Module) -> None:
        assert self._gradient is not None
        entering = self._entering.pop() if len(self._entering) > 1 else self._entering[0]
        hidden, call = entering.detach().float().requires_grad_(), self._calls.pop()
        given = _tensors_in(call)
        with torch.enable_grad():
            outputs = {run_block(block, hidden, call): self._gradient}
        sources = {hidden: None}
        for old, new in zip(given, _tensors_in(call), strict=True):
            if new is not old and old in self._waiting:  # The block has made it again, now with a graph.
                outputs[new] = self._waiting.pop(old)
            elif new is old and old.requires_grad:
                sources[old] = None
        found = self._watcher.backward(self._watcher.take(), outputs, list(sources))
        self._gradient = found.pop(hidden)
        for source, gradient in found.items():
            self._waiting[source] = self._waiting.get(source, 0) + gradient

    def back_through_embeddings(self) -> None:
        if self._gradient is not None and (first := self._entering.pop()).requires_grad:
            self._waiting[first] = self._waiting.get(first, 0) + self._gradient
        self._watcher.backward(self._before, self._waiting)


def _is_hub_decoder(model: LanguageModel) -> bool:
    return isinstance(model, HuggingFaceModel) and model.task == "causal"


def _tables_by_row(model: LanguageModel) -> list[nn.Embedding]:
    """Those that are known to be looked up once in a pass, and used in no other way."""
    if not _is_hub_decoder(model):
        return []
    positions = set(model.position_tables())
    return [one for one in model.modules() if isinstance(one, nn.Embedding) and one.weight not in positions]


def _blocks_in_turn(model: LanguageModel, batch: Batch) -> list[nn.Module]:
    """Those that can be run again one by one. With none, the whole model keeps its graph and its Hessians."""
    if (backbone := Backbone.if_known(model)) is not None:
        return backbone.blocks
    return blocks_of(model) if _is_hub_decoder(model) and is_chain(model, batch) else []


def _pass_tokens(model: LanguageModel, device: torch.device) -> int:
    token_bytes = LOGIT_BYTES * model.vocab_size
    return min(batch_items(device, _TOKENS_AT_ONCE), batch_items(device, _TOKENS_AT_ONCE, token_bytes))


def estimating_bytes(
    model: LanguageModel, weights: Sequence[Weight], tokens: int, device: torch.device
) -> int:
    """The blocks' saved inputs, and the most of: a pass's logits, a block with its Hessians, a table's gradient."""
    blocks, by_row = blocks_of(model), {table.weight for table in _tables_by_row(model)}
    logits = 0 if model.linear_head() is None else min(tokens, _pass_tokens(model, device)) * model.vocab_size
    hessians: dict[Tensor, int] = {
        weight.parameter: weight.inputs * min(weight.inputs, _block_width(tokens)) for weight in weights
    }
    in_blocks = [
        count_parameters(block) + sum(hessians.get(parameter, 0) for parameter in block.parameters())
        for block in blocks
    ]
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    gradients = sum(table.numel() for table in tables - by_row if table in hessians)
    saved_inputs = 2 * tokens * model.width * len(blocks)
    return saved_inputs + max(LOGIT_BYTES * logits, 4 * max([gradients, *in_blocks]))


def estimate_sensitivities(
    model: LanguageModel, weights: Sequence[Weight], batches: Sequence[Batch]
) -> Iterator[Sensitivity]:
    """A block at a time where it can, from the last, so that only one block's Hessians are held."""
    read_tokens = sum(batch.tokens for batch in batches)
    keep_weights(model, estimating_bytes(model, weights, read_tokens, model.device))
    watcher, generator = _Watcher(model, weights, read_tokens), torch.Generator().manual_seed(0)
    with evaluation_mode(model), torch.no_grad():
        blocks = _blocks_in_turn(model, batches[0])
    passes, tokens = [], 0
    with evaluation_mode(model), repeatable_attention(model.device), watcher.watching():
        with ProgressBar("sensitivity", "pass", 0, len(rows := _in_passes(batches, model))) as progress:
            for row in rows:
                release_memory()
                passes.append(one := _Pass(watcher))
                with torch.enable_grad(), wrapped_forward(blocks, one.wrap):
                    log_probs = _predictions(model, row, watcher)
                    loss = log_probs.gather(1, drawn_from(log_probs, generator)).sum()
                one.back_through_head(loss)
                tokens += len(log_probs)
                del log_probs, loss
                progress.advance_to(len(passes))
        with ProgressBar("sensitivity", "block", 0, len(blocks)) as progress:
            for done, block in enumerate(reversed(blocks), start=1):
                release_memory(above=SMALL_PROCESS)
                with loaded(block.parameters()):
                    for one in passes:
                        one.back_through(block)
                    yield from watcher.finished(block.parameters(), tokens)
                progress.advance_to(done)
        while passes:
            passes.pop(0).back_through_embeddings()
    yield from watcher.finished(watcher.found, tokens)


def _in_passes(batches: Sequence[Batch], model: LanguageModel) -> list[Batch]:
    """Rows go together as far as their logits stay small. On a CPU only a causal model's gain by that."""
    together = model.task == "causal" or model.device.type != "cpu"
    tokens = _pass_tokens(model, model.device) if together else 0
    return [part for batch in batches for part in batch.parts(tokens) if part.scored_tokens]


def _predictions(model: LanguageModel, row: Batch, watcher: _Watcher) -> Tensor:
    output = model.read(row)
    if (plain := model.linear_head()) is None:
        return model.predictions(output, row)
    hidden = output.hidden[row.targets != IGNORED]
    # Detached, to keep a tied embedding's two uses apart.
    logits = linear(hidden, plain.weight.detach(), plain.bias)
    if (head := head_parameter(model)) in watcher.found:
        watcher.seen.layers.append((watcher.found[head], hidden, logits))
    return normalized(capped(logits, model.logit_cap))
