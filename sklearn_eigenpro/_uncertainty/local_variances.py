"""Approximates A⁻¹ from cluster means of all samples and a few neighbors per query.

The rows of V average over q clusters. With V A Vᵀ = LLᵀ and Φ = A Vᵀ L⁻ᵀ, any vector b
and any samples N give bᵀA⁻¹b ≥ |g|² + fᵀ(A - ΦΦᵀ)[N, N]⁻¹f, where g = L⁻¹Vb and
f = (b - Φg)[N]. So a variance is never underestimated. Cluster means average the
noise out, which q single samples would not.
"""

from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._arrays import HostArray, Index, dot_columns, dot_rows, split_range
from .._linalg import CholeskyFactor, find_nearest, find_smallest
from .._operator import MatrixFreeOperator
from ..backends import Points
from .variances import LooPredictions, Queries, VarianceEstimator, split_queries

_JITTER = 1e-10  # N may contain a whole cluster, whose mean then counts twice


class ApproximationSizes(NamedTuple):
    cluster_count: int
    clustered_count: int
    """The number of samples in all clusters together."""
    neighbor_count: int


class LocalVarianceEstimator(VarianceEstimator):
    """Bounds variances from above, with memory linear in the samples."""

    def __init__(
        self, operator: MatrixFreeOperator, sizes: ApproximationSizes, memory: int
    ) -> None:
        """``memory`` bounds the bytes that the estimator keeps."""
        n, backend = len(operator), operator.backend
        self._diagonal = diagonal = operator.diagonal
        self._neighbor_count = min(
            sizes.neighbor_count, n, isqrt(operator.budget.total // 1000)
        )
        cluster_count = min(
            sizes.cluster_count, n // 2, memory // (20 * n), isqrt(memory // 100)
        )
        self._averaging = _build_averaging_matrix(
            operator, max(cluster_count, 1), sizes.clustered_count
        )
        self._features = features = _multiply_averaging_matrix(
            operator, self._averaging
        )
        gram = self._averaging @ features
        factor = CholeskyFactor.from_matrix(
            backend, gram.copy, abs(gram.diagonal()) + 1e-300
        )
        self._lower = factor.lower

        def whiten_rows(batch: slice) -> None:
            features[batch] = factor.solve_lower(features[batch].T).T

        list(backend.map(whiten_rows, operator.budget.split_rows(*features.shape)))
        self._unexplained = (
            abs(diagonal - dot_rows(features, features)) + 1e-8 * diagonal
        )

    def _compute_explained(
        self, operator: MatrixFreeOperator, queries: Queries
    ) -> HostArray:
        batches = [
            queries.points[batch]
            for batch in split_queries(operator, len(queries.points))
        ]
        return np.concatenate(
            list(operator.backend.map(partial(self._explain_batch, operator), batches))
        )

    def _explain_batch(self, operator: MatrixFreeOperator, X: Points) -> HostArray:
        k = operator.compute_cross_block(X)
        g = self._solve_lower(operator, self._averaging @ k.T)
        # The neighbors are the samples that explain most of what the clusters do not.
        gains = g.T @ self._features.T
        gains -= k
        gains *= gains
        gains /= self._unexplained
        neighbors = np.array(
            [find_smallest(-each, self._neighbor_count) for each in gains]
        )
        f, u = self._solve_on_neighbors(
            operator, neighbors, np.take_along_axis(k, neighbors, 1), g
        )
        return np.asarray(dot_columns(g, g) + dot_rows(f, u))

    def predict_loo(
        self,
        operator: MatrixFreeOperator,
        indices: Index,
        targets: HostArray,
        dual_coef: HostArray,
    ) -> LooPredictions:
        targets = np.column_stack([targets, np.ones(len(targets))])
        whitened = self._solve_lower(operator, self._averaging @ targets)
        remainder = targets - self._features @ whitened

        def solve(indices: Index) -> tuple[HostArray, HostArray]:
            g = self._solve_lower(operator, self._averaging[:, indices].toarray())
            similarities = operator.compute_cross_block(operator.load_points(indices))
            similarities -= (self._diagonal - operator.ridge.values) / 2
            similarities[np.arange(len(indices)), indices] = np.inf
            neighbors = np.array(
                [find_smallest(-each, self._neighbor_count) for each in similarities]
            )
            f, u = self._solve_on_neighbors(
                operator, neighbors, neighbors == indices[:, None], g
            )
            coef = g.T @ whitened + np.array(
                [each @ remainder[N] for each, N in zip(u, neighbors, strict=True)]
            )
            return dot_columns(g, g) + dot_rows(f, u), coef

        batches = [indices[batch] for batch in split_queries(operator, len(indices))]
        inverse_diagonal, coef = map(
            np.concatenate, zip(*operator.backend.map(solve, batches), strict=True)
        )
        return LooPredictions.from_solution(
            coef, inverse_diagonal, operator.ridge.values[indices]
        )

    def _solve_on_neighbors(
        self, operator: MatrixFreeOperator, neighbors: Index, b: HostArray, g: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return f and (A - ΦΦᵀ)[N, N]⁻¹f, for each query's neighbors N, b[N] and g."""
        count, size = neighbors.shape
        f, u, i = (
            b.astype(float)[..., None],
            np.empty((count, size, 1)),
            np.arange(size),
        )
        for batch in split_range(
            count, operator.budget.get_task_entries() // (size * (size + len(g)))
        ):
            features = self._features[neighbors[batch]]
            blocks = np.stack(
                [
                    operator.compute_principal_block(N, mirror=True)
                    for N in neighbors[batch]
                ]
            )
            blocks -= features @ features.mT
            blocks[:, i, i] += _JITTER * self._diagonal[neighbors[batch]]
            f[batch] -= features @ g.T[batch, :, None]
            u[batch] = np.linalg.solve(blocks, f[batch])
        return f[..., 0], u[..., 0]

    def _solve_lower(self, operator: MatrixFreeOperator, rhs: HostArray) -> HostArray:
        return np.asarray(
            CholeskyFactor(operator.backend, self._lower).solve_lower(rhs)
        )


def _build_averaging_matrix(
    operator: MatrixFreeOperator, cluster_count: int, clustered_count: int
) -> Any:
    """Return V, which averages the samples nearest to each of some random centers."""
    n = len(operator)
    chosen = np.random.default_rng(0).permutation(n)[
        : max(clustered_count, cluster_count)
    ]
    members, centers = (
        np.sort(chosen),
        operator.with_subset(chosen[:cluster_count]).to_memory(),
    )
    labels = [
        find_nearest(centers, X)[0]
        for _, X in operator.with_subset(members).iter_points()
    ]
    clusters = np.unique(np.concatenate(labels), return_inverse=True)[1]
    weights = operator.ridge.weights[members]
    fractions = weights / np.bincount(clusters, weights)[clusters]
    return sparse.csr_array((fractions, (clusters, members)), (clusters.max() + 1, n))


def _multiply_averaging_matrix(operator: MatrixFreeOperator, V: Any) -> HostArray:
    """Return A Vᵀ."""
    out = np.empty(V.shape[::-1])
    members, side = V.indices, isqrt(operator.budget.get_task_entries())
    by_cluster = sparse.csr_array((V.data, np.arange(len(members)), V.indptr))

    for clusters in split_range(V.shape[0], side * V.shape[0] // len(members)):
        own = slice(V.indptr[clusters.start], V.indptr[clusters.stop])
        Z, averaging = operator.load_points(members[own]), by_cluster[clusters, own]

        def fill_batch(
            batch: slice,
            Z: Points = Z,
            averaging: Any = averaging,
            clusters: slice = clusters,
        ) -> None:
            out[batch, clusters] = (
                averaging @ operator.compute_tile(Z, operator.load_points(batch))
            ).T

        list(
            operator.backend.map(
                fill_batch, operator.budget.split_rows(len(out), len(Z))
            )
        )
    labels = np.repeat(np.arange(V.shape[0]), np.diff(V.indptr))
    out[members, labels] += operator.ridge.values[members] * V.data
    return out
