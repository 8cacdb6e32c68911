"""The one adapter for Hugging Face models. They are wrapped, not rewritten, and keep their names."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.config import MOST_LAYERS, MOST_WIDTH
from parelm.core.errors import UserError, suggest
from parelm.core.trust import TRUST_REMEDY, trusts_remote_code
from parelm.data.batch import Batch, TaskName
from parelm.data.chat.packing import Packing
from parelm.data.tokenizers.base import Tokenizer
from parelm.layers.linear import Linear
from parelm.layers.lora import with_trained_rows
from parelm.layers.rms_norm import LLAMA_NORMS, LlamaRMSNorm
from parelm.models.base import MODELS, HuggingFaceLayout, LanguageModel, LinearHead, ModelConfig, Output
from parelm.models.families.base import USUAL_LOGITS
from parelm.models.families.registry import CODE_HOME, family_of
from parelm.models.packed_attention import attend_packed, can_attend_packed


def quiet_transformers() -> Any:
    """The library, imported late because that takes seconds."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


_PROBED_LOGIT = 20.0
_LAYERS_KEY = re.compile(r"(n|num)_(hidden_|decoder_)?layers?")
_WIDTH_KEY = re.compile(r"(hidden|intermediate)_size|head_dim|n_embd|n_inner|d_model|d_ff|(hidden_)?dim")
_T5_FAMILIES = ("t5", "mt5", "umt5")
_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}


def task_of(settings: dict[str, Any]) -> TaskName:
    """From a config.json. BERT's family is bidirectional, unless it says that it is a decoder."""
    family, names = settings.get("model_type"), " ".join(settings.get("architectures") or ())
    if family in _T5_FAMILIES:
        return "seq2seq"
    if settings.get("is_decoder") or settings.get("is_encoder_decoder") or "CausalLM" in names:
        return "causal"
    masked = quiet_transformers().models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "masked" if family in masked else "causal"


def auto_class(task: TaskName) -> Any:
    return getattr(quiet_transformers(), _AUTO_CLASSES[task])


def note_the_codes_home(network: Any, home: str) -> None:
    """So that a model which brought its own class finds it again once it is saved."""
    if not type(network).__module__.startswith("transformers."):
        setattr(network.config, CODE_HOME, home)


def _code_place(home: str) -> tuple[str, str | None]:
    """A folder is given by its whole path, and a hub name may have a revision."""
    name, _, revision = (home, "", "") if Path(home).is_absolute() else home.partition("@")
    return name, revision or None


def _config_maker(settings: dict[str, Any]) -> Any:
    home = settings.get(CODE_HOME)
    if home is not None and not trusts_remote_code():
        raise UserError(f"This model needs the Python code in {home}. {TRUST_REMEDY}")
    if home is None or "AutoConfig" not in settings.get("auto_map", {}):
        return quiet_transformers().AutoConfig.for_model
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        name, revision = _code_place(home)
        return get_class_from_dynamic_module(settings["auto_map"]["AutoConfig"], name, revision=revision)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the code in {home}: {error}. Set {CODE_HOME} in config.json to where it is."
        ) from None


def require_sane_sizes(settings: dict[str, Any], owner: str) -> None:
    """transformers would loop over the layers, or fill a buffer of that width, before anything could be measured."""
    for key, value in settings.items():
        limit = (
            MOST_LAYERS if _LAYERS_KEY.fullmatch(key) else MOST_WIDTH if _WIDTH_KEY.fullmatch(key) else None
        )
        if limit is not None and isinstance(value, int) and value > limit:
            raise UserError(f"{owner} has {key} = {value:,}, which no machine could hold. Correct that.")
        if isinstance(value, dict):
            require_sane_sizes(value, owner)


def transformers_config(settings: dict[str, Any], make: Any = None) -> Any:
    """transformers' object for the contents of a config.json, which spells an infinity as an object."""
    require_sane_sizes(settings, "The model's config")
    transformers = quiet_transformers()
    decoded = transformers.PreTrainedConfig._decode_special_floats(settings)
    return (make or transformers.AutoConfig.for_model)(**decoded)


