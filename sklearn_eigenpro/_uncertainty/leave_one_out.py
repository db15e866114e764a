"""Leave-one-out predictions from a variance estimator, without refitting."""

from typing import NamedTuple

import numpy as np

from .._arrays import (
    HostArray,
    Index,
)
from .._linalg import compute_loo_residuals
from .._model import Model
from .._operator import MatrixFreeOperator
from .estimator_pool import EstimatorPool
from .local_variances import ApproximationSizes, LocalVarianceEstimator
from .variances import (
    KrigingEstimator,
    LooPredictions,
    VarianceEstimator,
)

# For classes, cheaper leave-one-out scores suffice.
_MAX_EXACT_SIZE_FOR_CLASSES = 3000
_FAST_CLUSTER_COUNT, _FAST_NEIGHBOR_COUNT = 128, 48
_MIN_RIDGE_FOR_FAST_SIZES = 3e-3
_MAX_INDEFINITE_SIZE = 1200


class SolvedSystem(NamedTuple):
    """The outputs that share an alpha. Each array has a row per sample of the model."""

    model: Model
    operator: MatrixFreeOperator
    targets: HostArray
    dual_coef: HostArray
    training_residuals: HostArray | None
    """Only if the solve stopped early."""


def predict_system_loo(
    system: SolvedSystem, indices: Index, pool: EstimatorPool, is_classification: bool
) -> LooPredictions:
    operator, targets, coef = system.operator, system.targets, system.dual_coef
    # A few neighbors say little about a smooth kernel that nearly interpolates.
    median_ridge = float(np.median(operator.ridge.values))
    is_local = system.model.kernel.has_cusp or median_ridge >= _MIN_RIDGE_FOR_FAST_SIZES
    try:
        estimator = (
            _create_fast_estimator(operator, median_ridge)
            if is_classification
            and is_local
            and not system.model.trend.polynomial
            and len(operator) > _MAX_EXACT_SIZE_FOR_CLASSES
            else pool.get_estimator(operator, is_cached=not is_classification)
        )
    except np.linalg.LinAlgError:
        if not is_classification:
            raise
        return _predict_indefinite_loo(operator, indices, targets)
    loo = estimator.predict_loo(operator, indices, targets, coef)
    if system.training_residuals is not None:
        # The actual residual, plus what the sample's own target has removed.
        removed = loo.leverages[:, None] * loo.residuals
        return loo._replace(residuals=system.training_residuals[indices] + removed)
    if isinstance(estimator, KrigingEstimator):
        return loo
    # With a large ridge, the solver's tolerance can exceed the leverages.
    residuals = targets[indices] - operator.kernel_matvec(coef, indices, None)
    scale = abs(targets).max(axis=0) + np.finfo(float).tiny
    return _correct_local_residuals(
        loo, coef[indices], residuals, scale, min_factor=0.0 if is_local else 0.5
    )


def _create_fast_estimator(
    operator: MatrixFreeOperator, median_ridge: float
) -> VarianceEstimator:
    # A cluster must be large enough to average the noise out.
    prior_variance = float(operator.with_alpha(0).diagonal.mean())
    cluster_size = min(4 + 100 * median_ridge / prior_variance, 200)
    sizes = ApproximationSizes(
        _FAST_CLUSTER_COUNT,
        int(_FAST_CLUSTER_COUNT * cluster_size),
        _FAST_NEIGHBOR_COUNT,
    )
    return LocalVarianceEstimator(operator, sizes, operator.budget.total)


def _predict_indefinite_loo(
    operator: MatrixFreeOperator, indices: Index, targets: HostArray
) -> LooPredictions:
    """Invert the matrix of these samples and some more, whatever its eigenvalues."""
    others = np.random.default_rng(0).permutation(len(operator))[:_MAX_INDEFINITE_SIZE]
    used = np.union1d(indices, others)
    inverse = np.linalg.pinv(
        operator.compute_principal_block(used, mirror=True), hermitian=True
    )
    own = np.searchsorted(used, indices)
    residuals = compute_loo_residuals(inverse[own] @ targets[used], inverse[own, own])
    return LooPredictions(residuals, *np.zeros((3, len(indices))))


def _correct_local_residuals(
    loo: LooPredictions,
    coef: HostArray,
    training_residuals: HostArray,
    scale: HostArray,
    min_factor: float,
) -> LooPredictions:
    """Remove from local residuals what the other samples would have explained.

    An exact residual is the training residual plus the coefficient times the exact
    variance. A local one adds noise that is uncorrelated with the coefficient, so a
    regression on coefficient times local variance measures the variances' excess.
    """
    regressor = coef * loo.variances[:, None] / scale
    response = (loo.residuals - training_residuals) / scale
    factor = np.clip(
        (regressor * response).sum() / ((regressor**2).sum() or 1), min_factor, 1
    )
    return loo._replace(residuals=training_residuals + factor * scale * regressor)
