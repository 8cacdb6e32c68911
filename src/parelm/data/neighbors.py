"""What a text's pairs of neighbors say of each token, as vectors (after Levy and Goldberg, 2014)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from parelm.data.stores.id_files import Ids

_RUNS, _RUN_TOKENS = 64, 1 << 16  # Of a longer text, evenly spaced. More would add time and memory alone.
_PRIOR_COUNT = 20  # Keeps a pair of rare tokens from looking certain.
_FREQUENCY_POWER = 0.25  # How much more a frequent token counts in the fit.
_SPARE_RANK = 16


def pair_counts(ids: Ids, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The distinct pairs [2, pairs], in order, and how often each occurs."""
    step = max(_RUN_TOKENS, -(-len(ids) // _RUNS))

    def numbered(start: int) -> NDArray[np.int64]:
        run = ids[start : start + _RUN_TOKENS + 1].astype(np.int64)
        return run[:-1] * vocab_size + run[1:]

    pairs, counts = np.unique(np.concatenate([*map(numbered, range(0, len(ids), step))]), return_counts=True)
    return torch.from_numpy(np.stack(np.divmod(pairs, vocab_size))), torch.from_numpy(counts).float()


def neighbor_vectors(ids: Ids, vocab_size: int, size: int) -> tuple[Tensor, Tensor]:
    """Two of [vocabulary, size], with rows of length 1 and the weightiest columns first.

    A row of the first times a row of the second is high if the first's token tends to come just before the second's.
    """
    pairs, counts = pair_counts(ids, vocab_size)
    totals = 1 + torch.zeros(2, vocab_size).scatter_add(1, pairs, counts.expand(2, -1))
    affinity = torch.log1p(counts * counts.sum() / (totals + _PRIOR_COUNT).gather(1, pairs).prod(0))
    weights = (totals / counts.sum()) ** _FREQUENCY_POWER
    weighted = affinity * weights.gather(1, pairs).prod(0)
    matrix = torch.sparse_coo_tensor(
        pairs, weighted, (vocab_size,) * 2, is_coalesced=True, check_invariants=False
    )
    with torch.random.fork_rng(devices=[]):  # Of several processes, only the first does this.
        leading, _, following = torch.svd_lowrank(matrix, min(vocab_size, size + _SPARE_RANK), niter=3)

    def finished(vectors: Tensor, weight: Tensor) -> Tensor:
        vectors = functional.pad(vectors / weight[:, None], (0, size - vectors.shape[1]))  # Or cuts.
        return functional.normalize(vectors - vectors.mean(0), dim=1)

    return finished(matrix @ following, weights[0]), finished(matrix.T @ leading, weights[1])
