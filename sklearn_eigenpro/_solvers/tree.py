"""The tree solver: conjugate gradients with products in nearly linear time."""

import numpy as np

from .._arrays import Array, DType, compute_max_norm_ratio, dot_columns
from .._operator import (
    BorderedOperator,
    Operator,
    Projection,
    Workload,
    choose_implementation,
)
from .base import Solver
from .conjugate_gradients import ConjugateGradients
from .low_rank import NystromPreconditioner, PivotedCholesky
from .records import SolverInfo, SolverOptions, Stepper, Update
from .stopping import StoppingCriterion
from .vecchia import VecchiaPreconditioner

_NEIGHBOR_COUNTS = {1: 8, 2: 20, 3: 36}
_SPLINE_NEIGHBOR_FACTOR = 0.5  # the relative increase for each degree of its trend

_MAX_LOW_RANK_ERROR, _MAX_LOW_RANK_ERROR_WITH_CUSP = 10, 1.5
_TRIAL_RANK, _MAX_TRIAL_ERROR_RATIO = 64, 40

_CURVATURE_ERROR = 0.1  # the relative error that a product may leave in a step length
_STEPS_PER_EPOCH = 10
_REDUCTION_PER_EPOCH = 1e-3

# The error that one product may leave in the residual.
_ERROR_FRACTION_OF_TOL, _ERROR_FRACTION_OF_RESIDUAL = 1 / 4, 1e-4


def has_good_preconditioner(operator: Operator) -> bool:
    """Return whether one of the preconditioners is known to suit the kernel."""
    return (
        operator.has_cusp
        or _find_low_rank_factor(operator, np.random.default_rng(0)) is not None
    )


def _count_neighbors(operator: Operator) -> int:
    return int(
        _NEIGHBOR_COUNTS[operator.tree_dimension]
        * (1 + _SPLINE_NEIGHBOR_FACTOR * max(operator.min_degree, 0))
    )


def _find_low_rank_factor(
    operator: Operator, rng: np.random.Generator
) -> PivotedCholesky | None:
    """Return a low-rank factor, if it preconditions better than Vecchia's method."""
    max_error = (
        _MAX_LOW_RANK_ERROR_WITH_CUSP if operator.has_cusp else _MAX_LOW_RANK_ERROR
    )
    # A cusp makes the spectrum decay slowly, which a low-rank trial can detect.
    if (
        operator.has_cusp
        and PivotedCholesky.from_operator(operator, rng, _TRIAL_RANK).relative_error
        > _MAX_TRIAL_ERROR_RATIO * max_error
    ):
        return None
    factor = PivotedCholesky.from_operator(operator, rng)
    return factor if factor.relative_error <= max_error else None


