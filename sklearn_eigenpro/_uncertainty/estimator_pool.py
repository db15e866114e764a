"""The choice of a variance estimator for each alpha, and their cache."""

from threading import Lock
from typing import Any

import numpy as np

from .._arrays import (
    HostArray,
)
from .._linalg import KrigingFactor
from .._model import Model
from .._operator import MatrixFreeOperator
from ..kernels import DistanceKernel
from .cell_variances import MAX_CELL_DIMENSION, CellVarianceEstimator
from .local_variances import ApproximationSizes, LocalVarianceEstimator
from .posterior_data import PosteriorData
from .variances import (
    ExactVarianceEstimator,
    Queries,
    VarianceEstimator,
)

_MAX_EXACT_SIZE = 5000
_MAX_FACTORED_SIZE = 10_000  # for results that have no approximation
# From this many flops, cells replace the exact factor if a subsample confirms them.
_MIN_FLOPS_FOR_CELLS, _CHECK_SAMPLE_SIZE, _MAX_VARIANCE_RATIO = 10**11, 300, 1.3
# The numbers of clusters and neighbors. With a cusp, near samples screen far ones.
_CUSP_LOCAL_SIZES, _SMOOTH_LOCAL_SIZES = (500, 128), (1000, 256)
_CLUSTERED_ENTRY_COST = 200  # costlier kernels put fewer samples into clusters
_ROUNDING_VARIANCE = 1e-14


class EstimatorPool:
    """Creates a model's variance estimators on first use, in a shared memory budget."""

    def __init__(self, model: Model, data: PosteriorData) -> None:
        self._model, self._was_factored = model, data.was_factored
        self._alpha_count = len(np.unique(data.alpha))
        self._estimators: dict[tuple[float, type], Any] = {}
        self._lock = Lock()

    @property
    def can_factor(self) -> bool:
        return len(self._model.indices) <= _MAX_FACTORED_SIZE or self._was_factored

    def add_factor(self, alpha: float, lower: HostArray) -> None:
        """Reuse the Cholesky factor of A that a fit has kept."""
        self._estimators[alpha, ExactVarianceEstimator] = ExactVarianceEstimator(
            KrigingFactor.from_lower(lower)
        )

    def choose_type(self, operator: MatrixFreeOperator) -> type[VarianceEstimator]:
        is_small = len(operator) <= _MAX_EXACT_SIZE
        has_factor = (operator.ridge.alpha, ExactVarianceEstimator) in self._estimators
        if (is_small and has_factor) or (
            (is_small or self._was_factored)
            and operator.budget.can_allocate(self._factor_bytes)
        ):
            return ExactVarianceEstimator
        if self._model.trend.polynomial or _has_few_dimensions(operator):
            return CellVarianceEstimator
        return ExactVarianceEstimator if has_factor else LocalVarianceEstimator

    def get_estimator(
        self,
        operator: MatrixFreeOperator,
        estimator_type: type[VarianceEstimator] | None = None,
        is_cached: bool = True,
    ) -> Any:
        """``estimator_type`` defaults to the result of ``choose_type``."""
        estimator_type = estimator_type or self.choose_type(operator)
        key = operator.ridge.alpha, estimator_type
        with self._lock:
            if (estimator := self._estimators.get(key)) is None:
                try:
                    estimator = self._create_estimator(operator, estimator_type)
                except np.linalg.LinAlgError:
                    raise np.linalg.LinAlgError(
                        f"kernel={self._model.kernel!r} is not positive definite on X, "
                        "so it has no variances. For error bars use one that is, such "
                        'as "laplace".'
                    ) from None
            if is_cached:
                self._estimators[key] = estimator
            return estimator

    def get_estimator_for_queries(
        self, operator: MatrixFreeOperator, queries: Queries
    ) -> Any:
        """Prefer cells to the exact factor for many queries, if they are accurate."""
        estimator, query_count = self.get_estimator(operator), len(queries.points)
        if not (
            isinstance(estimator, ExactVarianceEstimator)
            and query_count * len(operator) ** 2 > _MIN_FLOPS_FOR_CELLS
            and _has_few_dimensions(operator)
        ):
            return estimator
        cells = self.get_estimator(operator, CellVarianceEstimator)
        subsample = queries.select(
            np.random.default_rng(0).integers(query_count, size=_CHECK_SAMPLE_SIZE)
        )
        exact, approximate = (
            each.compute_variances(operator, subsample)
            + estimate_rounding_variance(operator)
            for each in (estimator, cells)
        )
        max_log_ratio = abs(np.log(approximate / exact)).max()
        return cells if max_log_ratio <= np.log(_MAX_VARIANCE_RATIO) else estimator

    def get_factor(self, operator: MatrixFreeOperator, subject: str) -> KrigingFactor:
        """Return the factor of the whole matrix, or raise if that is too large."""
        if not self.can_factor:
            raise ValueError(
                f"{subject} requires a factorization of {len(operator):,} training "
                f"samples, above the limit of {_MAX_FACTORED_SIZE:,}. Fit a subsample, "
                'or fit with solver="direct", which lifts the limit. return_std and '
                "sample_y have none."
            )
        operator.budget.require_bytes(
            self._factor_bytes,
            f"{subject} of {len(operator):,} training samples",
            "Fit a subsample",
        )
        return self.get_estimator(operator, ExactVarianceEstimator).factor

    @property
    def _factor_bytes(self) -> int:
        return (4 + 8 * self._alpha_count) * len(self._model.indices) ** 2

    def _create_estimator(
        self, operator: MatrixFreeOperator, estimator_type: type[VarianceEstimator]
    ) -> VarianceEstimator:
        model, n = self._model, len(operator)
        basis = (
            model.trend.compute_basis(model.X, model.indices)
            if model.trend.polynomial
            else np.empty((n, 0))
        )
        if estimator_type is ExactVarianceEstimator:
            return ExactVarianceEstimator.from_operator(operator, basis)
        if estimator_type is CellVarianceEstimator:
            return CellVarianceEstimator(operator, basis)
        cluster_count, neighbor_count = (
            _CUSP_LOCAL_SIZES if model.kernel.has_cusp else _SMOOTH_LOCAL_SIZES
        )
        fraction = min(
            _CLUSTERED_ENTRY_COST / operator.estimate_cost(1).flops_per_entry, 1
        )
        sizes = ApproximationSizes(
            cluster_count, int(fraction * max(15_000, n // 2)), neighbor_count
        )
        return LocalVarianceEstimator(
            operator, sizes, operator.budget.total // self._alpha_count
        )


def estimate_rounding_variance(operator: MatrixFreeOperator) -> float:
    """A spline's values, and so its rounding errors, depend on the samples' extent."""
    rows = np.arange(0, len(operator), len(operator) // 10 + 1)
    return _ROUNDING_VARIANCE * float(
        abs(operator.compute_kernel_block(rows, rows)).max()
    )


def _has_few_dimensions(operator: MatrixFreeOperator) -> bool:
    return (
        isinstance(operator.kernel, DistanceKernel)
        and not operator.is_sparse
        and operator.feature_count <= MAX_CELL_DIMENSION
    )
