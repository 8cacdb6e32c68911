"""Compares one small forward and backward pass on a device with the CPU's, before any work is trusted to it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.lazy_tensor import LazyTensor, Stored

_VOCABULARY, _WIDTH, _LENGTH = 96, 64, 16
_HEADS, _KEY_HEADS = 4, 2
# Relative errors. The first leaves room for TF32, which a user may have turned on.
_FLOAT32_TOLERANCE, _BF16_TOLERANCE = 5e-3, 0.1


class _Block(nn.Module):
    """Grouped-query attention between a tied embedding and head, with one matrix that is read on demand."""

    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def drawn(rows: int) -> Tensor:
            return torch.randn(rows, _WIDTH, generator=generator) / _WIDTH**0.5

        self.table = nn.Parameter(drawn(_VOCABULARY))
        self.qkv = nn.Parameter(drawn(_WIDTH + 2 * _WIDTH * _KEY_HEADS // _HEADS))
        out = drawn(_WIDTH)
        self.out = nn.Parameter(LazyTensor(out, Stored(out.bfloat16())), requires_grad=False)
        self.ids = nn.Buffer(torch.randint(_VOCABULARY, (2, _LENGTH + 1), generator=generator))

    def forward(self) -> Tensor:
        x = functional.rms_norm(functional.embedding(self.ids[:, :-1], self.table), [_WIDTH], eps=1e-6)
        heads = functional.linear(x, self.qkv).unflatten(2, (-1, _WIDTH // _HEADS)).transpose(1, 2)
        query, key, value = heads.split([_HEADS, _KEY_HEADS, _KEY_HEADS], 1)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + functional.silu(functional.linear(mixed.transpose(1, 2).flatten(2), self.out))
        logits = functional.linear(x, self.table).flatten(0, 1).float()
        return functional.cross_entropy(logits, self.ids[:, 1:].flatten())


def _loss_and_gradients(device: torch.device, in_bf16: bool = False) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        block = _Block().to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            loss = block()
        return [part.detach().cpu() for part in (loss, *torch.autograd.grad(loss, [block.table, block.qkv]))]


def disagreement(device: torch.device, in_bf16: bool) -> str | None:
    """How the device's loss or gradients differ from the CPU's, or None if they do not."""
    pairs = zip(_loss_and_gradients(device, in_bf16), _loss_and_gradients(torch.device("cpu")), strict=True)
    error = float(torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).max())
    if error <= (_BF16_TOLERANCE if in_bf16 else _FLOAT32_TOLERANCE):
        return None
    return f"its results in {'bf16' if in_bf16 else 'float32'} differ from the CPU's by {error:.1%}"
