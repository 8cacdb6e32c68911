"""Where an adapter's base and tokenizer are. A folder that parelm wrote is peft's, with one more file."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from parelm.core.errors import UserError, warn_once
from parelm.core.files import (
    StoredFormat,
    StrPath,
    checksums_of,
    link,
    read_json,
    scratch_folder,
    verify_checksums,
)
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.hf import HuggingFaceModel, auto_class, quiet_transformers
from parelm.models.io.fingerprint import NETWORK, WHOLE, changed_files, fingerprint
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import (
    HUB_NAME,
    explaining_failures,
    from_pretrained,
    json_file,
    locate,
    pretrained_file,
)
from parelm.models.io.mlx_folder import MLX_BASE_KEY, is_mlx
from parelm.models.io.peft_folder import ADAPTER_CONFIG, read_settings, write_adapter
from parelm.models.io.pretrained import refuse_quantized
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.models.record import tuning_of
from parelm.models.surgery.adapters import BASE_REMEDY, held_adapter
from parelm.models.weights import dense_parts, is_conv1d

ADAPTER_FORMAT = StoredFormat("parelm-adapter", 1)
ADAPTER_HEADER = "parelm.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILES = (
    "tokenizer.json tokenizer_config.json tokenizer.model vocab.json vocab.txt merges.txt added_tokens.json "  # noqa: SIM905
    "special_tokens_map.json chat_template.jinja chat_template.json generation_config.json".split()
)
_TASK_TYPES = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


def adapter_in(source: StrPath) -> str | None:
    """The adapter's folder or hub name, if `source` is an adapter or a run that made one."""
    path = Path(source).expanduser()
    if path.is_dir():
        folder = path / "model" if (path / "run.json").is_file() else path
        return str(folder) if (folder / ADAPTER_CONFIG).is_file() else None
    name = os.fspath(source)
    is_hub_name = (
        HUB_NAME.fullmatch(name)
        and not path.exists()
        and not (path.parent != Path() and path.parent.is_dir())
    )
    return name if is_hub_name and pretrained_file(name, ADAPTER_CONFIG) is not None else None


def lies_beside_weights(adapter: str) -> bool:
    names = (name + index for name in _WEIGHT_FILES for index in (".index.json", ""))
    return pretrained_file(adapter, "config.json") is not None and any(
        pretrained_file(adapter, name) for name in names
    )


@contextmanager
def base_of(adapter: str) -> Iterator[str]:
    """A name or folder under which the base model loads without the adapter."""
    if lies_beside_weights(adapter):
        with _without_adapter(adapter) as folder:
            yield folder
        return
    settings = read_settings(adapter)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    remedy = f"Give the model's folder or hub name {BASE_REMEDY}"
    if not isinstance(name, str) or not name:
        raise UserError(f"The adapter {adapter} does not name its base model. {remedy}")
    folders = [
        *_in_own_run(adapter, Path(name)),
        Path(name).expanduser(),
        Path(adapter) / name,
        Path(adapter).parent / name,
    ]
    folder_found = next((folder for folder in folders if folder.is_dir()), None)
    if folder_found is None and not HUB_NAME.fullmatch(name):
        raise UserError(f"The adapter {adapter} needs the base model {name}, which is not there. {remedy}")
    base = str(folder_found) if folder_found else f"{name}@{revision}" if revision else name
    if folder_found is not None and adapter_in(base) is not None:
        raise UserError(f"The base of the adapter {adapter} is {name}, which has an adapter itself. {remedy}")
    try:
        config = json_file(base, "config.json")
    except UserError as error:
        raise UserError(f"The adapter {adapter} needs the base model {name}. {error} {remedy}") from None
    try:
        refuse_quantized(base, config)
    except UserError:
        raise UserError(
            f"The base of the adapter {adapter} is {name}, which is quantized, and parelm does not decode that. "
            f"Give the unquantized model, which that one's card usually names, {BASE_REMEDY}"
        ) from None
    yield base


