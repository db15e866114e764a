"""Chooses the centers of a Nyström model among the training samples."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.cluster import KMeans

from .._arrays import Index, dot_rows
from .._operator import MatrixFreeOperator

_SAMPLES_PER_CENTER, _MIN_SAMPLE_SIZE = 8, 5000
_LLOYD_ITERATIONS = 2


def choose_centers(
    operator: MatrixFreeOperator, count: int, rng: np.random.Generator
) -> Index:
    """Return the sorted positions of the most central sample of each k-means cluster.

    They cover the data more evenly than random samples, which serve for kernels that
    have no coordinates.
    """
    n = len(operator)
    candidates = rng.choice(
        n, min(n, max(_SAMPLES_PER_CENTER * count, _MIN_SAMPLE_SIZE)), replace=False
    )
    if (
        2 * count > n
        or (sketch := operator.with_subset(candidates).compute_sketch(rng)) is None
    ):
        return np.sort(candidates[:count])
    points = operator.backend.to_host(sketch)
    # Coinciding points leave some clusters empty, and random samples replace those.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = KMeans(count, init=points[:count], max_iter=_LLOYD_ITERATIONS).fit(
            points
        )
    offsets = points - clusters.cluster_centers_[clusters.labels_]
    order = np.argsort(dot_rows(offsets, offsets))
    central = order[np.unique(clusters.labels_[order], return_index=True)[1]]
    others = np.setdiff1d(np.arange(count), central)[: count - len(central)]
    return np.sort(candidates[np.append(central, others)])
