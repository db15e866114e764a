"""Samples in the kernel's coordinates, held in memory or embedded on demand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from scipy import sparse
from scipy.spatial import cKDTree

from .._arrays import DType, Index, InputMatrix, split_range
from ..backends import Backend, Points, is_device_array, move_to_host
from .tree import ClusterTree
lazy from .context import KernelContext

_MIN_THREADED_CHUNK_VALUES = 2**16  # below it, dispatch costs more than embedding


@dataclass(frozen=True)
class InMemoryRows:
    """Samples that are already embedded."""

    points: Points
    points_backend: Backend

    @property
    def feature_count(self) -> int:
        return int(self.points.coordinates.shape[1])

    @cached_property
    def cluster_tree(self) -> ClusterTree:
        return ClusterTree(self.points.coordinates)

    @cached_property
    def search_tree(self) -> cKDTree:
        return cKDTree(self.points.coordinates, balanced_tree=False)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, key: slice | Index) -> InMemoryRows:
        key = key if isinstance(key, slice) else self.points_backend.to_device(key)
        return InMemoryRows(self.points[key], self.points_backend)

    def load(self) -> Points:
        return self.points

    def to_memory(self) -> InMemoryRows:
        return self

    def iter_chunks(self) -> Iterator[tuple[slice, Points]]:
        if len(self):
            yield slice(0, len(self)), self.points


@dataclass(frozen=True)
class StreamedRows:
    """The samples ``X[indices]``, which are read and embedded on each use."""

    context: KernelContext
    X: InputMatrix
    indices: Index
    dtype: DType

    @property
    def feature_count(self) -> int:
        return self.context.feature_count

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: slice | Index) -> StreamedRows:
        return replace(self, indices=self.indices[move_to_host(key)])

    def load(self) -> Points:
        points_backend = self.context.points_backend
        chunks = split_into_chunks(
            self.X, len(self), points_backend, self.context.budget["scratch"] // 6
        )
        if len(chunks) == 1 or sparse.issparse(self.X):
            return self._embed_chunk(slice(None))
        dtype = self._embed_chunk(slice(1)).norms.dtype  # float64 for a callable kernel
        points = Points(
            points_backend.xp.empty((len(self), self.feature_count), dtype),
            points_backend.xp.empty(len(self), dtype),
        )

        def embed_into_points(chunk: slice) -> None:
            embedded = self._embed_chunk(chunk)
            points.coordinates[chunk] = embedded.coordinates
            points.norms[chunk] = embedded.norms

        is_threaded = chunks[0].stop * self.feature_count >= _MIN_THREADED_CHUNK_VALUES
        list(
            points_backend.map(embed_into_points, chunks)
            if is_threaded
            else map(embed_into_points, chunks)
        )
        return points

    def to_memory(self) -> InMemoryRows:
        return InMemoryRows(self.load(), self.context.points_backend)

    def iter_chunks(self) -> Iterator[tuple[slice, Points]]:
        # A chunk is still in use while the next one loads.
        max_rows = self.context.budget["scratch"] // (6 * get_row_bytes(self.X))
        for chunk in split_range(len(self), max_rows):
            yield chunk, self[chunk].load()

    def _embed_chunk(self, chunk: slice) -> Points:
        backend = self.context.points_backend
        rows = read_rows(self.X, self.indices[chunk], backend)
        return self.context.kernel.embed(
            rows, self.context.origin, self.dtype, backend.xp
        )


type Rows = InMemoryRows | StreamedRows
"""Slicing is free, and ``iter_chunks`` yields as few chunks as memory allows."""


def read_rows(X: InputMatrix, key: slice | Index, backend: Backend) -> InputMatrix:
    """Return ``X[key]`` on the backend. Sparse rows stay on the host."""
    if sparse.issparse(X):
        return X[key]
    if is_device_array(X) and not isinstance(key, slice):
        key = backend.to_device(key)
    return backend.to_device(X[key])


def split_into_chunks(
    X: InputMatrix, row_count: int, backend: Backend, max_bytes: int
) -> list[slice]:
    """Split ``row_count`` rows of X so that float64 temporaries fit ``max_bytes``."""
    hardware = backend.hardware
    chunk_bytes = min(hardware.tile_entries, max_bytes // (3 * hardware.workers))
    return split_range(row_count, chunk_bytes // get_row_bytes(X))


def get_row_bytes(X: InputMatrix) -> int:
    """Return the size of an average row in float64, its norm included."""
    if sparse.issparse(X):
        return 12 * int(X.nnz // X.shape[0] + 1)
    return 8 * int(X.shape[1] + 1)
