"""A tensor that holds no values, and reads the rows that an operation needs from wherever they are stored.

Any code can read one as it would an ordinary tensor. Its views are lazy too, so a write to it is always refused,
and never lost. A product reads it a tile at a time, in the backward pass as well. Moved to a device it stays lazy:
what is stored is sent there as it is, or read from a copy that the device keeps, and only then becomes float32.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

Rows = slice | Tensor  # A run of rows, or their indices.
Reader = Callable[[Rows], Tensor]  # On the CPU.

CPU = torch.device("cpu")
ALL_ROWS = slice(None)
_TILE_ELEMENTS = 1 << 20
_DEVICE_TILE_ELEMENTS = 1 << 26  # A GPU has no cache to stay within, and each call costs it time.
_FEW_ROWS = range(8, 128)  # MKL shares such a product out badly among its threads.


class Source:
    """A stored tensor on the CPU, of which a device may keep a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.copy: Tensor | None = None

    def rows(self, rows: Rows, device: torch.device) -> Tensor:
        if self.copy is not None and self.copy.device == device:
            return self.copy[rows]
        if isinstance(rows, Tensor) and len(rows) >= len(self.tensor):  # Some would be sent twice.
            return self.tensor.to(device)[rows]
        return self.tensor[_on_cpu(rows)].to(device)


class DeviceReader(ABC):
    """A reader that can also work on a device, from its `sources`. Any other's results are sent there."""

    sources: Sequence[Source]

    @abstractmethod
    def __call__(self, rows: Rows, device: torch.device = CPU) -> Tensor: ...


def _on_cpu(rows: Rows) -> Rows:
    return rows if isinstance(rows, slice) else rows.cpu()


def read_on(read: Reader, rows: Rows, device: torch.device) -> Tensor:
    return read(rows, device) if isinstance(read, DeviceReader) else read(_on_cpu(rows)).to(device)


def sources_of(read: Reader) -> Sequence[Source]:
    return read.sources if isinstance(read, DeviceReader) else ()


class _Derived(DeviceReader):
    """`derive` makes its rows with a reader of the base's, which works on the same device."""

    def __init__(self, base: Reader, derive: Callable[[Reader, Rows], Tensor]) -> None:
        self._base, self._derive, self.sources = base, derive, sources_of(base)

    def __call__(self, rows: Rows, device: torch.device = CPU) -> Tensor:
        return self._derive(functools.partial(read_on, self._base, device=device), rows)


