"""An SRU layer against torch.nn.LSTM: a forward and backward pass, 512 wide, 128 steps, batch 32, in float32."""

import statistics
import time

import torch

from parelm.core.allocator import reuse_memory
from parelm.layers.sru.layer import SRULayer

from targets import at_least, finish


def seconds(layer: torch.nn.Module, x: torch.Tensor) -> float:
    began = time.perf_counter()
    layer(x)[0].sum().backward()
    return time.perf_counter() - began


def main() -> None:
    reuse_memory()  # As training commands do. It holds for both layers.
    x = torch.randn(32, 128, 512, requires_grad=True)
    sru, lstm = SRULayer(512, 512), torch.nn.LSTM(512, 512)
    time_first = x.detach().transpose(0, 1).contiguous().requires_grad_()  # Each gets its own best layout.
    rounds = [(seconds(sru, x), seconds(lstm, time_first)) for _ in range(23)][3:]
    ratios = sorted(theirs / ours for ours, theirs in rounds)
    ours, theirs = (1000 * statistics.median(timings) for timings in zip(*rounds, strict=True))
    print(f"SRU {ours:.0f} ms, LSTM {theirs:.0f} ms; ratios from {ratios[0]:.2f} to {ratios[-1]:.2f}")
    finish(at_least("times as fast as the LSTM", statistics.median(ratios), 2))


if __name__ == "__main__":
    main()
