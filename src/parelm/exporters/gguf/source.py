"""`--source-gguf`: llama.cpp's own conversion of a model, written again with that model's codes."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from parelm.core.errors import UserError, warn_once
from parelm.core.files import shell_line
from parelm.exporters.gguf.matching import HALF_TYPES, Origin, find_tuned, match_rows
from parelm.exporters.gguf.writer import packed_rows
from parelm.formats.blocks import BlockFormat, Bytes, Weighting
from parelm.formats.gguf import GGUF_FORMATS
from parelm.formats.gguf_file import Entry, GgufFile, read_gguf, shards_of
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.adapter_folder import adapter_in
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import locate
from parelm.models.io.loading import own_folder
from parelm.models.record import record_of, tuning_of
from parelm.models.weights import Weight, weights_of

log = logging.getLogger(__name__)

# llama.cpp's quantizer leaves these in 16 bits: they choose among paths, or are not used in a matrix product.
_KEPT = re.compile(
    r"altup|laurel|per_layer_model_proj|position_embd|ffn_gate_inp|ffn_router|indexer|engram_gate|hc_|attn_rel_b"
    r"|_res_query|_clip\.|mudd_|conv[12]d|[._]conv\.|conv_|time_mix_([wvag]\d|first|decay_w|lerp)"
)
_ROUNDED_AT_ONCE = 1 << 24  # Weights.
_CONVERT_AGAIN = "Convert the model with: python convert_hf_to_gguf.py MODEL --outtype auto"


def is_quantizable(entry: Entry) -> bool:
    """A converter writes in float32 most of what must stay so."""
    is_matrix = entry.name.endswith(".weight") and entry.rows > 1 and entry.shape[-1] % 32 == 0
    return is_matrix and entry.type in HALF_TYPES and not _KEPT.search(entry.name)


def converter_remedy(bundle: Bundle, model_name: str | None) -> str | None:
    """The two commands that make a GGUF file of a causal model whose family has no file here."""
    model = bundle.model
    if not (isinstance(model, HuggingFaceModel) and model.task == "causal" and model.family is None):
        return None
    # The converter reads only a plain Hugging Face model.
    if model_name is None or own_folder(model_name) or adapter_in(model_name):
        model_name, remote = "HF_FOLDER", []
    else:
        remote = [] if locate(model_name).is_folder else ["--remote"]
    commands = (
        shell_line("python", "convert_hf_to_gguf.py", *remote, model_name, "--outfile", "source.gguf"),
        shell_line("parelm", "shrink", model_name, "--source-gguf", "source.gguf"),
    )
    return "If llama.cpp converts this family, its own file can be quantized:\n  " + "\n  ".join(commands)


def read_source(path: Path) -> GgufFile:
    file = read_gguf(path)
    for entry in file.entries:
        if entry.type not in (*HALF_TYPES, "F32", "I32"):
            raise UserError(f"{path} is already quantized: {entry.name} is {entry.type}. {_CONVERT_AGAIN}")
    if not any(map(is_quantizable, file.entries)):
        raise UserError(f"{path} has no 16-bit matrices with rows that 32 divides. {_CONVERT_AGAIN}")
    return file


@dataclass(frozen=True)
class SourceGguf:
    path: Path  # The first, of a split file.
    file: GgufFile
    origins: dict[str, list[Origin]]  # Of the file's matrices that are the model's.

    @classmethod
    def of(cls, path: Path, original: Bundle) -> "SourceGguf":
        file, weights = read_source(path), weights_of(original.model).values()
        matrices = [
            weight
            for weight in weights
            if weight.is_compressible and (weight.parameter.ndim == 2 or weight.is_experts)
        ]
        origins = match_rows(list(filter(is_quantizable, file.entries)), matrices)
        source = cls(shards_of(path)[0], file, origins)
        source._judge_matches(matrices, tuning_of(original.model).adapter)
        return source

    def _judge_matches(self, matrices: Sequence[Weight], adapter: str | None) -> None:
        if not (unmatched := self.unmatched):
            log.info("All %d matrices of %s are the model's", len(self.origins), self.path.name)
            return
        found = (
            f"{len(unmatched)} of the {len(unmatched) + len(self.origins)} matrices in {self.path}, such as "
            f"{unmatched[0].name}, match none of the model's"
        )
        if adapter is not None:
            raise UserError(
                f"{found}, so it lacks the adapter. Merge that with "
                f"`parelm export {adapter} --out merged --format hf`, and give that folder to the converter and "
                "to shrink."
            )
        if len(unmatched) > len(self.origins):
            raise UserError(f"{found}, so it is a file of another model. {_CONVERT_AGAIN}")
        matched = self.stored_rows
        if tuned := find_tuned(unmatched, [weight for weight in matrices if weight.name not in matched]):
            raise UserError(
                f"{found}, and {tuned} differs as it would after fine-tuning. So it is a file of other weights. "
                f"{_CONVERT_AGAIN}"
            )
        warn_once(
            f"{found}. They keep the file's values, and are rounded without calibration. That is expected of layers "
            "that transformers does not run, and of those that the converter changes. If they are neither, the file "
            "is from other weights"
        )

    @property
    def unmatched(self) -> list[Entry]:
        return [
            entry for entry in self.file.entries if is_quantizable(entry) and entry.name not in self.origins
        ]

    @property
    def context(self) -> int | None:
        return self.file.value(f"{self.file.value('general.architecture')}.context_length")

    @property
    def stored_rows(self) -> dict[str, int]:
        """The file's rows that will be in each weight's format. It may repeat a weight, cut it short or pad it."""
        rows = Counter[str]()
        for entry in self.file.entries:
            if origins := self.origins.get(entry.name):
                for origin in origins:
                    rows[origin.weight] += len(origin.rows)
                rows[origins[0].weight] += entry.rows - sum(len(origin.rows) for origin in origins)
        return dict(rows)

    @property
    def groups(self) -> list[list[str]]:
        """The weights that must share a format, since the file has them in one tensor."""
        groups: list[set[str]] = []
        for origins in self.origins.values():
            if len(names := {origin.weight for origin in origins}) > 1:
                joined = names.union(*(group for group in groups if group & names))
                groups = [*(group for group in groups if not group & names), joined]
        return list(map(sorted, groups))

    def rounded(self, formats: Sequence[str]) -> list[Entry]:
        """The unmatched matrices, each in the first of these formats that fits its rows."""
        entries = []
        for entry in self.unmatched:
            fitting = [name for name in formats if entry.shape[-1] % GGUF_FORMATS[name].block == 0]
            if fitting:
                codes = functools.partial(_rounded, entry, GGUF_FORMATS[fitting[0]])
                entry = entry._replace(type=fitting[0].upper(), data=codes)
            entries.append(entry)
        return entries

    def write(self, model: LanguageModel, unmatched_formats: Sequence[str], path: Path) -> None:
        """`model` is the original, quantized. A matrix that is not quantized in it stays as the source has it."""
        quantized = record_of(model).quantized
        changed = {entry.name: entry for entry in self.rounded(unmatched_formats)}
        for entry in self.file.entries:
            origins = self.origins.get(entry.name, [])
            formats = {quantized[one.weight].format if one.weight in quantized else None for one in origins}
            if len(formats) > 1:
                warn_once(
                    f"{entry.name} stays in 16 bits, as its parts differ in format. Name them in gptq.groups"
                )
            elif formats and isinstance(number_format := formats.pop(), BlockFormat):
                codes = functools.partial(_gathered, model, entry.rows, origins)
                changed[entry.name] = entry._replace(type=number_format.name.upper(), data=codes)
        self.file.write_with([changed.get(entry.name, entry) for entry in self.file.entries], path)


def _gathered(model: LanguageModel, rows: int, origins: list[Origin]) -> Bytes:
    """In every format, zero bytes are the zeros of any padding."""
    weights, quantized, data = weights_of(model), record_of(model).quantized, np.empty(0, np.uint8)
    for origin in origins:
        packed = packed_rows(weights[origin.weight], quantized[origin.weight])
        data = data if len(data) else np.zeros((rows, packed.shape[1]), np.uint8)
        data[origin.places] = packed[origin.rows]
    return data


def _rounded(entry: Entry, number_format: BlockFormat) -> Bytes:
    """With the scales that lose least if all inputs count alike."""
    width = entry.shape[-1]
    weighting = Weighting.without_feedback(torch.ones(width), number_format.group)
    step = max(1, _ROUNDED_AT_ONCE // width)
    chunks = (
        torch.from_numpy(entry.floats(slice(start, start + step))) for start in range(0, entry.rows, step)
    )
    return np.concatenate(
        [number_format.gguf_bytes(number_format.search(chunk, weighting)) for chunk in chunks]
    )
