"""Loads a Hugging Face checkpoint whole, or says what it leaves out."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import safe_open

from parelm.core.errors import UserError, warn_once
from parelm.core.files import read_json
from parelm.core.trust import trusts_remote_code
from parelm.data.batch import TaskName
from parelm.layers.widening import HALF_TYPES
from parelm.models.families.registry import family_of
from parelm.models.hf import HuggingFaceModel, auto_class, note_the_codes_home, quiet_transformers, task_of
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import from_pretrained, locate, pretrained_file, pretrained_settings, weight_files
from parelm.models.io.origin import ORIGIN, origin_of
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.models.io.stored_precision import kept_in_float32, widen_all_but_matrices
from parelm.models.io.weight_store import read_on_demand

_LONGEST_DEFAULT_CONTEXT = 1024
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_TYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_FLOAT_TYPES = tuple(_TYPE_NAMES.values())  # As safetensors names them.
# Constants that older versions of transformers saved with the weights.
_OLD_BUFFERS = (
    ".inv_freq",
    ".masked_bias",
    ".attn.bias",
    "attention.bias",
    "position_ids",
    "EncDecAttention.relative_attention_bias.weight",
)
_UNQUANTIZED_REMEDY = "Give the unquantized model, which its card usually names as the base model."


# How the matrices of a causal model are held: as float32, as they are stored if its family is known, or not at all.
Holding = Literal["float32", "frozen", "lazy"]


def load_pretrained(
    source: str, as_body: bool, holding: Holding = "float32", will_run: bool = True
) -> Bundle:
    settings = pretrained_settings(source)
    refuse_quantized(source, settings)
    if locate(source).is_folder and not pretrained_file(source, "adapter_config.json"):
        _warn_of_bare_adapter(source)
    tokenizer, task = pretrained_tokenizer(source), task_of(settings)
    is_multimodal = task == "causal" and isinstance(settings.get("text_config"), dict)
    is_known = family_of(settings.get("text_config") or settings) is not None
    has_own_code = trusts_remote_code() and "auto_map" in settings
    if task != "causal" or not (is_known or (holding == "lazy" and not has_own_code)):
        holding = "float32"
    half, wide_shapes = (None, set()) if holding == "float32" else _half_type(source)
    with torch.random.fork_rng(devices=[]), kept_in_float32(wide_shapes):
        torch.default_generator.manual_seed(0)  # A head that is missing starts the same each time.
        loader = _multimodal_class(settings) if is_multimodal else auto_class(task)
        network, loading = from_pretrained(
            loader, source, dtype=half or torch.float32, output_loading_info=True
        )
    check_stored_tensors(source, network, loading["unexpected_keys"], "pooler." if as_body else None)
    whole, missing = network, loading["missing_keys"]
    if is_multimodal:
        network, missing = _text_model(source, whole, missing)
    _check_missing(source, network, missing, task, as_body)
    if will_run:
        check_finite(source, network)
    if holding == "lazy":
        read_on_demand(whole)
    elif half is not None:
        widen_all_but_matrices(whole)
    if is_multimodal:
        _check_text_model(source, network, whole)
    place = locate(source)
    note_the_codes_home(network, str(Path(place.name).resolve()) if place.is_folder else source)
    note_origin(source, network)
    model = HuggingFaceModel(network, tokenizer.vocab_size)
    if will_run:
        model.check_against_network(source)
    context = min(model.max_context or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    return Bundle(model.eval(), tokenizer, context)


def check_finite(source: str, network: torch.nn.Module) -> None:
    for name, parameter in network.named_parameters():
        if parameter.numel() and not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise UserError(f"{name} in {source} has values that are not finite. Download or save it again.")


def note_origin(source: str, network: Any) -> None:
    """An export of ours knows better than its folder's name."""
    if not (locate(source).is_folder and hasattr(network.config, ORIGIN)):
        setattr(network.config, ORIGIN, origin_of(source).model_dump())


def _warn_of_bare_adapter(source: str) -> None:
    if found := sorted(Path(locate(source).name).glob("adapter_model.*")):
        warn_once(f"{found[0]} is not applied, because there is no adapter_config.json beside it")


def _half_type(source: str) -> tuple[torch.dtype | None, set[tuple[int, ...]]]:
    """The 16-bit type that most of a model is stored in, if one is, and the shapes of its other floats."""
    if pretrained_file(source, "model.safetensors") is None:  # This also downloads them.
        index = pretrained_file(source, "model.safetensors.index.json")
        for shard in set(read_json(index)["weight_map"].values()) if index else ():
            pretrained_file(source, shard)
    floats = {
        name: stored
        for name, stored in _stored_tensors(source).items()
        if stored.type in _FLOAT_TYPES and not name.endswith(_OLD_BUFFERS)
    }
    weights = sum(math.prod(stored.shape) for stored in floats.values())
    for half in HALF_TYPES:
        others = {name: stored.shape for name, stored in floats.items() if stored.type != _TYPE_NAMES[half]}
        # Experts are stacked as they are loaded, so their shapes would not find them.
        if 2 * sum(map(math.prod, others.values())) < weights and not any(
            ".experts." in name for name in others
        ):
            return half, set(others.values())
    return None, set()