class Stored(DeviceReader):
    """Reads as float32 a tensor that is mapped from its file, most often in 16 bits."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.sources = tensor, [Source(tensor)]

    def __call__(self, rows: Rows, device: torch.device = CPU) -> Tensor:
        return self.sources[0].rows(rows, device).float().contiguous()

    @functools.cached_property
    def peak(self) -> float:
        return float(torch.stack(self.tensor.aminmax()).abs().max())


class LazyTensor(Tensor):
    read: Reader
    held: Tensor | None = None  # Its values, while they are `loaded`.
    transpose_of: "LazyTensor | None" = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, read: Reader, device: torch.device | None = None) -> "LazyTensor":
        """`like` gives the shape and the type, and may be on the meta device."""
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device=device or torch.device("cpu")
            )

    def __init__(self, like: Tensor, read: Reader, device: torch.device | None = None) -> None:
        self.read = read

    def fetch(self, rows: Rows) -> Tensor:
        return read_on(self.read, rows, self.device)

    def whole(self) -> Tensor:
        return self.fetch(slice(0, len(self))) if self.held is None else self.held

    def read_from(self, read: Reader) -> None:
        """Gives it other values. Its earlier views keep theirs."""
        self.read = read
        if self.held is not None:
            self.load()

    def subtract_row(self, row: Tensor) -> None:
        """From every row, as it is read."""

        def shifted(read: Reader, rows: Rows) -> Tensor:
            values = read(rows)
            return values - row.to(values.device)

        self.read_from(_Derived(self.read, shifted))

    def load(self) -> None:
        values, self.held = self.held, None
        if values is None:
            values = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for rows, chunk in row_chunks(self, tile_elements(self)):
            values[rows] = chunk
        self.held = values

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().cpu().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyTensor":
        copied = LazyTensor(self, self.read, self.device).requires_grad_(self.requires_grad)
        vars(copied).update(vars(self), held=None if self.held is None else self.held.clone())
        return copied  # type: ignore[return-value]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(cls, _if_held, (arguments, keywords or {}))
        if operator._can_decompose():
            return operator.decompose(*arguments, **keywords)
        first = arguments[0]
        if operator._schema.is_mutable and any(map(is_lazy, tree_leaves((first, keywords.get("out"))))):
            raise RuntimeError(f"{operator} cannot change a weight that is not loaded")
        if is_lazy(first) and operator.is_view:
            # Autograd ties a view to its base, which is no inference tensor.
            with torch.inference_mode(False):
                return _view(operator, first, arguments[1:], keywords)
        if is_lazy(first) and operator is aten._to_copy.default and _only_moves(first, keywords):
            return LazyTensor(first, first.read, _indexed(keywords["device"]))
        if (found := _by_rows(operator, arguments, keywords)) is not None:
            return found
        arguments, keywords = tree_map_only(cls, cls.whole, (arguments, keywords))
        return operator(*arguments, **keywords)


def is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, LazyTensor) and tensor.held is None


def as_stored(tensor: Tensor) -> Tensor:
    """The ordinary tensor behind a lazy one, in its own type, if it has one. It is only to be read."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor.held is not None:
        return tensor.held
    if not isinstance(tensor.read, Stored):
        return tensor
    return tensor.read.tensor if tensor.is_cpu else tensor.read.sources[0].rows(ALL_ROWS, tensor.device)


def peak_of(tensor: Tensor) -> float:
    """The largest magnitude."""
    if isinstance(tensor, LazyTensor) and is_lazy(tensor) and isinstance(tensor.read, Stored):
        return tensor.read.peak
    chunks = (chunk for _, chunk in row_chunks(torch.atleast_1d(tensor)) if chunk.numel())
    return max((abs(float(end)) for chunk in chunks for end in chunk.aminmax()), default=0.0)


def in_memory(tensor: Tensor) -> Tensor:
    """An ordinary tensor. That of a lazy one must not be written to."""
    return tensor.whole() if isinstance(tensor, LazyTensor) else tensor


def tile_elements(tensor: Tensor) -> int:
    return _TILE_ELEMENTS if tensor.is_cpu else _DEVICE_TILE_ELEMENTS


def row_chunks(tensor: Tensor, elements: int = 16 * _TILE_ELEMENTS) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, elements // max(1, tensor.shape[1:].numel()))
    for start in range(0, len(tensor), step):
        rows = slice(start, min(start + step, len(tensor)))
        yield rows, tensor.fetch(rows) if isinstance(tensor, LazyTensor) and is_lazy(tensor) else tensor[rows]


@contextmanager
def loaded(tensors: Iterable[Tensor]) -> Iterator[None]:
    """The lazy ones hold their values and may be changed. Afterwards they read what is stored again."""
    lazy = [tensor for tensor in tensors if isinstance(tensor, LazyTensor) and is_lazy(tensor)]
    try:
        for tensor in lazy:
            tensor.load()
        yield
    finally:
        for tensor in lazy:
            tensor.held = None


def _if_held(tensor: LazyTensor) -> Tensor:
    return tensor if tensor.held is None else tensor.held


def _indexed(device: torch.device) -> torch.device:
    """As a real tensor's would be: cuda:0 for cuda."""
    return torch.empty(0, device=device).device


def _only_moves(tensor: Tensor, keywords: dict[str, Any]) -> bool:
    device = keywords.get("device") or tensor.device
    return device.type not in (tensor.device.type, "meta") and keywords.get("dtype") in (None, tensor.dtype)


