"""Each row of a converted file is traced to the model's by its content."""

import pytest
import torch
from torch import nn

from parelm.exporters.gguf.matching import match_rows
from parelm.formats.gguf_file import read_gguf
from parelm.models.weights import weights_of

from support import gguf_files


def matrix(rows=8):
    return torch.randn(rows, 32).bfloat16()


def traced(matrices, tensors, tmp_path, dtype=torch.float16):
    """For each tensor that is found, the matrix and row behind each of its rows, or None for padding."""
    model = nn.ParameterDict({name: values.float() for name, values in matrices.items()})
    stored = {name: values.to(dtype) for name, values in tensors.items()}
    entries = read_gguf(gguf_files.write(tmp_path / "a.gguf", stored)).entries
    found = {}
    for name, origins in match_rows(entries, list(weights_of(model).values())).items():
        rows = found[name] = [None] * tensors[name].shape[:-1].numel()
        for origin in origins:
            for place, row in zip(origin.places, origin.rows, strict=True):
                rows[place] = origin.weight, row
    return found


def rows_of(name, rows=range(8)):
    return [(name, row) for row in rows]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_are_found_though_permuted_split_stacked_or_padded(dtype, tmp_path):
    a, b, c, d = (matrix() for _ in range(4))
    a[:, 0] = 1e-7  # Float16 has fewer digits for this than bfloat16.
    order = [0, 4, 1, 5, 2, 6, 3, 7]
    tensors = {
        "permuted": a[order],
        "top": b[:3],
        "bottom": b[3:],
        "stacked": torch.stack([d, c]),
        "padded": torch.cat([c, torch.zeros(2, 32)]),
    }
    assert traced({"a": a, "b": b, "c": c, "d": d}, tensors, tmp_path, dtype) == {
        "permuted": rows_of("a", order),
        "top": rows_of("b", range(3)),
        "bottom": rows_of("b", range(3, 8)),
        "stacked": rows_of("d") + rows_of("c"),
        "padded": [*rows_of("c"), None, None],
    }


def test_equal_rows_keep_their_order_and_their_matrix(tmp_path):
    a, b = matrix(), matrix()
    a[0] = a[5] = a[6] = b[0]
    a[2] = b[3] = 0
    assert traced({"a": a, "b": b}, {"x": b, "y": a}, tmp_path) == {"x": rows_of("b"), "y": rows_of("a")}


def test_repeated_blocks_pair_off_by_depth(tmp_path):
    same = matrix()
    tensors = {"blk.10.up": same, "blk.2.up": same, "blk.9.up": same}
    found = traced(dict.fromkeys("abc", same), tensors, tmp_path)
    assert found == {"blk.2.up": rows_of("a"), "blk.9.up": rows_of("b"), "blk.10.up": rows_of("c")}


def test_a_matrix_with_any_other_row_matches_nothing(tmp_path):
    a = matrix(32)
    changed = a.clone()
    changed[-1, -1] *= 1.01
    tensors = {"changed": changed, "transposed": a.T, "scaled": 2 * a, "columns": a.roll(2, 1), "same": a}
    assert traced({"a": a}, tensors, tmp_path).keys() == {"same"}
