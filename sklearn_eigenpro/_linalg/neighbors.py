"""Nearest neighbors by distance in the kernel's feature space."""

from functools import partial
from typing import Any

import numpy as np

from .._arrays import HostArray, Index
from .._operator import MatrixFreeOperator, Operator
from ..backends import Points


def compute_feature_distances(
    operator: Operator, seeds: Index, rows: Index
) -> HostArray:
    """Return ‖φ(x) - φ(seed)‖² - k(seed, seed), as (n_seeds, n_rows)."""
    similarities, index = (
        operator.compute_kernel_block(rows, seeds),
        operator.backend.to_device(rows),
    )
    diagonal = operator.diagonal[index] - operator.ridge.values[index]
    return operator.backend.to_host(
        diagonal.astype(similarities.dtype) - 2 * similarities.T
    )


def find_smallest(distances: HostArray, count: int) -> Index:
    """Return the indices of the ``count`` smallest distances, in increasing order."""
    count = min(count, len(distances))
    smallest = np.argpartition(distances, count - 1)[:count]
    return smallest[np.argsort(distances[smallest], kind="stable")]


def find_nearest(
    operator: MatrixFreeOperator, queries: Points, excluded: Index | None = None
) -> tuple[Index, HostArray]:
    """Return each query's nearest sample, and the kernel between them. Host only.

    Query i does not match sample ``excluded[i]``.
    """
    kernel: Any = operator.kernel
    query_indices = np.arange(len(queries))
    if len(operator) > 1 and (tree := operator.search_tree) is not None:
        distances, indices = tree.query(
            queries.coordinates, [1] if excluded is None else [1, 2]
        )
        rank = 0 if excluded is None else (indices[:, 0] == excluded).astype(int)
        return indices[query_indices, rank], kernel.formula.profile(
            distances[query_indices, rank] ** 2
        )

    nearest, best_scores = (
        np.zeros(len(queries), np.intp),
        np.full(len(queries), -np.inf),
    )
    similarities = np.zeros(len(queries))

    def search_batch(
        chunk: slice,
        Z: Points,
        half_diagonal: HostArray,
        is_stationary: bool,
        batch: slice,
    ) -> None:
        tile = operator.compute_tile(queries[batch], Z)
        if excluded is not None:
            (inside,) = np.nonzero(
                (chunk.start <= excluded[batch]) & (excluded[batch] < chunk.stop)
            )
            tile[inside, excluded[batch][inside] - chunk.start] = -np.inf
        columns = (tile if is_stationary else tile - half_diagonal).argmax(axis=1)
        values = tile[np.arange(len(tile)), columns]
        scores = values - half_diagonal[columns]
        is_better = scores > best_scores[batch]
        nearest[batch][is_better] = chunk.start + columns[is_better]
        similarities[batch][is_better] = values[is_better]
        best_scores[batch][is_better] = scores[is_better]

    for chunk, Z in operator.iter_points():
        half_diagonal = kernel.diagonal(Z) / 2
        search = partial(
            search_batch, chunk, Z, half_diagonal, not np.ptp(half_diagonal)
        )
        list(
            operator.backend.map(
                search, operator.budget.split_rows(len(queries), len(Z))
            )
        )
    return nearest, similarities
