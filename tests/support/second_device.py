"""A pytest plugin that simulates an accelerator, on which an operation fails if it is given a tensor of the CPU's.

It also fails where Apple's MPS would: on an operator with no kernel there, or in float64.

Its tensors lie in the CPU's memory, and its operators are the CPU's. PyTorch cannot forget a device, so the tests
that use this one run in a process of their own. `usage` counts what would cost a GPU time and memory.
"""

import functools
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchgen
import yaml
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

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
# The host waits for these, to read a value or to learn the shape of their result.
_WAITING = {
    "_linalg_check_errors",
    "_local_scalar_dense",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}


@dataclass
class Usage:
    """In bytes, but for the counts of calls. A copy in either direction is a synchronization, as on CUDA."""

    capacity: int = 16 * 10**9
    taken_by_others: int = 0
    allocated: int = 0
    peak: int = 0
    uploaded: int = 0
    synchronizations: int = 0
    calls: int = 0

    def reset(self):
        vars(self).update(vars(Usage(allocated=self.allocated, peak=self.allocated)))

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


usage = Usage()
_counted = weakref.WeakSet()  # Storages.
_generators = weakref.WeakValueDictionary()


class _Module(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_properties(self, device=None):
        return SimpleNamespace(total_memory=usage.capacity)

    def mem_get_info(self, device=None):
        return usage.capacity - usage.taken_by_others - usage.allocated, usage.capacity

    def memory_allocated(self, device=None):
        return usage.allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return usage.peak

    def synchronize(self, device=None):
        usage.synchronizations += 1

    def empty_cache(self):
        """It caches nothing."""


class _Generator(torch.Generator):
    """PyTorch cannot make one for this device, so it is the CPU's, and known by its address."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        if _is_here(torch.device(device)):
            _generators[self._cdata] = self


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
    if storage not in _counted:
        _counted.add(storage)
        usage.allocate(storage.nbytes())
        weakref.finalize(storage, usage.allocate, -storage.nbytes())
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), DEVICE, storage.nbytes())
    same.on_cpu = storage  # It lives for as long as any tensor on the device uses it.
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, into, same, *layout)


def _on_cpu(tensor):
    if not _is_here(tensor):
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage().on_cpu
    return torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _cloned(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. PyTorch would call this device's allocator, and it has none."""
    if not _is_here(storage.device):
        return clone(storage)
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(clone(storage.on_cpu))).untyped_storage()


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
    if any(isinstance(leaf, torch._C.Generator) and leaf._cdata not in _generators for leaf in leaves):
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


def _count(operator, arguments, keywords):
    usage.calls += 1
    if operator in _CROSSING:
        copies_into = operator is aten.copy_.default
        source = arguments[copies_into]
        target = arguments[0] if copies_into else keywords.get("device") or source
        if _is_here(source) != _is_here(target):
            usage.synchronizations += 1
            dtype = target.dtype if copies_into else keywords.get("dtype") or source.dtype
            # CUDA changes the type on the host, before the copy.
            usage.uploaded += source.numel() * dtype.itemsize if _is_here(target) else 0
    elif operator in _INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        usage.uploaded += sum(index.nbytes for index in indices if index.is_cpu)
        usage.synchronizations += any(index.is_cpu or index.dtype == torch.bool for index in indices)
    elif operator.overloadpacket.__name__ in _WAITING:
        usage.synchronizations += 1


def _run(operator, *arguments, **keywords):
    if operator.is_view or (torch.Tag.inplace_view in operator.tags and operator is not aten.resize_.default):
        return operator.redispatch(_CPU_KERNELS, *arguments, **keywords)
    if operator is aten._copy_from.default:
        _count(aten.copy_.default, arguments[1::-1], {})
        _on_cpu(arguments[1]).copy_(_on_cpu(arguments[0]))
        return arguments[1]
    _check_devices(operator, arguments, keywords)
    _require_kernel_of_mps(operator)
    _count(operator, arguments, keywords)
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


def _linear_under_autocast(*arguments):
    """No other operator changes its type here."""
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return aten.linear.default(*_mapped(lambda tensor: tensor.to(dtype), arguments))


_library = torch.library.Library("_", "IMPL")
_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_library.fallback(_run, "PrivateUse1")
# `torch.tensor` calls these behind the mode's back, where a fallback does not work.
_aten = torch.library.Library("aten", "IMPL")
for _operator in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
    _aten.impl(_operator, functools.partial(_run, _operator), "PrivateUse1")
_aten.impl(aten.linear.default, _linear_under_autocast, "AutocastPrivateUse1")
# A parameter keeps its identity when it is moved, as on a real device.
torch.__future__.set_swap_module_params_on_conversion(True)
torch.Generator = _Generator
torch.UntypedStorage.clone = _cloned
# The tracer's own passes call operators in a form that no mode can pass on.
torch.onnx.export = _disable_current_modes()(torch.onnx.export)
devices._present = lambda: {NAME: True, "cpu": True}


@contextmanager
def simulating():
    usage.reset()
    with _WholeOperators(), torch.autograd.set_multithreading_enabled(False):
        yield


@pytest.fixture(autouse=True)
def _simulating():
    with simulating():
        yield
