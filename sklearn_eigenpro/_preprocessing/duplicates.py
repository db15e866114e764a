"""Finds duplicate samples by hashing, without sorting or copying the input matrix."""

import numpy as np
from scipy import sparse

from .._arrays import FLOAT64, HostArray, Index, InputMatrix, split_range
from ..backends import Backend, CupyBackend, NumpyBackend, is_device_array, move_to_host

_SCREENING_COLUMN_COUNT = 32

# Adding this many length scales to a feature rounds it to about 1e-12 of them.
_ROUNDING_OFFSET = 3 * 2.0**11


def find_first_occurrences(
    X: InputMatrix, indices: Index, length_scales: HostArray
) -> Index:
    """Return, for each row of ``X[indices]``, the position of its first duplicate.

    Dense features count as equal within about 1e-12 of their length scale, which
    merges samples that differ by rounding. A length scale of 0 compares exactly,
    and an infinite one ignores the feature.
    """
    columns = np.flatnonzero(np.isfinite(length_scales))
    offsets = _ROUNDING_OFFSET * np.minimum(length_scales, 1e300)
    first = np.arange(len(indices))
    candidates = first.copy()
    if not sparse.issparse(X) and len(columns) > _SCREENING_COLUMN_COUNT:
        positions = np.linspace(0, len(columns) - 1, _SCREENING_COLUMN_COUNT)
        screening = _RowHasher(X, columns[positions.astype(int)], offsets)
        candidates = _find_collisions(screening.hash_rows(indices))
    if not len(candidates):
        return first
    features = _RowHasher(X, columns, offsets)
    hashes = features.hash_rows(indices[candidates])
    collisions = _find_collisions(hashes)
    candidates, hashes = candidates[collisions], hashes[collisions]

    # Rows that share a hash but differ are compared again among themselves.
    while len(candidates):
        _, leaders, labels = np.unique(hashes, return_index=True, return_inverse=True)
        originals = candidates[leaders[labels]]
        is_equal = features.compare_rows(indices[candidates], indices[originals])
        first[candidates[is_equal]] = originals[is_equal]
        candidates, hashes = candidates[~is_equal], hashes[~is_equal]
    return first


def _find_collisions(hashes: HostArray) -> Index:
    ordered = np.sort(hashes)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.flatnonzero(np.isin(hashes, repeated)) if len(repeated) else np.arange(0)


class _RowHasher:
    """Some columns of X, read on the device that holds X."""

    def __init__(self, X: InputMatrix, columns: Index, offsets: HostArray) -> None:
        self._backend: Backend = CupyBackend() if is_device_array(X) else NumpyBackend()
        self._X, self._columns = X, self._backend.to_device(columns)
        self._offsets = self._backend.to_device(offsets[columns])

    def hash_rows(self, indices: Index) -> HostArray:
        # Sines serve as random multipliers that cost nothing to set up.
        X, backend = self._X, self._backend
        if sparse.issparse(X):
            direction = np.zeros(X.shape[1])
            direction[self._columns] = np.sin(self._columns + 1.0)
            return np.asarray(X @ direction)[indices]
        # Integer arithmetic, since BLAS rounds equal rows differently by position.
        sines = np.sin(np.arange(1.0, 2 * len(self._columns) + 1))
        multipliers = backend.to_device(sines.view(np.uint64) | 1)
        hashes = np.empty(len(indices), np.uint64)
        for chunk in self._split_chunks(len(indices)):
            words = self._read_rows(indices[chunk]).view(np.uint32)
            hashes[chunk] = backend.to_host(words @ multipliers)
        return hashes

    def compare_rows(self, left: Index, right: Index) -> HostArray:
        is_equal = np.empty(len(left), bool)
        for chunk in self._split_chunks(len(left)):
            differs = self._read_rows(left[chunk]) != self._read_rows(right[chunk])
            is_equal[chunk] = move_to_host(differs.sum(axis=1)) == 0
        return is_equal

    def _read_rows(self, indices: Index) -> InputMatrix:
        X, columns, indices = self._X, self._columns, self._backend.to_device(indices)
        if sparse.issparse(X):
            return X[indices] if len(columns) == X.shape[1] else X[indices][:, columns]
        rows = (
            X[indices] if len(columns) == X.shape[1] else X[indices[:, None], columns]
        )
        rows = rows.astype(FLOAT64, order="C", copy=False)
        rows += self._offsets  # which also turns -0 into 0
        return rows

    def _split_chunks(self, row_count: int) -> list[slice]:
        """Return chunks that stay in cache and are small beside X."""
        if sparse.issparse(self._X):
            return split_range(row_count, row_count)
        size = min(
            self._backend.hardware.tile_entries // 16, max(self._X.size // 4, 2**14)
        )
        return split_range(row_count, size // max(len(self._columns), 1))
