"""The normal matrix H of a Nyström model: its products and its preconditioner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._arrays import (
    Array,
    Index,
    InputMatrix,
    add_to_diagonal,
    dot_columns,
    split_range,
)
from .._linalg import CholeskyFactor
from .._operator import (
    SINGLE,
    CrossKernel,
    MatrixFreeOperator,
    Operator,
    Projection,
)
from ..backends import Backend
from ..kernels import DistanceKernel
from .records import SolverOptions, Update

_SAMPLE_COST_IN_EPOCHS = 3
# Below this many centers, or this cost of a subsample's H, that H is the better choice.
_MANY_CENTERS, _MAX_SAMPLE_COST_IN_EPOCHS = 1500, 10
_CHECK_SAMPLE_SIZE = 64
_MIN_FLOAT32_TOL = 1e-5


def has_many_centers(operator: Operator, center_count: int, output_count: int) -> bool:
    """Return whether more epochs cost less than estimating H on a subsample."""
    subsample_cost = (
        4
        * center_count**2
        * _choose_subsample_size(operator, center_count, output_count)
    )
    return (
        center_count >= _MANY_CENTERS
        and subsample_cost
        > _MAX_SAMPLE_COST_IN_EPOCHS
        * _estimate_epoch_cost(operator, center_count, output_count)
    )


class NormalEquations:
    """Products with H, and its preconditioner."""

    def __init__(
        self,
        operator: MatrixFreeOperator,
        centers: InputMatrix,
        projection: Projection | None,
        options: SolverOptions,
        output_count: int,
        held_out: Index | None,
    ) -> None:
        self._operator, self._centers, self._options, self._held_out = (
            operator,
            centers,
            options,
            held_out,
        )
        backend, center_count = operator.backend, centers.shape[0]
        self.exact = (
            operator if operator.budget.is_streaming else operator.to_memory()
        ).build_cross_kernel(centers)
        self.T = T = _factor_with_jitter(backend, self.exact.compute_gram)
        # A joint trend is eliminated by removing its least-squares fit from the
        # features.
        self._basis, self.trend_coef = (
            backend.xp.zeros((len(operator), 1)),
            backend.xp.zeros((center_count, 1)),
        )
        if projection:
            self._basis, self.trend_coef = (
                projection.basis,
                T.solve_lower(self.exact.rmatvec(projection.dual_basis)),
            )
        self._weights = operator.ridge.weights[:, None]
        if held_out is None:
            self._subsample_size = _choose_subsample_size(
                operator, center_count, output_count
            )
            normal = _estimate_normal_matrix(
                operator, self._compute_features, T, self._subsample_size, options.rng
            )
            self.preconditioner = _factor_with_jitter(backend, normal.copy)
        else:
            self.preconditioner = _factor_with_jitter(
                backend, partial(_estimate_normal_matrix_on_centers, operator, T)
            )
            mask = np.ones((len(operator), 2 * output_count), bool)
            mask[held_out, output_count:] = False
            self._weights = self._weights * backend.to_device(mask)

    def build_fast_kernel(self) -> CrossKernel:
        """Return C in float32 if that may suffice. A cluster holds a single dtype."""
        operator: Any = self._operator
        if (
            self._options.dtype
            or self._options.tol < _MIN_FLOAT32_TOL
            or operator.backend.cluster
            or not isinstance(operator.kernel, DistanceKernel)
        ):
            return self.exact
        operator = operator.with_precision(SINGLE)
        return (
            operator if operator.budget.is_streaming else operator.to_memory()
        ).build_cross_kernel(self._centers)

    def measure_residual(self, residual: Array) -> Array:
        """Return the squared norms in the preconditioner's inverse."""
        whitened = self.preconditioner.solve_lower(residual)
        return dot_columns(whitened, whitened)

    def repeat_outputs(self, values: Array) -> Array:
        """Append the columns of the model without the held-out samples, if any."""
        return (
            values
            if self._held_out is None
            else self._operator.backend.xp.concatenate([values.T, values.T]).T
        )

    def multiply_transposed(self, values: Array, cross: CrossKernel) -> Array:
        """Return FᵀW values."""
        values = self._weights * values
        scale = abs(values).max() + 1e-300  # which keeps float32 in range
        return self.T.solve_lower(
            scale * cross.rmatvec(values / scale)
        ) - self.trend_coef @ (self._basis.T @ values)

    def build_update(self, direction: Array, cross: CrossKernel) -> Update:
        coef = self.T.solve_lower_transposed(direction)
        scale = abs(coef).max() + 1e-300
        values = scale * cross.matvec(coef / scale) - self._basis @ (
            self.trend_coef.T @ direction
        )
        self._options.progress_callback(0.5)
        return Update(
            direction,
            self.multiply_transposed(values, cross)
            + self._operator.ridge.alpha * direction,
            values,
        )

    def measure_rounding(self, direction: Array, coef: Array, fitted: Array) -> Array:
        """Estimate the weighted sum of the squared errors in ``fitted``."""
        operator = self._operator
        rows = np.arange(0, len(operator), len(operator) // _CHECK_SAMPLE_SIZE + 1)
        index = operator.backend.to_device(rows)
        errors = (
            self.exact.compute_rows(rows) @ coef
            - self._basis[index] @ (self.trend_coef.T @ direction)
            - fitted[index]
        )
        return operator.ridge.weights.sum() * (errors**2).mean(axis=0)

    def leave_out(self, fitted: Array, rows: Index) -> tuple[Array, Array]:
        """Return the fitted values at ``rows``, and their leverages."""
        operator, backend = self._operator, self._operator.backend
        index = backend.to_device(rows)
        if self._held_out is not None:
            return fitted[index], backend.xp.zeros(len(rows))
        solved = (
            self.preconditioner.solve_lower(self._compute_features(rows[chunk]))
            for chunk in operator.budget.split_rows(len(rows), len(self.trend_coef))
        )
        leverages = (
            backend.xp.concatenate([dot_columns(each, each) for each in solved])
            * operator.ridge.weights[index]
        )
        # A subsampled H may lack the sample itself, whose term bounds this by 1.
        return fitted[index], leverages if self._subsample_size == len(
            operator
        ) else leverages / (1 + leverages)

    def _compute_features(self, rows: Index) -> Array:
        """Return F[rows]ᵀ."""
        features = self.T.solve_lower(self.exact.compute_rows(rows).T)
        features -= (
            self.trend_coef @ self._basis[self._operator.backend.to_device(rows)].T
        )
        return features


def _estimate_epoch_cost(
    operator: Operator, center_count: int, output_count: int
) -> int:
    return (
        2
        * len(operator)
        * center_count
        * operator.estimate_cost(output_count).flops_per_entry
    )


def _estimate_normal_matrix_on_centers(operator: Operator, T: CholeskyFactor) -> Array:
    """Return the lower triangle of H, as if each sample lay at a center."""
    backend, size = operator.backend, len(T.lower)
    features, normal = backend.xp.tril(T.lower), backend.xp.zeros((size, size))
    weight = float(operator.ridge.weights.sum()) / size

    def fill_panel(panel: slice) -> None:
        rows = features[panel.start :]
        normal[panel, : panel.stop] = weight * rows[:, panel].T @ rows[:, : panel.stop]

    list(
        backend.map(
            fill_panel, split_range(size, 256 if backend.hardware.on_host else size)
        )
    )
    add_to_diagonal(normal, operator.ridge.alpha)
    return normal


def _choose_subsample_size(
    operator: Operator, center_count: int, output_count: int
) -> int:
    """Return the number of samples from which to estimate H."""
    epoch_cost = _estimate_epoch_cost(operator, center_count, output_count)
    subsample_size = max(
        _SAMPLE_COST_IN_EPOCHS * epoch_cost // (4 * center_count**2), 4 * center_count
    )
    return len(operator) if 2 * subsample_size > len(operator) else subsample_size


def _estimate_normal_matrix(
    operator: Operator,
    compute_features: Callable[[Index], Array],
    T: CholeskyFactor,
    subsample_size: int,
    rng: np.random.Generator,
) -> Array:
    """Return the lower triangle of H, estimated from ``subsample_size`` samples."""
    backend, ridge, n, center_count = (
        operator.backend,
        operator.ridge,
        len(operator),
        len(T.lower),
    )
    subsample = np.sort(rng.choice(n, subsample_size, replace=False))

    normal = backend.xp.zeros((center_count, center_count))
    panels = split_range(
        center_count, 512 if backend.hardware.on_host else center_count
    )[::-1]
    for chunk in split_range(
        subsample_size,
        max(center_count // 2, operator.budget["scratch"] // (24 * center_count)),
    ):
        rows = subsample[chunk]
        features = compute_features(rows)
        features *= (
            ridge.weights[backend.to_device(rows)] * (n / subsample_size)
        ) ** 0.5

        def add_panel(panel: slice, features: Array = features) -> None:
            normal[panel, : panel.stop] += features[panel] @ features[: panel.stop].T

        list(backend.map(add_panel, panels))
    # A center that the subsample misses still has about one sample: itself.
    missed_weight = (1 - subsample_size / n) * float(ridge.weights.mean())
    add_to_diagonal(normal, ridge.alpha + missed_weight * T.lower.diagonal() ** 2)
    return normal


def _factor_with_jitter(
    backend: Backend, build_matrix: Callable[[], Array]
) -> CholeskyFactor:
    matrices = [build_matrix()]
    scale = matrices[0].diagonal().mean()
    return CholeskyFactor.from_matrix(
        backend,
        lambda: matrices.pop() if matrices else build_matrix(),
        scale + (scale == 0),
    )
