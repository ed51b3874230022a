"""Array types, and array code that runs unchanged on NumPy arrays and on torch tensors.

It uses only the API that both libraries share. On a GPU it never reads a value, since that
would synchronize with the device, and could not be recorded in a CUDA graph.

array-api-compat is not used: on arrays this small its wrappers take three to five times as long.
"""

import math
import os
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

Array = NDArray[Any]
Pixels = NDArray[np.uint8]
type ImageInput = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | Image | Array | torch.Tensor
)
Batch = Array
"""Type-checked as a NumPy array. On a GPU it is a torch tensor, cast with `as_batch`."""
_Function = Callable[..., Batch]
_HOST_TYPES = np.ndarray, np.generic
# OpenBLAS copies both factors of a product before multiplying them, which for a few rows takes
# three times as long as the arithmetic. With AVX-512, it multiplies small blocks without copying.
_MAX_BLOCKED_ROWS, _BLOCK_COLUMNS = 8, 32


def as_batch(array: object) -> Batch:
    """Cast a tensor or an untyped NumPy result to `Batch`, for the type checker only."""
    return array  # type: ignore[return-value]


def as_tensor(array: Batch) -> "torch.Tensor":
    return typing.cast("torch.Tensor", array)


def is_on_host(array: Batch) -> bool:
    return isinstance(array, _HOST_TYPES)


class ArrayNamespace(Protocol):
    """The names that NumPy and torch share."""

    amax: _Function
    amin: _Function
    arange: _Function
    argsort: _Function
    asarray: _Function
    broadcast_to: _Function
    concatenate: _Function
    copysign: _Function
    exp: _Function
    eye: _Function
    floor: _Function
    isfinite: _Function
    log: _Function
    maximum: _Function
    minimum: _Function
    moveaxis: _Function
    round: _Function
    sqrt: _Function
    stack: _Function
    where: _Function
    zeros_like: _Function
    linalg: Any
    bool: Any
    float32: Any


def get_array_namespace(array: Batch) -> ArrayNamespace:
    return typing.cast(ArrayNamespace, np if is_on_host(array) else sys.modules["torch"])


def cast(array: Batch, dtype: str) -> Batch:
    if is_on_host(array):
        return array.astype(dtype)
    return as_batch(as_tensor(array).to(getattr(get_array_namespace(array), dtype)))


def arange(stop: int, like: Batch) -> Batch:
    return get_array_namespace(like).arange(stop, device=like.device)


def move_to_device[T](tree: T, like: Batch) -> T:
    """Copy `tree`, a NumPy array or a nested dataclass of arrays, to the device of `like`."""
    if is_on_host(like):
        return tree
    if is_dataclass(tree) and not isinstance(tree, type):
        children = {f.name: move_to_device(getattr(tree, f.name), like) for f in fields(tree)}
        return replace(tree, **children)
    return typing.cast(T, sys.modules["torch"].tensor(tree, device=like.device))


def take_along_axis(values: Batch, index: Batch) -> Batch:
    """Gather `values` `(batch, n, ...)` along axis 1 at `index` `(batch, k)`."""
    if len(values) == 1:
        return as_batch(values[0][index])
    return values[arange(len(values), values)[:, None], index]


def scatter(values: Batch, index: Batch, output: Batch) -> Batch:
    """Write `values` `(batch, k, ...)` into axis 1 of `output` at `index` `(batch, k)`."""
    output[arange(len(output), output)[:, None], index] = values
    return output


def argsort_descending(keys: Batch, ties: Batch | None = None) -> Batch:
    """Return the indices that sort each row of `keys` `(batch, n)` in descending order.

    Ties are broken by `ties`, then by index.
    """
    if ties is None and is_on_host(keys) and keys.dtype == np.float32:
        # NumPy vectorizes only its unstable sort, so sort 64-bit integers whose upper half has the
        # order of the key and whose lower half is the index.
        bits = (0 - keys).view(np.int32)
        bits ^= (bits >> 31) & 0x7FFFFFFF
        packed = bits.astype(np.int64) << 32 | np.arange(keys.shape[-1])
        packed.sort()
        return as_batch(packed & 0xFFFFFFFF)
    if ties is None:
        return get_array_namespace(keys).argsort(-keys, stable=True)
    order = argsort_descending(ties)
    return take_along_axis(order, argsort_descending(take_along_axis(keys, order)))


def count_selected_columns(mask: Batch, max_columns: int) -> int:
    """Return the largest row sum of `mask` `(batch, columns)`, at most `max_columns`.

    Shapes are static on a GPU, so there every column counts as selected.
    """
    count = int(mask.sum(axis=1).max(initial=0)) if is_on_host(mask) else mask.shape[1]
    return min(max_columns, count)


def list_selected_columns(mask: Batch) -> Sequence[int]:
    """Return the columns of `mask` `(batch, columns)` that any row selects. On a GPU, all are."""
    if is_on_host(mask):
        return mask.any(axis=0).nonzero()[0].tolist()
    return range(mask.shape[1])


def project(rows: Batch, matrix: Batch) -> Batch:
    """Compute `rows @ matrix` as one 2-D product, since NumPy would loop over the leading axes.

    For a few rows, a column-major `matrix` is faster.
    """
    *leading, width = rows.shape
    rows, column_count = rows.reshape(math.prod(leading), width), matrix.shape[1]
    if is_on_host(rows) and 1 < len(rows) <= _MAX_BLOCKED_ROWS and matrix.flags.f_contiguous:
        block_count = column_count // _BLOCK_COLUMNS
        end = block_count * _BLOCK_COLUMNS
        blocks = matrix.T[:end].reshape(block_count, _BLOCK_COLUMNS, width).mT
        products = np.concatenate([*(rows @ blocks), rows @ matrix[:, end:]], axis=1)
    else:
        products = rows @ matrix
    return products.reshape(*leading, column_count)


def sigmoid(values: Batch) -> Batch:
    xp = get_array_namespace(values)
    return as_batch(xp.exp(values.clip(max=0)) / (1 + xp.exp(-abs(values))))
