"""A low-rank preconditioner: a subsample S, a factor W and features Φ = A[:, S] W.

The sweep works on the deflated kernel A - ΦΦᵀ.
"""

from collections.abc import Callable

import numpy as np

from .._arrays import Array, Index
from .._linalg import CholeskyFactor
from .._operator import Operator


class Preconditioner:
    """Φ is cached if the budget allows, and otherwise recomputed for each batch."""

    def __init__(
        self,
        operator: Operator,
        subsample: Index,
        rank: int,
        factor_matvec: Callable[[Array], Array],
        factor_rmatvec: Callable[[Array], Array],
    ) -> None:
        """The callables multiply by W, which has ``rank`` columns, and by Wᵀ."""
        self.operator, self.subsample, self.rank = operator, subsample, rank
        self.factor_matvec, self.factor_rmatvec = factor_matvec, factor_rmatvec
        self.device_subsample = operator.backend.to_device(subsample)
        can_cache = (
            len(operator) * rank * operator.dtype.itemsize
            <= operator.budget["features"]
        )
        self._cached_features = (
            self._compute_features(np.arange(len(operator))) if can_cache else None
        )

    @classmethod
    def from_cholesky(
        cls, operator: Operator, subsample: Index, lower: Array
    ) -> Preconditioner:
        """Take W = L⁻ᵀ, so that A - ΦΦᵀ is the Schur complement of A[S, S] = LLᵀ."""
        L = CholeskyFactor(operator.backend, lower)
        return cls(
            operator, subsample, len(subsample), L.solve_lower_transposed, L.solve_lower
        )

    def get_features(self, rows: Index, is_disjoint: bool = False) -> Array:
        """Return Φ[rows]. If ``is_disjoint`` from S, ``rows`` may be a device array."""
        if self._cached_features is None:
            return self._compute_features(rows, is_disjoint)
        return self._cached_features.take(self.operator.backend.to_device(rows), axis=0)

    def feature_matvec(self, coef: Array) -> Array:
        """Return Φ @ coef."""
        if self._cached_features is None:
            return self.operator.matvec(self.factor_matvec(coef), None, self.subsample)
        return self.operator.budget.multiply_matrix(self._cached_features, coef)

    def feature_rmatvec(self, values: Array) -> Array:
        """Return Φᵀ @ values."""
        if self._cached_features is None:
            return self.factor_rmatvec(self.operator.matvec(values, self.subsample))
        return self._cached_features.T @ values

    def _compute_features(self, rows: Index, is_disjoint: bool = False) -> Array:
        operator = self.operator
        features = operator.backend.xp.empty((len(rows), self.rank), operator.dtype)

        def compute_chunk(chunk: slice) -> None:
            if is_disjoint:
                block = operator.compute_kernel_block(
                    rows[chunk], self.device_subsample
                )
            else:
                block = operator.compute_block(rows[chunk], self.subsample)
            features[chunk] = self.factor_rmatvec(block.T).T

        if self.rank:
            chunks = operator.budget.split_rows(len(rows), len(self.subsample))
            list(operator.backend.map(compute_chunk, chunks))
        return features
