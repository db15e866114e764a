"""Solves a system whose outputs have different values of alpha."""

from dataclasses import replace
from itertools import islice

import numpy as np

from .._arrays import FLOAT64, Array, HostArray, dot_columns
from .._linalg import WeightedEigendecomposition
from .._operator import Operator
from .direct import EighSolver
from .driver import solve
from .records import SolverInfo, SolverOptions, SolverState
from .stopping import StoppingCriterion

_CHOLESKYS_PER_EIGH = 20


def solve_per_output(
    operator: Operator,
    targets: Array,
    options: SolverOptions,
    initial_coef: Array | None,
    alphas: HostArray,
) -> SolverState:
    """Solve each group of outputs with the same alpha in turn, as a single epoch."""
    backend, unique_alphas = operator.backend, np.unique(alphas)
    if (
        len(unique_alphas) > _CHOLESKYS_PER_EIGH
        and options.solver in ("auto", "direct")
        and len(operator) <= backend.hardware.direct_rows
        and EighSolver.estimate_bytes(operator, 1, FLOAT64) <= operator.budget.total
        and (result := _solve_by_eigendecomposition(operator, targets, options, alphas))
    ):
        return result

    coef, fitted, squared_norms = 0 * targets, 0 * targets, 0 * targets[0]
    used_alphas, states, dtypes, trend_coef = alphas.copy(), [], [], None
    for index, alpha in enumerate(unique_alphas):
        outputs = backend.to_device(np.flatnonzero(alphas == alpha))
        epochs = solve(
            operator.with_alpha(float(alpha)),
            targets[:, outputs],
            replace(options, progress_callback=lambda fraction: None),
            None if initial_coef is None else initial_coef[:, outputs],
        )
        for state in islice(epochs, options.max_iter):
            if options.tol and state.status != "running":
                break
        coef[:, outputs], fitted[:, outputs], squared_norms[outputs] = (
            state.coef,
            state.fitted,
            state.squared_norms,
        )
        if state.trend_coef is not None:
            if trend_coef is None:
                trend_coef = backend.xp.zeros((len(state.trend_coef), len(alphas)))
            trend_coef[:, outputs] = state.trend_coef
        used_alphas[alphas == alpha] = state.alpha
        dtypes.append(state.choose_dtype())
        states.append(state._replace(choose_dtype=lambda: max(dtypes)))
        options.progress_callback((index + 1) / len(unique_alphas))
    worst = max(states, key=lambda each: (each.status != "converged", each.residual))
    return worst._replace(
        coef=coef,
        fitted=fitted,
        squared_norms=squared_norms,
        alpha=used_alphas,
        trend_coef=trend_coef,
    )


def _solve_by_eigendecomposition(
    operator: Operator, targets: Array, options: SolverOptions, alphas: HostArray
) -> SolverState | None:
    """Return the solution from a single eigendecomposition, if that meets ``tol``."""
    backend, weights = operator.backend, operator.ridge.weights[:, None]
    device_alphas = backend.to_device(alphas)
    matrix = operator.with_alpha(0).compute_principal_block(
        np.arange(len(operator)), mirror=True
    )
    eigen = WeightedEigendecomposition(backend, matrix, weights[:, 0])
    with np.errstate(divide="ignore", invalid="ignore"):
        coef = eigen.solve(targets, 1 / (eigen.values[:, None] + device_alphas))
        product = matrix @ coef
        residual = StoppingCriterion(targets, 0).compute_relative_residual(
            targets - product - device_alphas / weights * coef
        )
    if not residual <= options.tol:
        return None
    fitted = product - operator.with_alpha(0).ridge.values[:, None] * coef
    return SolverState(
        coef,
        fitted,
        dot_columns(coef, fitted),
        residual,
        options.tol,
        "converged",
        alphas,
        SolverInfo("direct", len(operator)),
        lambda: FLOAT64,
    )
