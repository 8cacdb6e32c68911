"""An export may be published, so it takes no path of this machine from its model's settings."""

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION
from parelm.models.hf import HuggingFaceConfig, HuggingFaceModel
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import HUB_NAME
from parelm.models.io.origin import ORIGIN
from parelm.models.task_model import body_of

_PATH = re.compile(r"/[^/\s]|~\w*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file:")
_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)s?$")
_TEXT_KEY = re.compile(r"label|token(?!izer)|stop|words|prefix")  # A label such as /person/artist is no path.


def without_local_paths(bundle: Bundle) -> Bundle:
    """It shares the bundle's weights, and is only to be read."""
    body, tokenizer = body_of(bundle.model), bundle.tokenizer
    if GENERATION in tokenizer.settings:
        settings = tokenizer.settings | {GENERATION: _public(tokenizer.settings[GENERATION])}
        if settings != tokenizer.settings:
            bundle = replace(bundle, tokenizer=Tokenizer(tokenizer.backend, settings))
    if not isinstance(body, HuggingFaceModel):
        return bundle
    config = _public(body.config.config)
    if ORIGIN in config:
        config[ORIGIN] = _public_origin(body.config.config[ORIGIN])
    if config == body.config.config:
        return bundle
    model = twin = copy.copy(body)
    twin.config = HuggingFaceConfig(config=config)
    if body is not bundle.model:
        model = copy.copy(bundle.model)  # type: ignore[assignment]
        vars(model)["_modules"] = bundle.model._modules | {"body": twin}
    return replace(bundle, model=model)


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return [_public(item) for item in value if not _is_path(item)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if _PATH_KEY.search(key) and isinstance(item, str):
            continue
        if _TEXT_KEY.search(key):
            kept[key] = item
        elif not _is_path(item):
            kept[key] = _public(item)
    return kept


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and _PATH.match(value) is not None


def _public_origin(origin: dict[str, Any]) -> dict[str, Any]:
    """A model card may give a folder as its base model, or as the place of its license."""
    bases = [name for name in origin["base_models"] if HUB_NAME.fullmatch(name) and not Path(name).is_dir()]
    public = {key: None if _is_path(value) else value for key, value in origin.items()} | {
        "base_models": bases
    }
    if not re.fullmatch(r"https?://.*|[\w.-]*", origin.get("license_link") or ""):
        public["license_link"] = None
    return public