class TreeSolver(Solver):
    """An epoch is several iterations, since one is too short to be worth recording."""

    has_fast_convergence = True
    stagnation_epoch_count = 3

    @classmethod
    def estimate_bytes(cls, operator: Operator, output_count: int, dtype: DType) -> int:
        per_sample = 12 * _count_neighbors(operator) + 400
        return (
            super().estimate_bytes(operator, output_count, dtype)
            + len(operator) * per_sample
        )

    @classmethod
    def prepare_reference(
        cls, operator: Operator, criterion: StoppingCriterion
    ) -> Operator:
        operator.budget.require_bytes(
            cls.estimate_bytes(operator, criterion.targets.shape[1], operator.dtype),
            f'solver="tree" on {len(operator):,} samples',
            'Use solver="block"',
        )
        return choose_implementation(
            operator,
            Workload(
                error_tolerance=lambda: criterion.tol / 10 * criterion.reference**0.5
            ),
        )

    @classmethod
    def prepare_operator(
        cls, operator: Operator, options: SolverOptions, output_count: int
    ) -> Operator:
        return operator

    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None:
        self._operator, self._options, self._projection = operator, options, None
        surrogate = operator.to_surrogate()
        factor = _find_low_rank_factor(surrogate, options.rng)
        self._preconditioner = (
            NystromPreconditioner(surrogate, factor)
            if factor
            else VecchiaPreconditioner(operator, _count_neighbors(operator))
        )
        self.info = SolverInfo("tree", len(operator), self._preconditioner.rank)
        if isinstance(operator, BorderedOperator):
            self._operator, self._projection = operator.unprojected, operator.projection
            basis, self._constraint = operator.projection.basis, operator.projection
            # A spline's Vecchia factor maps its polynomials to rounding errors.
            if factor or operator.min_degree < 0:
                solved = self._preconditioner(basis)
                self._constraint = Projection(
                    basis, solved @ np.linalg.pinv(basis.T @ solved, rtol=1e-14)
                )

    def _precondition(self, residual: Array) -> Array:
        """With a trend, return the preconditioner's solution that satisfies Pᵀa = 0."""
        direction = self._preconditioner(residual)
        if self._projection is None:
            return direction
        return self._projection.remove_moments(
            self._constraint.remove_moments(direction)
        )

    def _add_trend(self, update: Update, residual: Array | None = None) -> Update:
        """Add the trend that fits the update's error, on ``residual`` or on zeros."""
        if self._projection is None:
            return update
        P, Q = self._projection
        product = update.operator_product
        trend_coef = -Q.T @ product if residual is None else Q.T @ (residual - product)
        return Update(update.direction + Q @ trend_coef, product + P @ trend_coef)

    def create_stepper(self) -> Stepper:
        operator, options, step_tolerance = self._operator, self._options, np.zeros(0)
        error_tolerance = (
            _ERROR_FRACTION_OF_TOL * options.tol * np.sqrt(options.squared_target_norms)
        )

        def apply_preconditioner(residual: Array) -> Update:
            direction = self._precondition(residual)
            # Summation errors are high-frequency, so in the energy norm they outweigh
            # a smooth residual of the same size.
            energy = (
                abs(dot_columns(direction, residual))
                / self._preconditioner.inverse_scale
            )
            tolerance = np.minimum(step_tolerance, energy**0.5)
            if not operator.has_cusp:  # whose small eigenvalues the errors may exceed
                norms = np.linalg.norm(direction, axis=0) + 1e-300
                tolerance = np.minimum(
                    tolerance,
                    _CURVATURE_ERROR * abs(dot_columns(direction, residual)) / norms,
                )
            return self._add_trend(
                Update(direction, operator.approximate_matvec(direction, tolerance))
            )

        iterate = ConjugateGradients(
            apply_preconditioner, depth=1, on_negative_curvature=self.record_breakdown
        )

        def run_epoch(residual: Array) -> Update:
            nonlocal step_tolerance
            # A recomputed residual may have a component in the trend's basis.
            total = self._add_trend(
                Update(0 * residual, 0 * residual), initial_residual := residual
            )
            residual = residual - total.operator_product
            initial_norms = dot_columns(residual, residual)
            # Precision is expensive in 3-D, so only the final product is accurate.
            step_tolerance = _ERROR_FRACTION_OF_RESIDUAL * np.sqrt(initial_norms)
            recomputes_product = (
                operator.tree_dimension == 3
                and (step_tolerance > 5 * error_tolerance).any()
            )
            step_tolerance = (
                np.maximum(step_tolerance, error_tolerance)
                if recomputes_product
                else error_tolerance
            )
            for _ in range(_STEPS_PER_EPOCH):
                total += (update := iterate(residual))
                residual = residual - update.operator_product
                squared_norms = dot_columns(residual, residual)
                relative_residual = compute_max_norm_ratio(
                    squared_norms, options.squared_target_norms
                )
                reduction = compute_max_norm_ratio(squared_norms, initial_norms)
                if (
                    reduction <= _REDUCTION_PER_EPOCH
                    or relative_residual <= 0.8 * options.tol
                ):
                    break
            if recomputes_product:
                iterate.clear_history()  # whose product is too coarse for later steps
                direction = (
                    self._projection.remove_moments(total.direction)
                    if self._projection
                    else total.direction
                )
                return self._add_trend(
                    Update(
                        direction,
                        operator.approximate_matvec(direction, error_tolerance),
                    ),
                    initial_residual,
                )
            return total

        return run_epoch
