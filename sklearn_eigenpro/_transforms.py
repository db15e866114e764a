"""Transforms of the features, after which a kernel takes plain distances."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ._additive import AdditiveFunction
from ._arrays import FLOAT64, Array, HostArray, Index, InputMatrix
from .backends import move_to_host

_EXTENSION = 1e4  # in bandwidths


class ScaleTransform:
    """Divides by one bandwidth, or by one for each feature."""

    def __init__(self, bandwidth: float | HostArray) -> None:
        self.bandwidth = bandwidth
        self._inverse = inverse = 1 / np.asarray(bandwidth, dtype=FLOAT64)
        # Omitting dropped features from dense samples may allow tree summation.
        self._kept = (
            np.flatnonzero(inverse) if inverse.any() and not inverse.all() else None
        )

    def __call__(self, rows: InputMatrix, origin: Array | None, xp: Any) -> InputMatrix:
        inverse = self._inverse
        if sparse.issparse(rows):
            data = rows.data.astype(FLOAT64)
            data *= inverse[rows.indices] if inverse.ndim else inverse
            return type(rows)((data, rows.indices, rows.indptr), rows.shape)
        # Centered in float64, so that a later cast keeps the digits that differ.
        centered = rows - origin
        centered *= xp.asarray(inverse) if inverse.ndim else float(inverse)
        return centered if self._kept is None else centered[:, xp.asarray(self._kept)]

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        inverse = self._inverse
        if gradient.shape[1] < inverse.size:
            gradient = gradient[:, xp.asarray((np.cumsum(inverse != 0) - 1).clip(0))]
        return gradient * (xp.asarray(inverse) if inverse.ndim else float(inverse))

    def compute_length_scales(self, feature_count: int) -> HostArray:
        """Return the shortest change in each feature that is one bandwidth."""
        return np.broadcast_to(self.bandwidth, feature_count)


class FeatureExpansion(NamedTuple):
    """Keeps the numeric features, and appends the outputs of an additive function."""

    numeric: Index
    derived: AdditiveFunction

    def __call__(self, rows: Array, xp: Any) -> Array:
        host_rows = move_to_host(rows)
        return xp.asarray(
            np.hstack([host_rows[:, self.numeric], self.derived(host_rows)])
        )

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        direct, derived = np.hsplit(move_to_host(gradient), [len(self.numeric)])
        out = self.derived.pull_back(move_to_host(rows), derived)
        out[:, self.numeric] += direct
        return xp.asarray(out)


class PiecewiseLinearTransform(NamedTuple):
    """Maps feature j by ``np.interp(x, knots[j], values[j])``, then mixes them all."""

    knots: HostArray
    values: HostArray
    mixing: HostArray | None = None
    expansion: FeatureExpansion | None = None
    """Is applied first, and gives the features that ``knots`` refers to."""

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> PiecewiseLinearTransform:
        expansion = None
        if parts := saved.get("expansion"):
            derived = AdditiveFunction(parts["knots"], parts["values"])
            expansion = FeatureExpansion(parts["numeric"], derived)
        return cls(saved["knots"], saved["values"], saved.get("mixing"), expansion)

    def to_dict(self) -> dict[str, Any]:
        saved = {k: v for k, v in self._asdict().items() if v is not None}
        if self.expansion:
            numeric, derived = self.expansion
            saved["expansion"] = {
                "numeric": numeric,
                "knots": derived.knots,
                "values": derived.values,
            }
        return saved

    @classmethod
    def from_slopes(
        cls, knots: HostArray, slopes: HostArray, mixing: HostArray | None
    ) -> PiecewiseLinearTransform:
        """Take the slopes between knots, and extend the outer pieces far outward."""
        if np.allclose(slopes, slopes[:, :1], rtol=1e-6, atol=0):
            knots, slopes = knots[:, [0, -1]], slopes[:, :1]
        values = np.pad(slopes * np.diff(knots), [(0, 0), (1, 0)]).cumsum(axis=1)
        # The outer knots lie many bandwidths away, where any kernel has decayed.
        outer_slopes = slopes[:, [0, -1]]
        extensions = [-_EXTENSION, _EXTENSION] / np.where(
            outer_slopes > 0, outer_slopes, np.inf
        )
        knots = knots.copy()
        knots[:, [0, -1]] += extensions
        values[:, [0, -1]] += extensions * outer_slopes
        return cls(knots, values, mixing)

    def __call__(self, rows: InputMatrix, origin: Array | None, xp: Any) -> InputMatrix:
        knots, slopes = self._load_segments(xp)
        if self.expansion:
            expanded = self.expansion(
                rows if origin is None else xp.concatenate([rows, origin[None]]), xp
            )
            rows, origin = (
                expanded[: len(rows)],
                None if origin is None else expanded[-1],
            )
        center = 0 * knots[0] if origin is None else origin
        mapped = xp.zeros(rows.shape)
        for p in range(len(slopes)):
            part = xp.clip(rows, knots[p], knots[p + 1])
            part -= xp.clip(center, knots[p], knots[p + 1])
            part *= slopes[p]
            mapped += part
        return mapped if self.mixing is None else mapped @ xp.asarray(self.mixing)

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        if self.expansion:
            inner = self._replace(expansion=None)
            gradient = inner.pull_back(self.expansion(rows, xp), gradient, xp)
            return self.expansion.pull_back(rows, gradient, xp)
        knots, slopes = self._load_segments(xp)
        if self.mixing is not None:
            gradient = gradient @ xp.asarray(self.mixing).T
        # At a knot, this is the mean of the slopes on its two sides.
        sides = (
            np.sign(rows - knots[p]) + np.sign(knots[p + 1] - rows)
            for p in range(len(slopes))
        )
        return gradient * sum(inside * slopes[p] / 2 for p, inside in enumerate(sides))

    def compute_length_scales(self, feature_count: int) -> HostArray:
        if self.expansion:  # unknown, so only exact duplicates count as equal
            return np.zeros(feature_count)
        with np.errstate(divide="ignore"):
            return np.asarray((np.diff(self.knots) / np.diff(self.values)).min(axis=1))

    def _load_segments(self, xp: Any) -> tuple[Array, Array]:
        slopes = np.diff(self.values) / np.diff(self.knots)
        return xp.asarray(self.knots.T.copy()), xp.asarray(slopes.T.copy())


type Transform = ScaleTransform | PiecewiseLinearTransform
