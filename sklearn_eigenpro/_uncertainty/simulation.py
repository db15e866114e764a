"""Conditional simulation without a factorization, by Matheron's rule.

A draw from the prior, less the model's fit to that draw's noisy values at the training
samples, is a draw of the posterior's error. Each draw is one output of an ordinary fit.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from .._arrays import FLOAT64, HostArray, InputMatrix, split_range
from .._model import Model
from .._operator import MatrixFreeOperator
from .._solvers import SolverOptions, solve
from .random_features import RandomFunctions

_DRAWS_PER_SOLVE = 32
_TOL = 1e-4  # or less, where that would be visible beside the error itself
_TREE_ACCURACY = 1e-6


def simulate_errors(
    model: Model,
    operator: MatrixFreeOperator,
    X: InputMatrix,
    count: int,
    rng: np.random.Generator,
) -> HostArray:
    """Return ``count`` draws of the error at each sample, for unit signal variance."""
    prior, out = (
        RandomFunctions.from_operator(operator, count, rng),
        np.empty((X.shape[0], count)),
    )
    trend = model.trend
    projection = trend.build_projection(operator, model.X, model.indices)
    system = projection.project_operator(operator) if projection else operator
    options = SolverOptions(
        allows_tree=True, tol=_TOL, uses_generalization_error=True, rng=rng
    )
    for draws in split_range(count, _DRAWS_PER_SOLVE):
        functions = prior._replace(coef=prior.coef[:, draws])
        values = np.concatenate(
            [functions.evaluate(Z, operator) for _, Z in operator.iter_points()]
        )
        values += np.sqrt(operator.ridge.values)[:, None] * rng.standard_normal(
            values.shape
        )
        trend_coef = projection.dual_basis.T @ values if projection else 0 * values[:1]
        targets = values - projection.basis @ trend_coef if projection else values
        for state in islice(solve(system, targets, options), options.max_iter):
            if state.status != "running":
                break
        if state.residual > 100 * _TOL:
            raise np.linalg.LinAlgError(
                f"sample_y could not condition its draws: the relative residual is "
                f"{state.residual:.2g}. Fit with a larger alpha or a rougher kernel."
            )
        trend_coef = trend_coef + state.trend_coef if projection else trend_coef
        fit = replace(
            model,
            coef=state.coef,
            trend=replace(trend, coef=trend_coef, additive=None),
            accuracy=_TREE_ACCURACY,
        )
        out[:, draws] = functions.evaluate(
            operator.embed_queries(X), operator
        ) - fit.evaluate(X, operator.backend, FLOAT64)
    return out
