"""Sums of one piecewise-linear function per feature."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ._arrays import HostArray, Index, split_range

_CHUNK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class AdditiveFunction:
    """Σ_j g_j(x_j), where g_j is linear between its knots and constant beyond them.

    For a category the knots are its integer codes, so g_j is a lookup table.
    """

    knots: list[HostArray]
    """For each feature, at least two increasing values."""
    values: HostArray
    """One row per knot, of all features in turn, and one column per output."""

    def __call__(self, X: HostArray) -> HostArray:
        out = np.empty((len(X), self.values.shape[1]))
        for chunk in split_range(len(X), _CHUNK_VALUES // X.shape[1]):
            out[chunk] = self.compute_basis(X[chunk]) @ self.values
        return out

    def compute_basis(self, X: HostArray) -> sparse.csr_array:
        """Return the weight of each knot in each sample's value."""
        positions = np.empty(X.shape)
        for j, knots in enumerate(self.knots):
            positions[:, j] = np.interp(
                X[:, j], knots, self._knot_numbers[: len(knots)]
            )
        pieces = np.minimum(positions.astype(np.intp), np.diff(self._offsets) - 2)
        weights = (positions - pieces)[..., None] * [-1, 1] + [1, 0]
        indices = (pieces + self._offsets[:-1])[..., None] + [0, 1]
        row_starts = 2 * X.shape[1] * np.arange(len(X) + 1)
        return sparse.csr_array(
            (weights.ravel(), indices.ravel(), row_starts), (len(X), len(self.values))
        )

    def get_values(self, feature: int) -> HostArray:
        """Return the values at one feature's knots."""
        return self.values[self._offsets[feature] : self._offsets[feature + 1]]

    def compute_extrapolation_errors(
        self, X: HostArray, feature_range: HostArray
    ) -> HostArray:
        """Return how much the sum would change outside the range, at mean slopes."""
        spans = np.array([np.ptp(each) for each in self.knots])
        distances = abs(X - X.clip(*feature_range)) / spans
        errors = np.zeros((len(X), self.values.shape[1]))
        for j in np.flatnonzero(distances.any(axis=0)).tolist():
            errors = np.hypot(
                errors, distances[:, j, None] * np.ptp(self.get_values(j), axis=0)
            )
        return errors

    def pull_back(self, X: HostArray, gradient: HostArray) -> HostArray:
        """Convert gradients in the outputs to gradients in the features."""
        out = np.zeros(X.shape)
        for j, knots in enumerate(self.knots):
            slopes = np.diff(self.get_values(j), axis=0) / np.diff(knots)[:, None]
            slopes = np.pad(slopes, [(1, 1), (0, 0)])
            # At a knot, this is the mean of the slopes on its two sides.
            for side in ("left", "right"):
                pieces = np.searchsorted(knots, X[:, j], side)
                out[:, j] += (slopes[pieces] * gradient).sum(axis=1) / 2
        return out

    @cached_property
    def _offsets(self) -> Index:
        return np.cumsum([0, *map(len, self.knots)])

    @cached_property
    def _knot_numbers(self) -> HostArray:
        return np.arange(np.diff(self._offsets).max(), dtype=float)
