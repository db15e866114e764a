"""The factored system of universal kriging, on the host.

The weights w of a query with covariances k and trend terms p minimize the variance
k(x, x) - 2wᵀk + wᵀAw, subject to Pᵀw = p. The weights Qp satisfy the constraint, and
the projected matrix gives the best correction that keeps it. A need only be positive
definite on such corrections, as a spline kernel is.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._arrays import HostArray, dot_columns, split_range
from .._operator import Projection
from ..backends import Backend
from .cholesky import CholeskyFactor

_CHUNK_ENTRIES = 2**18


@dataclass(frozen=True)
class KrigingFactor:
    """The Cholesky factor of A, with any trend projected out.

    Queries are columns: k has shape (n_samples, n_queries), and p (n_terms, n_queries).
    Without a trend, P and p have no terms.
    """

    lower: HostArray
    projection: Projection
    AQ: HostArray
    trend_log_determinant: float = 0.0
    """What the projection's raised eigenvalues add to the log determinant."""

    @classmethod
    def from_lower(cls, lower: HostArray) -> KrigingFactor:
        """Wrap the factor of a system without a trend."""
        empty = np.empty((len(lower), 0))
        return cls(lower, Projection(empty, empty), empty)

    @classmethod
    def from_matrix(
        cls,
        host: Backend,
        build_matrix: Callable[[], HostArray],
        diagonal: HostArray,
        ridge: HostArray,
        basis: HostArray,
    ) -> KrigingFactor:
        """With a trend, ``build_matrix`` must return both triangles of A."""
        if not basis.size:
            return cls.from_lower(
                CholeskyFactor.from_matrix(host, build_matrix, diagonal).lower
            )
        # A sample with a huge ridge would otherwise swamp the projected entries.
        weights = 1 / np.maximum(ridge / (np.sort(ridge)[len(ridge) // 2] or np.inf), 1)
        P, Q = projection = Projection.from_basis(basis, weights, host)
        matrices = [build_matrix()]
        AQ = matrices[0] @ Q
        left, right, shift = projection.compute_factors(AQ, diagonal, weights, np)

        def build_projected_matrix() -> HostArray:
            matrix = matrices.pop() if matrices else build_matrix()
            for rows in split_range(len(matrix), _CHUNK_ENTRIES // len(matrix)):
                matrix[rows] -= left[rows] @ right.T
            return matrix

        scale = abs(diagonal - (left * right).sum(axis=1))
        lower = CholeskyFactor.from_matrix(host, build_projected_matrix, scale).lower
        return cls(
            lower,
            projection,
            AQ,
            np.linalg.slogdet((2 * shift - Q.T @ AQ) @ (P.T @ P))[1],
        )

    @property
    def log_determinant(self) -> float:
        """Of A on the orthogonal complement of the trend's basis."""
        return float(
            2 * np.log(self.lower.diagonal()).sum() - self.trend_log_determinant
        )

    def solve(self, host: Backend, targets: HostArray) -> HostArray:
        """Return the dual coefficients."""
        return np.asarray(
            CholeskyFactor(host, self.lower).solve(
                self.projection.compute_residuals(targets)
            )
        )

    def compute_inverse(self, host: Backend) -> HostArray:
        """Return the matrix that ``solve`` applies."""
        inverse = host.inverse(self.lower.copy())
        return np.asarray(
            self.projection.remove_moments(self.projection.remove_moments(inverse).T)
            if self.AQ.size
            else inverse
        )

    def compute_inverse_diagonal(self, host: Backend, indices: HostArray) -> HostArray:
        """Return diagonal entries of the matrix that ``solve`` applies."""
        units = self.projection.compute_residuals(
            1.0 * (np.arange(len(self.lower))[:, None] == indices)
        )
        whitened = host.solve_triangular(self.lower, units)
        return np.asarray(dot_columns(whitened, whitened))

    def compute_explained(
        self, host: Backend, k: HostArray, p: HostArray, is_pairwise: bool = False
    ) -> HostArray:
        """Return the prior variances less the posterior ones, or the covariances."""
        whitened, Q = self._whiten(host, k, p), self.projection.dual_basis
        explained = (
            whitened.T @ whitened if is_pairwise else dot_columns(whitened, whitened)
        )
        if len(p):
            cross = Q.T @ k - Q.T @ self.AQ @ p / 2
            explained += (
                p.T @ cross + cross.T @ p if is_pairwise else 2 * dot_columns(p, cross)
            )
        return np.asarray(explained)

    def compute_weights(
        self, host: Backend, k: HostArray, p: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return w and the Lagrange multipliers μ, with Aw + Pμ = k."""
        Q = self.projection.dual_basis
        weights = Q @ p + host.solve_triangular(
            self.lower, self._whiten(host, k, p), transpose=True
        )
        return weights, Q.T @ k - self.AQ.T @ weights

    def _whiten(self, host: Backend, k: HostArray, p: HostArray) -> HostArray:
        if len(p):
            k = self.projection.compute_residuals(k - self.AQ @ p)
        return np.asarray(host.solve_triangular(self.lower, k))
