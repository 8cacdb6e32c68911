"""MEAD's npz archive of weights. It holds no settings, so it is checked by reading it into a new model."""

from pathlib import Path

import torch

from parelm.core.errors import UserError
from parelm.exporters.verify import Agreement, compare_runtime
from parelm.models.io.folder import Bundle
from parelm.models.io.initial_weights import load_named
from parelm.models.io.mead import check_mead_shape, read_npz, write_npz
from parelm.models.surgery.structure import describe_structure
from parelm.runtimes.pytorch import TorchRuntime


def check_npz(bundle: Bundle) -> None:
    check_mead_shape(bundle.model)
    if edits := describe_structure(bundle.model):
        raise UserError(f"{edits[0]['module']} has been reshaped, which MEAD has no layer for.")


def write_and_compare_npz(bundle: Bundle, path: Path) -> Agreement:
    write_npz(bundle.model, path)
    with torch.random.fork_rng(devices=[]):
        twin = bundle.model.config.build(bundle.model.vocab_size).eval()
    load_named(twin, read_npz(path, twin), str(path))
    return compare_runtime(bundle, TorchRuntime(Bundle(twin, bundle.tokenizer, bundle.context)), 1e-3)
