"""The exact model, with a coefficient for each distinct training sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays import (
    FLOAT64,
    Array,
    HostArray,
    Index,
    InputMatrix,
    dot_columns,
    get_float_dtype,
)
from .._model import Model, compute_linear_slopes
from .._solvers import (
    SolverOptions,
    SolverState,
    compute_max_rank,
    find_low_rank_features,
    require_finite,
    solve,
    solve_per_output,
    solve_primal,
)
from .._uncertainty import PosteriorData
from ..kernels import DistanceKernel, Linear
from .problem import KernelSystem, Problem

_MIN_POSTERIOR_RIDGE = 1e-7  # relative to the kernel's diagonal


class ExactProblem(Problem):
    """Solves (K + alpha W⁻¹) a = y, in the primal if the kernel has low rank."""

    keeps_training_samples = True

    def __init__(self, system: KernelSystem, alpha: Any) -> None:
        super().__init__(system, alpha)
        self.support, self.model_operator = system.training_set.support, self.operator
        self._is_linear = type(system.kernel) is Linear and not system.trend.polynomial

    def export_samples(self, copy_X: bool) -> tuple[InputMatrix, Index | None]:
        X = self.system.X
        if not copy_X:
            return X, self.support
        dtype = X.dtype if X.dtype.itemsize < 4 else get_float_dtype(X)
        return X[self.support].astype(dtype, copy=False), None

    def build_model(self, state: SolverState, max_memory: int | None) -> Model:
        system, coef, slopes = self.system, self.compute_coef(state), None
        if self._is_linear and state.primal_coef is not None:
            slopes = (state.primal_coef * system.training_set.scale).T
        elif self._is_linear and self.operator.kernel is not system.kernel:  # centered
            slopes = compute_linear_slopes(system.X, self.support, coef)
        trend = self.build_trend(state)
        if slopes is not None and trend.is_joint:
            # The function passes through the weighted means of X and of the targets.
            trend = system.trend.add_coef(-slopes @ self._compute_mean_sample())
        return Model(
            system.kernel, system.X, self.support, coef, trend, max_memory, slopes
        )

    def build_posterior_data(self, state: SolverState, model: Model) -> PosteriorData:
        data, to_host = self.system.training_set, self.backend.to_host
        alpha, nugget, residuals = state.alpha, self.operator.ridge.nugget, None
        coef = to_host(
            state.coef if state.exact_dual_coef is None else state.exact_dual_coef
        )
        if state.exact_dual_coef is not None:
            # Variances need a ridge above rounding. Their scale adapts, so they hardly
            # change.
            floor = _MIN_POSTERIOR_RIDGE * float(
                (
                    self.system.projected_operator.diagonal
                    * self.operator.ridge.weights
                ).mean()
            )
            residuals = (data.targets - to_host(state.fitted)) * data.scale
            coef, alpha = (
                coef * alpha / np.maximum(alpha, floor),
                np.maximum(alpha, floor),
            )
        elif state.status != "converged":
            # Stopping early acts like a ridge, whose residuals are alpha times coef.
            residuals = data.targets - to_host(state.fitted)
            norm = np.linalg.norm(coef) or np.inf
            alpha = np.maximum(
                alpha, np.linalg.norm(data.weights[:, None] * residuals) / norm
            )
            residuals = residuals * data.scale
        mean = (model if model.slopes is None else self.system).trend.intercept
        centered = data.targets + (self.system.trend.intercept - mean) / data.scale
        return PosteriorData(
            alpha,
            nugget if isinstance(nugget, float) else to_host(nugget),
            data.weights,
            self._estimate_signal_std(abs(dot_columns(centered, coef)), alpha),
            mean,
            residuals,
            None if state.exact_dual_coef is None else coef * data.scale,
            state.info.solver == "direct",
            solver_error=None
            if residuals is not None
            else state.residual * data.scale * data.targets.std(axis=0),
        )

    def _compute_mean_sample(self) -> HostArray:
        X, weights = self.system.X, self.system.training_set.weights
        fractions = weights[:, None] / weights.sum()
        if sparse.issparse(X):
            return np.asarray(X[self.support].T @ fractions[:, 0])
        return np.asarray(
            X[self.support[0]] + compute_linear_slopes(X, self.support, fractions)[0]
        )

    def _estimate_signal_std(self, quadratic_form: HostArray, alpha: Any) -> HostArray:
        """Return the root of yᵀA⁻¹y / n, as if replicates had not been merged."""
        data, count = self.system.training_set, len(self.support)
        if data.conflict_count and np.min(alpha) > 0:
            counts = self.system.count_replicates()
            quadratic_form = quadratic_form + (counts > 1) @ data.scatter / alpha
            count = int(counts.sum())
        if polynomial := self.system.trend.polynomial:
            count = max(count - polynomial.term_count, 1)
        # Constant targets say nothing of the amplitude, so the kernel keeps its own.
        return np.where(
            quadratic_form > 0, data.scale * np.sqrt(quadratic_form / count), 1.0
        )

    def _solve_from(
        self, options: SolverOptions, coef: Array | None
    ) -> Iterator[SolverState]:
        operator = self.system.projected_operator.with_alpha(float(np.max(self.alpha)))
        if (features := self._find_features(options)) is not None:
            states: Any = [
                solve_primal(operator, features, self.targets, self.alpha, options.tol)
            ]
        elif np.ndim(self.alpha) and np.ptp(self.alpha):
            states = [
                solve_per_output(operator, self.targets, options, coef, self.alpha)
            ]
        else:
            states = solve(operator, self.targets, options, coef)
        transfer = (
            self.backend.to_host if self.operator.is_sparse else self.backend.to_device
        )
        for state in states:
            if state.trend_coef is None:
                coef, trend_coef = operator.recover_solution(state.coef)
                state = state._replace(coef=coef, trend_coef=trend_coef)
            if (
                self._is_linear and state.primal_coef is None
            ):  # aᵀKa without cancellation
                slopes = sum(
                    X.coordinates.T @ transfer(state.coef[chunk])
                    for chunk, X in self.operator.iter_points()
                )
                state = state._replace(
                    squared_norms=self.backend.to_device(dot_columns(slopes, slopes))
                )
            yield state

    def _find_features(self, options: SolverOptions) -> Array | None:
        """Return a feature map of the kernel, if the primal problem is better."""
        operator, alpha = self.operator, float(np.min(self.alpha))
        if (
            options.solver not in ("auto", "direct")
            or not alpha
            or not isinstance(operator.ridge.nugget, float)
        ):
            return None
        if self._is_linear and operator.feature_count <= compute_max_rank(operator):
            features = operator.load_points().coordinates
            if sparse.issparse(features):
                features = self.backend.to_device(features.toarray())
            require_finite((features * features).sum(axis=1), FLOAT64)
            projection = self.system.projection
            return projection.compute_residuals(features) if projection else features
        if isinstance(self.system.kernel, DistanceKernel):
            return None
        return find_low_rank_features(self.system.projected_operator, alpha)
