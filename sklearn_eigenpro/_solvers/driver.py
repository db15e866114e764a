"""Runs the policy's solver configurations in turn, until one solves the system."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from .._arrays import FLOAT32, FLOAT64, Array, DType, dot_columns
from .._operator import DOUBLE, PRECISION_LEVELS, SINGLE, Operator
from .base import Solver
from .policy import (
    IterationStats,
    SolverConfig,
    SolverConstraints,
    choose_first_config,
    choose_next_config,
)
from .records import SolverOptions, SolverState, Status, require_finite
from .refinement import ResidualTracker
from .registry import SOLVER_TYPES
from .stopping import StoppingCriterion
from .tree import has_good_preconditioner


def solve(
    operator: Operator,
    targets: Array,
    options: SolverOptions,
    initial_coef: Array | None = None,
) -> Iterator[SolverState]:
    """Yield the state after each epoch, for as long as the caller iterates.

    ``operator`` is in float64. A direct solve counts as one epoch, and as the last.
    """
    criterion = StoppingCriterion(targets, options.tol)
    constraints = _build_constraints(operator, targets.shape[1], options)
    config = choose_first_config(constraints)
    run = SolverRun(config, operator, criterion, options, initial_coef, is_first=True)
    while True:
        stats = run.run_epoch()
        is_converged = stats.status == "converged"
        next_config = (
            config
            if is_converged
            else choose_next_config(config, run.history, constraints)
        )
        if next_config is None and run.error:
            raise run.error
        if next_config is None or is_converged:
            # The criterion may be stricter than tol, and rounding may not allow that.
            meets_tol = is_converged or stats.residual <= options.tol
            yield run.build_state("converged" if meets_tol else "stalled")
            if config.is_direct:
                return
            continue
        # The result of an abandoned run is dropped if it is worse than no model.
        has_same_alpha = next_config.fallback_alpha == config.fallback_alpha
        if not config.is_direct and (
            next_config == config or (stats.residual < 1 and has_same_alpha)
        ):
            yield run.build_state("running")
            initial_coef = run.tracker.coef
        if next_config != config:
            config, initial_coef = next_config, initial_coef if has_same_alpha else None
            del run  # which frees its memory for the next
            run = SolverRun(config, operator, criterion, options, initial_coef)


class SolverRun:
    """One configuration in progress: its solver, and the statistics of its epochs."""

    def __init__(
        self,
        config: SolverConfig,
        operator: Operator,
        criterion: StoppingCriterion,
        options: SolverOptions,
        initial_coef: Array | None,
        is_first: bool = False,
    ) -> None:
        self._requested_ridge, self._solver_type = (
            operator.ridge,
            SOLVER_TYPES[config.method],
        )
        reference = self._solver_type.prepare_reference(operator, criterion)
        if config.fallback_alpha:
            unit = _compute_kernel_scale(reference) * float(
                reference.ridge.weights.max()
            )
            reference = reference.with_alpha(config.fallback_alpha * unit)
        self._config, self._reference, self._criterion = config, reference, criterion
        self._options = replace(
            options,
            solver=config.method,
            min_precision=config.precision,
            growth=config.growth,
        )
        self._solver: Solver | None = None
        self._initial_coef, self._is_first = (
            None if config.is_direct else initial_coef,
            is_first,
        )
        self._min_ridge = 0.0
        self.tracker = ResidualTracker(reference, criterion, options.rng)
        self.history: list[IterationStats] = []
        self.error: np.linalg.LinAlgError | None = None

    def run_epoch(self) -> IterationStats:
        """Run one epoch, or one refinement step of a direct solve."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                stats = self._take_step()
        except np.linalg.LinAlgError as error:
            stats, self.error = IterationStats(), error.with_traceback(None)
        if self.history and self.history[-1].status != "tracked":
            self.history.clear()  # recomputed residuals are not comparable with these
        self.history.append(stats)
        return stats

    def build_state(self, status: Status) -> SolverState:
        """Describe the current model, with no kernel evaluation."""
        assert self._solver is not None
        ridge, criterion = self._reference.ridge, self._criterion
        coef, trend_coef = self._reference.recover_solution(self.tracker.coef)
        fitted = (
            criterion.targets - self.tracker.residual - ridge.values[:, None] * coef
        )
        residual = self.history[-1].residual
        if self._config.fallback_alpha and status == "converged":
            # Smooth targets may meet tol at the requested alpha too.
            requested = criterion.compute_relative_residual(
                criterion.targets
                - fitted
                - self._requested_ridge.values[:, None] * coef
            )
            if requested <= criterion.tol:
                residual, ridge = requested, self._requested_ridge
        # Not the operator itself, whose cached kernel would then outlive the run.
        operator = self._operator.with_precision(self._operator.precision)
        dtype = self._options.dtype or (FLOAT64 if self._config.is_direct else None)
        return SolverState(
            coef,
            fitted,
            dot_columns(coef, fitted),
            residual,
            criterion.strictest_tol,
            status,
            ridge.alpha,
            self._solver.info,
            partial(
                _choose_prediction_dtype,
                dtype,
                operator,
                self.tracker,
                self.tracker.coef,
                criterion.tol,
            ),
            trend_coef,
        )

    def _take_step(self) -> IterationStats:
        if self._solver is None:
            self._solver = self._create_solver()
            self._stepper = self._solver.create_stepper()
            if self._initial_coef is not None:  # a later run must start from float64
                operator = self._operator if self._is_first else self._reference
                self.tracker.start_from(self._initial_coef, operator)
        solver, tracker, criterion = self._solver, self.tracker, self._criterion
        decrease = tracker.apply_update(self._stepper(tracker.residual))
        require_finite(np.float64(decrease), FLOAT64)
        precision = min(solver.lowest_used_precision, self._operator.precision)
        if self._config.is_direct:
            is_met = (
                criterion.compute_scaled_residual(tracker.residual) <= criterion.tol
            )
            return IterationStats(
                criterion.compute_relative_residual(tracker.residual),
                decrease,
                "converged" if is_met else "tracked",
            )
        status = tracker.verify_residual(precision)
        return IterationStats(
            criterion.compute_relative_residual(tracker.residual),
            decrease,
            status,
            criterion.compute_scaled_residual(tracker.residual)
            / (criterion.tol or np.inf),
            precision,
            solver.has_numerical_breakdown,
            solver.stagnation_epoch_count,
            self._min_ridge,
        )

    def _create_solver(self) -> Solver:
        solver_type, options, criterion = (
            self._solver_type,
            self._options,
            self._criterion,
        )
        output_count, precision = (
            criterion.targets.shape[1],
            max(self._config.precision, SINGLE),
        )
        self._operator = operator = solver_type.prepare_operator(
            self._reference.with_precision(precision), options, output_count
        )
        if not solver_type.is_direct:
            self._min_ridge = float(operator.ridge.values.min()) / (
                _compute_kernel_scale(operator) or 1.0
            )
        # A float64 factorization has only rounding error, whatever the criterion.
        if not (solver_type.is_direct and operator.precision == DOUBLE):
            uses_error = (
                options.uses_generalization_error and solver_type.has_fast_convergence
            )
            criterion.measure_targets(
                self._reference.to_surrogate(),
                operator.to_surrogate(),
                uses_error,
                options.rng,
            )
        options = replace(
            options, tol=criterion.strictest_tol, squared_target_norms=criterion.norms
        )
        return solver_type(operator, options, output_count)


