"""Choosing a device, and asking it about memory and randomness."""

import functools
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from parelm.core.errors import UserError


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


def choose_device(name: str = "auto") -> torch.device:
    _follow_cpu_quota()
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, available in present.items() if available))
    kind, _, index = name.partition(":")
    if kind not in present or (index and not index.isdecimal()):
        raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if not present[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise UserError(f"PyTorch finds no device '{name}' on this machine. Use --device cpu.")
    return torch.device(name)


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


def memory_bytes(device: torch.device) -> int:
    """All that a process could have, under any limit of its container's or its own."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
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