def write_rebased(source: StrPath, base: str, folder: Path) -> None:
    """A copy of an adapter that names another base. All that reads adapters then needs to know nothing of it."""
    if (adapter := adapter_in(source)) is None:
        raise UserError(f"--base names the base model of an adapter, and {source} is none. Leave it out.")
    patterns = [*(part for part in WHOLE if part != "WEIGHTS"), ADAPTER_HEADER, "LICEN[CS]E*", "NOTICE*"]
    origin = _local_folder(adapter, patterns)
    for file in {file for pattern in patterns for file in origin.glob(pattern) if file.is_file()}:
        (copy := folder / file.relative_to(origin)).parent.mkdir(exist_ok=True, parents=True)
        shutil.copyfile(file, copy)
    settings, place = read_json(folder / ADAPTER_CONFIG), locate(base)
    name = str(Path(place.name).resolve()) if place.is_folder else base
    settings |= (
        {MLX_BASE_KEY: name} if is_mlx(settings) else {"base_model_name_or_path": name, "revision": None}
    )
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _local_folder(source: str, patterns: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    if (place := locate(source)).is_folder:
        return Path(place.name)
    with explaining_failures(source):
        return Path(snapshot_download(place.name, revision=place.revision, allow_patterns=patterns))


def _in_own_run(adapter: str, base: Path) -> list[Path]:
    """A base that was given in memory lies in the run's folder, and has moved with it."""
    runs = [folder for folder in Path(adapter).resolve().parents[:2] if (folder / "run.json").is_file()]
    return [run / "inputs" / base.name for run in runs if base.parent.name == "inputs"]


@contextmanager
def _without_adapter(source: str) -> Iterator[str]:
    """transformers would load the adapter too if peft is installed, and leave it out in silence if not."""
    with scratch_folder() as scratch:
        view = scratch / Path(locate(source).name).resolve().name
        view.mkdir()
        for file in _local_folder(source).iterdir():
            if file.is_file() and not file.name.startswith("adapter_"):
                _show_as(file, view / file.name)
        yield str(view)


def _show_as(file: Path, name: Path) -> None:
    try:
        name.symlink_to(file.resolve())
    except OSError:  # On Windows that takes a privilege.
        link(file, name)


def header_of(adapter: str) -> dict[str, object]:
    if (path := pretrained_file(adapter, ADAPTER_HEADER)) is None:
        return {}
    header = ADAPTER_FORMAT.read(path)
    if Path(adapter).is_dir():  # The hub verifies what it sends, and sends a file only when it is asked for.
        verify_checksums(path, header, "Restore it from a copy.")
    return header


def own_tokenizer(adapter: str, base: str) -> Tokenizer | None:
    """The one that was saved with the adapter, which may have more tokens or another template than the base's."""
    files = {name: path for name in _TOKENIZER_FILES if (path := pretrained_file(adapter, name)) is not None}
    if header_of(adapter) and "tokenizer.json" in files:
        return Tokenizer.load(files["tokenizer.json"].parent)
    if not files or (config := pretrained_file(base, "config.json")) is None:
        return None
    has_vocabulary = not files.keys().isdisjoint(
        ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
    )
    inherited = ["generation_config.json"] if has_vocabulary else _TOKENIZER_FILES
    files = {name: path for name in inherited if (path := pretrained_file(base, name)) is not None} | files
    with scratch_folder() as scratch:
        for name, path in files.items():
            _show_as(path, scratch / name)
        settings = read_json(config)
        settings = settings["model"]["config"] if "format_version" in settings else settings
        (scratch / "config.json").write_text(
            json.dumps(settings | _room_for_new_tokens(settings, files, base))
        )
        return pretrained_tokenizer(str(scratch))


def _room_for_new_tokens(settings: dict[str, object], files: dict[str, Path], base: str) -> dict[str, object]:
    """Or else they would be dropped, as are the special tokens that the base itself has no rows for."""
    added = read_json(files["tokenizer.json"]).get("added_tokens", []) if "tokenizer.json" in files else []
    known = {token["id"] for token in json_file(base, "tokenizer.json").get("added_tokens", [])}
    text = settings.get("text_config")
    owner = text if isinstance(text, dict) else settings
    if not isinstance(size := owner.get("vocab_size"), int):
        return {}
    room = {"vocab_size": max([size, *(token["id"] + 1 for token in added if token["id"] not in known)])}
    return {"text_config": owner | room} if owner is text else dict(room)


def say_it_is_applied(adapter: str, base: str) -> None:
    if lies_beside_weights(adapter):
        warn_once(
            f"{adapter} has an adapter beside its weights, and it is applied. To drop it, move its files away"
        )
    elif not header_of(adapter):
        warn_once(f"{adapter} is a LoRA adapter, and is applied to its base model {base}")


def check_base(model: HuggingFaceModel, layers: list[str], adapter: str, base: str) -> None:
    """An adapter of ours knows its base's weights and config. It brings its own tokenizer and template."""
    if not (header := header_of(adapter)):
        return
    remedy = f"Restore it, or give a copy of the earlier one {BASE_REMEDY}"
    try:
        is_related = header.get("base") == _first_rows_fingerprint(model, layers)
    except AttributeError:
        is_related = False
    if not is_related:
        raise UserError(f"{base} has changed since the adapter {adapter} was trained on it. {remedy}")
    known = header.get("base_files")  # An adapter from before 0.8 has none.
    if isinstance(known, dict) and (changed := changed_files(base, known, NETWORK)):
        raise UserError(
            f"{base} has changed since the adapter {adapter} was trained on it, in {changed[0]}. {remedy} "
            f"To apply it all the same, delete 'base_files' from the adapter's {ADAPTER_HEADER}."
        )


def _first_rows_fingerprint(model: HuggingFaceModel, layers: list[str]) -> str:
    """Of the first row of each adapted matrix, which costs nothing and tells a base from its relatives."""
    digest = hashlib.sha256()
    for name in sorted(layers):
        digest.update(model.get_parameter(f"{name}.weight").detach()[0].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _decoder_in(base: str) -> str | None:
    """The path of a multimodal base's text model, in the class that peft opens it with."""
    if "text_config" not in json_file(base, "config.json"):
        return None
    transformers = quiet_transformers()
    config = from_pretrained(transformers.AutoConfig, base)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        whole = (auto_class("causal") if is_causal else transformers.AutoModelForImageTextToText).from_config(
            config
        )
    return next(name for name, module in whole.named_modules() if module is whole.get_decoder())


def write_adapter_folder(bundle: Bundle, folder: Path) -> None:
    """Of a model that holds an adapter beside its base."""
    model = bundle.model
    assert isinstance(model, HuggingFaceModel)
    adapter, place = held_adapter(model), locate(str(tuning_of(model).base))
    decoder = _decoder_in(str(tuning_of(model).base)) or model.body_name
    stored = adapter.renamed(lambda name: re.sub(rf"^{model.body_name}\b", decoder, name))
    linear = [name for name, layer in model.named_modules() if dense_parts(layer) is not None]
    # peft matches the ends of names, and people expect short ones. Those would match in a vision tower too.
    short = sorted({name.rpartition(".")[2] for name in adapter.factors})
    is_exact = {name for name in linear if name.rpartition(".")[2] in short} == set(stored.factors)
    settings = {
        "base_model_name_or_path": str(Path(place.name).resolve()) if place.is_folder else place.name,
        "revision": place.revision,
        "task_type": _TASK_TYPES.get(model.task),
        "target_modules": short if is_exact else list(stored.factors),
        "fan_in_fan_out": any(is_conv1d(model.get_submodule(name)) for name in adapter.factors),
    }
    config = Path(place.name) / "config.json"
    if place.is_folder and not (config.is_file() and "model_type" in read_json(config)):
        warn_once(
            f"The adapter's base {place.name} is in parelm's own format, which peft cannot open. For peft, export that "
            "base to hf, and load the adapter onto the export"
        )
    folder.mkdir()
    write_adapter(stored, folder, settings)
    bundle.tokenizer.save(folder)
    header = {
        "context": bundle.context,
        "base": _first_rows_fingerprint(model, list(adapter.factors)),
        "base_files": fingerprint(str(tuning_of(model).base), NETWORK),
    }
    ADAPTER_FORMAT.write(folder / ADAPTER_HEADER, header | checksums_of(folder, "*.safetensors"))
