"""A pytest plugin that simulates an accelerator, on which an operation fails if it is given a tensor of the CPU's.

It also fails where Apple's MPS would: on an operator with no kernel there, or in float64.

Its tensors lie in the CPU's memory, and its operators are the CPU's. PyTorch cannot forget a device, so the tests
that use this one run in a process of their own.
"""

import functools
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from parelm.core import devices
from parelm.core.lazy_tensor import LazyTensor

aten = torch.ops.aten
NAME = "simulated"
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CROSSING = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
)
_memory = {}  # The CPU's storages by their address. They are never freed.


class _Module(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
DEVICE = torch.device(NAME, 0)


def _leaves(values):
    """As PyTorch's `tree_leaves`, which took most of the time. An operator's arguments nest only in lists."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        else:
            yield value


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, part) for part in value])
    return value


def _is_here(value):
    if isinstance(value, torch.Tensor):
        return not value.is_cpu and value.device == DEVICE
    return isinstance(value, torch.device) and value.type == NAME


def _on_device(tensor, into=None):
    if tensor.dtype == torch.float64:
        raise RuntimeError("MPS has no float64")
    storage = tensor.untyped_storage()
    _memory[storage.data_ptr()] = storage
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), DEVICE, storage.nbytes())
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, into, same, *layout)


def _on_cpu(tensor):
    if not _is_here(tensor):
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = _memory[tensor.untyped_storage().data_ptr()]
    return torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _check_devices(operator, arguments, keywords):
    """As on CUDA, a lone number may come from the CPU, and so may the indices into a tensor on the device."""
    given = (
        (arguments[0], arguments[2:])
        if operator in _INDEXING and _is_here(arguments[0])
        else (arguments, tuple(keywords.values()))
    )
    leaves = list(_leaves(given))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if (
        operator not in _CROSSING
        and any(map(_is_here, tensors))
        and any(one.is_cpu and one.ndim for one in tensors)
    ):
        raise RuntimeError(f"{operator} was given tensors on both devices")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{operator} was given a generator of the CPU's")


@functools.cache
def _operators_of_mps():
    """From PyTorch's own list of each operator's kernels."""
    listed = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(listed.read_text(), yaml.CSafeLoader)
    }

    def has_kernel(entry):
        devices = ", ".join(entry.get("dispatch", {})).split(", ")
        if "MPS" in devices or any(device.startswith("Composite") for device in devices):
            return True
        if "structured_delegate" in entry:
            return has_kernel(entries[entry["structured_delegate"]])
        return "dispatch" not in entry

    return {name for name, entry in entries.items() if has_kernel(entry)}


@functools.cache
def _require_kernel_of_mps(operator):
    if operator.name().removeprefix("aten::") not in _operators_of_mps():
        raise RuntimeError(f"MPS has no kernel for {operator}")


def _run(operator, *arguments, **keywords):
    if operator.is_view or (torch.Tag.inplace_view in operator.tags and operator is not aten.resize_.default):
        return operator.redispatch(_CPU_KERNELS, *arguments, **keywords)
    if operator is aten._copy_from.default:
        _on_cpu(arguments[1]).copy_(_on_cpu(arguments[0]))
        return arguments[1]
    _check_devices(operator, arguments, keywords)
    _require_kernel_of_mps(operator)
    stays = keywords.get("device") is None or _is_here(keywords["device"])
    originals = {}

    def unwrapped(tensor):
        found = _on_cpu(tensor)
        originals[id(found)] = tensor, found
        return found

    def wrapped(tensor):
        if id(tensor) not in originals:
            return _on_device(tensor) if stays else tensor
        original = originals[id(tensor)][0]
        return original if original.shape == tensor.shape else _on_device(tensor, original)

    arguments = _mapped(unwrapped, arguments)
    keywords = {name: _mapped(unwrapped, value) for name, value in keywords.items()}
    if _is_here(keywords.get("device")):
        keywords["device"] = torch.device("cpu")
    if operator is aten._to_copy.default:
        keywords["non_blocking"] = False
    return _mapped(wrapped, operator(*arguments, **keywords))


class _WholeOperators(TorchDispatchMode):
    """Before PyTorch can break them into those that it expects of a new device, which the CPU may lack."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if LazyTensor in types:  # It goes first.
            return NotImplemented
        if operator.is_view or not any(map(_is_here, _leaves((*arguments, *keywords.values())))):
            return operator(*arguments, **keywords)
        return _run(operator, *arguments, **keywords)


_library = torch.library.Library("_", "IMPL")
_library.fallback(_run, "PrivateUse1")
# `torch.tensor` calls these behind the mode's back, where a fallback does not work.
_aten = torch.library.Library("aten", "IMPL")
for _operator in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
    _aten.impl(_operator, functools.partial(_run, _operator), "PrivateUse1")
# A parameter keeps its identity when it is moved, as on a real device.
torch.__future__.set_swap_module_params_on_conversion(True)


def _choose_device(name="auto", choose=devices.choose_device):
    return DEVICE if name == NAME else choose("cpu" if name == "auto" else name)


devices.choose_device = _choose_device


@pytest.fixture(autouse=True)
def _whole_operators():
    with _WholeOperators(), torch.autograd.set_multithreading_enabled(False):
        yield
    _memory.clear()
