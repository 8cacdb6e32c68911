"""The one adapter for Hugging Face causal models. They are wrapped, not rewritten, and keep their names."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError, suggest
from parelm.models.base import MODELS, HuggingFaceLayout, LanguageModel, LinearHead, ModelConfig, Output


def quiet_transformers() -> Any:
    """The library, imported late because that takes seconds."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@MODELS.register
class HuggingFaceConfig(ModelConfig):
    """A transformers architecture, with `config` as in its config.json."""

    kind: str = "huggingface"
    config: dict[str, Any]

    def _check_keys(self, transformers: Any) -> None:
        """transformers would keep a misspelled key and ignore it. A published config may have any keys."""
        family = self.config.get("model_type")
        if "architectures" in self.config or family not in transformers.CONFIG_MAPPING:
            return
        defaults = transformers.AutoConfig.for_model(family)
        known = {*defaults.to_dict(), *defaults.attribute_map, "rope_theta"}
        for key in self.config.keys() - known:
            raise UserError(f"A {family} config has no key '{key}'. {suggest(key, known)}")

    def build(self, vocab_size: int) -> "HuggingFaceModel":
        transformers = quiet_transformers()
        self._check_keys(transformers)
        try:
            config = transformers.AutoConfig.for_model(**{"vocab_size": vocab_size, **self.config})
            network = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        except Exception as error:  # Its validators raise classes of their own.
            raise UserError(
                f"transformers cannot build this model: {str(error)[:200]}. "
                "Its config needs the 'model_type' of a causal language model, such as llama or gpt2."
            ) from None
        return HuggingFaceModel(network, vocab_size)


class HuggingFaceModel(LanguageModel):
    """`vocab_size` is the tokenizer's. Rows of the head beyond it are padding, and get no probability."""

    config: HuggingFaceConfig
    _network: Any

    def __init__(self, network: Any, vocab_size: int) -> None:
        settings = json.loads(network.config.to_json_string(use_diff=False))
        for transient in ("_name_or_path", "transformers_version"):
            settings.pop(transient, None)
        settings["architectures"] = [type(network).__name__]
        head = network.get_output_embeddings()
        super().__init__(HuggingFaceConfig(config=settings), vocab_size, head.weight.shape[1])
        if len(head.weight) < vocab_size:
            raise UserError(
                f"The model has {len(head.weight):,} embeddings but its tokenizer has {vocab_size:,} tokens. "
                "Use the tokenizer that it was trained with."
            )
        # Registering the network's children, and not the network, keeps its parameter names.
        self.__dict__["_network"] = network
        for name, child in network.named_children():
            self.add_module(name, child)
        self.max_context = getattr(network.config, "max_position_embeddings", None)

    def forward(self, ids: Tensor, state: Any = None, *, remember: bool = False) -> Output:
        result = self._network.base_model(input_ids=ids, cache=state, use_cache=remember)
        return Output(result.last_hidden_state, result.cache if remember else None)

    def linear_head(self) -> LinearHead:
        head = self._network.get_output_embeddings()
        if len(head.weight) == self.vocab_size:
            return LinearHead(head.weight, head.bias)
        rows = slice(self.vocab_size)
        return LinearHead(head.weight[rows], None if head.bias is None else head.bias[rows])

    def change_config(self, changes: dict[str, Any]) -> None:
        """After the layers have been changed to match."""
        self._network.config.update(changes)
        names = self._network.config.attribute_map
        renamed = {names.get(key, key): value for key, value in changes.items()}
        self.config = HuggingFaceConfig(config=self.config.config | renamed)

    def position_tables(self) -> list[nn.Parameter]:
        words = self._network.get_input_embeddings().weight
        tables = [module.weight for module in self.modules() if isinstance(module, nn.Embedding)]
        return [table for table in tables if table is not words and isinstance(table, nn.Parameter)]

    def huggingface_layout(self) -> HuggingFaceLayout:
        return HuggingFaceLayout(
            dict(self.config.config), {name: name for name, _ in self.named_parameters()}
        )

    @torch.no_grad()
    def check_against_network(self, source: str) -> None:
        """Refuse architectures that do more after their last block than apply a linear head."""
        ids = torch.arange(8).remainder(self.vocab_size)[None]
        expected = self._network.eval()(input_ids=ids).logits[..., : self.vocab_size].log_softmax(-1)
        try:
            hidden = self(ids).hidden
            agrees = torch.allclose(self.log_probs(hidden), expected, atol=1e-3)
            continued = self(ids[:, 4:], self(ids[:, :4], remember=True).state, remember=True).hidden
            causal = torch.allclose(continued, hidden[:, 4:], atol=1e-2, rtol=1e-2)
        except (AttributeError, TypeError, RuntimeError):
            agrees = causal = False
        if not (agrees and causal):
            raise UserError(
                f"{source} ({self._network.config.model_type}) is not a causal model with a plain linear "
                "head, so its losses here would be wrong. Use one of the GPT-2, Llama or Qwen2 families."
            )
