"""Choosing a device, and asking it about memory and randomness."""

import functools
import os
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from parelm.core.device_check import disagreement
from parelm.core.errors import UserError, warn_once

BATCH_SHARE = 1 / 16  # Of a GPU's memory, for the tensors of one batch.
_TOKEN_BYTES = 250_000  # In one block of a wide model.
_LARGEST_BATCH = 32_768


@functools.cache
def _follow_cpu_quota() -> None:
    """PyTorch counts the host's cores. Under a container's quota so many threads only wait for each other."""
    if "OMP_NUM_THREADS" not in os.environ and (allowed := usable_cpus()) < torch.get_num_threads():
        torch.set_num_threads(allowed)


def usable_cpus() -> int:
    from joblib import cpu_count

    return int(cpu_count())


def thread_count() -> int:
    """For llama.cpp and ONNX Runtime, which get as many as PyTorch."""
    _follow_cpu_quota()
    return torch.get_num_threads()


def _present() -> dict[str, bool]:
    """In the order in which `auto` prefers them."""
    return {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}


def named_device(name: str) -> torch.device:
    """Nothing has run on it yet."""
    _follow_cpu_quota()
    present = _present()
    if name == "auto":
        return torch.device(next(kind for kind, available in present.items() if available))
    kind, _, index = name.partition(":")
    if kind not in present or (index and not index.isdecimal()):
        raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if not present[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise UserError(f"PyTorch finds no device '{name}' on this machine. Use --device cpu.")
    return torch.device(name)


def choose_device(name: str = "auto") -> torch.device:
    """One that has passed a small test. If it fails, `auto` takes the CPU."""
    device = named_device(name)
    if name == "auto" and (fault := _fault_of(device)) is not None:
        warn_once(f"Using the CPU, because {device} failed a small test: {fault}")
        return torch.device("cpu")
    require_sound(device)
    return device


def require_sound(device: torch.device) -> None:
    if (fault := _fault_of(device)) is not None:
        raise UserError(f"{device} failed a small test: {fault}. Use --device cpu.")


@functools.cache
def _fault_of(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    try:
        fault = disagreement(device, in_bf16=False)
        return disagreement(device, in_bf16=True) if fault is None and has_fast_bf16(device) else fault
    except Exception as error:  # Each backend has classes of its own.
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@functools.cache
def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


@functools.cache
def has_fast_int8(device: torch.device) -> bool:
    return (
        device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(torch.cpu._is_vnni_supported())
    )


def capacity_bytes(device: torch.device) -> int:
    """All that a process could have, under any limit of its container's or its own.

    Whatever changes a result is sized by this, so that a resumed run decides alike.
    """
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def memory_bytes(device: torch.device) -> int:
    """What is free on a GPU, with what PyTorch has cached there. A CPU can page out the rest, so it has all."""
    if device.type == "cpu":
        return capacity_bytes(device)
    if device.type == "mps":  # It shares the host's memory.
        used = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - used
        return max(0, min(capacity_bytes(device) - used, psutil.virtual_memory().available + cached))
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def batch_items(device: torch.device, on_cpu: int, item_bytes: float = _TOKEN_BYTES) -> int:
    """The tokens or rows of one batch. A GPU is kept busy only by more than a CPU wants."""
    if device.type == "cpu":
        return on_cpu
    return max(on_cpu, min(_LARGEST_BATCH, int(BATCH_SHARE * capacity_bytes(device) / item_bytes)))


def repeatable_attention(device: torch.device) -> AbstractContextManager[None]:
    """CUDA's fused attention may sum its gradients in any order, and a last bit can change a code."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext()


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
