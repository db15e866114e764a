"""Random partitions of space, which assign new points to leaves too."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from .._arrays import FLOAT64, HostArray, Index, InputMatrix
lazy from ..backends.cpu import routing

_MAX_DIMENSION = 48  # of the space in which the cuts lie
_DIRECTION_SAMPLE_SIZE, _POWER_ITERATIONS = 256, 3
_SPLIT_FRACTIONS = 0.35, 0.65  # random within these, so that the trees' cuts differ
_PHASES = 0.375, 0.875, 0.125, 0.625  # the size of each tree's first leaf
_FADE_WIDTH = 1.0  # in standard deviations of a node's samples across its cut
_MIN_WEIGHT = 1e-280


class Routes(NamedTuple):
    """Where one tree sends some points."""

    leaves: Index
    weights: HostArray
    """Proportional to the product of |m| / sqrt(1 + m²) over the cuts' margins m."""
    log_gradients: HostArray
    """Of that product, if they were requested."""


class ProjectionTrees(NamedTuple):
    """Binary trees with the same number of leaves. The first axis is the tree."""

    cuts: HostArray
    """For each node, the coefficients of the margin: a direction, then an offset."""
    children: Index
    """For a negative and a positive margin, the next node, or ~leaf."""
    basis: HostArray | None
    """The leading principal components of sparse or wide points."""

    @classmethod
    def from_points(
        cls,
        points: InputMatrix,
        leaf_count: int,
        tree_count: int,
        rng: np.random.Generator,
    ) -> ProjectionTrees:
        """Cut near the leading direction, into leaves with equally many ``points``.

        One of them is divided between the two ends, so that even on a line the trees'
        cuts differ.
        """
        basis = None
        if sparse.issparse(points) or points.shape[1] > _MAX_DIMENSION:
            subsample = points[
                rng.permutation(points.shape[0])[: 8 * _DIRECTION_SAMPLE_SIZE]
            ]
            centered = (
                subsample
                if sparse.issparse(points)
                else subsample - subsample.mean(axis=0)
            )
            basis = randomized_svd(
                centered, min(_MAX_DIMENSION, *centered.shape), n_iter=2, random_state=0
            )[2].T.copy()
            points = points @ basis
        cuts, children = zip(
            *(
                _grow_tree(points, leaf_count + 1, phase, rng)
                for phase in _PHASES[:tree_count]
            ),
            strict=True,
        )
        return cls(np.array(cuts), np.array(children), basis)

    @property
    def leaf_count(self) -> int:
        return int(self.cuts.shape[1]) + 1

    def route_points(
        self, points: InputMatrix, tree_count: int, needs_gradients: bool = False
    ) -> list[Routes]:
        """Return the first trees' routes, with weights that sum to 1 for each point."""
        reduced = np.ascontiguousarray(
            points if self.basis is None else points @ self.basis, FLOAT64
        )
        out = np.zeros(
            (tree_count, len(reduced), 2 + needs_gradients * reduced.shape[1])
        )
        routing.compile_routing()(reduced, self.cuts, self.children, out)
        weights, gradients = out[..., 1] + _MIN_WEIGHT, out[..., 2:]
        weights /= weights.sum(axis=0)
        if needs_gradients and self.basis is not None:
            gradients = gradients @ self.basis.T
        return list(
            map(Routes, out[..., 0].astype(np.intp), weights, gradients, strict=True)
        )


def group_by_label(labels: Index) -> list[tuple[int, Index]]:
    """Return each label that occurs, with the sorted positions that have it."""
    order = np.argsort(labels, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return [(int(labels[each[0]]), each) for each in groups]


def _grow_tree(
    points: HostArray, leaf_count: int, phase: float, rng: np.random.Generator
) -> tuple[HostArray, Index]:
    cuts, children = (
        np.empty((leaf_count - 1, points.shape[1] + 1)),
        np.empty((leaf_count - 1, 2), np.intp),
    )
    quantiles = np.cumsum(np.r_[0, phase, np.ones(leaf_count - 2), 1 - phase])
    # A subtree has consecutive nodes and leaves.
    pending = [(0, 0, leaf_count, rng.permutation(len(points)))]
    while pending:
        node, first_leaf, count, indices = pending.pop()
        members = points.take(indices, axis=0)
        direction = _estimate_leading_direction(members[:_DIRECTION_SAMPLE_SIZE], rng)
        scores = members @ direction
        left_count = min(
            max(round(count * rng.uniform(*_SPLIT_FRACTIONS)), 1), count - 1
        )
        low, middle, high = quantiles[
            [first_leaf, first_leaf + left_count, first_leaf + count]
        ]
        size = min(
            max(int(len(indices) * (middle - low) / (high - low)), left_count),
            len(indices) - count + left_count,
        )
        order = np.argpartition(scores, [size - 1, size])
        threshold, width = (
            scores[order[size - 1 : size + 1]].mean(),
            _FADE_WIDTH * scores.std(),
        )
        cuts[node] = np.append(direction, -threshold) / (width or 1)
        is_right = np.ones(len(indices), bool)
        is_right[order[:size]] = False
        halves = (
            (node + 1, first_leaf, left_count, indices[~is_right]),
            (
                node + left_count,
                first_leaf + left_count,
                count - left_count,
                indices[is_right],
            ),
        )
        children[node] = [each[0] if each[2] > 1 else ~each[1] for each in halves]
        pending += [each for each in halves if each[2] > 1]
    return cuts, children


def _estimate_leading_direction(
    points: HostArray, rng: np.random.Generator
) -> HostArray:
    """A few power iterations leave it random enough for the trees to differ."""
    centered = points - points.mean(axis=0, dtype=FLOAT64)
    direction = rng.standard_normal(points.shape[1])
    for _ in range(_POWER_ITERATIONS):
        direction = centered.T @ (centered @ direction)
        direction /= direction[abs(direction).argmax()] or 1
    return np.asarray(direction)
