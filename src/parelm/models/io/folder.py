"""Model folders: config.json, model.safetensors and the tokenizer. Nothing in one needs pickle."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, checksums_of, new_output, verify_checksums
from parelm.core.tensor_files import save_tensors
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import MODELS, LanguageModel, ModelConfig
from parelm.models.families.registry import CODE_HOME
from parelm.models.hf import HuggingFaceConfig
from parelm.models.io.packing import Packed, pack, unpack
from parelm.models.io.weight_store import without_weights
from parelm.models.surgery.structure import describe_structure, rebuild_structure

MODEL_FORMAT = StoredFormat("parelm-model", 2)
WEIGHTS_FILE = "model.safetensors"


@dataclass
class Bundle:
    """A model, its tokenizer, and the context that it was trained with."""

    model: LanguageModel
    tokenizer: Tokenizer
    context: int

    def save(self, folder: str | Path) -> Path:
        """Write a model folder, which must be new or empty."""
        folder = Path(folder).expanduser()
        with new_output(folder) as draft:
            write_folder(self, draft)
        return folder


def write_folder(bundle: Bundle, folder: Path) -> None:
    folder.mkdir()
    packed = pack(bundle.model)
    save_tensors(packed.tensors, folder / WEIGHTS_FILE)
    bundle.tokenizer.save(folder)
    header = {
        "model": bundle.model.config.model_dump(mode="json"),
        "vocab_size": bundle.model.vocab_size,
        "context": bundle.context,
        "structure": describe_structure(bundle.model),
        "packed": packed.layout,
        **checksums_of(folder, WEIGHTS_FILE),
    }
    MODEL_FORMAT.write(folder / "config.json", header)


def read_folder(folder: Path, lazily: bool = False) -> Bundle:
    header = MODEL_FORMAT.read(folder / "config.json")
    verify_checksums(folder / "config.json", header, "Restore it from a copy.")
    try:
        config = MODELS.parse_stored(header["model"])
        lazily = lazily and _is_hub_decoder(config) and not header["structure"]
        # The random start is overwritten, so it must leave no trace.
        with without_weights() if lazily else torch.random.fork_rng(devices=[]):
            model = config.build(header["vocab_size"])
            rebuild_structure(model, header["structure"])
        unpack(Packed(load_file(folder / WEIGHTS_FILE), header["packed"]), model, lazily)
        context = int(header["context"])
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot load the model in {folder}: {reason}. Restore it from a copy.") from None
    return Bundle(model.eval(), Tokenizer.load(folder), context)


def _is_hub_decoder(config: ModelConfig) -> bool:
    return (
        isinstance(config, HuggingFaceConfig) and config.task() == "causal" and CODE_HOME not in config.config
    )
