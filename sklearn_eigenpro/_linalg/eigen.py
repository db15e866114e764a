"""Eigendecompositions of symmetric matrices, whole or partial."""

from collections.abc import Callable

import numpy as np

from .._arrays import Array
from ..backends import Backend

_SUBSPACE_ITERATIONS = 3


class WeightedEigendecomposition:
    """W^½ M W^½ = U diag(values) Uᵀ, in which a sample counts by its weight."""

    def __init__(self, backend: Backend, matrix: Array, weights: Array) -> None:
        self._sqrt_weights = sqrt_weights = weights[:, None] ** 0.5
        self.values, self._vectors = backend.eigh(
            (sqrt_weights * matrix * sqrt_weights.T).astype(matrix.dtype, copy=False)
        )

    def solve(self, rhs: Array, inverse_values: Array) -> Array:
        """Apply M⁻¹, with ``inverse_values`` for 1 / values in each column of rhs."""
        dtype = self._vectors.dtype
        coordinates = self._vectors.T @ (self._sqrt_weights * rhs).astype(dtype)
        return self._sqrt_weights * (
            self._vectors @ (inverse_values * coordinates).astype(dtype)
        )


def compute_top_eigenpairs(
    matvec: Callable[[Array], Array],
    size: int,
    count: int,
    backend: Backend,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the largest eigenvalues, in decreasing order, and their vectors.

    They are Ritz pairs from subspace iteration: Uᵀ A U is exactly diagonal, which
    is sufficient for a stable preconditioner.
    """
    subspace_size = min(size, count + count // 2 + 10)
    product = backend.to_device(rng.standard_normal((size, subspace_size)))
    for _ in range(1 if subspace_size == size else 1 + _SUBSPACE_ITERATIONS):
        basis = backend.xp.linalg.qr(product)[0]
        product = matvec(basis)
    values, vectors = backend.eigh(basis.T @ product)
    return values[::-1][:count], basis @ vectors[:, ::-1][:, :count]
