"""A Hugging Face model's tokenizer, with its special tokens, chat templates and generation settings."""

import json
from typing import Any

import tokenizers

from parelm.core.errors import UserError, warn_once
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION, listed, translated
from parelm.models.hf import quiet_transformers, task_of
from parelm.models.io.hub import from_pretrained, json_file, pretrained_settings
from parelm.models.io.tokenizer_rules import with_the_right_rules

_KEPT_SETTINGS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "response_schema",
    "response_template",
)
_BOOKKEEPING = ("transformers_version", "_from_model_config", "_commit_hash")
# Before there was a generation_config.json, these stood in config.json.
_OLD_GENERATION_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def pretrained_tokenizer(source: str) -> Tokenizer:
    loaded = from_pretrained(quiet_transformers().AutoTokenizer, source)
    backend, config = getattr(loaded, "backend_tokenizer", None), pretrained_settings(source)
    unusable = UserError(
        f"{source} has no usable tokenizer. It needs a tokenizer.json, and an end-of-text token."
    )
    if backend is None or backend.get_vocab_size(with_added_tokens=False) < 3:
        raise unusable
    written, task = json_file(source, "tokenizer_config.json"), task_of(config)
    settings = _special_tokens(loaded) | {key: written[key] for key in _KEPT_SETTINGS if key in written}
    if templates := _chat_templates(loaded, written, source):
        settings["chat_template"] = templates
    if task != "masked" and (generation := _generation(source, config, backend, settings.get("eos_token"))):
        settings[GENERATION] = generation
        if ends := listed(generation.get("eos_token_id")):
            settings.setdefault("eos_token", ends[0])
    if "eos_token" not in settings:
        raise unusable
    if task == "seq2seq":
        start = config.get("decoder_start_token_id") or config.get("pad_token_id") or 0
        usual = {"target_begin": backend.id_to_token(start)}
        settings["pairs"] = usual | loaded.init_kwargs.get("pairs", {})  # An export of ours has its own.
    tokenizer = Tokenizer(backend, settings)
    if dropout := getattr(backend.model, "dropout", None):
        warn_once(f"The tokenizer of {source} skips merges at random (dropout {dropout}). That is turned off")
    if written.get("add_bos_token") and tokenizer.bos_id is None:
        warn_once(
            f"{source} sets add_bos_token, but its tokenizer.json adds no begin token, so neither transformers nor "
            "parelm adds one. If the model expects one, add it to the post_processor there"
        )
    tokenizer = with_the_right_rules(tokenizer.without_dropout(), loaded, source)
    return _within_embedding(tokenizer, (config.get("text_config") or config).get("vocab_size"), source)


def _within_embedding(tokenizer: Tokenizer, rows: int | None, source: str) -> Tokenizer:
    """Without special tokens that the model has no row for and no text needs, such as Gemma 3's for images."""
    if rows is None or tokenizer.vocab_size <= rows:
        return tokenizer
    added, beyond = tokenizer.definition["added_tokens"], tokenizer.tokens[rows:]
    spare = {token["content"] for token in added if token["special"]}
    needed = [tokenizer.tokens[index] for index in (*tokenizer.end_ids, tokenizer.start_id)]
    templates = str(tokenizer.settings.get("chat_template"))
    if tokenizer.backend.get_vocab_size(with_added_tokens=False) > rows or any(
        token not in spare or token in needed or token in templates for token in beyond
    ):
        return tokenizer  # The model then refuses it.
    warn_once(
        f"{source} has no embedding for the special tokens {', '.join(beyond[:5])}, so they are read as text"
    )
    definition = tokenizer.definition | {"added_tokens": [token for token in added if token["id"] < rows]}
    settings = {key: value for key, value in tokenizer.settings.items() if value not in beyond}
    if extra := settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = [token for token in extra if token not in beyond]
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), settings)


def _special_tokens(loaded: Any) -> dict[str, Any]:
    named: dict[str, Any] = {key: str(token) for key, token in loaded.special_tokens_map.items() if token}
    if "eos_token" not in named and "sep_token" in named:  # As in BERT.
        named["eos_token"] = named["sep_token"]
        if "cls_token" in named:
            named["bos_token"] = named["cls_token"]
    if extra := [str(token) for token in loaded.extra_special_tokens]:
        named["extra_special_tokens"] = extra
    return named


def _chat_templates(loaded: Any, written: dict[str, Any], source: str) -> str | list[dict[str, str]]:
    """In the form of tokenizer_config.json: one template, or a list of named ones."""
    # transformers lets any template file hide all those of tokenizer_config.json.
    templates = _by_name(written.get("chat_template")) | _by_name(loaded.chat_template)
    for name, template in _by_name(json_file(source, "chat_template.json").get("chat_template")).items():
        if templates.setdefault(name, template) != template:
            templates["processor" if name == "default" else f"processor_{name}"] = template
    if templates.keys() == {"default"}:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if templates and isinstance(templates, str) else dict(templates or {})


def _generation(
    source: str, config: dict[str, Any], backend: tokenizers.Tokenizer, end: str | None
) -> dict[str, Any]:
    """Its `eos_token_id` has the end tokens of config.json too."""

    def token_of(index: Any) -> str | None:
        if not isinstance(index, int):
            raise UserError(
                f"The generation settings of {source} have {index!r} for a token's id. Give a number."
            )
        return backend.id_to_token(index) if index >= 0 else None

    written = json_file(source, "generation_config.json")
    if not written:
        old = json_file(source, "config.json")
        written = {key: old[key] for key in _OLD_GENERATION_KEYS if key in old}
    generation = translated(
        {key: value for key, value in written.items() if key not in _BOOKKEEPING}, token_of
    )
    of_model = [
        token
        for part in (config, config.get("text_config") or {})
        for token in map(token_of, listed(part.get("eos_token_id")))
        if token is not None
    ]
    for_generation = listed(generation.pop("eos_token_id", None))
    ends = list(dict.fromkeys([*for_generation, *of_model]))
    if end not in of_model and set(for_generation) <= set(of_model):
        # An ordinary token there is the architecture's default id, left in by a model with another tokenizer.
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        if ordinary := [token for token in ends if token not in added]:
            warn_once(
                f"The config of {source} ends text at the ordinary token {ordinary[0]!r}, and its tokenizer does not, "
                "so that is taken for a leftover default. To stop there, list it and the tokenizer's end token in "
                "generation_config.json"
            )
        ends = [token for token in ends if token in added]
    return generation | {"eos_token_id": ends} if ends else generation
