import pytest
import torch
from torch import nn

from parelm.optim.gradients import limit_gradients

from support import tiny, training


def embedding_with_gradient(sparse):
    torch.manual_seed(0)
    embedding = nn.Embedding(6, 3, sparse=sparse)
    (embedding(torch.tensor([1, 4, 1, 1])) * torch.randn(4, 3)).sum().backward()
    return embedding.weight


@pytest.mark.parametrize("most_norm", [None, 0.5, 100])
@pytest.mark.parametrize("most_value", [None, 0.4])
def test_a_sparse_gradient_with_repeated_ids_is_limited_as_pytorch_limits_a_dense_one(most_norm, most_value):
    ours, theirs = embedding_with_gradient(True), embedding_with_gradient(False)
    assert limit_gradients([ours], most_norm, most_value) == pytest.approx(float(theirs.grad.norm()))
    nn.utils.clip_grad_value_(theirs, most_value or torch.inf)
    nn.utils.clip_grad_norm_(theirs, most_norm or torch.inf)
    assert ours.grad.is_sparse
    assert torch.allclose(ours.grad.to_dense(), theirs.grad)


def test_a_model_with_a_sparse_embedding_trains_as_a_dense_one_does():
    dense, sparse = tiny.model(tie=False), tiny.model(tie=False)
    sparse.embedding.sparse = True
    for model in (dense, sparse):
        list(training.trainer(model, steps=3, clip=0.1, optimizer="sgd").steps())
    assert torch.allclose(sparse.embedding.weight, dense.embedding.weight, atol=1e-6)


def test_clamping_does_not_hide_an_overflow():
    weight = embedding_with_gradient(False)
    weight.grad[1, 0] = torch.inf
    assert limit_gradients([weight], 1, 1).isinf()