def _build_constraints(
    operator: Operator, output_count: int, options: SolverOptions
) -> SolverConstraints:
    def estimate_bytes(config: SolverConfig, count: int) -> int:
        return SOLVER_TYPES[config.method].estimate_bytes(
            operator, count, config.precision.dtype
        )

    precisions = [
        each for each in PRECISION_LEVELS if (options.dtype or each.dtype) == each.dtype
    ]
    # Tiny weights make the ridge overflow float32, and a spline's terms cancel.
    if options.dtype is None and (
        float(operator.ridge.values.max()) > 1e30 or operator.min_degree >= 0
    ):
        precisions = [DOUBLE]
    sizes = (options.batch_size, options.subsample_size, options.n_components)
    return SolverConstraints(
        options.solver,
        len(operator),
        output_count,
        operator.backend.hardware.direct_rows,
        precisions,
        operator.positive_definite,
        all(size is None for size in sizes),
        operator.tree_dimension
        if options.allows_tree or options.solver == "tree"
        else 0,
        partial(has_good_preconditioner, operator.to_surrogate()),
        lambda config: estimate_bytes(config, 1) <= operator.budget.total,
        lambda config: operator.budget.can_allocate(
            estimate_bytes(config, output_count)
        ),
        operator.min_degree >= 0 and operator.has_cusp,
    )


def _compute_kernel_scale(operator: Operator) -> float:
    return float((operator.diagonal - operator.ridge.values).mean())


def _choose_prediction_dtype(
    requested: DType | None,
    operator: Operator,
    tracker: ResidualTracker,
    coef: Array,
    tol: float,
) -> DType:
    """Return float32 if its rounding error is negligible for this model."""
    if requested is not None:
        return requested
    if operator.dtype == FLOAT64 or len(coef) <= operator.backend.hardware.direct_rows:
        return FLOAT64  # as for a direct solve of this size: nothing to save
    error = tracker.estimate_error(coef, partial(operator.matvec, coef))
    return FLOAT32 if error <= (min(tol / 10, 1e-4) or 1e-4) else FLOAT64
