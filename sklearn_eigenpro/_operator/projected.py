"""The operator of a model whose trend is fitted jointly with the kernel expansion.

With a trend basis P and weights W, let Q = WP(PᵀWP)⁻¹ and Π = I - PQᵀ. Eliminating
the trend's coefficients leaves the kernel matrix ΠKΠᵀ = K - UPᵀ - PUᵀ, for U = KQ less
a combination of the columns of P. For a constant trend, that centers the samples in
the kernel's feature space.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from .._arrays import Array, HostArray, Index
from ..backends import Backend
from .budget import Budget
from .precision import Precision
from .protocol import BlockSweep, Operator, WrappedOperator

_ANCHOR_COUNT = 200
_MIN_SINGULAR_VALUE = 1e-13  # relative to the largest


class ProjectionFactors(NamedTuple):
    """The projected matrix is K - left @ right.T."""

    left: Array
    """[U, P]."""
    right: Array
    """[P, U]."""
    shift: Array
    """The matrix L with U = KQ - PL."""


class Projection(NamedTuple):
    """The weighted least-squares fit of a basis. Arrays are on the backend."""

    basis: Array
    """P, of shape (n_samples, n_terms)."""
    dual_basis: Array
    """Q, such that Qᵀy holds the coefficients of the fit to y."""

    @classmethod
    def from_basis(
        cls, basis: HostArray, weights: Array, backend: Backend
    ) -> Projection:
        """Terms that depend on the others get the coefficients of minimum norm."""
        root = backend.to_host(weights)[:, None] ** 0.5
        dual_basis = root * np.linalg.pinv(root * basis, rtol=_MIN_SINGULAR_VALUE).T
        return cls(*map(backend.to_device, (basis, dual_basis)))

    def project_operator(self, operator: Operator) -> ProjectedOperator:
        """Return the operator with ΠKΠᵀ in place of K. Nothing is evaluated yet."""
        return ProjectedOperator(
            operator,
            self,
            cache(partial(self._factor_operator, operator, None)),
            cache(partial(self._factor_on_anchors, operator)),
        )

    def compute_factors(
        self, KQ: Array, diagonal: Array, weights: Array, xp: Any
    ) -> ProjectionFactors:
        """Return the factors for a matrix with that diagonal and product with Q."""
        P, Q = self
        # Projecting leaves eigenvalues of 0. Raising them changes no solution.
        diagonal = diagonal - (P * (2 * KQ - P @ (Q.T @ KQ))).sum(axis=1)
        eigenvalue = (
            abs(weights @ diagonal) / len(P) if len(P) > P.shape[1] else weights.mean()
        )
        shift = (Q.T @ KQ + eigenvalue * (Q.T @ (Q / weights[:, None]))) / 2
        U = KQ - P @ shift
        return ProjectionFactors(
            xp.concatenate([U.T, P.T]).T, xp.concatenate([P.T, U.T]).T, shift
        )

    def compute_residuals(self, values: Array) -> Array:
        """Return Π @ values."""
        return values - self.basis @ (self.dual_basis.T @ values)

    def remove_moments(self, coef: Array) -> Array:
        """Return Πᵀ @ coef, which is orthogonal to the basis."""
        return coef - self.dual_basis @ (self.basis.T @ coef)

    def _factor_operator(
        self, operator: Operator, anchors: Index | None
    ) -> ProjectionFactors:
        """Q is zero outside ``anchors``. A nugget is projected as part of K."""
        Q, ridge, backend = self.dual_basis, operator.ridge, operator.backend
        KQ = operator.kernel_matvec(
            Q if anchors is None else Q[backend.to_device(anchors)], None, anchors
        )
        KQ += (ridge.nugget * Q.T).T
        return self.compute_factors(
            KQ,
            operator.compute_kernel_diagonal() + ridge.nugget,
            ridge.weights,
            backend.xp,
        )

    def _factor_on_anchors(self, operator: Operator) -> ProjectionFactors:
        """Fit the basis on a few samples alone, which takes linear time."""
        backend, (n, term_count) = operator.backend, self.basis.shape
        basis, weights = map(backend.to_host, (self.basis, operator.ridge.weights))
        pivots = linalg.qr(basis.T, mode="r", pivoting=True)[1][:term_count]
        anchors = np.union1d(
            pivots,
            np.random.default_rng(0).choice(
                n, min(_ANCHOR_COUNT + term_count, n), replace=False
            ),
        )
        mask = np.bincount(anchors, minlength=n)
        return self.from_basis(basis, weights * mask, backend)._factor_operator(
            operator, anchors
        )


class ProjectedOperator(WrappedOperator):
    """K - left @ right.T. The factors take a pass over K, so they are lazy."""

    def __init__(
        self,
        inner: Operator,
        projection: Projection,
        get_factors: Callable[[], ProjectionFactors],
        get_surrogate_factors: Callable[[], ProjectionFactors],
    ) -> None:
        super().__init__(inner)
        self.projection = projection
        self._get_factors, self._get_surrogate_factors = (
            get_factors,
            get_surrogate_factors,
        )

    @property
    def _left(self) -> Array:
        return self._get_factors().left

    @property
    def _right(self) -> Array:
        return self._get_factors().right

    def recover_solution(self, coef: Array) -> tuple[Array, Array]:
        moments = self.projection.basis.T @ coef
        U = self._left[:, : len(moments)]
        return self.projection.remove_moments(
            coef
        ), self._get_factors().shift @ moments - U.T @ coef

    def to_surrogate(self) -> ProjectedOperator:
        get_factors = self._get_surrogate_factors
        return ProjectedOperator(self.inner, self.projection, get_factors, get_factors)

    def compute_kernel_block(self, rows: Index, columns: Index) -> Array:
        return self._project_block(
            self.inner.compute_kernel_block(rows, columns), rows, columns
        )

    def compute_kernel_diagonal(self) -> Array:
        return self.inner.compute_kernel_diagonal() - (self._left * self._right).sum(
            axis=1
        )

    def compute_kernel_principal_block(self, rows: Index, mirror: bool) -> Array:
        return self._project_block(
            self.inner.compute_kernel_principal_block(rows, mirror), rows, rows
        )

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        sums = self._right[self._to_index(columns)].T @ coef
        return (
            self.inner.kernel_matvec(coef, rows, columns)
            - self._left[self._to_index(rows)] @ sums
        )

    def with_inner(self, inner: Operator) -> ProjectedOperator:
        """Return the same projection of another implementation of K."""
        return ProjectedOperator(
            inner, self.projection, self._get_factors, self._get_surrogate_factors
        )

    def with_precision(self, precision: Precision) -> Operator:
        return self.with_inner(self.inner.with_precision(precision))

    def with_budget(self, budget: Budget) -> Operator:
        return self.with_inner(self.inner.with_budget(budget))

    def start_sweep(
        self, order: Index, output_count: int, batch_size: int
    ) -> BlockSweep:
        sweep, index = (
            self.inner.start_sweep(order, output_count, batch_size),
            self._to_index(order),
        )
        return _ProjectedSweep(
            sweep,
            self._left[index],
            self._right[index],
            self.backend.xp.zeros((self._left.shape[1], output_count)),
        )

    def _project_block(self, block: Array, rows: Index, columns: Index) -> Array:
        left = self._left[self._to_index(rows)].astype(self.dtype)
        right = self._right[self._to_index(columns)].astype(self.dtype)
        for chunk in self.budget.split_rows(*block.shape):
            block[chunk] -= left[chunk] @ right.T
        return block


class _ProjectedSweep:
    """Corrects a sweep of K, from the running sum of ``right.T @ step``."""

    def __init__(
        self, inner: BlockSweep, left: Array, right: Array, zeros: Array
    ) -> None:
        self._inner, self._left, self._right = inner, left, right
        self._batch, self._sums = slice(0, 0), zeros
        self._history: list[tuple[slice, Array]] = []

    def lower_matvec(self, count: int) -> Array:
        self._batch = slice(self._batch.stop, self._batch.stop + count)
        return self._inner.lower_matvec(count) - self._left[self._batch] @ self._sums

    def record_step(self, step: Array) -> None:
        self._inner.record_step(step)
        self._sums = self._sums + self._right[self._batch].T @ step
        self._history.append((self._batch, self._sums))

    def upper_matvec(self) -> Array:
        product = self._inner.upper_matvec()
        for batch, sums in self._history:
            product[batch] -= self._left[batch] @ (self._sums - sums)
        return product