def refuse_quantized(source: str, settings: dict[str, Any]) -> None:
    """transformers would read such weights without their scales, or into layers that cannot be trained."""
    for config in (settings, settings.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            if described := config.get(key):
                method = described.get("quant_method", key) if isinstance(described, dict) else described
                raise UserError(
                    f"{source} is already quantized ({key}: {method}), and parelm does not decode that. "
                    f"{_UNQUANTIZED_REMEDY} If its weights are plain floats, delete {key} from config.json."
                )


class _Stored(NamedTuple):
    type: str
    shape: tuple[int, ...]


def _stored_tensors(source: str) -> dict[str, _Stored]:
    found: dict[str, _Stored] = {}
    for path in weight_files(source):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                found |= {
                    name: _Stored(part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()
                }
        else:
            for name, tensor in torch.load(path, map_location="meta", weights_only=True).items():
                found[name] = _Stored(_TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
    return found


def check_stored_tensors(
    source: str, network: Any, unexpected: Collection[str], idle: str | None = None
) -> None:
    """An unused tensor inside the model means that its config is wrong. One beside it is some other head.

    Those with `idle` in their names were never used, and are not worth a word.
    """
    types = {name: stored.type for name, stored in _stored_tensors(source).items()}
    for name, stored_type in types.items():
        if name.endswith(("weight", "_proj")) and stored_type not in _FLOAT_TYPES:
            raise UserError(
                f"{name} in {source} is stored as {stored_type}, a quantized type that parelm does not decode. "
                f"{_UNQUANTIZED_REMEDY}"
            )
    # transformers passes over some in silence, such as layers for multi-token prediction.
    patterns = network._keys_to_ignore_on_load_unexpected or ()
    ignored = {name for name in types if any(re.search(pattern, name) for pattern in patterns)}
    ignored -= {name for name in ignored if _is_used(network, name)}
    unused = sorted(name for name in {*unexpected, *ignored} if not name.endswith(_OLD_BUFFERS))
    unused = [name for name in unused if idle is None or idle not in name]
    predicting = {name for name in unused if _predicts_further(network.config, name)}
    if inside := [
        name for name in unused if name in unexpected and name not in predicting and _is_inside(network, name)
    ]:
        raise UserError(
            f"{source} holds {_listed(inside)}, which its config.json has no place for, so the model would not be "
            "the one that was saved. Correct the config, or save the model again without them."
        )
    if unused:
        warn_once(
            f"{source} holds {_listed(unused)}, which its {'model' if idle else 'language model'} does not use. "
            "They are left out"
            + (". Only --source-gguf keeps layers for multi-token prediction" if predicting else "")
        )


def _predicts_further(config: Any, name: str) -> bool:
    """Layers for multi-token prediction have a name of their own, or follow the last block."""
    text = config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", None) or 0
    parts = ["mtp.", *(f"layers.{text.num_hidden_layers + index}." for index in range(count))]
    return any(part in name for part in parts)


def _is_used(network: Any, name: str) -> bool:
    """A pattern such as `attn.bias` also matches tensors that are loaded."""
    return any(key.endswith(name) for key in network.state_dict())


def _is_inside(network: Any, name: str) -> bool:
    """Whether it belongs to a list of blocks or to a layer that is there, such as a bias of the head."""
    for path, module in network.named_modules():
        if isinstance(module, torch.nn.ModuleList) or isinstance(
            getattr(module, "weight", None), torch.Tensor
        ):
            bare = path.removeprefix(f"{network.base_model_prefix}.")
            if name.startswith((f"{path}.", f"{bare}.")):
                return True
    return False


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors"


def _check_missing(
    source: str, network: Any, missing: Collection[str], task: TaskName, as_body: bool
) -> None:
    if not missing:
        return
    if task != "masked" or any(name.startswith(f"{network.base_model_prefix}.") for name in missing):
        raise UserError(f"{source} has no weights for {min(missing)}. Give a complete language model.")
    if not as_body:
        warn_once(f"{source} has no head for masked tokens, so it gets a new one, which needs training")


def _multimodal_class(settings: dict[str, Any]) -> Any:
    transformers = quiet_transformers()
    known = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return (
        transformers.AutoModelForImageTextToText if settings["model_type"] in known else auto_class("causal")
    )


def _text_model(source: str, whole: Any, missing: Collection[str]) -> tuple[Any, list[str]]:
    """A causal model around the decoder and head of a multimodal one, and which of its weights are missing."""
    decoder, head = whole.get_decoder(), whole.get_output_embeddings()
    try:
        with torch.device("meta"):
            network = auto_class("causal").from_config(decoder.config)
    except ValueError:
        network = None
    if network is None or type(network.base_model) is not type(decoder):
        raise UserError(
            f"{source} is multimodal, and its text model ({decoder.config.model_type}) cannot run by itself. "
            "Give a text-only model."
        )
    setattr(network, network.base_model_prefix, decoder)
    network.set_output_embeddings(head)
    network.config = decoder.config
    kept = set(network.parameters())
    names = {name for name, parameter in whole.named_parameters() if parameter in kept}
    others = sum(parameter.numel() for parameter in whole.parameters() if parameter not in kept)
    warn_once(
        f"{source} is multimodal. Only its text model is used: {others:,} parameters for images or sound are left out. "
        "Beside a GGUF file that is only quantized, llama.cpp's own mmproj file of this model brings them back"
    )
    return network, [name for name in missing if name in names]


def _check_text_model(source: str, network: Any, whole: Any) -> None:
    ids = torch.arange(8)[None]
    with torch.no_grad():
        is_same = torch.allclose(
            network.eval()(ids).logits, whole.eval()(input_ids=ids).logits, atol=1e-3, rtol=1e-2
        )
    if not is_same:
        raise UserError(
            f"{source} is multimodal, and its text model alone predicts otherwise. Give a text-only model."
        )
