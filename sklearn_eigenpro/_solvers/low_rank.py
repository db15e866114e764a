"""The Nyström preconditioner, for kernels of low rank relative to the ridge."""

from typing import NamedTuple

import numpy as np

from .._arrays import Array, Index, add_to_diagonal
from .._linalg import CholeskyFactor, factor_pivoted_cholesky
from .._operator import Operator
from .preconditioner import Preconditioner

_MAX_RANK, _MIN_SAMPLES_PER_RANK = 512, 30
_TARGET_RELATIVE_ERROR = 0.3


class PivotedCholesky(NamedTuple):
    """The pivots S of a partial factorization of K, and the factor of K[S, S]."""

    subsample: Index
    lower: Array
    relative_error: float
    """An estimate of the Schur complement's largest eigenvalue, over the ridge."""

    @classmethod
    def from_operator(
        cls, operator: Operator, rng: np.random.Generator, max_rank: int = _MAX_RANK
    ) -> PivotedCholesky:
        """Choose the lowest rank up to ``max_rank`` with a small ``relative_error``."""
        ridge, empty = operator.ridge.values, cls(np.empty(0, np.intp), None, np.inf)
        if not ridge.all():
            return empty
        max_rank = min(max_rank, len(operator) // _MIN_SAMPLES_PER_RANK + 1)
        subsample, lower = factor_pivoted_cholesky(
            operator.with_alpha(0), max_rank, rng
        )
        if not len(subsample):
            return empty
        # Pivot k estimates the residual variance, which about k further modes share.
        variances = np.maximum.accumulate(lower.diagonal()[::-1] ** 2)[::-1]
        errors = variances * (1 / ridge).sum() / np.arange(1, len(variances) + 1)
        rank = min(int((errors > _TARGET_RELATIVE_ERROR).sum()) + 1, len(errors))
        return cls(subsample[:rank], lower[:rank, :rank].copy(), errors[rank - 1])


class NystromPreconditioner:
    """Solves with ΦΦᵀ + D, for D the ridge, by Woodbury's identity."""

    def __init__(self, operator: Operator, factor: PivotedCholesky) -> None:
        backend, self.rank = operator.backend, len(factor.subsample)
        self._inverse_ridge = 1 / operator.ridge.values[:, None]
        self.inverse_scale = float(np.median(self._inverse_ridge))
        self._features = features = Preconditioner.from_cholesky(
            operator.with_alpha(0), factor.subsample, factor.lower
        )

        def compute_gram(chunk: slice) -> Array:
            rows = features.get_features(np.arange(chunk.start, chunk.stop))
            rows *= self._inverse_ridge[chunk] ** 0.5
            return rows.T @ rows

        capacitance = sum(
            backend.map(
                compute_gram, operator.budget.split_rows(len(operator), self.rank)
            )
        )
        add_to_diagonal(capacitance, 1)
        self._capacitance = CholeskyFactor(backend, backend.cholesky(capacitance))

    def __call__(self, residual: Array) -> Array:
        projection = self._features.feature_rmatvec(self._inverse_ridge * residual)
        correction = self._features.feature_matvec(self._capacitance.solve(projection))
        return self._inverse_ridge * (residual - correction)
