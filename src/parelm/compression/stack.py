"""Runs a list of methods as one, and keeps whatever compression the model came with."""

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from parelm.compression.base import Method, MethodConfig, MethodSetting, Phase
from parelm.compression.pruning.inherited import inherited_masks, is_pruned_elsewhere
from parelm.compression.pruning.masks import ApplyMasks
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.tuning.lora import Lora, LoraConfig
from parelm.core.clock import Clock, Span
from parelm.core.errors import UserError, warn_once
from parelm.models.record import record_of
from parelm.optim.groups import ParameterGroup

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)
_UNDONE = {Phase.RESTRUCTURE: "restructured", Phase.MASK: "pruned", Phase.QUANTIZE: "quantized"}


def phase_reached(model: nn.Module) -> Phase:
    record = record_of(model)
    return Phase.QUANTIZE if record.quantized else Phase.MASK if record.masks else Phase.UPDATE


def trains_only_adapters(configs: Sequence[MethodConfig]) -> bool:
    """Whether these methods leave the model's own weights as they are."""
    has_adapters = any(config.adds_adapters for config in configs)
    return has_adapters and not any(config.changes_weights for config in configs)


def sharing_weights(model: M) -> M:
    """A copy for the preflight, at no cost in memory. That changes layers and the record, but no values."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def check_order(configs: Sequence[MethodConfig], reached: Phase) -> Phase:
    """Refuse an order in which one method would undo another. Returns the phase reached after them."""
    adapters = [config for config in configs if config.adds_adapters]
    rivals = [*adapters[1:], *(config for config in configs if config.reshapes_at_end)]
    if adapters and rivals:
        raise UserError(
            f"lora cannot share a stage with {rivals[0].kind}, which needs the same layers. Give each its own."
        )
    for earlier, later in itertools.pairwise(configs):
        if later.phase < earlier.phase:
            raise UserError(f"{later.kind} would undo the work of {earlier.kind}. List {later.kind} first.")
        if earlier.reshapes_at_end:
            raise UserError(
                f"{earlier.kind} changes shapes when it ends, so {later.kind} must go in a later stage."
            )
    for config in configs:
        # An update in a later stage is safe: the masks and fake quantization are applied after it.
        if Phase.UPDATE < config.phase < reached:
            raise UserError(
                f"{config.kind} cannot be applied to a model that is already {_UNDONE[reached]}. "
                "Order the steps as: restructure, prune, quantize."
            )
    return max([reached, *(config.phase for config in configs)])


def check_timing(configs: Sequence[MethodConfig], clock: Clock) -> None:
    """A schedule that outlasts its stage would do the rest of its work at once, with no recovery."""
    if not clock.total or clock.time_limit is not None:
        return
    for config in configs:
        start, end = config.timing(clock) or (0, 0)
        if start > end:
            raise UserError(
                f"{config.kind} would start at step {start} and end at step {end}. Set a later end."
            )
        if start >= clock.total or end > clock.total:
            raise UserError(
                f"{config.kind} runs from step {start} to {end}, but there are only {clock.total} steps. "
                "Train for longer, or give its start and end as shares of the stage, such as 70%."
            )


def _zeros_to_keep(model: nn.Module, configs: Sequence[MethodConfig]) -> dict[str, Tensor]:
    """Those that another tool's pruning left, unless the user has asked for a format that cannot hold them."""
    masks = inherited_masks(model)
    if not masks:
        return {}
    zeros = 1 - sum(int(mask.sum()) for mask in masks.values()) / sum(mask.numel() for mask in masks.values())
    found = f"{len(masks)} matrices are {zeros:.0%} zeros, as pruning leaves them"
    for config in configs:
        config.formats(model)  # Any fault that the masks do not cause is raised here.
        record_of(model).masks.update(masks)
        try:
            config.formats(model)
        except UserError:
            warn_once(
                f"{found}. The format of {config.kind} has no exact 0, so they are lost. q4_0 would keep them"
            )
            return {}
        finally:
            for name in masks:
                del record_of(model).masks[name]
    warn_once(f"{found}, and those stay zero. To let them change, set keep_zeros=false")
    return masks


def preflight_methods(configs: Sequence[MethodConfig], scratch: nn.Module, keep_zeros: bool = True) -> None:
    quantized: set[str] = set()
    first_to_compress = next((config for config in configs if config.phase >= Phase.MASK), None)
    for config in configs:
        if keep_zeros and config is first_to_compress:
            record_of(scratch).masks.update(_zeros_to_keep(scratch, configs))
        elif config.phase == Phase.RESTRUCTURE and is_pruned_elsewhere(scratch):
            warn_once(
                f"This checkpoint is pruned, and {config.kind} may fill the zeros of the layers that it changes"
            )
        config.rehearse(scratch)
        names = set(config.formats(scratch))
        if twice := names & quantized:
            raise UserError(f"Two methods quantize {min(twice)}. Give them separate targets.")
        quantized |= names


