"""Reads a schedule file of Intel's Distiller, and turns it into the methods that do the same."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from parelm.compression.base import METHODS, MethodConfig
from parelm.compression.pruning.magnitude import GradualMagnitudeConfig
from parelm.compression.quantization.range_qat import RangeQatConfig
from parelm.core.clock import Span
from parelm.core.config import Config, Fraction, ProperFraction, parse
from parelm.core.errors import UserError, suggest
from parelm.core.yaml_text import parse_yaml
from parelm.data.readers.decoding import read_blocks

# The original numbers its projections from the first tail, and our clusters count from the head.
_MICRONET_NAMES = {
    "embed.layers.*.weight": "vocabulary.clusters.*.table.weight",
    "loss.layers.*.bias": "vocabulary.clusters.*.bias",
    **{
        f"embed.projections.{tail}.weight": f"vocabulary.clusters.{tail + 1}.widen.weight"
        for tail in range(2)
    },
    **{
        f"loss.projections.{tail}.weight": f"vocabulary.clusters.{tail + 1}.narrow.weight"
        for tail in range(2)
    },
    "layers.*.qkv.*": "blocks.*.attention.qkv.*",
    "layers.*.out.*": "blocks.*.attention.out.*",
    "layers.*.fc.0.*": "blocks.*.ffn.up.*",
    "layers.*.fc.3.*": "blocks.*.ffn.down.*",
}
_FLOAT_BITS = (None, 32)


class _GradualPruner(Config):
    initial_sparsity: ProperFraction
    final_sparsity: Fraction
    weights: list[str] | str


class _LevelPruner(Config):
    levels: dict[str, Fraction]


class _Override(Config):
    bits_weights: int | None


class _Quantizer(Config):
    bits_activations: int | None = 32
    bits_weights: int | None = 32
    bits_bias: int | None = 32
    mode: Literal["SYMMETRIC", "SYMMETRIC_RESTRICTED", "ASYMMETRIC_UNSIGNED", "ASYMMETRIC_SIGNED"] = (
        "SYMMETRIC"
    )
    ema_decay: float = 0.999
    per_channel_wts: bool = False
    quantize_inputs: bool = True  # A language model's inputs are ids, so there is nothing to quantize.
    overrides: dict[str, _Override] | None = None


class _Instance(Config):
    instance_name: str


class _Policy(Config):
    pruner: _Instance | None = None
    quantizer: _Instance | None = None
    starting_epoch: NonNegativeInt | None = None
    ending_epoch: PositiveInt | None = None
    frequency: PositiveInt = 1
    epochs: list[NonNegativeInt] | None = None

    def active_epochs(self) -> range:
        if self.epochs:
            gaps = {later - earlier for earlier, later in itertools.pairwise(self.epochs)} or {1}
            if len(gaps) > 1 or min(gaps) < 1:
                raise UserError("a policy's epochs must rise in equal steps. Split it into several policies.")
            return range(self.epochs[0], self.epochs[-1] + 1, gaps.pop())
        if (
            self.starting_epoch is None
            or self.ending_epoch is None
            or self.ending_epoch <= self.starting_epoch
        ):
            raise UserError("each pruner's policy needs epochs, or a starting_epoch below an ending_epoch.")
        return range(self.starting_epoch, self.ending_epoch, self.frequency)


class _Schedule(Config):
    version: Any = None
    pruners: dict[str, dict[str, Any]] = Field(default_factory=dict)
    quantizers: dict[str, dict[str, Any]] = Field(default_factory=dict, max_length=1)
    policies: list[_Policy] = Field(default_factory=list)


_CLASSES: dict[str, type[Config]] = {
    "AutomatedGradualPruner": _GradualPruner,
    "SparsityLevelParameterPruner": _LevelPruner,
    "QuantAwareTrainRangeLinearQuantizer": _Quantizer,
}


def _expand_preset(value: Any) -> Any:
    return _MICRONET_NAMES if value == "micronet" else value


@METHODS.register
class DistillerConfig(MethodConfig):
    kind: str = "distiller"
    """Runs a schedule of Intel's Distiller as `gradual_magnitude` and `range_qat`. It reads
    `AutomatedGradualPruner`, `SparsityLevelParameterPruner` and `QuantAwareTrainRangeLinearQuantizer`, and refuses
    other classes."""
    file: str
    """The schedule. The run's recipe stores its translation."""
    epoch_steps: PositiveInt | None = None
    """The steps in one of the file's epochs. By default, a pass over the data."""
    rename: Annotated[dict[str, str], BeforeValidator(_expand_preset)] = Field(default_factory=dict)
    """From the file's parameter names to ours, each `*` carrying its text over. `micronet` has those of the
    original MicroNet."""

    def expand(self) -> list[MethodConfig]:
        values = parse_yaml(read_blocks(Path(self.file).expanduser()), self.file)
        try:
            return self._methods(values)
        except UserError as error:
            raise UserError(f"{self.file}: {error}") from None

    def _methods(self, values: Any) -> list[MethodConfig]:
        for section in ("regularizers", "lr_schedulers", "extensions"):
            if isinstance(values, dict) and values.pop(section, None):
                raise UserError(f"only pruners and quantizers are read. Remove its {section}.")
        schedule = parse(_Schedule, values, "schedule")
        methods: list[MethodConfig] = []
        for policy in schedule.policies:
            if policy.pruner is not None:
                methods += self._pruning(_instance(schedule.pruners, policy.pruner.instance_name), policy)
            elif policy.quantizer is not None:
                _instance(schedule.quantizers, policy.quantizer.instance_name)
            else:
                raise UserError("each policy must name a pruner or a quantizer.")
        # As in Distiller, a quantizer is in force from the start, whatever its policy says.
        methods += [self._quantizing(_instance(schedule.quantizers, name)) for name in schedule.quantizers]
        if not methods:
            raise UserError("it has no policy and no quantizer, so it would do nothing. Check the file.")
        return methods

    def _pruning(self, pruner: Config, policy: _Policy) -> list[MethodConfig]:
        epochs = policy.active_epochs()

        def method(epochs: range, sparsity: float, **settings: Any) -> MethodConfig:
            start, end, every = map(self._span, (epochs[0], epochs[-1] + 1, epochs.step))
            settings |= {"start": start, "end": end, "every": every, "sparsity": sparsity}
            if sparsity == 1:  # Removing a whole tensor is allowed only through per_tensor.
                settings |= {"sparsity": settings.get("initial_sparsity", 0), "per_tensor": {"*": 1}}
            return parse(GradualMagnitudeConfig, settings, "pruner")

        if isinstance(pruner, _GradualPruner):
            names = map(
                self._renamed, [pruner.weights] if isinstance(pruner.weights, str) else pruner.weights
            )
            return [
                method(
                    epochs, pruner.final_sparsity, initial_sparsity=pruner.initial_sparsity, targets=[*names]
                )
            ]
        if not isinstance(pruner, _LevelPruner):
            raise UserError("a quantizer is listed under pruners. Move it to quantizers.")
        named = {self._renamed(name): level for name, level in pruner.levels.items() if name != "*"}
        methods = [method(epochs[:1], targets=[name], sparsity=level) for name, level in named.items()]
        if "*" in pruner.levels:
            methods.append(
                method(epochs[:1], exclude=list(named), embeddings=True, sparsity=pruner.levels["*"])
            )
        return methods

    def _quantizing(self, quantizer: Config) -> MethodConfig:
        if not isinstance(quantizer, _Quantizer):
            raise UserError("a pruner is listed under quantizers. Move it to pruners.")

        def bits(width: int | None) -> int | None:
            return None if width in _FLOAT_BITS else width

        settings = {
            "bits": bits(quantizer.bits_weights),
            "bias_bits": bits(quantizer.bits_bias),
            "activation_bits": bits(quantizer.bits_activations),
            "mode": "asymmetric" if quantizer.mode.startswith("A") else quantizer.mode.lower(),
            "per_channel": quantizer.per_channel_wts,
            "decay": quantizer.ema_decay,
            "per_tensor": {
                self._renamed(module.replace(".*", "*").replace("\\.", ".") + ".weight"): bits(
                    override.bits_weights
                )
                for module, override in (quantizer.overrides or {}).items()
            },
        }
        return parse(RangeQatConfig, settings, "quantizer")

    def _span(self, epochs: int) -> Span:
        return f"{epochs} epochs" if self.epoch_steps is None else epochs * self.epoch_steps

    def _renamed(self, name: str) -> str:
        name = name.removeprefix("module.")  # Added by DataParallel.
        for theirs, ours in self.rename.items():
            if match := re.fullmatch(re.escape(theirs).replace(r"\*", "(.+?)"), name):
                if ours.count("*") > len(match.groups()):
                    raise UserError(f"rename: '{ours}' has more * than '{theirs}' can fill. Remove one.")
                parts = itertools.zip_longest(
                    ours.split("*"), match.groups()[: ours.count("*")], fillvalue=""
                )
                return "".join(itertools.chain.from_iterable(parts))
        return name


def _instance(section: dict[str, dict[str, Any]], name: str) -> Config:
    if name not in section:
        raise UserError(f"a policy names '{name}', which is not defined. {suggest(name, section)}")
    settings = dict(section[name])
    class_name = str(settings.pop("class", None))
    if class_name not in _CLASSES:
        raise UserError(f"'{name}' is of the unsupported class {class_name}. {suggest(class_name, _CLASSES)}")
    return parse(_CLASSES[class_name], settings, f"'{name}'")