@MODELS.register
class HuggingFaceConfig(ModelConfig):
    kind: str = "huggingface"
    """A new model of one of transformers' architectures."""
    config: dict[str, Any]
    """Its `config.json`, such as `{model_type: gpt2, n_layer: 2}`."""

    def task(self) -> TaskName:
        return task_of(self.config)

    def _check_keys(self, transformers: Any) -> None:
        """transformers would keep a misspelled key and ignore it. A published config may have any keys."""
        family = self.config.get("model_type")
        if "architectures" in self.config or family not in transformers.CONFIG_MAPPING:
            return
        defaults = transformers.AutoConfig.for_model(family)
        known = {*defaults.to_dict(), *defaults.attribute_map, "rope_theta"}
        if unknown := sorted(self.config.keys() - known):
            raise UserError(f"A {family} config has no key '{unknown[0]}'. {suggest(unknown[0], known)}")

    def build(self, vocab_size: int) -> "HuggingFaceModel":
        transformers = quiet_transformers()
        self._check_keys(transformers)
        make, home = _config_maker(self.config), self.config.get(CODE_HOME)
        try:
            config = transformers_config({"vocab_size": vocab_size, **self.config}, make)
            config.name_or_path, revision = _code_place(home or "")
            code = {"code_revision": revision} if revision else {}
            if "scale_decoder_outputs" in self.config:  # T5's config would derive it from the tying.
                config.scale_decoder_outputs = self.config["scale_decoder_outputs"]
            network = auto_class(self.task()).from_config(
                config, dtype=torch.float32, trust_remote_code=home is not None, **code
            )
        except Exception as error:  # Its validators raise classes of their own.
            raise UserError(
                f"transformers cannot build this model: {str(error)[:200]}. "
                "Its config needs the 'model_type' of a language model, such as llama, gpt2, bert or t5."
            ) from None
        if self.config.get("tie_word_embeddings") is False:  # T5 ties a new model whatever it is told.
            head = network.get_output_embeddings()
            head.weight = nn.Parameter(head.weight.detach().clone())
        return HuggingFaceModel(network, vocab_size)


