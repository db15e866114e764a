"""Array types and slicing, shared by every layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any
"""An array of the backend in use. NumPy and CuPy have no common static type."""

type InputMatrix = Any
"""X as the user gave it: a NumPy or CuPy array, a memory map or a CSR matrix."""

type HostArray = NDArray[Any]
type Index = NDArray[np.intp]
type DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_CPU_CACHE_ENTRIES = 2**15


def split_range(length: int, max_length: int) -> list[slice]:
    """Split ``range(length)`` evenly into the fewest slices of ``max_length``."""
    count = -(-length // max(max_length, 1))
    return [slice(i * length // count, (i + 1) * length // count) for i in range(count)]


def get_float_dtype(X: InputMatrix) -> DType:
    """Return the dtype of the predictions for X."""
    return FLOAT32 if X.dtype == FLOAT32 else FLOAT64


def find_memory_map(X: InputMatrix) -> np.memmap[Any, Any] | None:
    """Return the memory map that X is a view of, if there is one."""
    memory_map = None
    while isinstance(X, np.ndarray):
        memory_map, X = X if isinstance(X, np.memmap) else memory_map, X.base
    return memory_map


def dot_columns(left: Array, right: Array) -> Array:
    """Return the inner product of each column with its counterpart."""
    if isinstance(left, np.ndarray) and left.size > _CPU_CACHE_ENTRIES:
        return np.einsum("ij,ij->j", left, right)  # with no temporary
    return (left * right).sum(axis=0)


def dot_rows(left: Array, right: Array) -> Array:
    """Return the inner product of each row of ``left`` with that row of ``right``."""
    if isinstance(left, np.ndarray):
        return np.einsum("ij,ij->i", left, right)
    # CuPy's einsum would run one matrix product of shape (1, 1) per row.
    return (left * right).sum(axis=1)


def add_scaled_columns(out: Array, columns: Array, factors: Array) -> None:
    """Add ``columns * factors`` in place, by chunks that stay in a CPU's cache."""
    height = (
        _CPU_CACHE_ENTRIES // out.shape[1] if isinstance(out, np.ndarray) else len(out)
    )
    for rows in split_range(len(out), height):
        out[rows] += columns[rows] * factors


def compute_max_norm_ratio(squares: Array, reference: Array) -> float:
    """Return the largest ratio of norms, given their squares. 0/0 counts as 0."""
    return float(float((squares / (reference + (reference == 0))).max()) ** 0.5)


def add_to_diagonal(matrix: Array, values: Array) -> None:
    """Add to the diagonal of a contiguous square matrix, in place."""
    matrix.reshape(-1)[:: len(matrix) + 1] += values


def select_rows(array: Array, indices: Index) -> Array:
    """Return ``array[indices]`` for increasing indices, without a needless copy."""
    return array if len(indices) == len(array) else array[indices]
