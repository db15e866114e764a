"""Ridge regression on the features of a low-rank kernel, K = ΦΦᵀ.

The dual coefficients are the residuals over alpha. Where alpha is tiny relative to K,
they lie almost wholly in K's null space, and K @ coef is mostly rounding error.
"""

import numpy as np

from .._arrays import FLOAT64, Array, HostArray, compute_max_norm_ratio, dot_columns
from .._linalg import CholeskyFactor, factor_pivoted_cholesky
from .._operator import Operator
from .records import SolverInfo, SolverState

_MAX_RANK = 2000
_TRIAL_RANKS = (64, 256, 1024, _MAX_RANK)  # so that a small rank is found quickly
_FEATURE_COPIES = 3
_DUAL_TOLERANCE = 1e-9

# The relative error of aᵀKa is about n eps (K's diagonal / ridge)².
_MAX_NORM_ERROR = 1e-4


def compute_max_rank(operator: Operator) -> int:
    """Return the largest number of features for which the primal solve is used."""
    max_rank_in_budget = operator.budget.total // (8 * _FEATURE_COPIES * len(operator))
    return min(len(operator) // 2, _MAX_RANK, max_rank_in_budget)


def find_low_rank_features(operator: Operator, alpha: float) -> Array | None:
    """Return Φ if the dual problem is ill-conditioned and K has low rank."""
    kernel_operator = operator.with_alpha(0)
    with np.errstate(over="ignore", invalid="ignore"):  # the solvers report overflow
        condition = (
            float((kernel_operator.diagonal * operator.ridge.weights).mean()) / alpha
        )
    if (
        not (_MAX_NORM_ERROR / len(operator) / np.finfo(float).eps) ** 0.5
        < condition
        < np.inf
    ):
        return None
    max_rank, rng = compute_max_rank(operator), np.random.default_rng(0)
    for rank in sorted({min(each, max_rank) for each in _TRIAL_RANKS}):
        try:
            pivots, lower = factor_pivoted_cholesky(kernel_operator, rank, rng)
        except np.linalg.LinAlgError:
            return None
        if len(pivots) < rank:
            break
    else:
        return None
    columns = kernel_operator.compute_kernel_block(
        np.arange(len(kernel_operator)), pivots
    )
    features = CholeskyFactor(operator.backend, lower).solve_lower(columns.T).T
    # The pivots came from a subsample, which may have missed a rare direction.
    schur_diagonal = abs(
        kernel_operator.compute_kernel_diagonal() - dot_columns(features.T, features.T)
    )
    return (
        features
        if float((schur_diagonal / kernel_operator.diagonal).max()) < 1e-9
        else None
    )


def solve_primal(
    operator: Operator,
    features: Array,
    targets: Array,
    alpha: float | HostArray,
    tol: float,
) -> SolverState:
    """Solve the normal equations. ``alpha`` is positive, or an array of such values."""
    backend, weights = operator.backend, operator.ridge.weights[:, None]
    weighted = weights * features
    gram, rhs = map(backend.to_host, (weighted.T @ features, weighted.T @ targets))
    alphas, primal_coef = np.broadcast_to(alpha, targets.shape[1]), np.empty(rhs.shape)
    for group_alpha in np.unique(alphas):
        is_selected = alphas == group_alpha
        primal_coef[:, is_selected] = _solve_scaled(
            gram + group_alpha * np.eye(len(gram)), rhs[:, is_selected]
        )
    residual = rhs - gram @ primal_coef - alphas * primal_coef
    error = compute_max_norm_ratio(
        dot_columns(residual, residual), dot_columns(rhs, rhs)
    )

    fitted = features @ backend.to_device(primal_coef)
    coef = exact_dual = weights * (targets - fitted) / backend.to_device(alphas)
    mismatch = backend.to_host(features.T @ coef) - primal_coef
    if (
        abs(mismatch).max(axis=0) > _DUAL_TOLERANCE * abs(primal_coef).max(axis=0)
    ).any():
        coef = weighted @ backend.to_device(
            _solve_scaled(gram, primal_coef)
        )  # minimum norm
    return SolverState(
        coef,
        fitted,
        backend.to_device(dot_columns(primal_coef, primal_coef)),
        error,
        tol,
        "converged",
        alpha,
        SolverInfo("direct", len(operator)),
        lambda: FLOAT64,
        primal_coef=primal_coef,
        exact_dual_coef=exact_dual,
    )


def _solve_scaled(matrix: HostArray, rhs: HostArray) -> HostArray:
    """Solve in the least-squares sense, with the diagonal scaled to 1."""
    scale = np.sqrt(matrix.diagonal() + (matrix.diagonal() == 0))[:, None]
    return np.asarray(np.linalg.lstsq(matrix / scale / scale.T, rhs / scale)[0] / scale)
