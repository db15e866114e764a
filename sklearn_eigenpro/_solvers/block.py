"""The block solver: EigenPro's sweep, with an exact solve on each block."""

from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby

import numpy as np

from .._arrays import Array, compute_max_norm_ratio, dot_columns, split_range
from .._linalg import (
    FactoredMatrix,
    factor_pivoted_cholesky,
    invert_stack,
    make_projection_function,
    partition_by_random_projection,
)
from .._operator import PRECISION_LEVELS, Operator
from .base import Solver
from .block_sizes import choose_block_sizes, estimate_block_budget
from .conjugate_gradients import ConjugateGradients
from .preconditioner import Preconditioner
from .records import SolverInfo, SolverOptions, Stepper, Update
from .sweep import BatchStep, run_sweep

_ROUNDING_FRACTION_OF_TOL = 1 / 6


class BlockSolver(Solver):
    """Conjugate gradients, preconditioned by a block Gauss-Seidel sweep.

    Each epoch solves the subsample, and then a new partition into neighborhoods.
    """

    has_fast_convergence = True

    estimate_batch_budget = staticmethod(estimate_block_budget)

    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None:
        self._operator, self._options = operator, options
        self._sizes = sizes = choose_block_sizes(operator, options, output_count)
        subsample, factor = factor_pivoted_cholesky(
            operator, sizes.subsample_size, options.rng
        )
        self._preconditioner = Preconditioner.from_cholesky(operator, subsample, factor)
        self._subsample_features = operator.backend.xp.tril(factor)  # Φ[S] is L
        self._swept_indices = np.setdiff1d(np.arange(len(operator)), subsample, True)
        self._project = make_projection_function(operator, options.rng)
        self._get_operator_at = cache(operator.with_precision)
        self.info = SolverInfo("block", sizes.batch_size, len(subsample))
        self.has_numerical_breakdown = len(subsample) < sizes.subsample_size

    def create_stepper(self) -> Stepper:
        target_norms = self._options.squared_target_norms
        step_ratio: Array = 0.0  # ‖δ‖² / ‖residual‖² in the last epoch

        def apply_preconditioner(residual: Array) -> Update:
            # Entries with errors of size ε put ε|δ| into each row's residual, for steps
            # δ. Steps shrink with the residual, so late epochs need less precision.
            nonlocal step_ratio, target_norms
            squared_norms = dot_columns(residual, residual)
            target_norms = squared_norms if target_norms is None else target_norms
            amplification = compute_max_norm_ratio(
                len(residual) * step_ratio * squared_norms, target_norms
            )
            max_entry_error = (
                _ROUNDING_FRACTION_OF_TOL
                * self._options.tol
                / (amplification or np.inf)
            )
            update, squared_steps = self._run_sweep(
                residual, self._choose_fastest_operator(max_entry_error)
            )
            step_ratio = squared_steps / (squared_norms + (squared_norms == 0))
            return update

        return ConjugateGradients(
            apply_preconditioner, self._sizes.conjugation_depth, self.record_breakdown
        )

    def _run_sweep(self, residual: Array, operator: Operator) -> tuple[Update, Array]:
        """Return an epoch's update, and the squared norms of its steps."""
        preconditioner, S = self._preconditioner, self._preconditioner.device_subsample
        backend, sizes = operator.backend, self._sizes
        partition = partition_by_random_projection(
            self._swept_indices,
            sizes.batch_size,
            self._project,
            backend,
            self._options.rng,
        )
        equal_size_groups = [
            list(batches) for _, batches in groupby(partition.batches, len)
        ]
        stacks = [
            group[chunk]
            for group in equal_size_groups
            for chunk in split_range(len(group), sizes.stack_size)
        ]
        # Factors do not depend on the residual, so they are prefetched.
        blocks = chain.from_iterable(
            backend.map(self._factor_batches, stacks, sizes.prefetch_count)
        )
        # a[S] += W Wᵀ r_S. After the first epoch that only corrects rounding errors.
        projection = preconditioner.factor_rmatvec(residual[S])
        update, squared_steps, *_ = run_sweep(
            operator,
            preconditioner,
            partition,
            blocks,
            residual,
            self._options.progress_callback,
            projection,
        )
        update.operator_product[S] = self._subsample_features @ projection
        return update, squared_steps

    def _choose_fastest_operator(self, max_entry_error: float) -> Operator:
        """Return the operator at the lowest precision within ``max_entry_error``."""
        lowest, highest = self._options.min_precision, self._operator.precision
        levels = [
            level
            for level in PRECISION_LEVELS
            if lowest <= level < highest and level.dtype == highest.dtype
        ]
        # With a zero tolerance only the nearest level can qualify, so skip the others.
        for candidate in map(
            self._get_operator_at, levels if max_entry_error else levels[-1:]
        ):
            if (
                candidate.precision < highest
                and candidate.entry_error <= max_entry_error
            ):
                self.lowest_used_precision = min(
                    self.lowest_used_precision, candidate.precision
                )
                return candidate
        return self._operator

    def _factor_batches(self, batches: list[Array]) -> list[_FactoredBatch]:
        """Factor each A_BB - Φ_B Φ_Bᵀ, with the smallest jitter that succeeds."""
        operator = self._operator
        features = [
            self._preconditioner.get_features(B, is_disjoint=True) for B in batches
        ]
        inverses = invert_stack(
            operator.backend,
            lambda i: operator.compute_principal_block(batches[i]),
            [operator.diagonal[B] for B in batches],
            features,
        )
        if any(inverse.was_retried for inverse in inverses):
            self.record_breakdown()
        return list(map(_FactoredBatch, features, inverses, strict=True))


@dataclass(frozen=True)
class _FactoredBatch:
    """A batch with the factorization of its block of the deflated kernel."""

    features: Array
    inverse: FactoredMatrix

    def feature_matvec(self, coef: Array) -> Array:
        return self.features @ coef.astype(self.features.dtype)

    def compute_step(self, residual: Array) -> BatchStep:
        coef = self.inverse.solve(residual)
        # Jitter changes the step but not A, so its term stays in the residual.
        diagonal_product = residual - (self.inverse.jitter * coef.T).T
        return BatchStep(coef, self.features.T @ coef, diagonal_product)