def start_methods(
    model: nn.Module, configs: Sequence[MethodConfig], setting: MethodSetting, keep_zeros: bool = True
) -> "MethodStack":
    """Applies the one-shot methods and attaches the others, in the order of their phases.

    With `keep_zeros`, the zeros of a model that another tool pruned are held like our own.
    """
    check_order(configs, phase_reached(model))
    # Keyed by kind and count, so that adding a built-in step never disturbs stored checkpoints.
    methods: dict[str, Method] = {}

    def add(kind: str, method: Method) -> None:
        others = sum(key.partition("#")[0] == kind for key in methods)
        methods[f"{kind}#{others + 1}" if others else kind] = method

    def start(*phases: Phase) -> None:
        for config in configs:
            if config.phase in phases and not config.adds_adapters:
                config.apply(model, setting)
                add(config.kind, config.build(model, setting))

    start(Phase.UPDATE, Phase.RESTRUCTURE)
    for config in configs:  # Adapters go on the layers that are left once the others have changed shapes.
        if isinstance(config, LoraConfig):
            is_plain = phase_reached(model) == Phase.UPDATE and not (
                keep_zeros and is_pruned_elsewhere(model)
            )
            add(config.kind, Lora(config, model, merges=not (is_plain and trains_only_adapters(configs))))
    reshapes = any(config.reshapes_at_end for config in configs)
    inherited = _zeros_to_keep(model, configs) if keep_zeros and not reshapes else {}
    record_of(model).masks.update(inherited)
    start(Phase.MASK)
    quantizers = [config for config in configs if config.phase == Phase.QUANTIZE]
    for config in configs:
        if quantizers and config.phase == Phase.MASK:
            config.rehearse(model)  # Marks what it will prune, so that the formats chosen keep zeros.
    add("held_masks", ApplyMasks(model))
    taken = {name for config in quantizers for name in config.formats(model)}
    start(Phase.QUANTIZE)
    add(
        "held_grid",
        FakeQuantize.holding(model, [name for name in record_of(model).quantized if name not in taken]),
    )
    # They can be found again, and in the record they would bar a later stage from restructuring.
    compresses = any(config.phase >= Phase.MASK for config in configs)
    return MethodStack(model, methods, setting.clock, [] if compresses else list(inherited))


class MethodStack(Method):
    def __init__(
        self, model: nn.Module, methods: dict[str, Method], clock: Clock, unrecorded: list[str]
    ) -> None:
        """The masks in `unrecorded` are held until the end, and then forgotten."""
        self._methods, self._clock, self._unrecorded = methods, clock, unrecorded
        self._masks = record_of(model).masks

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return self._gather("parameter_groups")

    def late_starters(self) -> dict[nn.Parameter, Span]:
        return {
            parameter: span
            for method in self._methods.values()
            for parameter, span in method.late_starters().items()
        }

    def observe(self, hidden: Tensor, targets: Tensor) -> None:
        for method in self._methods.values():
            method.observe(hidden, targets)

    @property
    def observes(self) -> bool:
        return any(method.observes for method in self._methods.values())

    def penalty(self) -> Tensor | None:
        penalties = [found for method in self._methods.values() if (found := method.penalty()) is not None]
        return sum(penalties[1:], penalties[0]) if penalties else None

    def mask_gradients(self) -> None:
        for method in self._methods.values():
            method.mask_gradients()

    def before_step(self) -> None:
        for method in reversed(self._methods.values()):
            method.before_step()

    def after_step(self) -> None:
        for method in self._methods.values():
            method.after_step()

    def skip_step(self) -> None:
        for method in self._methods.values():
            method.skip_step()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        swapped = False
        with ExitStack() as stack:
            for method in self._methods.values():
                stack.enter_context(method.evaluating())
                if swapped:
                    method.reimpose()
                swapped |= method.replaces_weights
            yield

    def finalize(self) -> None:
        late = [key for key, method in self._methods.items() if not method.settled]
        if late and self._clock.step:
            log.warning(
                "%s had not reached its goal when training ended, so the rest was applied at once, with no "
                "recovery. Train for longer, or end its schedule earlier.",
                late[0],
            )
        self.before_step()  # Earlier methods finish on the master weights.
        # An average comes first, as it overwrites every weight.
        for method in sorted(self._methods.values(), key=lambda method: not method.replaces_weights):
            method.finalize()
        for name in self._unrecorded:
            self._masks.pop(name, None)

    @property
    def settled(self) -> bool:
        return all(method.settled for method in self._methods.values())

    def metrics(self) -> dict[str, float]:
        return self._gather("metrics")

    def histograms(self) -> dict[str, Tensor]:
        return self._gather("histograms")

    def _gather(self, hook: str) -> dict[str, Any]:
        return {
            f"{key}/{name}": value
            for key, method in self._methods.items()
            for name, value in getattr(method, hook)().items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {key: method.state_dict() for key, method in self._methods.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, method in self._methods.items():
            method.load_state_dict(state[key])
