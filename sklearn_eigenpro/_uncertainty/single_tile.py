"""Means and variances of a few queries, as an acquisition function asks for them.

At this size, starting a session and planning tiles would cost more than the arithmetic.
"""

from typing import NamedTuple

import numpy as np

from .._arrays import FLOAT64, HostArray
from .._linalg import KrigingFactor
from .._model import Model
from ..backends import NumpyBackend, Points

MAX_TILE_SAMPLES, MAX_TILE_QUERIES = 3000, 16
_HOST = NumpyBackend()


class SingleTilePredictor(NamedTuple):
    """One kernel tile serves both the mean and the variance."""

    model: Model
    factor: KrigingFactor
    origin: HostArray | None
    points: Points

    def __call__(self, X: HostArray) -> tuple[HostArray, HostArray]:
        """Return the means, and a column of variances for a signal variance of 1."""
        kernel, trend = self.model.kernel, self.model.trend
        queries, tile = (
            kernel.embed(X, self.origin, FLOAT64, np),
            np.empty((len(X), len(self.points))),
        )
        kernel.evaluate(queries, self.points, tile)
        basis = trend.polynomial(X).T if trend.polynomial else tile[:0]
        variances = kernel.diagonal(queries) - self.factor.compute_explained(
            _HOST, tile.T, basis
        )
        return tile @ self.model.coef + trend.evaluate(X), np.maximum(variances, 0)[
            :, None
        ]
