"""A piecewise-linear basis for each feature, with knots at its quantiles."""

import numpy as np

from .._arrays import FLOAT32, FLOAT64, HostArray, Index

PIECE_COUNT = 8

_OUTLIER_DISTANCE = 30  # in ranges of the inner knots
_DEVIATION_SAMPLE_SIZE = 4000


class WarpBasis:
    """Stores each value as the piece that it falls in and its position within it.

    With ``has_outlier_pieces``, outliers get pieces of their own, so that a warp can
    compress them or keep them. Otherwise they are clipped while learning.
    """

    def __init__(
        self,
        X: HostArray,
        feature_range: HostArray,
        has_outlier_pieces: bool = True,
    ) -> None:
        sample_count, feature_count = X.shape
        self.knots = np.empty((feature_count, PIECE_COUNT + 1))
        self._pieces = np.empty(X.shape, np.int32)
        self._positions = np.empty(X.shape, FLOAT32)
        fences = np.empty((feature_count, 2))
        for j in range(feature_count):
            column = X[:, j].astype(FLOAT64)
            knots, fences[j] = _choose_knots(
                column, feature_range[:, j], has_outlier_pieces
            )
            piece = np.searchsorted(knots[1:-1], column, "right")
            position = (column - knots[piece]) / np.diff(knots)[piece]
            # Rounded, so that a change of units gives the same bits.
            self._positions[:, j] = position.clip(-1, 2).round(7)
            self.knots[j], self._pieces[:, j] = knots, piece + PIECE_COUNT * j
        self.widths = (
            np.diff(self.knots) * (feature_range[1] > feature_range[0])[:, None]
        )
        self.robust_widths = np.minimum(self.widths, np.diff(fences) / 2)
        """The widths, with those of the outlier pieces limited."""
        is_inner = (self.knots[:, :-1] >= fences[:, :1]) & (
            self.knots[:, 1:] <= fences[:, 1:]
        )
        self.robust_widths[is_inner] = self.widths[is_inner]
        self.masses = self._sum_by_piece(self._pieces, None) / sample_count

    def transform(self, indices: Index, heights: HostArray) -> HostArray:
        """Return the samples, each feature rising by ``heights`` over its pieces."""
        starts = heights.cumsum(axis=1) - heights
        starts = (starts - (starts * self.masses).sum(axis=1)[:, None]).astype(FLOAT32)
        pieces = self._pieces[indices]
        return np.asarray(
            starts.take(pieces)
            + heights.astype(FLOAT32).take(pieces) * self._positions[indices]
        )

    def compute_deviations(self, heights: HostArray) -> HostArray:
        """Return each warped feature's standard deviation."""
        indices = np.arange(
            0, len(self._pieces), -(-len(self._pieces) // _DEVIATION_SAMPLE_SIZE)
        )
        sampled = self.transform(indices, heights).std(axis=0, dtype=FLOAT64)
        # A rare value that the subsample lacks still contributes variance.
        return np.asarray(
            np.maximum(sampled, heights.sum(axis=1) / len(self._pieces) ** 0.5 / 2)
        )

    def backpropagate(self, indices: Index, gradient: HostArray) -> HostArray:
        """Convert a gradient in the warped samples to one in the heights."""
        pieces = self._pieces[indices]
        totals = self._sum_by_piece(pieces, gradient)
        later = totals.sum(axis=1, keepdims=True) - totals.cumsum(axis=1)
        return np.asarray(
            later + self._sum_by_piece(pieces, gradient * self._positions[indices])
        )

    def _sum_by_piece(self, pieces: HostArray, values: HostArray | None) -> HostArray:
        flat = None if values is None else values.ravel()
        return np.bincount(pieces.ravel(), flat, len(self.knots) * PIECE_COUNT).reshape(
            -1, PIECE_COUNT
        )


def _choose_knots(
    column: HostArray, extremes: HostArray, has_outlier_pieces: bool
) -> tuple[HostArray, HostArray]:
    """Return increasing knots, and the range beyond which values are outliers."""
    ordered = np.sort(column)
    ordered[[0, -1]] = extremes
    low, high = ordered[
        np.array([1, PIECE_COUNT - 1]) * (len(column) - 1) // PIECE_COUNT
    ]
    if distance := _OUTLIER_DISTANCE * (high - low):
        ordered = ordered.clip(low - distance, high + distance)
    fences = ordered[[0, -1]]
    outer = extremes[extremes != fences] if has_outlier_pieces else extremes[:0]
    count = PIECE_COUNT - len(outer)
    knots = np.unique(ordered[np.arange(count + 1) * (len(column) - 1) // count])
    if len(knots) == 1:
        return knots + np.arange(PIECE_COUNT + 1) * (abs(knots) or 1), fences
    distinct = np.unique(ordered)
    while len(knots) <= count:  # quantiles coincide, so split the largest pieces
        ranks = np.searchsorted(distinct, knots)
        piece = np.diff(ranks).argmax()
        if ranks[piece + 1] - ranks[piece] > 1:
            new = distinct[(ranks[piece] + ranks[piece + 1]) // 2]
        else:  # every value is a knot already
            piece = (np.diff(knots) / np.ptp(knots)).round(6).argmax()
            new = knots[piece : piece + 2].mean()
        knots = np.insert(knots, piece + 1, new)
    return np.union1d(knots, outer), fences
