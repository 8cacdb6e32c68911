"""Compares a module of SRU kernels with the plain loop. As a script, it checks the GPU's."""

import torch

from parelm.layers.sru.recurrence import Inputs, recur_fused, recur_in_loop


def random_inputs(rows=3, length=6, width=5, device="cpu", dtype=torch.float32):
    shapes = (rows, length, 3, width), (rows, length, width), (2, width), (2, width), (rows, width)
    learned = [(2 * torch.randn(shape, dtype=dtype)).to(device).requires_grad_() for shape in shapes]
    keep, real = 2 * (torch.rand(rows, width) > 0.3).to(dtype), torch.rand(rows, length) > 0.2
    return Inputs(*learned, keep.to(device), real.to(device))


def check_kernels(kernels, tanh, **shape):
    inputs = random_inputs(**shape)
    fused, plain = recur_fused(kernels, inputs, tanh), recur_in_loop(inputs, tanh)
    upstream = [torch.randn_like(output) for output in plain]
    gradients = [torch.autograd.grad(outputs, inputs[:5], upstream) for outputs in (fused, plain)]
    torch.testing.assert_close([*fused, *gradients[0]], [*plain, *gradients[1]], atol=2e-4, rtol=2e-4)


def compile_for_cuda(kernel, tanh):
    """This needs no GPU, and finds what the interpreter lets pass."""
    import triton

    types = {"length": "i32", "width": "i32", "real": "*i1", "tanh": "constexpr", "block": "constexpr"}
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"tanh": tanh, "block": 128})
    return triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    from parelm.layers.sru import recurrence_gpu

    torch.manual_seed(0)
    for curved in (False, True):
        check_kernels(
            recurrence_gpu, curved, width=150, device="cuda" if torch.cuda.is_available() else "cpu"
        )
