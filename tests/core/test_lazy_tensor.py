import copy

import pytest
import torch
from torch.nn import functional

from parelm.core import lazy_tensor
from parelm.core.lazy_tensor import LazyTensor, in_memory, loaded


def lazy(values, reads=None):
    def read(rows):
        found = values[rows].clone()
        if reads is not None:
            reads.append(found.numel())
        return found

    return LazyTensor(values, read)


USES = {
    "sum": lambda w: w.sum(0),
    "slice of a slice": lambda w: w[3:20][2:-4],
    "empty slice": lambda w: w[5:5],
    "stride": lambda w: w[1::3],
    "columns": lambda w: w[:, 2:7],
    "row": lambda w: w[-2],
    "value": lambda w: w[3, 4],
    "indices": lambda w: w[4:][torch.tensor([7, 0, -1, 7])],
    "mask": lambda w: w[torch.arange(24) % 3 == 0],
    "transposed rows": lambda w: w.T[2:5],
    "twice transposed": lambda w: w[2:].t().t(),
    "view": lambda w: w.view(4, 6, 10)[1:3].flatten(1),
    "split": lambda w: torch.stack(w.split(8)[1:]),
    "chunked columns": lambda w: w.chunk(2, 1)[1],
    "linear": lambda w: functional.linear(torch.arange(60.0).view(2, 3, 10), w[1:], torch.ones(23)),
    "linear of some rows": lambda w: functional.linear(torch.arange(90.0).view(9, 10) / 90, w[1:]),
    "conv1d": lambda w: torch.addmm(torch.ones(10), torch.arange(48.0).view(2, 24), w),
    "embedding": lambda w: functional.embedding(torch.tensor([[1, 23], [5, 1]]), w),
    "with itself": lambda w: w @ w.T,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_it_gives_what_its_values_would(use, mode, monkeypatch):
    monkeypatch.setattr(lazy_tensor, "_TILE_ELEMENTS", 50)
    values = torch.randn(24, 10)
    weight = torch.nn.Parameter(lazy(values))
    with mode():
        torch.testing.assert_close(in_memory(USES[use](weight)), USES[use](values))


def test_a_product_and_its_gradient_read_only_tiles_and_shapes_read_nothing(monkeypatch):
    monkeypatch.setattr(lazy_tensor, "_TILE_ELEMENTS", 50)
    values, reads, x = torch.randn(24, 10), [], torch.randn(3, 10, requires_grad=True)
    weight = lazy(values, reads)
    assert weight.detach().T[None].shape == (1, 10, 24)
    assert not reads
    (gradient,) = torch.autograd.grad(functional.linear(x, weight).square().sum(), x)
    torch.testing.assert_close(gradient, 2 * x @ values.T @ values)
    assert (max(reads), sum(reads)) == (50, 2 * values.numel())


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: w.T[None][0].copy_(torch.ones(10, 24)),
        lambda w: next(iter(w)).add_(1),
        lambda w: torch.add(torch.ones(24, 10), 1, out=w),
        lambda w: torch._foreach_mul_([w], 2.0),
    ],
)
def test_a_write_is_refused_and_never_lost(write):
    with pytest.raises(RuntimeError, match="not loaded"):
        write(lazy(torch.randn(24, 10)))


def test_it_can_change_while_it_is_loaded_and_its_source_and_copies_do_not():
    values = torch.randn(24, 10)
    weight, before = LazyTensor(values, values.__getitem__), values.clone()
    other = copy.deepcopy(weight)
    with loaded([weight]):
        weight[2:].T.mul_(2)
        assert torch.equal(weight[2:], 2 * before[2:])
        assert torch.equal(other, before)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_a_product_of_few_rows_gives_every_thread_a_part_of_each_tile(threads, monkeypatch):
    monkeypatch.setattr(lazy_tensor, "_TILE_ELEMENTS", 70)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    values, reads, x = torch.randn(37, 10), [], torch.randn(9, 10)
    torch.testing.assert_close(functional.linear(x, lazy(values, reads)), x @ values.T)
    assert {count % (10 * threads) for count in reads[:-1]} == {0}
