"""Posterior variances and leave-one-out residuals, both quadratic forms in A⁻¹."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._arrays import HostArray, Index, split_range
from .._linalg import KrigingFactor, compute_loo_residuals
from .._operator import MatrixFreeOperator
from ..backends import Points

_QUERIES_PER_TASK = 64

type KrigingTask = Callable[
    [KrigingFactor, MatrixFreeOperator, Index | slice], HostArray
]
"""Takes a factor, the operator of its samples, and the queries that it serves."""


class Queries(NamedTuple):
    points: Points
    basis: HostArray
    """The terms of a polynomial trend, of shape (n_terms, n_queries)."""

    def select(self, key: Index | slice) -> Queries:
        return Queries(self.points[key], self.basis[:, key])


class LooPredictions(NamedTuple):
    """How well some distinct training samples are predicted from the others."""

    residuals: HostArray
    variances: HostArray
    """For a signal variance of 1, and without the samples' own noise."""
    leverages: HostArray
    """The fraction of each fitted value that comes from the sample's own target."""
    weight_sums: HostArray
    """The prediction for a target that is 1 everywhere."""

    @classmethod
    def from_solution(
        cls, coef: HostArray, inverse_diagonal: HostArray, ridge: HostArray
    ) -> LooPredictions:
        """The last column of ``coef`` solves for a target of 1."""
        variances = (1 / inverse_diagonal - ridge).clip(0)
        residuals = compute_loo_residuals(coef, inverse_diagonal)
        return cls(
            residuals[:, :-1],
            variances,
            variances * inverse_diagonal,
            1 - residuals[:, -1],
        )


class VarianceEstimator(ABC):
    """Computes posterior variances and leave-one-out predictions from A⁻¹.

    It holds host arrays only. Each call passes the operator, in its own session.
    """

    def compute_variances(
        self, operator: MatrixFreeOperator, queries: Queries
    ) -> HostArray:
        """Return k(x, x) - kᵀA⁻¹k for each query, or an approximation."""
        explained = self._compute_explained(operator, queries)
        return np.asarray(operator.kernel.diagonal(queries.points) - explained).clip(0)

    @abstractmethod
    def predict_loo(
        self,
        operator: MatrixFreeOperator,
        indices: Index,
        targets: HostArray,
        dual_coef: HostArray,
    ) -> LooPredictions:
        """Predict each sample without itself. ``dual_coef`` solves for ``targets``."""

    @abstractmethod
    def _compute_explained(
        self, operator: MatrixFreeOperator, queries: Queries
    ) -> HostArray:
        """Return kᵀA⁻¹k for each query."""


class KrigingEstimator(VarianceEstimator):
    """An estimator that has an explicit factorization for each query."""

    @abstractmethod
    def map_factors(
        self, task: KrigingTask, operator: MatrixFreeOperator, X: Points
    ) -> HostArray:
        """Return the task's results, with one row for each point."""

    def _compute_explained(
        self, operator: MatrixFreeOperator, queries: Queries
    ) -> HostArray:
        def compute_batch(
            factor: KrigingFactor, samples: MatrixFreeOperator, batch: Index | slice
        ) -> HostArray:
            X, basis = queries.select(batch)
            return factor.compute_explained(
                operator.backend, samples.compute_cross_block(X).T, basis
            )

        return self.map_factors(compute_batch, operator, queries.points)


class ExactVarianceEstimator(KrigingEstimator):
    """Has the factor of the whole matrix."""

    def __init__(self, factor: KrigingFactor) -> None:
        self.factor = factor

    @classmethod
    def from_operator(
        cls, operator: MatrixFreeOperator, basis: HostArray
    ) -> ExactVarianceEstimator:
        build = partial(
            operator.compute_principal_block,
            np.arange(len(operator)),
            mirror=bool(basis.size),
        )
        ridge = operator.ridge.values
        diagonal = (
            operator.compute_kernel_diagonal() + ridge
            if basis.size
            else operator.diagonal
        )
        return cls(
            KrigingFactor.from_matrix(operator.backend, build, diagonal, ridge, basis)
        )

    def map_factors(
        self, task: KrigingTask, operator: MatrixFreeOperator, X: Points
    ) -> HostArray:
        batches = split_queries(operator, len(X))
        return np.concatenate(
            list(operator.backend.map(partial(task, self.factor, operator), batches))
        )

    def predict_loo(
        self,
        operator: MatrixFreeOperator,
        indices: Index,
        targets: HostArray,
        dual_coef: HostArray,
    ) -> LooPredictions:
        host = operator.backend
        coef = self.factor.solve(
            host, np.column_stack([targets, np.ones(len(targets))])
        )
        batches = [indices[batch] for batch in split_queries(operator, len(indices))]
        parts = host.map(partial(self.factor.compute_inverse_diagonal, host), batches)
        return LooPredictions.from_solution(
            coef[indices],
            np.concatenate(list(parts)).clip(1e-300),
            operator.ridge.values[indices],
        )


def split_queries(operator: MatrixFreeOperator, count: int) -> list[slice]:
    """Return batches whose kernel rows fit in the budget on all threads at once."""
    workers = operator.backend.hardware.workers
    affordable = operator.budget["panel"] // (40 * workers * len(operator))
    preferred = max(
        _QUERIES_PER_TASK, min(count // (2 * workers), 4 * _QUERIES_PER_TASK)
    )
    return split_range(count, min(preferred, affordable))
