"""Sparse samples with an inverted index, for products with many queries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils.extmath import safe_sparse_dot

from .._arrays import Array, HostArray, Index, InputMatrix, split_range
from ..backends import Points
from .rows import InMemoryRows

_MIN_DENSE_FRACTION = 0.04  # of the samples; a more frequent feature is stored dense
_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class _IndexedPoints(Points):
    dense_features: Index
    dense_block: HostArray
    """The frequent features, of shape (len(dense_features), n_samples)."""
    inverted_index: InputMatrix
    """Of shape (n_features, n_samples), with no entries for ``dense_features``."""

    @classmethod
    def from_points(cls, points: Points) -> _IndexedPoints:
        inverted_index = points.coordinates.T.tocsr()
        counts = np.diff(inverted_index.indptr)
        dense_features = np.flatnonzero(
            is_dense := counts > _MIN_DENSE_FRACTION * len(points)
        )
        dense_block = inverted_index[dense_features].toarray()
        inverted_index.data[np.repeat(is_dense, counts)] = 0
        inverted_index.eliminate_zeros()
        return cls(
            points.coordinates,
            points.norms,
            dense_features,
            dense_block,
            inverted_index,
        )

    def __getitem__(self, rows: slice | Array) -> Any:
        if isinstance(rows, slice) and rows == slice(0, len(self)):
            return self
        return Points(self.coordinates, self.norms)[rows]

    def compute_inner_products(self, left: InputMatrix, out: HostArray) -> None:
        np.matmul(left[:, self.dense_features].toarray(), self.dense_block, out=out)
        out += safe_sparse_dot(left, self.inverted_index, dense_output=True)


class InvertedIndexRows(InMemoryRows):
    """Builds the index on first use, which takes about as long as one product."""

    def iter_chunks(self) -> Iterator[tuple[slice, Points]]:
        return iter(self._chunks)

    @cached_property
    def _chunks(self) -> list[tuple[slice, Points]]:
        # A chunk's index has a pointer per feature, so it should hold as many values.
        min_chunk_size = (
            len(self) * self.feature_count // (self.points.coordinates.nnz + 1)
        )
        slices = split_range(len(self), max(_CHUNK_SIZE, min_chunk_size))
        return [
            (rows, _IndexedPoints.from_points(self.points[rows])) for rows in slices
        ]
