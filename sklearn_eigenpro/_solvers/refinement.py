"""Tracks the residual of a solve, and verifies it in float64.

Coefficients and residual are always float64. A recursively updated residual deviates
from the true one, so this residual gap is estimated on a subsample. After recomputing
the residual, a low precision can solve for the correction: iterative refinement.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from .._arrays import Array, HostArray, Index, compute_max_norm_ratio, dot_columns
from .._operator import Operator, Precision
from .records import Update
from .stopping import StoppingCriterion

# A precision is retained while each correction divides the residual by this.
MIN_REFINEMENT_GAIN = 10

_SAMPLE_SIZE = 128
_VERIFICATION_INTERVAL = 10  # epochs, so that a slow solve is verified too

type ResidualStatus = Literal["tracked", "converged", "recomputed", "residual_gap"]


class ResidualTracker:
    """Holds coefficients, and their residual for the ``reference`` operator."""

    def __init__(
        self,
        reference: Operator,
        criterion: StoppingCriterion,
        rng: np.random.Generator,
    ) -> None:
        self._reference, self._criterion, self._rng = reference, criterion, rng
        self._update_count = 0
        self._verified_coef: Array | None = None
        self.coef, self.residual = (
            reference.backend.xp.zeros(criterion.targets.shape),
            criterion.targets,
        )
        self._last_exact_residual = criterion.compute_relative_residual(self.residual)
        self._next_check_residual: float | None = None

    def start_from(self, initial_coef: Array, operator: Operator) -> None:
        """Use ``initial_coef`` for the outputs where it lowers the objective."""
        targets, product = self._criterion.targets, operator.matvec(initial_coef)
        is_improvement = dot_columns(initial_coef, targets - product / 2) > 0
        self.coef, self.residual = (
            initial_coef * is_improvement,
            targets - product * is_improvement,
        )
        if operator.precision == self._reference.precision:
            self._last_exact_residual = self._criterion.compute_relative_residual(
                self.residual
            )

    def apply_update(self, update: Update) -> float:
        """Apply an update, and return the decrease in the objective."""
        decrease = dot_columns(update.direction, self.residual)
        decrease -= dot_columns(update.direction, update.operator_product) / 2
        self.coef = self.coef + update.direction
        self.residual = self.residual - update.operator_product
        self._update_count += 1
        self._criterion.update_reference(
            self._reference.ridge.values[:, None] * self.coef
        )
        return abs(float(decrease.sum()))

    def verify_residual(self, precision: Precision) -> ResidualStatus:
        """Estimate the residual gap when due, and recompute the residual if needed."""
        criterion, tol = self._criterion, self._criterion.tol
        tracked = criterion.compute_scaled_residual(self.residual)
        if self._next_check_residual:
            is_due = tracked <= self._next_check_residual
        else:
            threshold = precision.verification_ratio * self._last_exact_residual
            is_due = (
                tracked <= tol
                or criterion.compute_relative_residual(self.residual) <= threshold
            )
        if not is_due and self._update_count % _VERIFICATION_INTERVAL:
            return "tracked"
        product, to_device = (
            criterion.targets - self.residual,
            self._reference.backend.to_device,
        )
        residual_gap = self.estimate_error(
            self.coef, lambda rows: product[to_device(rows)]
        )
        # The gap is an estimate, hence the factor, and independent of the residual.
        if np.hypot(tracked, 2 * residual_gap) + residual_gap / 2 <= tol:
            return "converged"
        if residual_gap < tol / 3 or residual_gap < tracked / 4:  # more epochs suffice
            self._next_check_residual = max(min(tol, tracked), 2 * residual_gap)
            return "tracked"

        self.residual = criterion.targets - self._reference.matvec(self.coef)
        previous, self._last_exact_residual = (
            self._last_exact_residual,
            criterion.compute_relative_residual(self.residual),
        )
        self._next_check_residual = None
        if criterion.compute_scaled_residual(self.residual) <= tol:
            return "converged"
        return (
            "recomputed"
            if self._last_exact_residual < previous / MIN_REFINEMENT_GAIN
            else "residual_gap"
        )

    def estimate_error(
        self, coef: Array, compute_product_rows: Callable[[Index], Array]
    ) -> float:
        """Estimate a product's error against A @ coef, over the reference norm."""
        if self._verified_coef is not coef:
            self._verified_coef = coef
            self._rows, self._sample_weights = self._draw_sample(coef)
            self._exact_product = self._reference.matvec(coef, self._rows)
        errors = (self._exact_product - compute_product_rows(self._rows)) ** 2
        squared_norms = self._reference.backend.to_device(self._sample_weights) @ errors
        return compute_max_norm_ratio(squared_norms, self._criterion.reference)

    def _draw_sample(self, coef: Array) -> tuple[Index, HostArray]:
        """Return sample indices, and the number of samples that each represents.

        Rounding errors concentrate on close pairs. A uniform sample would miss them,
        but their large coefficients identify them.
        """
        n = len(coef)
        if n <= 2 * _SAMPLE_SIZE:
            return np.arange(n), np.ones(n)
        magnitudes = self._reference.backend.to_host(abs(coef).max(axis=1))
        ranking = np.argpartition(-magnitudes, _SAMPLE_SIZE // 2)
        largest, others = ranking[: _SAMPLE_SIZE // 2], ranking[_SAMPLE_SIZE // 2 :]
        uniform = self._rng.choice(others, _SAMPLE_SIZE, replace=False)
        sample_weights = np.repeat(
            [1, len(others) / _SAMPLE_SIZE], [len(largest), _SAMPLE_SIZE]
        )
        return np.concatenate([largest, uniform]), sample_weights
