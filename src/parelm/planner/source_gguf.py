"""Sizes for `--source-gguf`. They follow the file's tensors, which may join, repeat or leave out the model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from parelm.compression.quantization.gptq import GptqConfig
from parelm.data.tokenizers.training import TokenizerConfig
from parelm.exporters.gguf.source import SourceGguf
from parelm.models.io.folder import Bundle
from parelm.models.weights import weights_of
from parelm.planner.decoders import Sizing
from parelm.planner.file_size import CHOICES, MOST_BITS, Sizes, UnreachableSize, fast_choices
from parelm.planner.shapes import PruningPlan
from parelm.recipes.budget import BudgetConfig

# For unmatched matrices: the format for rows that 256 divides, and for others. Fewer bits would need calibration.
_LADDER = (["q4_k", "iq4_nl"], ["q5_k", "q5_0"], ["q6_k", "q8_0"], ["q8_0"])
# Of the matrices' bytes. Nothing says what unmatched ones lose, so they may take this beyond their share.
_BENEFIT_OF_DOUBT = 0.02


@dataclass(frozen=True, kw_only=True)
class SourceSizing(Sizing):
    gptq: dict[str, Any]  # The keys that tell it how the file holds the model.
    unmatched: list[str]  # Their formats.

    def least(self, formats: list[str]) -> int:
        candidates = GptqConfig(choices=formats, **self.gptq).candidates(self.bundle.model)
        return self.overhead + sum(min(costs.values()) for costs in candidates.values())


def source_sizes(source: SourceGguf, original: Bundle) -> Sizes:
    sizing = _sizing(source, original, _LADDER[0])
    weights = round((sizing.least(["q8_0"]) - sizing.overhead) * 8 / MOST_BITS)
    return Sizes(sizing.least(CHOICES["gguf"]), sizing.overhead, weights)


def source_sizing(source: SourceGguf, original: Bundle, budget: BudgetConfig) -> SourceSizing:
    """Unmatched matrices get the most bits that their share of the size pays for."""
    choices = fast_choices() if budget.prefer == "speed" else CHOICES["gguf"]
    sizes = source_sizes(source, original)
    if sizes.least > budget.size:
        raise UnreachableSize.naming("gguf", budget.size, sizes.least, " A source file cannot be pruned.")
    spare = _BENEFIT_OF_DOUBT * (budget.size - sizes.overhead)
    weights = sum(entry.rows * entry.shape[-1] for entry in source.unmatched)
    for formats in reversed(_LADDER[1:]):
        sizing = _sizing(source, original, formats)
        share = weights * (budget.size - sizing.overhead) / sizes.weights
        is_possible = set(formats) <= set(choices) and sizing.least(choices) <= budget.size
        if is_possible and _rounded_bytes(source, formats) <= share + spare:
            return sizing
    return _sizing(source, original, _LADDER[0])


def _rounded_bytes(source: SourceGguf, formats: Sequence[str]) -> int:
    return sum(entry.bytes for entry in source.rounded(formats))


def _sizing(source: SourceGguf, original: Bundle, unmatched: list[str]) -> SourceSizing:
    weights, rows, file = weights_of(original.model), source.stored_rows, source.file
    gptq = {
        "exclude": [name for name, weight in weights.items() if weight.is_compressible and name not in rows],
        "groups": source.groups,
        "stored_rows": {
            name: count
            for name, count in rows.items()
            if count * weights[name].inputs != weights[name].parameter.numel()
        },
    }
    matrices = [*source.unmatched, *(entry for entry in file.entries if entry.name in source.origins)]
    # In another format, a matrix may need more padding.
    others = file.size_with(file.entries) - sum(entry.bytes - file.alignment for entry in matrices)
    overhead, reason = others + _rounded_bytes(source, unmatched), "It fits by quantization alone."
    tokens = TokenizerConfig(kind="model")
    return SourceSizing(
        original, original, PruningPlan(), tokens, overhead, reason, gptq=gptq, unmatched=unmatched
    )
