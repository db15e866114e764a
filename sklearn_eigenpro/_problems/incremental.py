"""The exact model of a warm start, which extends the last fit's Cholesky factor."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    HostArray,
    compute_max_norm_ratio,
    dot_columns,
)
from .._linalg import CholeskyFactor, GrowingCholesky
from .._solvers import SolverInfo, SolverOptions, SolverState
from .exact import ExactProblem
from .problem import KernelSystem

_CHECK_SAMPLE_SIZE = 24
_MAX_RESIDUAL = 1e-7  # above it, the ordinary solvers' refinement and fallbacks run
_MAX_APPENDED_FRACTION = 0.1  # of a system that is too large for a cold direct solve


class FactoredSamples(NamedTuple):
    """A factor, with the samples and the ridge that it belongs to."""

    factor: GrowingCholesky
    X: HostArray
    ridge: HostArray


class IncrementalProblem(ExactProblem):
    """Appending k samples to n takes O(k n²) time."""

    def __init__(
        self, system: KernelSystem, alpha: Any, previous: FactoredSamples | None
    ) -> None:
        super().__init__(system, alpha)
        self._previous = previous

    def _solve_from(
        self, options: SolverOptions, coef: Array | None
    ) -> Iterator[SolverState]:
        if self._can_factor(options):
            with (
                suppress(np.linalg.LinAlgError),
                np.errstate(over="ignore", invalid="ignore"),
            ):
                if state := self._solve_by_extension(options):
                    return iter([state])
        return super()._solve_from(options, coef)

    def _can_factor(self, options: SolverOptions) -> bool:
        system = self.system
        return (
            options.solver in ("auto", "direct")
            and options.dtype is not FLOAT32
            and self.backend.hardware.on_host
            and system.X is system.dataset.X
            and not (
                system.trend.is_joint
                or self._is_linear
                or sparse.issparse(system.X)
                or np.ndim(self.alpha)
            )
            and GrowingCholesky.estimate_bytes(len(self.operator))
            <= self.operator.budget.total
        )

    def _solve_by_extension(self, options: SolverOptions) -> SolverState | None:
        operator, X, targets = (
            self.operator.to_memory(),
            self.system.X[self.support],
            self.targets,
        )
        n, ridge, factor = (
            len(operator),
            operator.ridge.values,
            self._find_reusable_factor(X),
        )
        is_affordable = (
            options.solver == "direct" or n <= self.backend.hardware.direct_rows
        )
        if not (is_affordable or n - factor.size <= _MAX_APPENDED_FRACTION * n):
            return None
        factor = factor.extend(operator)
        coef = CholeskyFactor(self.backend, factor.lower).solve(targets)
        rows = np.unique(np.linspace(0, n - 1, _CHECK_SAMPLE_SIZE).astype(np.intp))
        errors = targets[rows] - operator.matvec(coef, rows)
        residual = compute_max_norm_ratio(
            dot_columns(errors, errors) * n / len(rows), dot_columns(targets, targets)
        )
        if not residual <= min(_MAX_RESIDUAL, options.tol / 10):
            return None
        self.factored_samples = FactoredSamples(factor, X, ridge)
        fitted = targets - ridge[:, None] * coef
        return SolverState(
            coef,
            fitted,
            dot_columns(coef, fitted),
            residual,
            options.tol,
            "converged",
            self.alpha,
            SolverInfo("direct", n),
            lambda: FLOAT64,
        )

    def _find_reusable_factor(self, X: HostArray) -> GrowingCholesky:
        """Return the last factor if its matrix leads this one, or an empty factor."""
        if self._previous is None:
            return GrowingCholesky()
        factor, old_X, old_ridge = self._previous
        size, lower = factor.size, factor.lower
        if np.array_equal(X[:size], old_X) and np.array_equal(
            self.operator.ridge.values[:size], old_ridge
        ):
            # One column reveals a change of the kernel, and the residual confirms it.
            column = self.operator.compute_block(np.arange(1), np.arange(size))[0]
            if (
                abs(column - lower[0, 0] * lower[:, 0]).max()
                <= 1e-12 * abs(column).max()
            ):
                return factor
        return GrowingCholesky()
