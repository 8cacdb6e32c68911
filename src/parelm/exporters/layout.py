"""A model's tensors under the names and settings of transformers, from which both exports are written."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import RESPELLINGS
from parelm.data.tokenizers.pairs import Framing
from parelm.formats.base import Quantized
from parelm.models.families.registry import CODE_HOME
from parelm.models.io.folder import Bundle
from parelm.models.io.packing import check_record, stored_buffers
from parelm.models.record import record_of
from parelm.models.surgery.structure import describe_structure
from parelm.models.weights import Weight, weights_of


@dataclass(frozen=True)
class Exported:
    config: dict[str, Any]
    weights: dict[str, Weight]
    quantized: dict[str, Quantized]
    buffers: dict[str, Tensor]  # Those that a checkpoint holds.


def exported(bundle: Bundle) -> Exported:
    config, names = bundle.model.huggingface_layout()
    if CODE_HOME in config:
        raise UserError("This model needs Python code of its own, which an export cannot hold.")
    if edits := describe_structure(bundle.model):
        raise UserError(
            f"{edits[0]['module']} is {edits[0]['edit'].replace('_', ' ')}, which transformers and llama.cpp have "
            "no layer for."
        )
    tokenizer, record, weights = bundle.tokenizer, record_of(bundle.model), weights_of(bundle.model)
    for weight in weights.values():
        check_record(weight, record)
    if RESPELLINGS in tokenizer.settings:
        raise UserError("transformers and llama.cpp cannot reproduce a fastBPE vocabulary.")
    start = tokenizer.start_id
    if bundle.model.task == "causal" and "n_positions" not in config:
        config.setdefault("max_position_embeddings", bundle.model.max_context or bundle.context)
    ends = config.get("eos_token_id")
    if bundle.model.task == "seq2seq":
        framing = Framing(tokenizer, bundle.context)
        config |= {"decoder_start_token_id": framing.target_begin, "eos_token_id": framing.target_end}
    elif bundle.model.task == "causal" and tokenizer.eos_id not in (
        ends if isinstance(ends, list) else [ends]
    ):
        # They are an architecture's defaults.
        config |= {"bos_token_id": start, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}
    return Exported(
        {"bos_token_id": start} | config,
        {names[name]: weight for name, weight in weights.items()},
        {names[name]: quantized for name, quantized in record.quantized.items()},
        stored_buffers(bundle.model),
    )
