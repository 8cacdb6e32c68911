"""Tells whether a model is still the one that it was, by the checksums of the files that loading it reads."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import kept_checksum, read_json
from parelm.models.io.hub import locate, pretrained_file, weight_files_in
from parelm.models.io.peft_folder import ADAPTER_CONFIG

Fingerprint = dict[str, str]  # Checksums by the files' names.

NETWORK = ("config.json", "WEIGHTS")  # The second stands for whichever files hold them.
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
# Those of sentence-transformers, whose modules lie in folders such as 1_Pooling and 2_Dense.
_MODULES = (
    "modules.json",
    "*sentence_*.json",
    "[0-9]_*/config.json",
    "[0-9]_*/*.safetensors",
    "[0-9]_*/*.bin",
    "config_setfit.json",
    "model_head.pkl",
)
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")
WHOLE = (*NETWORK, *TOKENIZER, *_ADAPTER, *_MODULES, *_CODE)

_COMMIT = "@commit"  # Of a hub model.
_SMALL_JSON = 1 << 20  # Bytes.
_PROVENANCE = ("transformers_version", "_name_or_path", "name_or_path", "__version__", "peft_version")


def fingerprint(source: str, parts: Sequence[str] = WHOLE) -> Fingerprint:
    """Of a file, a folder, a run's model, or a hub model that has been loaded."""
    if (path := Path(source).expanduser()).is_file():
        return {path.name: kept_checksum(path)}
    folder = _folder_of(source)
    found = (weight_files_in(folder) if part == "WEIGHTS" else folder.glob(part) for part in parts)
    files = sorted({file for some in found for file in some if file.is_file()})
    with ThreadPoolExecutor() as pool:  # Hashing releases the GIL, so shards are read side by side.
        sums = zip(files, pool.map(_content_checksum, files), strict=True)
        named = {file.relative_to(folder).as_posix(): checksum for file, checksum in sums}
    return named if locate(source).is_folder else named | {_COMMIT: folder.name}


def changed_files(source: str, known: Fingerprint, parts: Sequence[str] = WHOLE) -> list[str]:
    """Those that differ, have come or have gone since `known` was taken."""
    now = fingerprint(source, parts)
    names = known.keys() | now.keys()
    if _COMMIT in now and now[_COMMIT] == known.get(_COMMIT):
        names = known.keys() & now.keys()  # The cache holds only the files that some program has asked for.
    elif _COMMIT in now:
        for name in {*known, *(part for part in parts if part.startswith("chat_template"))} - now.keys():
            if name != _COMMIT:
                pretrained_file(source, name)
        now = fingerprint(source, parts)
        names = known.keys() | now.keys()
    return sorted(name for name in names - {_COMMIT} if known.get(name) != now.get(name))


def _folder_of(source: str) -> Path:
    if (place := locate(source)).is_folder:
        folder = Path(place.name)
        return folder / "model" if (folder / "run.json").is_file() else folder
    for name in ("config.json", ADAPTER_CONFIG, "tokenizer_config.json"):
        if (file := pretrained_file(source, name)) is not None:
            return file.parent
    raise UserError(f"No model at {source}. Give a model folder, a run folder or a hub name.")


def _content_checksum(file: Path) -> str:
    """Settings count by their values, so that saving them again, even by a later library, is no change."""
    if file.suffix == ".json" and file.stat().st_size < _SMALL_JSON:
        with suppress(UserError):
            values = {key: value for key, value in read_json(file).items() if key not in _PROVENANCE}
            return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    return kept_checksum(file)
