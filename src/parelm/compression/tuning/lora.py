"""LoRA (Hu et al., 2021): the model is frozen, and each chosen matrix gains a trained term of low rank."""

import functools
import math
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from parelm.compression.base import METHODS, Method, MethodSetting
from parelm.compression.targets import TargetedConfig
from parelm.core.config import ProperFraction
from parelm.core.errors import UserError, warn_once
from parelm.layers.lora import Factors, held_factors, hold, look_up_trained_rows, with_trained_rows
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.record import record_of, tuning_of
from parelm.models.surgery.vocabulary import token_matrices
from parelm.models.task_model import TaskModel
from parelm.models.weights import Weight, dense_parts


@METHODS.register
class LoraConfig(TargetedConfig):
    adds_adapters: ClassVar[bool] = True
    changes_weights: ClassVar[bool] = False
    kind: str = "lora"
    """LoRA (Hu et al., 2021): the model is frozen, and each linear layer learns a low-rank update."""
    rank: PositiveInt = 16
    """The update's rank."""
    alpha: PositiveFloat | None = None
    """The update is scaled by this over `rank`. By default, twice the rank."""
    dropout: ProperFraction = 0.0
    """On the adapter's input."""
    embeddings: bool = False
    """It must stay false, since LoRA adapts neither the embedding nor the output layer."""

    def works_in_episodes(self) -> bool:
        return False

    def layers(self, model: nn.Module) -> dict[nn.Module, Weight]:
        linear: dict[Tensor, nn.Module] = {
            module.get_parameter("weight"): module
            for module in model.modules()
            # That one's owner uses its matrix without calling it.
            if dense_parts(module) is not None
            and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        }
        chosen = self.chosen_weights(model)
        usable = [weight for weight in chosen if weight.parameter in linear and not weight.in_vocabulary]
        if not usable or (
            (self.targets or self.embeddings) and any(weight.in_vocabulary for weight in chosen)
        ):
            name = next(
                weight.name for weight in chosen if weight.parameter not in linear or weight.in_vocabulary
            )
            raise UserError(
                f"lora adapts linear layers other than the head, and {name} is none. Change targets or exclude."
            )
        if experts := [weight.name for weight in chosen if weight.is_experts]:
            warn_once(f"lora leaves stacks of experts frozen, such as {experts[0]}")
        return {linear[weight.parameter]: weight for weight in usable}

    def rehearse(self, model: nn.Module) -> None:
        self.layers(model)

    def build(self, model: nn.Module, setting: MethodSetting) -> "Lora":
        return Lora(self, model, merges=bool(record_of(model).masks or record_of(model).quantized))


class Lora(Method):
    """Apart, the base never changes, and the term is added to each layer's output.

    With `merges`, each step's change to the term goes into the matrix at once. Pruning and quantization then act
    on the sum, as they will on the saved model, and the factors get straight-through gradients.
    """

    def __init__(self, config: LoraConfig, model: nn.Module, merges: bool) -> None:
        self._config, self._model, self._merges = config, model, merges
        self._scale = 2.0 if config.alpha is None else config.alpha / config.rank
        self._layers = config.layers(model)
        self._before: dict[nn.Module, Factors] = {}
        self._was_trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        heads = set(model.head.parameters()) if isinstance(model, TaskModel) else set()
        self._layers = {
            layer: weight for layer, weight in self._layers.items() if weight.parameter not in heads
        }
        for parameter in model.parameters():  # A task's head is new, or has new labels, so it trains in full.
            parameter.requires_grad_(parameter in heads)
        self._hooks = [self._attach(layer, weight) for layer, weight in self._layers.items()]
        self._token_layers = self._train_new_tokens()
        if not merges:
            frozen = (name for name, parameter in model.named_parameters() if not parameter.requires_grad)
            tuning_of(model).frozen = frozenset(frozen)

    def _attach(self, layer: nn.Module, weight: Weight) -> Any:
        (outputs, inputs), rank = weight.oriented(weight.parameter).shape, self._config.rank
        a = torch.empty(rank, inputs).uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
        for name, values in (("lora_a", a), ("lora_b", torch.zeros(outputs, rank))):
            layer.register_parameter(name, nn.Parameter(values.to(weight.parameter.device)))
        return layer.register_forward_hook(functools.partial(self._add_term, weight.name), prepend=True)

    def _train_new_tokens(self) -> list[Any]:
        """Tokens that the base never met mean nothing to it, so their rows of its embedding and head train too."""
        model, tokens = self._model, tuning_of(self._model).new_tokens
        if not tokens or not isinstance(model, LanguageModel):
            return []
        if self._merges or not isinstance(model, HuggingFaceModel):
            for weight in token_matrices(model):
                weight.parameter.requires_grad_(True)
            return []
        layers: list[Any] = [model.input_table(), model.output_layer]
        rows = {layer.weight: nn.Parameter(layer.weight.detach()[tokens].float()) for layer in layers}
        for layer in layers:
            layer.register_parameter("lora_rows", rows[layer.weight])
            layer.register_buffer("lora_tokens", torch.tensor(tokens, device=model.device), persistent=False)
        self._hooks.append(layers[0].register_forward_hook(look_up_trained_rows, prepend=True))
        return layers

    def _factors(self, layer: nn.Module) -> Factors:
        return Factors(layer.get_parameter("lora_a"), layer.get_parameter("lora_b"), self._scale)

    def _add_term(self, name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        factors = self._factors(layer)
        x = functional.dropout(arguments[0], self._config.dropout, layer.training)
        if not self._merges:
            return factors.added_to(output, x)
        if not torch.is_grad_enabled():
            return output
        delta = factors.delta()
        if (mask := record_of(self._model).masks.get(name)) is not None:
            delta = delta * self._layers[layer].oriented(mask)
        # The matrix has the term already, so this adds only its gradient and its dropout.
        return output + (functional.linear(x, delta) - functional.linear(arguments[0], delta.detach()))

    def before_step(self) -> None:
        if self._merges:
            for layer in self._layers:
                a, b, scale = self._factors(layer)
                self._before[layer] = Factors(a.detach().clone(), b.detach().clone(), scale)

    @torch.no_grad()
    def after_step(self) -> None:
        for layer, before in self._before.items():
            weight = self._layers[layer]
            weight.parameter.add_(weight.oriented(self._factors(layer).delta() - before.delta()))

    @torch.no_grad()
    def finalize(self) -> None:
        """The term is merged, unless the model was opened as the base of an adapter that is saved by itself."""
        tuning = tuning_of(self._model)
        for hook in self._hooks:
            hook.remove()
        for layer, weight in self._layers.items():
            factors = self._factors(layer)
            if tuning.base is not None:
                hold(layer, factors.after(held_factors(layer)))
            elif not self._merges:
                weight.parameter.add_(weight.oriented(factors.delta()))
            del layer.lora_a, layer.lora_b
        for layer in self._token_layers:
            layer.weight.data = with_trained_rows(layer)
            del layer.lora_rows, layer.lora_tokens
        for parameter in self._was_trained:
            parameter.requires_grad_(True)
        tuning.frozen = frozenset()