def _view(operator: Any, base: LazyTensor, arguments: Any, keywords: Any) -> Any:
    shapes = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
    like, lazy = operator(shapes, *arguments, **keywords), functools.partial(LazyTensor, device=base.device)
    if operator in (aten.detach.default, aten.alias.default):
        same = lazy(like, base.read)
        same.transpose_of = base.transpose_of
        return same
    if operator is aten.t.default and base.transpose_of is not None:
        return lazy(like, base.transpose_of.read)
    if (
        operator is aten.slice.Tensor
        and arguments[:1] == (0,)
        and like.stride() == base.stride()
        and len(like)
    ):
        first = like.storage_offset() // base.stride(0)
        return lazy(like, _Derived(base.read, lambda read, rows: read(_shifted(rows, first))))
    if operator is aten.split.Tensor and arguments[1:] in ((), (0,)) and not keywords:
        starts = range(0, len(base), arguments[0])
        return [_view(aten.slice.Tensor, base, (0, start, start + arguments[0]), {}) for start in starts]
    if operator is aten.select.int and arguments[0] == 0 and like.ndim:
        index = arguments[1] % len(base)
        return lazy(like, _Derived(base.read, lambda read, rows: read(slice(index, index + 1))[0][rows]))

    def derived(shaped: Tensor, part: int | None) -> Tensor:
        def values(read: Reader) -> Tensor:
            result = operator(read(slice(0, len(shapes))), *arguments, **keywords)
            return result if part is None else result[part]

        if not shaped.ndim:
            return values(base.fetch).clone()
        return lazy(shaped, _Derived(base.read, lambda read, rows: values(read)[rows]))

    if not isinstance(like, Tensor):
        return [derived(shaped, part) for part, shaped in enumerate(like)]
    view = derived(like, None)
    if isinstance(view, LazyTensor) and base.ndim == 2 and operator is aten.t.default:
        view.transpose_of = lazy(base, base.read)
    return view


def _shifted(rows: Rows, first: int) -> Rows:
    return slice(rows.start + first, rows.stop + first) if isinstance(rows, slice) else rows + first


def _by_rows(operator: Any, arguments: Any, keywords: Any) -> Tensor | None:
    """The result, if it can be had without reading the whole tensor at once."""
    if operator is aten.embedding.default and is_lazy(arguments[0]):
        table, ids = arguments[:2]
        return table.fetch(ids.flatten()).view(*ids.shape, -1)
    if operator is aten.index.Tensor and is_lazy(arguments[0]) and len(arguments[1]) == 1:
        (indices,) = arguments[1]
        if indices.ndim == 1 and indices.dtype == torch.int64:
            return arguments[0].fetch(indices % len(arguments[0]))
    if operator is aten.mm.default and is_lazy(arguments[1]):
        return _product(in_memory(arguments[0]), arguments[1])
    if operator is aten.addmm.default and is_lazy(arguments[2]) and not keywords:
        return _product(in_memory(arguments[1]), arguments[2]).add_(arguments[0])
    return None


def _product(x: Tensor, matrix: LazyTensor) -> Tensor:
    if matrix.transpose_of is not None and x.is_cpu and len(x) in _FEW_ROWS:
        return _few_rows_through(x, matrix.transpose_of)
    result = x.new_zeros(len(x), matrix.shape[1])
    if matrix.transpose_of is None:
        for rows, tile in row_chunks(matrix, tile_elements(matrix)):
            result.addmm_(x[:, rows], tile)
    else:
        for rows, tile in row_chunks(matrix.transpose_of, tile_elements(matrix)):
            result[:, rows].addmm_(x, tile.T)
    return result


def _few_rows_through(x: Tensor, matrix: LazyTensor) -> Tensor:
    """x·matrixᵀ. Each thread multiplies the part of a tile that it has just read, and so has in its cache."""
    columns, result = x.T.contiguous(), x.new_empty(len(matrix), len(x))
    threads = torch.get_num_threads()
    row_for_each = threads * max(1, matrix.shape[1])
    for rows, tile in row_chunks(matrix, row_for_each * max(1, _TILE_ELEMENTS // row_for_each)):
        parts = math.gcd(len(tile), threads)
        result[rows] = torch.bmm(tile.unflatten(0, (parts, -1)), columns.expand(parts, -1, -1)).flatten(0, 1)
    return result.T.contiguous()
