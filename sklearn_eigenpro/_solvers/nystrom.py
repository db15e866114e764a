"""Least squares on p centers Z, by preconditioned conjugate gradients.

The model minimizes Σ w (k(X, Z) a - y)² + alpha aᵀ k(Z, Z) a. With k(Z, Z) = TTᵀ and
a = T⁻ᵀβ, that is ridge regression on the features F = k(X, Z) T⁻ᵀ, whose normal
matrix is H = FᵀWF + alpha I. The preconditioner is H estimated on a subsample or,
if that would cost more than it saves, on the centers alone, as in Falkon. Normal
equations square the condition number, so only the kernel's tiles may be float32.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from .._arrays import (
    FLOAT64,
    Array,
    Index,
    InputMatrix,
    compute_max_norm_ratio,
    dot_columns,
)
from .._operator import (
    CrossKernel,
    MatrixFreeOperator,
    Projection,
)
from .conjugate_gradients import ConjugateGradients
from .normal_equations import NormalEquations
from .records import SolverInfo, SolverOptions, SolverState, Update
from .stopping import GENERALIZATION_ERROR_FRACTION, compute_robust_variances

_MATRIX_COUNT = 5  # T, the preconditioner, a copy being factored, and feature chunks
_ROUNDING_FRACTION = 0.2  # of the tolerance
_MAX_CORRECTIONS = 3  # of float32 products by float64 ones, after which all are float64
_MIN_AUTOMATIC_TOL = 1e-8  # normal equations halve the precision of float64


def solve_nystrom(
    operator: MatrixFreeOperator,
    targets: Array,
    options: SolverOptions,
    initial_coef: Array | None,
    centers: InputMatrix,
    projection: Projection | None = None,
    held_out: Index | None = None,
) -> Iterator[SolverState]:
    """Yield the state after each pass over the samples.

    With ``held_out``, the preconditioner comes from the centers. It gives no leverages,
    so the same passes also fit a second model without those samples.
    """
    backend, center_count, output_count = (
        operator.backend,
        centers.shape[0],
        targets.shape[1],
    )
    if not isinstance(operator.ridge.nugget, float):
        raise ValueError(
            f"n_centers={center_count} cannot be combined with a WhiteKernel. Remove "
            "it from the kernel, and pass its noise_level as alpha."
        )
    operator.budget.require_bytes(
        _MATRIX_COUNT * 8 * center_count**2,
        f"n_centers={center_count}",
        "Use fewer centers",
    )
    system = NormalEquations(
        operator, centers, projection, options, output_count, held_out
    )
    T, preconditioner, weights, own = (
        system.T,
        system.preconditioner,
        operator.ridge.weights[:, None],
        slice(output_count),
    )
    robust_squared_norms = weights.sum() * compute_robust_variances(operator, targets)
    rhs = system.multiply_transposed(system.repeat_outputs(targets), system.exact)
    reference, total = (
        dot_columns(rhs[:, own], preconditioner.solve(rhs[:, own])),
        Update(0 * rhs, 0 * rhs),
    )
    if initial_coef is not None:
        total = system.build_update(
            system.repeat_outputs(backend.xp.tril(T.lower).T @ initial_coef),
            system.exact,
        )
    working, correction_count = system.build_fast_kernel(), 0
    if working is not system.exact:  # T⁻¹ amplifies rounding if the centers are close
        errors = (
            system.multiply_transposed(system.repeat_outputs(targets), working) - rhs
        )
        if not (
            system.measure_residual(errors[:, own]) <= options.tol**2 * reference
        ).all():
            working = system.exact

    def start_iteration(cross: CrossKernel) -> ConjugateGradients:
        return ConjugateGradients(
            lambda residual: system.build_update(preconditioner.solve(residual), cross),
            depth=1,
        )

    iterate = start_iteration(working)
    while True:
        total += iterate(rhs - total.operator_product)
        direction = total.direction[:, own]
        coef, threshold = (
            T.solve_lower_transposed(direction),
            np.minimum(reference, robust_squared_norms) * options.tol**2,
        )
        if options.uses_generalization_error:
            training_error = dot_columns(
                weights, (targets - total.fitted_values[:, own]) ** 2
            )
            threshold = np.minimum(
                threshold, training_error * GENERALIZATION_ERROR_FRACTION**2
            )
        threshold = np.maximum(
            threshold, reference * min(_MIN_AUTOMATIC_TOL, options.tol) ** 2
        )
        squared_norms = system.measure_residual((rhs - total.operator_product)[:, own])
        # Rounding may be as large as the residual, as long as that is far from tol.
        allowed_error = _ROUNDING_FRACTION**2 * np.maximum(threshold, squared_norms)
        if (
            working is not system.exact
            and not (
                system.measure_rounding(direction, coef, total.fitted_values[:, own])
                <= allowed_error
            ).all()
        ):
            total, correction_count = (
                system.build_update(total.direction, system.exact),
                correction_count + 1,
            )
            squared_norms = system.measure_residual(
                (rhs - total.operator_product)[:, own]
            )
            if correction_count == _MAX_CORRECTIONS:
                iterate = start_iteration(working := system.exact)
        yield SolverState(
            coef,
            total.fitted_values[:, own],
            dot_columns(direction, direction) - T.jitter * dot_columns(coef, coef),
            compute_max_norm_ratio(squared_norms, reference),
            options.tol
            and 1 / (compute_max_norm_ratio(reference, threshold) or 1 / options.tol),
            "converged" if (squared_norms <= threshold).all() else "running",
            operator.ridge.alpha,
            SolverInfo("centers", len(operator), center_count),
            lambda: FLOAT64,
            trend_coef=-system.trend_coef.T @ direction,
            leave_out=partial(system.leave_out, total.fitted_values[:, -output_count:]),
        )