class HuggingFaceModel(LanguageModel):
    """`vocab_size` is the tokenizer's. Rows of the head beyond it are padding, and get no probability."""

    config: HuggingFaceConfig
    _network: Any
    is_headless = False

    def __init__(self, network: Any, vocab_size: int) -> None:
        settings = json.loads(network.config.to_json_string(use_diff=False))
        for transient in ("_name_or_path", "transformers_version"):
            settings.pop(transient, None)
        settings["architectures"] = [type(network).__name__]
        head = network.get_output_embeddings()
        # A checkpoint may say that it is tied, and yet bring a head of its own.
        settings["tie_word_embeddings"] = head.weight is network.get_input_embeddings().weight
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
        if self.task == "causal":  # An encoder is traced for ONNX, which needs its plain products.
            for layer in network.modules():
                if type(layer) is nn.Linear:
                    layer.__class__ = Linear
                elif type(layer).__name__ in LLAMA_NORMS:
                    layer.__class__ = LlamaRMSNorm
        self.family = family_of(settings)
        # Older releases of transformers have the second name.
        arguments = inspect.signature(network.base_model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        keys = USUAL_LOGITS if self.family is None else self.family.logits
        multiplier, divisor, self.logit_cap = map(settings.get, (keys.multiplier, keys.divisor, keys.cap))
        self._logit_scale = (multiplier or 1.0) / (divisor or 1.0)
        self.max_context = getattr(network.config, "max_position_embeddings", None)
        self.skips_parameters = any(value for key, value in settings.items() if key.endswith("layerdrop"))
        # RoBERTa gives this id no position, and counts the others from after it.
        self._unplaced_id = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
        if self.task == "masked" and self.max_context is not None and self._unplaced_id is not None:
            self.max_context -= self._unplaced_id + 1

    def check_pad_id(self, pad_id: int) -> None:
        if self.task == "masked" and self._unplaced_id not in (None, pad_id):
            raise UserError(
                f"The model pads with id {self._unplaced_id}, and the tokenizer with {pad_id}. "
                f"Set pad_token_id: {pad_id} in the model's config."
            )

    def forward(
        self, ids: Tensor, state: Any = None, *, remember: bool = False, present: Tensor | None = None
    ) -> Output:
        if self.task == "causal":
            return self._continued(state, remember, input_ids=ids)
        if self.task == "masked":
            return Output(self._up_to_head(input_ids=ids, attention_mask=present)[0])
        hidden, result = self._up_to_head(
            decoder_input_ids=ids,
            encoder_outputs=(state["source"],),
            attention_mask=state["present"],
            use_cache=remember,
            **{self._cache_name: state["cache"]},
        )
        return Output(hidden, state | {"cache": getattr(result, self._cache_name)} if remember else None)

    def packs(self, length: int) -> bool:
        """Whether chats of that length can share a sequence. A recurrence would carry one into the next."""
        config = self._network.config
        return (
            self.task == "causal"
            and self.family is not None
            and self.family.recurrence is None
            and can_attend_packed(config)
            and length <= (getattr(config, "sliding_window", None) or length)
        )

    def read(self, batch: Batch, state: Any = None) -> Output:
        if not (batch.packable and len(batch.inputs) > 1 and self.packs(batch.inputs.shape[1])):
            return super().read(batch, state)
        attend_packed(self._network.config)
        packing = Packing(batch)
        ids = packing.packed(batch.inputs)
        # Without a mask, transformers would derive one for the packing, which `attend_packed` has no use for.
        inputs = {"input_ids": ids, "position_ids": packing.positions, "attention_mask": torch.ones_like(ids)}
        return Output(packing.unpacked(self._continued(None, False, packing=packing, **inputs).hidden))

    def input_table(self) -> nn.Embedding:
        return self._network.get_input_embeddings()

    def read_embedded(
        self, x: Tensor, present: Tensor | None, state: Any = None, remember: bool = False
    ) -> Output:
        if self.task != "causal":
            return Output(self._network.base_model(inputs_embeds=x, attention_mask=present).last_hidden_state)
        return self._continued(state, remember, inputs_embeds=x)

    def read_tokens(self, ids: Tensor, present: Tensor | None, token_types: Tensor | None = None) -> Tensor:
        """An encoder's last states."""
        types = {} if token_types is None else {"token_type_ids": token_types}
        return self._network.base_model(input_ids=ids, attention_mask=present, **types).last_hidden_state

    def use_plain_attention(self) -> None:
        """Products and a softmax, which a trace can follow."""
        self._network.base_model.set_attn_implementation("eager")

    def _continued(self, state: Any, remember: bool, **inputs: Any) -> Output:
        result = self._network.base_model(**inputs, **{self._cache_name: state}, use_cache=remember)
        hidden = result.last_hidden_state
        if self._logit_scale != 1 and not self.is_headless:  # So that the head stays a plain product.
            hidden = hidden * self._logit_scale
        return Output(hidden, getattr(result, self._cache_name) if remember else None)

    def drop_head(self) -> None:
        for name, child in list(self.named_children()):
            if child is not self._network.base_model:
                delattr(self, name)
                delattr(self._network, name)
        self.is_headless, self.width = True, self._network.config.hidden_size

    def _up_to_head(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Each family has its own layers before the head, so all of it runs, and the head is given no positions."""
        seen: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, :0]

        with self.output_layer.register_forward_pre_hook(intercept):
            result = self._network(**inputs)
        return seen[0], result

    def encode_source(self, source: Tensor, present: Tensor | None) -> dict[str, Any]:
        states = self._network.get_encoder()(input_ids=source, attention_mask=present).last_hidden_state
        return {"source": states, "present": present, "cache": None}

    def select_rows(self, state: Any, rows: Tensor) -> Any:
        if state["cache"] is not None:
            state["cache"].reorder_cache(rows)
        return super().select_rows(state, rows)

    @property
    def body_name(self) -> str:
        return str(self._network.base_model_prefix)

    @property
    def output_layer(self) -> nn.Linear:
        return self._network.get_output_embeddings()

    def linear_head(self) -> LinearHead | None:
        if self.is_headless:
            return None
        head = self.output_layer
        weight = with_trained_rows(head)
        if len(weight) == self.vocab_size:
            return LinearHead(weight, head.bias)
        rows = slice(self.vocab_size)
        return LinearHead(weight[rows], None if head.bias is None else head.bias[rows])

    def setting(self, key: str) -> Any:
        """By transformers' common name for it, such as `num_attention_heads` for GPT-2's `n_head`."""
        return getattr(self._network.config, key)

    def change_config(self, changes: dict[str, Any]) -> None:
        """After the layers have been changed to match."""
        self._network.config.update(changes)
        self.config = HuggingFaceConfig(config=self.config.config | self.under_own_names(changes))

    def under_own_names(self, settings: dict[str, Any]) -> dict[str, Any]:
        """From transformers' common names to those of this family's config.json."""
        names = self._network.config.attribute_map
        return {names.get(key, key): value for key, value in settings.items()}

    def position_tables(self) -> list[nn.Parameter]:
        by_token = {self._network.get_input_embeddings().weight}
        return [
            module.weight
            for name, module in self.named_modules()
            if isinstance(module, nn.Embedding) and isinstance(module.weight, nn.Parameter)
            if module.weight not in by_token and not name.endswith("embed_tokens_per_layer")
        ]

    def huggingface_layout(self) -> HuggingFaceLayout:
        return HuggingFaceLayout(
            dict(self.config.config), {name: name for name, _ in self.named_parameters()}
        )

    @torch.no_grad()
    def check_against_network(self, source: str) -> None:
        """Refuse architectures that do more after their last block than apply a head, a scale and a cap."""
        try:
            sound = self._agrees_with_network()
        except (AttributeError, IndexError, TypeError, RuntimeError):
            sound = False
        if not sound:
            raise UserError(
                f"{source} ({self._network.config.model_type}) is not a language model with a plain linear "
                "head, so its losses here would be wrong. The manual lists the families that work."
            )

    def _agrees_with_network(self) -> bool:
        ids = torch.arange(8).remainder(self.vocab_size)[None]
        inputs = (
            {"input_ids": ids, "decoder_input_ids": ids} if self.task == "seq2seq" else {"input_ids": ids}
        )
        self._network.eval()
        start = self.encode_source(ids, None) if self.task == "seq2seq" else None
        hidden = self(ids, start).hidden
        # A soft cap shows only in large logits, so both sides get some.
        gain = max(1.0, _PROBED_LOGIT / float(self.output_layer(hidden).abs().max().clamp_min(1e-6)))
        with self.output_layer.register_forward_pre_hook(lambda _, arguments: arguments[0] * gain):
            logits = self._network(**inputs).logits[..., : self.vocab_size]
        if not torch.allclose(self.log_probs(hidden * gain), logits.log_softmax(-1), atol=1e-3, rtol=1e-4):
            return False
        if self.task == "masked":
            return True
        continued = self(ids[:, 4:], self(ids[:, :4], start, remember=True).state, remember=True).hidden
        return torch.allclose(continued, hidden[:, 4:], atol=1e-2, rtol=1e-2)


def expects_begin_token(model: LanguageModel, tokenizer: Tokenizer) -> bool:
    """A pretrained model whose tokenizer adds one has never read a window without it."""
    return isinstance(model, HuggingFaceModel) and model.task == "causal" and tokenizer.bos_id is not None
