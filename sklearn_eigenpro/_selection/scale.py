"""The spread of the samples, which sets ``bandwidth="scale"``."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms
from sklearn.utils.sparsefuncs import mean_variance_axis

from .._arrays import FLOAT64, Array, HostArray, Index, InputMatrix
from .._operator import Budget, read_rows, split_into_chunks
from .._preprocessing import cap_largest_weight
from ..backends import NumpyBackend
from ..kernels import DistanceKernel, Gaussian

# An outlier is among the farthest tenth, and lies beyond a gap or very far out.
_INLIER_FRACTION = 0.9
_OUTLIER_GAP, _OUTLIER_RATIO = 5, 100  # as ratios of distances

_MAX_MAGNITUDE = 1e150


class FeatureMoments(NamedTuple):
    """Each feature's weighted mean and standard deviation."""

    means: HostArray
    deviations: HostArray
    squared_distances: HostArray
    """Each sample's squared distance from the center of the data, in any unit."""


def compute_moments(
    X: InputMatrix, weights: HostArray, budget: Budget
) -> FeatureMoments:
    """Read X once, in a unit in which its squares do not overflow."""
    if sparse.issparse(X):
        unit = float(np.median(abs(X.data[:: X.nnz // 99 + 1]))) if X.nnz else 0
        scaled = X.astype(FLOAT64)
        scaled.data = (scaled.data / (unit := unit or 1)).clip(
            -_MAX_MAGNITUDE, _MAX_MAGNITUDE
        )
        means, variances = mean_variance_axis(scaled, 0, weights=weights)
        deviations = np.sqrt(variances.clip(0))
        return FeatureMoments(
            unit * means, unit * deviations, row_norms(scaled, squared=True)
        )

    backend, active = budget.backend, np.flatnonzero(weights)
    indices = active[np.arange(9) * (len(active) - 1) // 8]
    sample = backend.to_host(read_rows(X, indices, backend)).astype(FLOAT64)
    center = np.sort(sample, axis=0)[4]  # which avoids cancellation
    unit = float(np.sort(abs(sample - center).max(axis=1))[4] or abs(center).max() or 1)
    fractions, origin = map(backend.to_device, (weights / weights.sum(), center))

    def sum_chunk(chunk: slice) -> tuple[Array, Array, Array]:
        centered = read_rows(X, chunk, backend) - origin
        centered /= unit
        backend.xp.clip(centered, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=centered)
        first = fractions[chunk] @ centered
        centered *= centered
        return first, fractions[chunk] @ centered, centered.sum(axis=1)

    first, second, squared_distances = 0, 0, []
    chunks = split_into_chunks(X, X.shape[0], backend, budget["scratch"])
    with np.errstate(over="ignore"):
        for linear, square, distances in backend.map(sum_chunk, chunks):
            first, second = first + linear, second + square
            squared_distances.append(backend.to_host(distances))
    shift = backend.to_host(first)
    deviations = np.sqrt((backend.to_host(second) - shift**2).clip(0))
    return FeatureMoments(
        center + unit * shift, unit * deviations, np.concatenate(squared_distances)
    )


def compute_feature_range(X: InputMatrix, indices: Index, budget: Budget) -> HostArray:
    """Return each feature's minimum and maximum over ``X[indices]``, as two rows."""
    chunks = split_into_chunks(X, len(indices), NumpyBackend(), budget["scratch"])
    blocks = (X[indices[chunk]] for chunk in chunks)
    extremes = np.concatenate([[each.min(axis=0), each.max(axis=0)] for each in blocks])
    return np.array([extremes.min(axis=0), extremes.max(axis=0)], FLOAT64)


def compute_robust_deviations(
    X: InputMatrix, weights: HostArray, budget: Budget
) -> HostArray:
    """Return the features' deviations, without outliers if those would dominate."""
    weights = cap_largest_weight(weights)
    moments = compute_moments(X, weights, budget)
    half = len(weights) // 2
    median = np.partition(moments.squared_distances, half)[half]
    if moments.squared_distances.max() <= _OUTLIER_GAP**2 * median and not np.ptp(
        weights
    ):
        return moments.deviations  # as most data does, with no need to sort it
    is_outlier = _find_outliers(moments.squared_distances, weights)
    fractions = weights / weights.sum() * moments.squared_distances
    if fractions[is_outlier].sum() > fractions.sum() / 2:
        moments = compute_moments(X, weights * ~is_outlier, budget)
    return moments.deviations


def compute_scale_bandwidth(
    kernel: type[DistanceKernel], deviations: HostArray
) -> float:
    """Return the root-mean-square distance between samples, halved for the Gaussian."""
    if kernel.pairing == "cityblock":
        return float(2**0.5 * deviations.sum()) or 1.0
    distance = float(2**0.5 * np.hypot.reduce(deviations))
    return (distance / 2 if kernel is Gaussian else distance) or 1.0


def _find_outliers(squared_distances: HostArray, weights: HostArray) -> HostArray:
    active = np.flatnonzero(weights * (squared_distances > 0))
    order = active[np.argsort(squared_distances[active])]
    mass = np.cumsum(weights[order])
    tail = np.sqrt(squared_distances[order[mass >= _INLIER_FRACTION * mass[-1:]]])
    beyond = (tail[1:] > _OUTLIER_GAP * tail[:-1]) | (
        tail[1:] > _OUTLIER_RATIO * tail[:1]
    )
    return np.asarray(
        np.sqrt(squared_distances) >= tail[1:][beyond].min(initial=np.inf)
    )
