"""An adapter by itself, in peft's folder."""

import json
import shutil
from pathlib import Path

from parelm.core.errors import UserError
from parelm.exporters.verify import Agreement, compare_runtime
from parelm.exporters.verify_tokens import MismatchError
from parelm.models.io.adapter_folder import ADAPTER_HEADER, adapter_in, base_of, lies_beside_weights
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import pretrained_file
from parelm.models.io.loading import load_frozen
from parelm.models.io.peft_folder import ADAPTER_CONFIG, is_from_mlx, read_settings, weights_file
from parelm.models.record import tuning_of
from parelm.runtimes.pytorch import TorchRuntime

_TOLERANCE = 1e-3


def check_peft(bundle: Bundle) -> None:
    if tuning_of(bundle.model).adapter is None:
        raise UserError(
            "This model has no adapter to export. One stays apart when `lora` alone trains a Hugging Face model "
            "that is not compressed."
        )


def write_and_compare_peft(bundle: Bundle, folder: Path, _: bool) -> Agreement:
    source = str(tuning_of(bundle.model).adapter)
    if adapter_in(source) is None:
        raise UserError(
            "The files of this model's adapter are gone. Export its folder, and not the loaded model."
        )
    if is_from_mlx(source):
        raise UserError(
            f"{source} is from mlx-lm, whose layers need not have peft's names. Export it whole, to hf."
        )
    folder.mkdir()
    shutil.copyfile(weights_file(source), folder / weights_file(source).name)
    settings = read_settings(source)
    if not lies_beside_weights(source):
        with base_of(source) as base:
            if Path(base).is_dir():  # A relative path would not lead there from the new folder.
                settings["base_model_name_or_path"] = str(Path(base).resolve())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    if (header := pretrained_file(source, ADAPTER_HEADER)) is not None:
        shutil.copyfile(header, folder / ADAPTER_HEADER)
    bundle.tokenizer.save(folder)
    try:
        return compare_runtime(bundle, TorchRuntime(load_frozen(folder)), _TOLERANCE)
    except MismatchError:
        raise UserError(
            f"The model is no longer what the adapter {source} makes of its base. Export it whole, to hf."
        ) from None
