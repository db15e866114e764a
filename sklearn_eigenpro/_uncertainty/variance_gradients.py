"""The gradient of the posterior variance.

The kriging weights w and multipliers μ are optimal, so they can be held fixed, and the
gradient is that of k(x, x) - 2wᵀk(x) - 2μᵀp(x).
"""

from typing import Any

import numpy as np

from .._arrays import HostArray, Index, dot_columns
from .._linalg import KrigingFactor
from .._model import PolynomialBasis, contract_slopes
from .._operator import MatrixFreeOperator
from .variances import KrigingEstimator, Queries


def differentiate_variances(
    estimator: KrigingEstimator,
    operator: MatrixFreeOperator,
    polynomial: PolynomialBasis | None,
    X: HostArray,
    queries: Queries,
) -> tuple[HostArray, HostArray]:
    """Return the variances at the samples X, and their gradients in the features."""
    kernel: Any = operator.kernel
    host, formula = operator.backend, kernel.formula

    def differentiate_batch(
        factor: KrigingFactor, samples: MatrixFreeOperator, batch: Index | slice
    ) -> HostArray:
        (points, basis), Z = queries.select(batch), samples.load_points()
        k, slopes = samples.compute_tile(points, Z).T, np.empty((len(points), len(Z)))
        weights, multipliers = factor.compute_weights(host, k, basis)
        formula.slope.evaluate(points, Z, slopes)
        inner = -2 * contract_slopes(host, formula, slopes * weights.T, points, Z)
        if formula.pairing == "dot":
            inner += (
                2
                * formula.slope.profile(points.norms)[:, None]
                * (
                    points.coordinates.toarray()
                    if operator.is_sparse
                    else points.coordinates
                )
            )
        gradients = kernel.pull_back(X[batch], inner, np)
        if polynomial:
            gradients -= 2 * polynomial.pull_back(X[batch], multipliers.T)
        variances = (
            kernel.diagonal(points)
            - dot_columns(weights, k)
            - dot_columns(multipliers, basis)
        )
        return np.column_stack([variances.clip(0), gradients])

    results = estimator.map_factors(differentiate_batch, operator, queries.points)
    return results[:, 0], results[:, 1:]
