"""The uncertainty of a learned metric and its additive trend.

Both are fitted within the range of the training features. Beyond it the function may
go on rising, while the stationary model returns to its mean.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._arrays import HostArray, InputMatrix, dot_rows
from .._model import Model
from ..backends import Backend

_EXTRAPOLATION_GAIN = 4


class LearningErrors(NamedTuple):
    """For each query, in units of the signal's std."""

    factors: HostArray
    """They multiply the kernel's error. Of shape (n_queries, 1)."""
    trend_errors: HostArray
    """The trend's error is this matrix times a standard normal vector."""
    extrapolation_errors: HostArray
    """One more such column for each output."""

    @classmethod
    def from_queries(
        cls,
        X: InputMatrix,
        model: Model,
        feature_range: HostArray,
        signal_std: HostArray,
        host: Backend,
    ) -> LearningErrors:
        operator = model.load_operator(host)
        X = X.toarray() if sparse.issparse(X) else X
        outside, inside = (
            operator.embed_queries(each).coordinates
            for each in (X, X.clip(*feature_range))
        )
        spread = (
            operator.load_points(
                slice(None, None, len(operator) // 200 + 1)
            ).norms.mean()
            or 1.0
        )
        squared_distances = dot_rows(outside - inside, outside - inside)[:, None]
        factors = np.sqrt(1 + squared_distances * _EXTRAPOLATION_GAIN / spread)
        additive, draws = model.trend.additive, model.trend.error_draws
        if not (additive and draws):
            return cls(factors, np.zeros((len(X), 0)), 0 * factors)
        return cls(
            factors,
            draws(X),
            additive.compute_extrapolation_errors(X, feature_range) / signal_std,
        )

    def add_to_variances(self, variances: HostArray) -> HostArray:
        """Take and return shape (n_queries, n_outputs), or a single column."""
        trend_variances = dot_rows(self.trend_errors, self.trend_errors)[:, None]
        return np.asarray(
            variances * self.factors**2 + trend_variances + self.extrapolation_errors**2
        )

    def add_to_covariances(self, covariances: HostArray) -> HostArray:
        """Take and return shape (n_queries, n_queries, n_outputs)."""
        factors, trend, extrapolation = self
        return np.asarray(
            covariances * (factors * factors[:, None])
            + (trend @ trend.T)[..., None]
            + extrapolation * extrapolation[:, None]
        )

    def add_to_draws(self, draws: HostArray, rng: np.random.Generator) -> HostArray:
        """Take and return shape (n_queries, n_outputs, n_draws)."""
        factors, trend, extrapolation = self
        normals = rng.standard_normal((trend.shape[1] + 1, *draws.shape[1:]))
        return np.asarray(
            draws * factors[..., None]
            + np.tensordot(trend, normals[1:], 1)
            + extrapolation[..., None] * normals[0]
        )
